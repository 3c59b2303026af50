from numpy.typing import ArrayLike
from sklearn.metrics import normalized_mutual_info_score

from mufacet.metrics._inputs import label_codes


def nmi(labels: ArrayLike, clusters: ArrayLike) -> float:
    """Score the agreement of two labellings by mutual information over the mean of their entropies (NMI).

    Parameters
    ----------
    labels, clusters
        Two labellings of the same cells. Series are paired by index. Cells that lack either label are left out.

    Returns
    -------
    float
        1 for the same partition, 0 for independent ones.

    Examples
    --------
    >>> import mufacet as mf
    >>> round(mf.metrics.nmi(["B", "B", "T", "T", "T"], [0, 0, 0, 1, 1]), 3)
    0.433
    """
    return float(normalized_mutual_info_score(*label_codes(labels, clusters)))
