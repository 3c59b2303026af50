import numpy as np
from numpy.typing import ArrayLike

from mufacet.metrics._distances import Distances
from mufacet.metrics._inputs import clustered_sample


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
    distances = Distances(*clustered_sample(embedding, clusters, max_cells, random_state))
    separation, diameter = np.inf, 0.0
    for cluster, end in enumerate(distances.ends):
        for start, squared in distances.squared(cluster):
            diameter = max(diameter, squared[:, : end - start].max())
            separation = min(separation, squared[:, end - start :].min(initial=np.inf))
    if separation <= 0:
        return 0.0
    return float(np.sqrt(separation / diameter)) if diameter else np.inf
