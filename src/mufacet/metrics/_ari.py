from numpy.typing import ArrayLike
from sklearn.metrics import adjusted_rand_score

from mufacet.metrics._inputs import label_codes


def ari(labels: ArrayLike, clusters: ArrayLike) -> float:
    """Score the agreement of two labellings by the adjusted Rand index.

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
    >>> round(mf.metrics.ari(["B", "B", "T", "T", "T"], [0, 0, 0, 1, 1]), 3)
    0.167
    """
    return float(adjusted_rand_score(*label_codes(labels, clusters)))
