from numpy.typing import ArrayLike
from sklearn.metrics import adjusted_mutual_info_score

from mufacet.metrics._inputs import label_codes


def ami(labels: ArrayLike, clusters: ArrayLike) -> float:
    """Score the agreement of two labellings by mutual information adjusted for chance (AMI).

    Parameters
    ----------
    labels, clusters
        Two labellings of the same cells. Series are paired by index. Cells that lack either label are left out.

    Returns
    -------
    float
        1 for the same partition, about 0 for chance.

    Examples
    --------
    >>> import mufacet as mf
    >>> round(mf.metrics.ami(["B", "B", "T", "T", "T"], [0, 0, 0, 1, 1]), 3)
    0.251
    """
    return float(adjusted_mutual_info_score(*label_codes(labels, clusters)))
