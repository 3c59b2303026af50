from numpy.typing import ArrayLike

from mufacet.metrics._overlap import Overlap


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
    both, in_labels, in_clusters = Overlap.of(labels, clusters).pairs_together()
    either = in_labels + in_clusters - both
    return both / either if either else 1.0
