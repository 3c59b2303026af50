"""Sums over groups of cells, gathered in one pass over sparse counts."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.sparse import csc_matrix, csr_matrix

from mufacet._data.chunk import Counts
from mufacet._data.dataset import Dataset

# The moments: cells measured, cells with a count, and the sums of normalised counts, of tested values, of their
# squares and of the factors by which cells were scaled.
CELLS, DETECTED, LEVEL, TOTAL, SQUARES, SCALE = range(6)
CHUNK_CELLS = 8192
# Stored values summed at a time: few enough to stay in the processor's cache.
_PIECE_VALUES = 2**18
_DEPTH_SAMPLE = 1000
_MAX_SUMS = 50_000_000


def row_sizes(matrix: csr_matrix | np.ndarray, kind: str, features: np.ndarray) -> np.ndarray:
    """Return each cell's size: its total over some features or, for proteins, their geometric mean."""
    weights = features.astype(np.float32)
    if kind == "adt":
        # One abundant antibody would dominate a total.
        return np.exp(np.log1p(matrix) @ weights / weights.sum())
    if kind == "other":
        return np.ones(matrix.shape[0], dtype=np.float32)
    totals = matrix @ weights
    return np.where(totals > 0, totals, 1)


def cell_sizes(counts: Counts) -> np.ndarray:
    """Size cells on the features that all were measured on, if there are any, so that panels stay comparable."""
    shared = np.asarray(counts.panels.all(axis=0))
    return row_sizes(counts.matrix, counts.kind, shared if shared.any() else ~shared)


def typical_sizes(source: Dataset) -> dict[str, float]:
    """Return the size to which each modality's cells are scaled: the median, or 1 for proteins (a log-ratio)."""
    return {
        name: float(np.median(cell_sizes(counts)[counts.measured]))
        if counts.kind != "adt" and counts.measured.any()
        else 1.0
        for name, counts in source.sample(_DEPTH_SAMPLE, 0).counts.items()
    }


def log_scaled(matrix: csr_matrix, factors: np.ndarray) -> csr_matrix:
    """Multiply each row by its factor, and take log1p."""
    values = np.repeat(factors.astype(np.float32), np.diff(matrix.indptr))
    values *= matrix.data
    return csr_matrix((np.log1p(values, out=values), matrix.indices, matrix.indptr), shape=matrix.shape)


def power_sums(matrix: csr_matrix, factors: np.ndarray, highest: int) -> list[np.ndarray]:
    """Sum the powers 0 to ``highest`` of each column's stored values, with each row multiplied by its factor."""
    power = csc_matrix((np.ones(matrix.nnz), matrix.indices, matrix.indptr), shape=matrix.shape[::-1])
    sums = [power @ np.ones(len(factors))]
    for exponent in range(1, highest + 1):
        power.data *= matrix.data
        sums.append(power @ factors**exponent)
    return sums


def _add_cells(sums: np.ndarray, counts: Counts, groups: np.ndarray, size: float, features: np.ndarray | None) -> None:
    groups = np.where(counts.measured, groups, -1)
    factors = size / cell_sizes(counts).astype(np.float64)
    matrix, panels = counts.matrix, counts.panels.astype(np.float64)
    if features is not None:
        matrix, panels = matrix[:, features], panels[:, features]
    # Each piece also costs a few passes over the features.
    piece_values = max(_PIECE_VALUES, 16 * matrix.shape[1])
    values_a_cell = max(1, matrix.nnz // len(groups))
    for group, rows in _pieces(groups, piece_values // values_a_cell):
        block = matrix[rows]
        detected, level, squares = power_sums(block, factors[rows], 2)
        # Genes and peaks stay linear: the mean logarithm of sparse counts rises with depth, whatever the scaling.
        total = level
        if counts.kind == "adt":
            _, total, squares = power_sums(log_scaled(block, factors[rows]), np.ones(len(rows)), 2)
        cells, scale = (np.bincount(counts.panel[rows], x, len(panels)) @ panels for x in (None, factors[rows]))
        for moment, part in enumerate((cells, detected, level, total, squares, scale)):
            sums[moment, group] += part


def _pieces(groups: np.ndarray, size: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the rows of each group but -1, at most ``size`` at a time."""
    order = np.argsort(groups, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        if groups[rows[0]] >= 0:
            yield from ((groups[rows[0]], piece) for piece in np.array_split(rows, -(-len(rows) // size)))


def group_moments(
    dataset: Dataset, groups: np.ndarray, n_groups: int, features: Mapping[str, np.ndarray] | None = None
) -> dict[str, np.ndarray]:
    """Return each modality's moments by groups by features; groups are coded in the data set's order, -1 for none.

    ``features`` limits the sums to some of each modality's. Cells are still sized on all.
    """
    sizes = typical_sizes(dataset)
    moments = {name: empty_moments(n_groups, len(x), name) for name, x in (features or dataset.var_names).items()}
    # Cells in memory come as one chunk, which is not a copy.
    for cells in dataset.chunks(dataset.n_cells if dataset.in_memory else CHUNK_CELLS):
        for name, sums in moments.items():
            _add_cells(sums, cells.counts[name], groups[cells.index], sizes[name], features[name] if features else None)
    return moments


def empty_moments(n_groups: int, n_features: int, name: str) -> np.ndarray:
    """Return sums of zero, unless there would be too many."""
    if n_groups * n_features > _MAX_SUMS:
        raise ValueError(
            f"{n_groups:,} groups by the {n_features:,} features of {name!r} exceed the limit of {_MAX_SUMS:,} sums "
            f"(they would need {n_groups * n_features * 48 / 1e9:.1f} GB). Use fewer groups, strata or features."
        )
    return np.zeros((6, n_groups, n_features))
