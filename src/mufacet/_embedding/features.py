"""Choosing the features that a model is trained on."""

import numpy as np
import torch

from mufacet._data.chunk import Counts
from mufacet._runtime.devices import HOST

N_FEATURES = {"rna": 3_000, "atac": 50_000, "adt": 1_000, "other": 5_000}
MIN_CELLS = 3


def cells_per_feature(counts: Counts, weights: np.ndarray | None = None) -> np.ndarray:
    """Count the cells in which each feature was measured, or sum their weights."""
    kept = counts.measured
    per_panel = np.bincount(counts.panel[kept], None if weights is None else weights[kept], len(counts.panels))
    return per_panel @ counts.panels


def dispersion(counts: Counts, device: torch.device = HOST) -> np.ndarray:
    """Give each feature's Pearson statistic per cell against counts that follow depth alone: 1 for Poisson noise."""
    matrix = counts.on(device)
    depth, totals = matrix.row_sums(), matrix.column_sums()
    rate = totals / np.maximum(cells_per_feature(counts, depth), 1e-30)
    squares = matrix.with_values(matrix.values**2 / matrix.of_rows(depth)).column_sums()
    return (squares / np.maximum(rate, 1e-30) - totals) / np.maximum(cells_per_feature(counts), 1)


def select_features(counts: Counts, n_top: int | None = None, device: torch.device = HOST) -> np.ndarray:
    """Give the sorted indices of the user's features or else the most open peaks and the most dispersed of others."""
    detected = counts.on(device).column_lengths()
    if counts.preferred is not None and detected[counts.preferred].any():
        return np.flatnonzero(counts.preferred & (detected > 0))
    usable = np.flatnonzero(detected >= min(MIN_CELLS, max(detected.max(), 1)))
    n_top = n_top or N_FEATURES[counts.kind]
    if len(usable) <= n_top:
        return usable
    score = detected if counts.kind == "atac" else dispersion(counts, device)
    return np.sort(usable[np.argsort(-score[usable], kind="stable")[:n_top]])
