"""Choosing the features that a model is trained on."""

import numpy as np

from .cells import Counts
from .sparse import column_sums, per_entry, row_sums

N_FEATURES = {"rna": 3_000, "atac": 50_000, "adt": 1_000, "other": 5_000}
MIN_CELLS = 3


def cells_per_feature(counts: Counts, weights: np.ndarray | None = None) -> np.ndarray:
    """Count the cells in which each feature was measured, or sum their weights."""
    kept = counts.measured
    per_panel = np.bincount(counts.panel[kept], None if weights is None else weights[kept], len(counts.panels))
    return per_panel @ counts.panels


def dispersion(counts: Counts) -> np.ndarray:
    """Give each feature's Pearson statistic per cell against counts that follow depth alone: 1 for Poisson noise."""
    matrix = counts.matrix
    depth = row_sums(matrix)
    totals = column_sums(matrix)
    rate = totals / np.maximum(cells_per_feature(counts, depth), 1e-30)
    squares = column_sums(matrix, matrix.data**2 / per_entry(matrix, depth))
    return (squares / np.maximum(rate, 1e-30) - totals) / np.maximum(cells_per_feature(counts), 1)


def select_features(counts: Counts, n_top: int | None = None) -> np.ndarray:
    """Give the sorted indices of the user's features or else the most open peaks and the most dispersed of others."""
    detected = np.bincount(counts.matrix.indices, minlength=counts.matrix.shape[1])
    if counts.preferred is not None and detected[counts.preferred].any():
        return np.flatnonzero(counts.preferred & (detected > 0))
    usable = np.flatnonzero(detected >= min(MIN_CELLS, max(detected.max(), 1)))
    n_top = n_top or N_FEATURES[counts.kind]
    if len(usable) <= n_top:
        return usable
    score = detected if counts.kind == "atac" else dispersion(counts)
    return np.sort(usable[np.argsort(-score[usable], kind="stable")[:n_top]])
