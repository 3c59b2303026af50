"""The sample that a model is fitted to, in which rare types are not left to chance."""

import numpy as np
import pandas as pd
import torch
from scipy.special import xlogy
from torch import Tensor
from torch.nn.functional import one_hot

from mufacet._data.chunk import Chunk, Counts
from mufacet._data.dataset import Dataset
from mufacet._embedding.pca import PCA
from mufacet._linalg.kmeans import kmeans
from mufacet._runtime.devices import HOST

# The share of the sample that is chosen for being unusual, and the candidates that are read for each such place.
UNUSUAL_SHARE = 0.1
CANDIDATES_PER_PLACE = 3
# Each group of candidates can count on this many places, which is enough cells for a cluster.
PLACES_PER_GROUP = 50
# The common types are described by at most this many profiles, from this share of the sample.
N_PROFILES = 32
PROFILE_SHARE = 0.2


def fit_sample(dataset: Dataset, size: int, seed: int, device: torch.device = HOST) -> Chunk:
    """Read at most ``size`` cells, in order. Of more, most are random, and the rest those least like the common types.

    That takes one pass over all cells, a chunk at a time.
    """
    n_unusual = int(UNUSUAL_SHARE * size)
    if dataset.n_cells <= size or n_unusual < N_PROFILES:
        return dataset.sample(size, seed, device)
    dataset.require_room(size, device)
    probe = dataset.sample(int(PROFILE_SHARE * size), seed)
    misfit = _misfit(dataset, {name: _profiles(part, seed, device) for name, part in _measured(probe)}, size // 2)
    drawn = dataset.sample_rows(size - n_unusual, seed)
    misfit[drawn] = -np.inf
    worst = np.argsort(-misfit, kind="stable")[: min(CANDIDATES_PER_PLACE * n_unusual, dataset.n_cells - len(drawn))]
    # The very worst get half of the places. For the rest, groups take turns, so that a numerous kind cannot take all.
    turn = np.where(np.arange(len(worst)) < n_unusual // 2, -1, len(worst))
    for _, counts in _measured(dataset.read(worst)):
        groups = _groups(counts, n_unusual // PLACES_PER_GROUP, seed, device).numpy(force=True)
        turn[counts.measured] = np.minimum(turn[counts.measured], pd.Series(groups).groupby(groups).cumcount())
    return dataset.read(np.union1d(drawn, worst[np.argsort(turn, kind="stable")[:n_unusual]]))


def _measured(cells: Chunk) -> list[tuple[str, Counts]]:
    return [(name, counts) for name, counts in cells.counts.items() if counts.measured.sum() >= N_PROFILES]


def _groups(counts: Counts, n_groups: int, seed: int, device: torch.device) -> Tensor:
    """Group the cells that have a modality by k-means on its components."""
    pca = PCA().to(device)
    points = (pca.fit_transform(counts, seed) * pca.variances.sqrt())[counts.measured]
    return kmeans(points, int(np.clip(n_groups, 1, N_PROFILES)), seed=seed, n_iter=5)[1]


def _profiles(counts: Counts, seed: int, device: torch.device) -> Tensor:
    """Give the log shares of all features, selected or not, in each common group of cells: features by groups."""
    members = one_hot(_groups(counts, counts.measured.sum() // 20, seed, device)).float()
    members = members[:, members.mean(0) >= 0.25 / members.shape[1]]
    totals = counts.take(np.flatnonzero(counts.measured)).on(device).T @ members
    # A prior of one average cell, and of half a count, keeps a feature that the group happens to lack possible.
    totals += totals.sum(1, keepdim=True) / len(members) + 0.5 * float(counts.matrix.data.min())
    return (totals / totals.sum(0)).log()


def _misfit(dataset: Dataset, profiles: dict[str, Tensor], chunk_size: int) -> np.ndarray:
    """Score each cell by its multinomial deviance from the best profile, in the modality where it is most unusual."""
    # The deviance, the total count, and a code for the profile and the panel.
    found = {name: np.zeros((3, dataset.n_cells), np.float32) for name in profiles}
    for cells in dataset.chunks(chunk_size):
        for name, profile in profiles.items():
            counts = cells.counts[name]
            fit, best = (part.numpy(force=True) for part in (counts.on(profile.device) @ profile).max(1))
            matrix = counts.on(HOST)
            total = matrix.row_sums()
            own = matrix.with_values(matrix.values * np.log(matrix.values)).row_sums() - xlogy(total, total)
            found[name][:, cells.index] = own - fit, total, best + N_PROFILES * counts.panel
    misfit = np.zeros(dataset.n_cells)
    for deviance, total, kind in found.values():
        rows = total > 0
        misfit[rows] = np.maximum(misfit[rows], _standardized(deviance[rows], total[rows], kind[rows]))
    return misfit


def _standardized(deviance: np.ndarray, total: np.ndarray, kind: np.ndarray) -> np.ndarray:
    """Compare each deviance with those of cells of the same depth and kind, in units of their usual spread."""
    depth = np.log(total, dtype=float) - np.log(total).mean()
    terms, excess = np.vander(depth, 3), np.log(np.maximum(deviance, 1e-6), dtype=float)
    excess = pd.Series(excess - terms @ np.linalg.lstsq(terms, excess)[0])
    excess -= excess.groupby(kind).transform("median")
    tenth = 10 * depth.argsort(kind="stable").argsort() // len(depth)
    return (excess / (excess.abs().groupby(tenth).transform("median") + 1e-6)).to_numpy()
