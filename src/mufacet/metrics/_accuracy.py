import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from mufacet.metrics._overlap import Overlap


def accuracy(labels: ArrayLike, clusters: ArrayLike) -> float:
    """Score the share of cells labelled rightly under the best one-to-one matching of clusters to labels (ACC).

    Parameters
    ----------
    labels, clusters
        Two labellings of the same cells. Series are paired by index. Cells that lack either label are left out.

    Returns
    -------
    float
        Between 0 and 1. Cells of clusters left without a label count as wrong.

    Examples
    --------
    >>> import mufacet as mf
    >>> round(mf.metrics.accuracy(["B", "B", "T", "T", "T"], [0, 0, 0, 1, 1]), 3)
    0.8
    """
    overlap = Overlap.of(labels, clusters)
    labeled = np.arange(len(overlap.label_sizes))
    # A spare cluster for each label lets it go unmatched. Every edge weighs one more than its overlap, as 0 is no edge.
    ends = np.r_[overlap.label, labeled], np.r_[overlap.cluster, len(overlap.cluster_sizes) + labeled]
    edges = sparse.csr_matrix((np.r_[overlap.shared + 1, np.ones(len(labeled))], ends))
    rows, columns = min_weight_full_bipartite_matching(edges, maximize=True)
    return float((edges[rows, columns].sum() - len(labeled)) / overlap.n_cells)
