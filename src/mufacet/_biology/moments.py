"""Sums over groups of cells, gathered in one pass over sparse counts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csc_matrix, csr_matrix

from mufacet._data.chunk import Counts
from mufacet._data.dataset import Dataset
from mufacet._runtime.threads import one_thread_an_operation, parallel_map

# The moments: cells measured, cells with a count, and the sums of normalised counts, of tested values, of their
# squares and of the factors by which cells were scaled.
CELLS, DETECTED, LEVEL, TOTAL, SQUARES, SCALE = range(6)
CHUNK_CELLS = 8192
# Stored values summed at a time: few enough to stay in the processor's cache.
_PIECE_VALUES = 2**18
_DEPTH_SAMPLE = 1000
# Antibodies whose variance is under this many times their mean weigh about alike. If a single count weighed much,
# it would raise a shallow cell's size, and so hide itself.
_LEAST_DISPERSION = 10
_MAX_SUMS = 50_000_000


@dataclass(frozen=True)
class Sizes:
    """How a modality's cells are brought to one depth: a cell's size is its counts times ``weights``."""

    weights: np.ndarray | None

    @classmethod
    def fit(cls, counts: Counts) -> Self:
        """Size cells on the features that all were measured on, if there are any, so that panels stay comparable."""
        if counts.kind == "other" or not counts.measured.any():
            return cls(None)
        shared = np.asarray(counts.panels.all(axis=0))
        weights, matrix = (shared if shared.any() else ~shared).astype(np.float32), counts.matrix[counts.measured]
        # Genes and peaks are scaled to the median depth, and proteins to a geometric mean of about 1.
        typical = 1.0
        if counts.kind == "adt":
            geometric = np.exp(np.log1p(matrix) @ weights / weights.sum())
            weights, typical = weights * _steadiness(matrix, geometric), float(np.median(geometric))
        elif _is_binary(matrix):
            # Common peaks are 1 in most deep cells however deep they are, so the rarer half of the counts tells more.
            n_cells = matrix.getnnz(axis=0)
            weights = weights * (n_cells <= np.median(n_cells[matrix.indices]))
        return cls(weights * (typical / (np.median(matrix @ weights) or 1)))

    def of(self, matrix: csr_matrix | np.ndarray) -> np.ndarray:
        """Give each cell's size."""
        sizes = np.ones(matrix.shape[0]) if self.weights is None else (matrix @ self.weights).astype(np.float64)
        return np.where(sizes > 0, sizes, 1)


def _is_binary(matrix: csr_matrix) -> bool:
    return bool((matrix.data == 1).all())


def _steadiness(matrix: csr_matrix, rough_sizes: np.ndarray) -> np.ndarray:
    """Weigh each antibody's count by how precisely it tells a cell's size: by its mean over its variance.

    The size is then that of the background, to which a lineage's markers add little.
    """
    _, mean, squares = np.array(power_sums(matrix, np.median(rough_sizes) / rough_sizes, 2)) / matrix.shape[0]
    return (mean / np.maximum(squares - mean**2 + _LEAST_DISPERSION * mean, 1e-12)).astype(np.float32)


def fit_scalings(dataset: Dataset) -> dict[str, list[Sizes]]:
    """Learn from a sample of the cells the ways in which each modality is normalised, the usual one first.

    Some values grow less than in proportion to a cell's size: antibodies whose background is the same in every
    droplet, and peaks stored as 0 or 1. Scaling raises them in small cells, so they are also taken as they are.
    """
    scalings = {}
    for name, counts in dataset.sample(_DEPTH_SAMPLE, 0).counts.items():
        saturates = counts.kind == "adt" or _is_binary(counts.matrix)
        scalings[name] = [Sizes.fit(counts), Sizes(None)] if saturates else [Sizes.fit(counts)]
    return scalings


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


def _add_cells(sums: np.ndarray, counts: Counts, groups: np.ndarray, sizes: Sizes, features: np.ndarray | None) -> None:
    groups = np.where(counts.measured, groups, -1)
    factors = 1 / sizes.of(counts.matrix)
    matrix, panels = counts.matrix, counts.panels.astype(np.float64)
    if features is not None:
        matrix, panels = matrix[:, features], panels[:, features]
    # Each piece also costs a few passes over the features.
    piece_values = max(_PIECE_VALUES, 16 * matrix.shape[1])
    values_a_cell = max(1, matrix.nnz // len(groups))

    def moments_of(rows: np.ndarray) -> tuple[np.ndarray, ...]:
        block = matrix[rows]
        detected, level, squares = power_sums(block, factors[rows], 2)
        # Scaled counts stay linear: the mean logarithm of small counts rises with depth, whatever the scaling.
        # Antibodies that are not scaled need it, or the few cells with clumps of them would decide.
        total = level
        if counts.kind == "adt" and sizes.weights is None:
            _, total, squares = power_sums(log_scaled(block, factors[rows]), np.ones(len(rows)), 2)
        cells, scale = (np.bincount(counts.panel[rows], x, len(panels)) @ panels for x in (None, factors[rows]))
        return cells, detected, level, total, squares, scale

    pieces = list(_pieces(groups, piece_values // values_a_cell))
    for rows, parts in zip(pieces, parallel_map(moments_of, pieces), strict=True):
        for moment, part in enumerate(parts):
            sums[moment, groups[rows[0]]] += part


def _pieces(groups: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield the rows of each group but -1, at most ``size`` at a time."""
    order = np.argsort(groups, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        if groups[rows[0]] >= 0:
            yield from np.array_split(rows, -(-len(rows) // size))


@one_thread_an_operation()
def group_moments(
    dataset: Dataset,
    scalings: Mapping[str, list[Sizes]],
    groups: np.ndarray,
    n_groups: int,
    features: Mapping[str, np.ndarray] | None = None,
) -> dict[str, list[np.ndarray]]:
    """Return each modality's moments by groups by features, for each of its scalings.

    Groups are coded in the data set's order, -1 for none. ``features`` limits the sums to some of each modality's.
    Cells are still sized on all.
    """
    widths = {name: len(x) for name, x in (features or dataset.var_names).items()}
    moments = {name: [empty_moments(n_groups, width, name) for _ in scalings[name]] for name, width in widths.items()}
    # Cells in memory come as one chunk, which is not a copy.
    for cells in dataset.chunks(dataset.n_cells if dataset.in_memory else CHUNK_CELLS):
        for name, own in moments.items():
            for sums, way in zip(own, scalings[name], strict=True):
                _add_cells(sums, cells.counts[name], groups[cells.index], way, features[name] if features else None)
    return moments


def empty_moments(n_groups: int, n_features: int, name: str) -> np.ndarray:
    """Return sums of zero, unless there would be too many."""
    if n_groups * n_features > _MAX_SUMS:
        raise ValueError(
            f"{n_groups:,} groups by the {n_features:,} features of {name!r} exceed the limit of {_MAX_SUMS:,} sums "
            f"(they would need {n_groups * n_features * 48 / 1e9:.1f} GB). Use fewer groups, strata or features."
        )
    return np.zeros((6, n_groups, n_features))
