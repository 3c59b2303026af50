import pandas as pd
from numpy.typing import ArrayLike
from sklearn.neighbors import NearestNeighbors

from mufacet.metrics._inputs import labeled_points, sampled_rows


def batch_mixing(
    embedding: ArrayLike,
    batches: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    n_neighbors: int = 30,
    max_cells: int | None = 10_000,
    random_state: int = 0,
) -> float:
    """Score how well batches mix: the share of neighbours from another batch, over that under perfect mixing.

    Parameters
    ----------
    embedding
        Cells by dimensions; distances are Euclidean.
    batches
        Each cell's batch.
    labels
        Each cell's type. Mixing is then expected only within a type, so that batches may differ in composition.
    n_neighbors
        The number of neighbours of a cell.
    max_cells
        Beyond this many cells the score is that of a random sample, whose neighbours are still found among all cells.
    random_state
        Seed of that sample.

    Returns
    -------
    float
        0 for separate batches, about 1 for perfectly mixed ones.

    Examples
    --------
    >>> import mufacet as mf
    >>> mf.metrics.batch_mixing([[0], [1], [10], [11]], ["a", "a", "b", "b"], n_neighbors=1)
    0.0
    """
    points, batch, *types = labeled_points(embedding, batches, *([] if labels is None else [labels]))
    if not 0 < n_neighbors < len(points):
        raise ValueError(f"`n_neighbors` must be positive and below the {len(points)} cells; got {n_neighbors}.")
    cells = pd.DataFrame({"batch": batch, "type": types[0] if types else 0})
    same_batch = cells.groupby(["type", "batch"])["batch"].transform("size")
    expected = 1 - (same_batch / cells.groupby("type")["batch"].transform("size")).to_numpy()
    if not expected.any():
        raise ValueError("No cell type occurs in more than one batch, so mixing is undefined.")

    rows = sampled_rows(len(points), max_cells, random_state)
    search = NearestNeighbors(n_neighbors=n_neighbors + 1, algorithm="brute").fit(points)
    neighbors = search.kneighbors(points[rows], return_distance=False)
    # A cell is among its own nearest, and never of another batch.
    from_others = (batch[neighbors] != batch[rows, None]).sum(axis=1).clip(max=n_neighbors)
    return float(from_others.mean() / n_neighbors / expected.mean())
