import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics.pairwise import euclidean_distances

from ._inputs import clustered_sample

_BLOCK_ENTRIES = 2**22


def dunn(embedding: ArrayLike, clusters: ArrayLike, *, max_cells: int | None = 20_000, random_state: int = 0) -> float:
    """Score a clustering by the Dunn index: the least distance between clusters over the greatest within one.

    Parameters
    ----------
    embedding
        Cells by dimensions; distances are Euclidean.
    clusters
        Each cell's cluster. Cells without one are left out.
    max_cells
        Beyond this many cells a random sample is scored, which can only raise the index: compare it at equal sizes.
        ``None`` scores all, in bounded memory but quadratic time.
    random_state
        Seed of that sample.

    Returns
    -------
    float
        0 or more; higher is better.

    Examples
    --------
    >>> import mufacet as mf
    >>> mf.metrics.dunn([[0], [1], [10], [11]], ["B", "B", "T", "T"])
    9.0
    """
    points, codes = clustered_sample(embedding, clusters, max_cells, random_state)
    points = points[np.argsort(codes, kind="stable")] - points.mean(axis=0)
    ends = np.cumsum(np.bincount(codes))
    step = max(1, _BLOCK_ENTRIES // len(points))
    separation, diameter = np.inf, 0.0
    # With the cells sorted by cluster, a block meets each pair once: its own cluster first, then the later ones.
    for first, end in zip([0, *ends[:-1]], ends, strict=True):
        for start in range(first, end, step):
            squared = euclidean_distances(points[start : min(start + step, end)], points[start:], squared=True)
            diameter = max(diameter, squared[:, : end - start].max())
            separation = min(separation, squared[:, end - start :].min(initial=np.inf))
    if diameter == 0:
        return np.inf if separation else 0.0
    return float(np.sqrt(separation / diameter))
