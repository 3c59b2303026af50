"""Filling in the modalities that a cell lacks, from donors: cells that have them."""

import numpy as np
import torch
from torch import Tensor

from mufacet._linalg.neighbors import nearest_neighbors

N_DONORS = 4_096
N_NEIGHBORS = 10


def choose_donors(measured: np.ndarray, seed: int) -> np.ndarray:
    """Give the rows of at most ``N_DONORS`` cells for each combination of modalities in ``measured``."""
    order = np.random.default_rng(seed).permutation(len(measured))
    patterns = measured[order] @ 2.0 ** np.arange(measured.shape[1])
    return np.concatenate([order[patterns == pattern][:N_DONORS] for pattern in np.unique(patterns)])


def fill(
    points: Tensor, measured: np.ndarray, widths: list[int], donors: Tensor, donor_measured: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Give a cell that lacks a modality the mean of its nearest donors, found in the modalities that they share.

    Also gives, as cells by modalities, the last of those donors, or -1 where nothing was filled in.
    """
    points, lenders = points.clone(), torch.full(measured.shape, -1, device=points.device)
    owner = np.repeat(np.arange(len(widths)), widths)
    for pattern in np.unique(measured[measured.any(1) & ~measured.all(1)], axis=0):
        rows = np.flatnonzero((measured == pattern).all(1))
        own, known = points[rows], pattern.copy()
        # A modality filled in one round can bridge to another in the next.
        for target in np.tile(np.flatnonzero(~pattern), len(pattern) - 1):
            if known[target]:
                continue
            shared = _best_bridge(donor_measured, target, known)
            if shared.any():
                able = np.flatnonzero(donor_measured[:, target] & donor_measured[:, shared].all(1))
                nearest, _ = nearest_neighbors(own[:, shared[owner]], donors[able][:, shared[owner]], N_NEIGHBORS)
                own[:, owner == target] = donors[able][:, owner == target][nearest].mean(1)
                lenders[rows, target] = lenders.new_tensor(able)[nearest[:, -1]]
                known[target] = True
        points[rows] = own
    return points, lenders


def _best_bridge(donor_measured: np.ndarray, target: int, known: np.ndarray) -> np.ndarray:
    """Choose among the known modalities those that donors of ``target`` have too: many of them, in many donors."""
    overlaps, sizes = np.unique(donor_measured[donor_measured[:, target]] & known, axis=0, return_counts=True)
    return overlaps[np.argmax(overlaps.sum(1) * np.log1p(sizes))]
