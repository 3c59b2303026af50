from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from sklearn.metrics.cluster import contingency_matrix

from mufacet.metrics._inputs import label_codes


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
    overlap = contingency_matrix(*label_codes(labels, clusters), sparse=True)
    n_labels = overlap.shape[0]
    # A spare cluster for each label lets it go unmatched. Every edge weighs one more than its overlap, as 0 is no edge.
    edges = sparse.hstack([overlap + overlap.sign(), sparse.identity(n_labels)], format="csr")
    rows, columns = min_weight_full_bipartite_matching(edges, maximize=True)
    return float((edges[rows, columns].sum() - n_labels) / overlap.sum())
