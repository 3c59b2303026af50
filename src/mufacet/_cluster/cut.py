"""Cutting an embedding into clusters."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mufacet._cluster.consensus import cluster_stability, consensus_votes
from mufacet._cluster.merging import Groups, balanced_affinity, modularity, type_affinity
from mufacet._cluster.mixture import discriminant_axes, fit_discriminant
from mufacet._fitted import Fitted
from mufacet._linalg.functional import floored_softmax, on_sphere
from mufacet._linalg.kmeans import kmeans, nearest_center
from mufacet._linalg.neighbors import neighbor_graph
from mufacet._runtime.devices import row_blocks

MAX_CELLS = 20_000
MAX_CLUSTERS = 500
MAX_CHOSEN_CLUSTERS = 50
N_NEIGHBORS = 15
N_RUNS = 9
N_SEEDS = 120
PIECES_PER_CLUSTER = 1.6
MIN_PIECES = 12
INSTABILITY_COST = 0.25
# A type with fewer cells than a cell has neighbours adds no modularity, so each cluster earns a little.
CLUSTER_REWARD = 0.003
UNSTABLE_CLUSTER_COST = 0.008
# Cuts of one featureless cloud agree less than this.
MIN_STABILITY = 0.5


def check_n_clusters(n_clusters: int | None, n_cells: int) -> None:
    """Refuse a number of clusters that cannot be met."""
    if n_clusters is None:
        return
    if isinstance(n_clusters, bool) or not isinstance(n_clusters, int | np.integer) or n_clusters < 1:
        raise ValueError(f"n_clusters={n_clusters!r} is not a positive whole number. Give one, or None to choose it.")
    if n_clusters > min(n_cells, MAX_CLUSTERS):
        bound = f"the {n_cells} cells that have counts" if n_clusters > n_cells else f"the limit of {MAX_CLUSTERS}"
        raise ValueError(f"n_clusters={n_clusters} is more than {bound}. Ask for fewer, or pass None to choose it.")


class ClusterRule(Fitted):
    """Assigns each point to a cluster from its own coordinates alone."""

    center: Tensor
    radius: Tensor
    sphere_center: Tensor
    axes: Tensor
    weights: Tensor
    biases: Tensor

    def __init__(self) -> None:
        super().__init__("center", "radius", "sphere_center", "axes", "weights", "biases")

    @property
    def n_clusters(self) -> int:
        """The number of clusters."""
        return len(self.biases)

    def fit_views(self, points: Tensor, seed: int) -> Tensor:
        """Learn the metric in which clusters are round, and give the points before and after it."""
        self.center = points.mean(0)
        self.radius = _radius(points - self.center)
        sphere = on_sphere((points - self.center) / self.radius)
        self.sphere_center = sphere.mean(0)
        sphere -= self.sphere_center
        _, groups = kmeans(sphere, min(40, len(points) // 30 + 1), seed=seed, n_iter=8)
        axes = discriminant_axes(sphere, groups)
        self.axes = axes / _radius(sphere @ axes)
        return torch.stack([sphere, on_sphere(sphere @ self.axes)], dim=1)

    def fit_clusters(self, view: Tensor, votes: Tensor) -> None:
        """Learn the boundaries from the runs' votes, with probabilities that are as sure as the votes are."""
        labels = votes.argmax(1)
        for cluster in range(votes.shape[1]):
            if not (labels == cluster).any():
                labels[votes[:, cluster].argmax()] = cluster
        weights, biases = fit_discriminant(view, labels, votes.shape[1])
        for cluster in range(len(biases)):
            # A cluster that wins no cell takes back the one that it fits best, so that the number asked for holds.
            scores = torch.addmm(biases, view, weights)
            shortfall = (scores.amax(1) - scores[:, cluster]).min()
            biases[cluster] += (shortfall > 0) * (shortfall + 1e-2)
        scores = torch.addmm(biases, view, weights)
        sharpness = min(
            (0.25, 0.35, 0.5, 0.7, 1.0), key=lambda s: float((floored_softmax(s * scores) - votes).square().sum())
        )
        sizes = torch.bincount(scores.argmax(1), minlength=len(biases))
        order = sizes.argsort(descending=True, stable=True)[: int((sizes > 0).sum())]
        self.weights, self.biases = sharpness * weights[:, order], sharpness * biases[order]

    def assign(self, points: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Give each point's cluster, and its probability."""
        labels, confidence = np.empty(len(points), np.int64), np.empty(len(points), np.float32)
        for rows in row_blocks(len(points), points.shape[1] + self.n_clusters, self.center.device):
            sphere = on_sphere((points[rows].to(self.center) - self.center) / self.radius) - self.sphere_center
            best = floored_softmax(torch.addmm(self.biases, on_sphere(sphere @ self.axes), self.weights)).max(1)
            labels[rows], confidence[rows] = best.indices.numpy(force=True), best.values.numpy(force=True)
        return labels, confidence


@dataclass(frozen=True)
class Cut:
    """Clusters, 0 the largest, with each cell's confidence, the evidence for their number and a rule for new cells."""

    labels: np.ndarray
    confidence: np.ndarray
    evidence: pd.DataFrame | None
    rule: ClusterRule


def cut(points: Tensor, n_clusters: int | None, seed: int) -> Cut:
    """Cluster the points, choosing the number of clusters by their stability if it is not given.

    Several runs each break the cells into small pieces and merge those along the neighbour graph; the runs then vote.
    """
    check_n_clusters(n_clusters, len(points))
    generator = torch.Generator().manual_seed(seed)
    rule = ClusterRule()
    views = rule.fit_views(points[torch.randperm(len(points), generator=generator)[:MAX_CELLS]].float(), seed)
    neighbors, _ = neighbor_graph(views[:, 1], max(1, min(N_NEIGHBORS, len(views) // 4)), seed)
    if n_clusters is None:
        n_pieces = min(MAX_CHOSEN_CLUSTERS, max(len(views) // 20, MIN_PIECES))
    else:
        n_pieces = max(int(PIECES_PER_CLUSTER * n_clusters), MIN_PIECES)
    seeds = torch.randint(2**31, (N_RUNS,), generator=generator).tolist()
    trees = [_grow_tree(views, neighbors, n_pieces, n_clusters or 1, run_seed) for run_seed in seeds]
    evidence = None
    if n_clusters is None:
        evidence = _evidence(trees)
        n_clusters = int(evidence["n_clusters"][evidence["score"].idxmax()])
    votes = consensus_votes([tree.level(n_clusters)[tree.pieces] for tree in trees])
    rule.fit_clusters(views[:, 1], torch.as_tensor(votes, dtype=torch.float32, device=points.device))
    labels, confidence = rule.assign(points)
    order = np.argsort(-np.bincount(labels, minlength=rule.n_clusters), kind="stable")
    rule.weights, rule.biases = rule.weights[:, order].contiguous(), rule.biases[order]
    return Cut(np.argsort(order)[labels], confidence, evidence, rule)


class _Tree(NamedTuple):
    """Each cell's piece, the graph's edges between pieces, and the pieces' labels at 1, 2, ... clusters."""

    pieces: np.ndarray
    edges: np.ndarray
    levels: list[np.ndarray]

    def level(self, n_clusters: int) -> np.ndarray:
        return self.levels[min(n_clusters, len(self.levels)) - 1]


def _grow_tree(views: Tensor, neighbors: Tensor, n_pieces: int, min_pieces: int, seed: int) -> _Tree:
    view = views[:, 1].contiguous()
    n_seeds = min(len(view), max(2 * n_pieces, min(N_SEEDS, len(view) // 8)))
    rows = torch.randperm(len(view), generator=torch.Generator().manual_seed(seed))[: 40 * n_seeds]
    seeds = _renumbered(nearest_center(view, kmeans(view[rows], n_seeds, seed=seed, n_iter=3)[0]))
    merges = Groups(views[:, 1:], neighbors, seeds).merges(balanced_affinity)
    pieces = torch.as_tensor(next(labels for labels in merges if labels.max() < n_pieces), device=view.device)[seeds]
    weights, biases = fit_discriminant(view, pieces, int(pieces.max()) + 1, 6)
    refined = _renumbered(torch.addmm(biases, view, weights).argmax(1))
    if int(refined.max()) + 1 >= min_pieces:
        pieces = refined
    groups = Groups(views, neighbors, pieces)
    return _Tree(pieces.numpy(force=True), groups.edges.copy(), list(groups.merges(type_affinity))[::-1])


def _evidence(trees: list[_Tree]) -> pd.DataFrame:
    """Score each number of clusters by how well its clusters part the graph, less how much the runs disagree."""
    atoms, sizes = np.unique(np.stack([tree.pieces for tree in trees]), axis=1, return_counts=True)
    rows = []
    for k in range(1, min(len(tree.levels) for tree in trees) + 1):
        by_cell, by_cluster = cluster_stability(
            [tree.level(k)[row] for tree, row in zip(trees, atoms, strict=True)], sizes
        )
        separation = np.mean([modularity(tree.edges, tree.level(k)) for tree in trees])
        n_unstable = k * (1 - by_cluster.mean())
        score = separation - INSTABILITY_COST * (1 - by_cell.mean())
        score += CLUSTER_REWARD * (k - 1) - UNSTABLE_CLUSTER_COST * n_unstable
        is_stable = min(by_cell.mean(), by_cluster.mean()) >= MIN_STABILITY
        rows.append((k, by_cell.mean(), by_cell.std(), n_unstable, separation, score if is_stable else min(score, 0)))
    return pd.DataFrame(rows, columns=["n_clusters", "stability", "stability_sd", "n_unstable", "modularity", "score"])


def _radius(centered: Tensor) -> Tensor:
    return centered.square().sum(1).mean().sqrt().clamp_min(1e-15)


def _renumbered(labels: Tensor) -> Tensor:
    return labels.unique(return_inverse=True)[1]
