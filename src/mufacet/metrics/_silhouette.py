from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.metrics import silhouette_score

from ._inputs import clustered_sample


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
    points, codes = clustered_sample(embedding, clusters, max_cells, random_state)
    with config_context(working_memory=32):
        return float(silhouette_score(points, codes))
