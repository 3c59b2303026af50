from math import comb

from numpy.typing import ArrayLike

from mufacet.metrics._overlap import Overlap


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
    overlap = Overlap.of(labels, clusters)
    if overlap.is_one_to_one:
        return 1.0
    both, in_labels, in_clusters = overlap.pairs_together()
    n_pairs, product = comb(overlap.n_cells, 2), in_labels * in_clusters
    return 2 * (both * n_pairs - product) / ((in_labels + in_clusters) * n_pairs - 2 * product)
