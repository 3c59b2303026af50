"""Two-way splits of the cells, found by projection pursuit.

Whatever moves all kinds of cell, however unevenly, leaves a direction in which they fall into two humps. Such
directions are the fixed points of EM for two Gaussians with one covariance, and a plain effect draws in many starts.
``sides`` is always starts by cells, from -1 to 1.

References
----------
Hyvarinen (1999), Fast and robust fixed-point algorithms for independent component analysis.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._facets.sample import FEW_CELLS, N_ITER
from mufacet._linalg.kmeans import kmeans

# The share of the cells below which a side is left to the tree of clusters.
MIN_SHARE = 0.04
N_NEIGHBORS = 8
TAIL = 1.5
N_CARRIED = 4
# The starts are many, so they take their first steps on this many cells.
FIRST_CELLS = 1500
# Splits that place these shares of the cells alike are one: on the way, and once they have settled.
SIMILAR, SAME = 0.95, 0.99
# A split that fewer starts reach is an accident of the start.
MIN_STARTS = 3


def whitening(points: Tensor) -> Tensor:
    """Give the matrix that turns centred points into uncorrelated ones of unit variance, widest axis first."""
    variances, axes = torch.linalg.eigh((points.T @ points / len(points)).double())
    return (axes / (variances + 1e-3 * variances.mean() + 1e-12).sqrt()).flip(1).float()


class Discriminant:
    """Tells two sides apart by a direction for all cells, and by one of its own in each large batch."""

    def __init__(self, points: Tensor, batches: Tensor) -> None:
        centered = points - points.mean(0)
        self.whitening = whitening(centered)
        self.white = centered @ self.whitening
        self.batches: list[tuple[Tensor, Tensor]] = []
        sizes = batches.bincount()
        # A direction learned from fewer cells than this is mostly noise.
        for batch in torch.nonzero((sizes >= FEW_CELLS / 2 * points.shape[1]) & (sizes < len(points))):
            rows = torch.nonzero(batches == batch)[:, 0]
            own = points[rows] - points[rows].mean(0)
            self.batches.append((rows, own @ whitening(own)))

    def log_odds(self, sides: Tensor, weights: Tensor) -> Tensor:
        """Take a step of EM that learns from the cells with ``weights`` of 1, and give half the log-odds."""
        odds = _em_step(self.white, sides, weights)
        for rows, white in self.batches:
            odds[:, rows] = (odds[:, rows] + _em_step(white, sides[:, rows], weights[:, rows])) / 2
        return odds


def _em_step(white: Tensor, sides: Tensor, weights: Tensor) -> Tensor:
    """In whitened space the covariance within sides is the identity less one direction, so nothing is inverted."""
    weights = weights / weights.sum(1, keepdim=True).clamp_min(1)
    weighted = sides * weights
    balance = weighted.sum(1, keepdim=True).clamp(MIN_SHARE - 1, 1 - MIN_SHARE)
    moments, variance = weighted @ white - balance * (weights @ white), 1 - balance.square()
    explained = (moments.square().sum(1, keepdim=True) / variance).clamp_max(0.98)
    gain = 1 / (variance * (1 - explained))
    return torch.addmm(balance.atanh() + balance * explained * gain, moments * gain, white.T)


def propose_splits(points: Tensor, batches: Tensor, n_starts: int, seed: int) -> Tensor:
    """Give the distinct splits that the starts settle on, as splits by cells of 0 and 1; cells are in random order."""
    model = Discriminant(points, batches)
    starts = [_pursue(points, n_starts, seed)]
    for rows, _ in model.batches:
        # What is plain in one donor, and hidden among all, is carried to the others along its shift.
        own = _pursue(points[rows], n_starts // 2, seed)[:N_CARRIED]
        shifts = (own - own.mean(1, keepdim=True)) @ points[rows]
        starts.append((normalize(shifts @ model.whitening) @ model.white.T).tanh().index_copy_(1, rows, own))
    sides = torch.cat(starts)
    for _ in range(N_ITER):
        sides = model.log_odds(sides, torch.ones(1, len(points))).tanh_()
    splits = (_group(sides, SAME, 1) @ sides > 0).long()
    return splits[(splits.float().mean(1) - 0.5).abs() < 0.5 - MIN_SHARE]


def _pursue(points: Tensor, n_starts: int, seed: int) -> Tensor:
    """Give the soft sides that several starts lead to, those with the most starts first."""
    centers, _ = kmeans(points, min(n_starts, len(points) // 2), seed=seed, n_iter=N_ITER)
    nearest = torch.cdist(centers, centers).argsort(dim=1, stable=True)[:, 1 : N_NEIGHBORS + 1]
    ends = torch.stack([torch.arange(len(centers))[:, None].expand_as(nearest), nearest], -1).flatten(0, 1)
    first, second = ends.sort(1).values.unique(dim=0).T
    offsets = centers[first] - centers[second]

    points = points - points[:FIRST_CELLS].mean(0)
    to_white = whitening(points[:FIRST_CELLS])
    white = points[:FIRST_CELLS] @ to_white
    # A strong shift is an offset between neighbouring clusters. A weak one stands out only after whitening.
    strong, weak = offsets @ (points[:FIRST_CELLS].T @ white), offsets @ to_white
    directions = 2 * normalize(torch.cat([strong, -strong, strong, weak, torch.eye(points.shape[1])]))
    # One level of many lies in a tail, so the offsets are also cut off centre.
    thresholds = -TAIL * (torch.arange(len(directions)) < 2 * len(strong))[:, None]
    for _ in range(N_ITER):
        # Soft sides of a fixed width reach farther than EM does, which soon commits to a few outliers.
        # The sigmoid is the quicker tanh, less a constant that centred points do not feel.
        upper = torch.addmm(thresholds, directions, white.T, beta=2, alpha=2).sigmoid_()
        directions = 2 * normalize(upper @ white)
    groups = normalize(_group(upper - 0.5, SIMILAR, MIN_STARTS), 1)
    return torch.addmm(groups @ thresholds, groups @ directions @ to_white.T, points.T).tanh_()


def _group(sides: Tensor, same: float, min_size: int) -> Tensor:
    """Group like splits round those that most others resemble; groups by starts, -1 for a member that is mirrored."""
    signs = sides.sign().numpy()
    agreement, least = signs @ signs.T, (2 * same - 1) * signs.shape[1]
    alike = (agreement > least).astype(np.int8) - (agreement < -least)
    groups, free = [], np.ones(len(alike), dtype=bool)
    for start in np.argsort(-np.count_nonzero(alike, axis=1), kind="stable"):
        if free[start] and np.count_nonzero(members := alike[start] * free) >= min_size:
            groups.append(members)
            free &= members == 0
    return torch.as_tensor(np.array(groups, np.float32).reshape(len(groups), len(alike)))
