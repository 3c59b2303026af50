from numpy.typing import ArrayLike
from sklearn.metrics import pair_confusion_matrix

from mufacet.metrics._inputs import label_codes


def jaccard(labels: ArrayLike, clusters: ArrayLike) -> float:
    """Score the overlap of two labellings by the Jaccard index of their pairs of cells.

    Parameters
    ----------
    labels, clusters
        Two labellings of the same cells. Series are paired by index. Cells that lack either label are left out.

    Returns
    -------
    float
        Of the pairs that either labelling puts together, the share that both do.

    Examples
    --------
    >>> import mufacet as mf
    >>> round(mf.metrics.jaccard(["B", "B", "T", "T", "T"], [0, 0, 0, 1, 1]), 3)
    0.333
    """
    (_, in_clusters), (in_labels, both) = pair_confusion_matrix(*label_codes(labels, clusters))
    either = in_labels + in_clusters + both
    return float(both / either) if either else 1.0
