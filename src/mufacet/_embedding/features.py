"""Choosing the features that a model is trained on."""

from typing import NamedTuple

import numpy as np
import torch

from mufacet._data.chunk import Counts
from mufacet._linalg.sparse import SparseMatrix
from mufacet._runtime.devices import HOST

N_FEATURES = {"rna": 3_000, "atac": 50_000, "adt": 1_000, "other": 5_000}
MIN_CELLS = 3
# No gene counts for more than this share of a cell, or haemoglobin would set the depth that scales all the others.
MAX_GENE_SHARE = 0.05
# With few genes, large shares are ordinary: the cap is at least this many times an even share.
MIN_CAP_TO_EVEN_SHARE = 25
# In a shallow cell, a count this small may be any share by chance.
MIN_CAP = 10


def max_share(counts: Counts) -> float:
    """Give the largest share of a cell's depth that one feature may have."""
    if counts.kind != "rna" or counts.normalized:
        return 1.0
    return min(1.0, max(MAX_GENE_SHARE, MIN_CAP_TO_EVEN_SHARE / counts.matrix.shape[1]))


def usable_counts(counts: Counts, share: float, device: torch.device = HOST) -> SparseMatrix:
    """Give the counts without the excluded features, each capped at a ``share`` of what remains of its cell."""
    matrix = counts.on(device)
    if len(counts.excluded):
        matrix = matrix.where(matrix.of_columns(~np.isin(np.arange(matrix.shape[1]), counts.excluded)))
    if share == 1:
        return matrix
    depth = total = matrix.row_sums()
    # Each round gives a lower depth, for which only the few large counts need be looked at.
    large = matrix.where(matrix.values > MIN_CAP)
    for _ in range(3):
        cap = np.maximum(share * depth, MIN_CAP).astype(np.float32)
        depth = total - large.with_values((large.values - large.of_rows(cap)).clip(0)).row_sums()
    return matrix if (depth == total).all() else matrix.with_values(matrix.values.clip(None, matrix.of_rows(cap)))


def cells_per_feature(counts: Counts, weights: np.ndarray | None = None) -> np.ndarray:
    """Count the cells in which each feature was measured, or sum their weights."""
    kept = counts.measured
    per_panel = np.bincount(counts.panel[kept], None if weights is None else weights[kept], len(counts.panels))
    return per_panel @ counts.panels


class Tally(NamedTuple):
    """Each cell's total of :func:`usable_counts`, and four sums over the cells for each feature.

    ``squares`` sums each count's square over its cell's total. ``logs`` sums ``log(1 + count)``, for antibodies only.
    """

    depths: np.ndarray
    detected: np.ndarray
    totals: np.ndarray
    squares: np.ndarray
    logs: np.ndarray


def tally(counts: Counts, share: float, device: torch.device = HOST) -> Tally:
    """Gather in one pass all that selecting and normalising features need."""

    def of_block(block: Counts) -> tuple[np.ndarray, np.ndarray]:
        matrix, sums = usable_counts(block, share, device), np.zeros((4, block.matrix.shape[1]))
        depths = matrix.row_sums()
        sums[0], sums[1] = matrix.column_lengths(), matrix.column_sums()
        if counts.kind != "atac":
            sums[2] = matrix.with_values(matrix.values**2 / matrix.of_rows(depths)).column_sums()
        if counts.kind == "adt":
            sums[3] = matrix.log1p().column_sums()
        return depths, sums

    depths, total = [], np.zeros((4, counts.matrix.shape[1]))
    for own, sums in counts.map_blocks(of_block, device):
        depths.append(own)
        total += sums
    return Tally(np.concatenate(depths), *total)


def dispersion(counts: Counts, sums: Tally) -> np.ndarray:
    """Give each feature's Pearson statistic per cell against counts that follow depth alone: 1 for Poisson noise."""
    rate = sums.totals / np.maximum(cells_per_feature(counts, sums.depths), 1e-30)
    return (sums.squares / np.maximum(rate, 1e-30) - sums.totals) / np.maximum(cells_per_feature(counts), 1)


def select_features(counts: Counts, sums: Tally, n_top: int | None = None) -> np.ndarray:
    """Give the sorted indices of the user's features or else the most open peaks and the most dispersed of others."""
    detected = sums.detected
    if counts.preferred is not None and detected[counts.preferred].any():
        return np.flatnonzero(counts.preferred & (detected > 0))
    usable = np.flatnonzero(detected >= min(MIN_CELLS, max(detected.max(), 1)))
    n_top = n_top or N_FEATURES[counts.kind]
    if len(usable) <= n_top:
        return usable
    score = detected if counts.kind == "atac" else dispersion(counts, sums)
    return np.sort(usable[np.argsort(-score[usable], kind="stable")[:n_top]])
