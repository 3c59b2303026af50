"""Telling counts from normalised values by looking at a few cells."""

import math
from enum import Enum

import numpy as np
from scipy.sparse import csr_matrix

from mufacet._io.matrices import entry_rows

# Logarithms of counts stay below this, while the counts of well-detected features go far above it.
LARGEST_LOGARITHM = 20
# With fewer features, the number detected says little of a cell's depth.
_FEW_FEATURES = 50


class Values(Enum):
    """What a matrix holds, worded to follow "holds" in a message."""

    WHOLE = "counts"
    FRACTIONAL = "fractional counts"
    DOUBTFUL = "values that look normalised"
    DEPTH_NORMALIZED = "values normalised to one total"
    LOGGED = "log-normalised values"
    NEGATIVE = "negative values, as after scaling"

    @property
    def are_counts(self) -> bool:
        """Whether a likelihood for counts applies."""
        return self in (Values.WHOLE, Values.FRACTIONAL)


def classify(cells: csr_matrix) -> Values:
    """Judge some cells of a matrix. NaN and infinities are passed over: the full check reports them."""
    cells = cells.astype(np.float64)
    cells.data[~np.isfinite(cells.data)] = 0
    cells.eliminate_zeros()
    if (cells.data < 0).any():
        return Values.NEGATIVE
    if _whole(cells.data).all():
        return Values.WHOLE
    cells = cells[np.diff(cells.indptr) > 0]
    features, small = cells.T.tocsr(), cells.data.max() <= LARGEST_LOGARITHM
    # Most normalisations scale each cell; the centred log ratio and TF-IDF scale each feature.
    if small and (_logs_of_multiples(cells) or _logs_of_multiples(features)):
        return Values.LOGGED
    totals = np.asarray(cells.sum(axis=1)).ravel()
    if len(totals) > 2 and totals.std() < 1e-3 * totals.mean():
        return Values.DEPTH_NORMALIZED
    if _whole(cells.data).mean() > 0.5:
        return Values.FRACTIONAL
    # Sparse counts are mostly ones and twos.
    well_detected = cells.nnz > 0.5 * np.prod(cells.shape) or np.median(cells.data) > 2.5
    doubtful = small and well_detected
    if cells.shape[1] >= _FEW_FEATURES:
        doubtful = doubtful or _falls_with_detection(cells) or _falls_with_detection(features)
    return Values.DOUBTFUL if doubtful else Values.FRACTIONAL


def _whole(values: np.ndarray) -> np.ndarray:
    return np.abs(values - np.rint(values)) <= 1e-5 * values


def _logs_of_multiples(matrix: csr_matrix) -> bool:
    """Tell whether many rows are ``log(1 + scale * counts)``, in which case undoing the log gives multiples."""
    matrix = matrix[np.diff(matrix.indptr) > 1]
    if not matrix.nnz:
        return False
    rows, starts = entry_rows(matrix), matrix.indptr[:-1]
    for log_base in np.log([math.e, 2, 10]):
        undone = np.expm1(np.minimum(matrix.data * log_base, 100))
        multiples = undone / np.minimum.reduceat(undone, starts)[rows]
        # Only small multiples are evidence: rounding error makes large ones whole or not by chance.
        telling = (multiples > 1.001) & (multiples < 30)
        fitting = telling & (np.abs(multiples - np.rint(multiples)) < 2e-3)
        n_telling, n_fitting = (np.bincount(rows[mask], minlength=len(starts)) for mask in (telling, fitting))
        fractional = np.bincount(rows[~_whole(matrix.data)], minlength=len(starts)) > 0
        judged = (n_telling > 1) & fractional
        if judged.any() and (n_fitting == n_telling)[judged].mean() > 0.25:
            return True
    return False


def _falls_with_detection(matrix: csr_matrix) -> bool:
    """In counts, cells or features with more non-zero values have larger ones too. Normalising reverses that."""
    matrix = matrix[np.diff(matrix.indptr) > 0]
    n_detected = np.diff(matrix.indptr)
    detected, typical = np.log(n_detected), np.add.reduceat(np.log(matrix.data), matrix.indptr[:-1]) / n_detected
    if len(detected) < 20 or detected.std() < 0.05 or typical.std() < 0.05:
        return False
    return bool(np.corrcoef(detected, typical)[0, 1] < -0.5)
