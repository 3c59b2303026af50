"""Labellings and embeddings as plain, paired arrays."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


def _plain(column: ArrayLike) -> np.ndarray:
    if isinstance(getattr(column, "dtype", None), pd.CategoricalDtype):
        # The codes spare hashing a string for each cell.
        codes = pd.Categorical(column).codes
        return codes if (codes >= 0).all() else np.where(codes >= 0, codes, np.nan)
    return np.asarray(column, dtype=object if isinstance(column, list | tuple) else None)


def _paired(*columns: ArrayLike) -> list[np.ndarray]:
    """Pair pandas objects by their index, and anything else by position."""
    arrays = [_plain(column) for column in columns]
    if len({len(array) for array in arrays}) > 1:
        raise ValueError(f"The inputs must describe the same cells, but their lengths are {[len(a) for a in arrays]}.")
    indexes = {i: column.index for i, column in enumerate(columns) if isinstance(column, pd.Series | pd.DataFrame)}
    first = next(iter(indexes.values()), None)
    for i, index in indexes.items():
        if not index.equals(first):
            rows = index.get_indexer(first) if index.is_unique else np.array([-1])
            if (rows < 0).any():
                raise ValueError("The inputs are indexed by different cells. Pass arrays to pair them by position.")
            arrays[i] = arrays[i][rows]
    return arrays


def _known(labellings: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    if any(labels.ndim != 1 for labels in labellings):
        raise ValueError("A labelling must hold one label a cell. Pass a single column.")
    known = ~np.any([pd.isna(labels) for labels in labellings], axis=0)
    if not known.any():
        raise ValueError("No cell has a label in every labelling, so there is nothing to score.")
    return [pd.factorize(labels[known])[0] for labels in labellings], known


def label_codes(*labellings: ArrayLike) -> list[np.ndarray]:
    """Code labellings as integers, without the cells that lack a label in any of them."""
    return _known(_paired(*labellings))[0]


def labeled_points(embedding: ArrayLike, *labellings: ArrayLike) -> list[np.ndarray]:
    """Return the points and their label codes, without the cells that lack a label."""
    points, *labels = _paired(embedding, *labellings)
    codes, known = _known(labels)
    points = np.asarray(points[known], dtype=np.float64)
    if points.ndim != 2 or not np.isfinite(points).all():
        raise ValueError("The embedding must be a dense array of cells by dimensions, without NaN or infinity.")
    return [points, *codes]


def sampled_rows(n_cells: int, max_cells: int | None, random_state: int) -> np.ndarray:
    """Draw at most ``max_cells`` rows."""
    if max_cells is None or n_cells <= max_cells:
        return np.arange(n_cells)
    return np.sort(np.random.default_rng(random_state).choice(n_cells, max_cells, replace=False))


def clustered_sample(
    embedding: ArrayLike, clusters: ArrayLike, max_cells: int | None, random_state: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return at most ``max_cells`` points and their codes, for a score that contrasts clusters."""
    points, codes = labeled_points(embedding, clusters)
    rows = sampled_rows(len(codes), max_cells, random_state)
    n_clusters = len(np.unique(codes[rows]))
    if not 1 < n_clusters < len(rows):
        raise ValueError(f"This score needs at least 2 clusters and fewer than cells; got {n_clusters} in {len(rows)}.")
    return points[rows], codes[rows]
