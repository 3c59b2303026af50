import numpy as np
from numpy.typing import ArrayLike

from mufacet.metrics._distances import Distances
from mufacet.metrics._inputs import clustered_sample


def silhouette(
    embedding: ArrayLike, clusters: ArrayLike, *, max_cells: int | None = 20_000, random_state: int = 0
) -> float:
    """Score how much nearer cells lie to their own cluster than to the next, by the mean silhouette coefficient.

    Parameters
    ----------
    embedding
        Cells by dimensions; distances are Euclidean.
    clusters
        Each cell's cluster. Cells without one are left out.
    max_cells
        Beyond this many cells a random sample is scored. ``None`` scores all, in bounded memory but quadratic time.
    random_state
        Seed of that sample.

    Returns
    -------
    float
        Between -1 and 1; higher is better.

    Examples
    --------
    >>> import mufacet as mf
    >>> round(mf.metrics.silhouette([[0], [1], [10], [11]], ["B", "B", "T", "T"]), 2)
    0.9
    """
    distances = Distances(*clustered_sample(embedding, clusters, max_cells, random_state))
    sizes, ends = distances.sizes, distances.ends
    own, nearest = np.zeros(ends[-1]), np.full(ends[-1], np.inf)
    # Each distance is computed once, and counts for the point of its row and for that of its column.
    for cluster, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        to_cluster = np.zeros(ends[-1])
        for start, block in distances.squared(cluster):
            np.sqrt(np.abs(block, out=block), out=block)
            stop = start + len(block)
            sums = np.add.reduceat(block, np.append(0, ends[cluster:-1] - start), axis=1)
            own[start:stop] = sums[:, 0] + to_cluster[start:stop]
            later = (sums[:, 1:] / sizes[cluster + 1 :]).min(axis=1, initial=np.inf)
            nearest[start:stop] = np.minimum(nearest[start:stop], later)
            to_cluster[stop:] += np.ones(len(block)) @ block[:, len(block) :]
        nearest[end:] = np.minimum(nearest[end:], to_cluster[end:] / size)
    others = np.repeat(sizes - 1, sizes)
    own /= np.maximum(others, 1)
    larger = np.maximum(own, nearest)
    # A cell that is alone in its cluster scores 0.
    return float(np.divide(nearest - own, larger, out=np.zeros(len(own)), where=(others > 0) & (larger > 0)).mean())
