"""Clustering an embedding: the tree, and the rule that places any cell in it."""

from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mufacet._cluster import constants
from mufacet._cluster.agglomeration import agglomerate
from mufacet._cluster.mixture import CLOSED, discriminant_axes, fit_discriminant
from mufacet._cluster.tree import Tree, by_size
from mufacet._fitted import Fitted
from mufacet._linalg.functional import floored_softmax
from mufacet._linalg.kmeans import kmeans
from mufacet._linalg.neighbors import nearest_neighbors, neighbor_graph
from mufacet._runtime.devices import map_on, row_blocks
from mufacet._runtime.log import logger

# Limits of time and memory. Of more cells, the tree is grown on a sample and on those that lie furthest from it.
MAX_CELLS = 25_000
MAX_CLUSTERS = 1_000
# Even a small study can be cut at a few dozen clusters.
MIN_LEAVES = 64
# Effort: the steps of k-means and EM, and the trees of which the median one is kept, since one is swayed by chance.
N_STEPS = 4
N_TREES = 3

_TREE = tuple(field.name for field in fields(Tree))


def check_n_clusters(n_clusters: int | None, n_cells: int) -> None:
    """Refuse a number of clusters that cannot be met."""
    if n_clusters is None:
        return
    if isinstance(n_clusters, bool) or not isinstance(n_clusters, int | np.integer) or n_clusters < 1:
        raise ValueError(f"n_clusters={n_clusters!r} is not a positive whole number. Give one, or None to choose it.")
    if n_clusters > min(n_cells, MAX_CLUSTERS):
        bound = f"the {n_cells} cells that have counts" if n_clusters > n_cells else f"the limit of {MAX_CLUSTERS:,}"
        raise ValueError(f"n_clusters={n_clusters} is more than {bound}. Ask for fewer, or pass None to choose it.")


class Clustering(Fitted):
    """A tree of clusters, in which each cell is placed by its own coordinates alone.

    One linear discriminant chooses a cell's branch, a cluster of the real level, and another its leaf in that branch.
    ``branch_of`` and ``cluster_of`` give each leaf's branch and its cluster at the level that was asked for.
    """

    center: Tensor
    radius: Tensor
    softness: Tensor
    sphere_center: Tensor
    axes: Tensor
    weights: Tensor
    biases: Tensor
    leaf_weights: Tensor
    leaf_biases: Tensor
    branch_of: Tensor
    cluster_of: Tensor

    def __init__(self) -> None:
        super().__init__(*Clustering.__annotations__, *_TREE)

    @property
    def n_clusters(self) -> int:
        """The number of clusters."""
        return int(self.cluster_of.max()) + 1

    @property
    def has_tree(self) -> bool:
        """Whether there is a tree, which models saved by mufacet 0.1 lack."""
        return len(self.get_buffer("parents")) > 0

    @property
    def tree(self) -> Tree:
        """The tree."""
        return Tree(*(self.get_buffer(name).numpy(force=True) for name in _TREE))

    def fit(self, points: Tensor, n_clusters: int | None = None, seed: int = 0, n_trees: int = N_TREES) -> Self:
        """Grow the tree of cells (by dimensions), and cut it at ``n_clusters`` or else below its real splits."""
        check_n_clusters(n_clusters, len(points))
        sample = points[_representatives(points, seed)].float()
        view = self._fit_view(sample, seed)
        tree, leaves = _grow(view, sample, n_clusters or 1, seed, n_trees)
        for name in _TREE:
            setattr(self, name, self._stored(getattr(tree, name)))
        self.branch_of = self.cluster_of = self._stored(tree.cut(tree.n_real))
        self._fit_rule(view, self._stored(leaves))
        self.renumber(self.assign(points)[0])
        self.kinds = self._stored(self.tree.with_outliers().kinds)
        if n_clusters is None:
            n_clusters = self.tree.n_real
        elif n_clusters > self.tree.n_leaves:
            logger.warning("Only %d clusters could be made of cells so alike, not %d.", self.tree.n_leaves, n_clusters)
        self.cluster_of = self._stored(self.tree.cut(n_clusters))
        return self

    def refit(self, points: Tensor, leaves: np.ndarray, seed: int) -> None:
        """Keep the tree, and learn to find these cells' leaves from other coordinates."""
        self._fit_rule(self._fit_view(points, seed), self._stored(leaves))

    def renumber(self, leaves: np.ndarray) -> None:
        """Take the leaves' sizes from these cells, close those that are empty, and put the largest cluster first."""
        sizes, cluster_of = np.bincount(leaves, minlength=len(self.branch_of)), self.cluster_of.numpy(force=True)
        self.sizes = self._stored(sizes)
        self.cluster_of = self._stored(by_size(cluster_of, sizes))
        self.leaf_biases = self.leaf_biases.masked_fill(self.sizes == 0, CLOSED)
        is_empty = np.bincount(self.branch_of.numpy(force=True), sizes) == 0
        self.biases = self.biases.masked_fill(self._stored(is_empty).bool(), CLOSED)

    def assign(self, points: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Give each cell's leaf, its cluster, and the probability of that cluster."""
        leaves, confidence = np.empty(len(points), np.int64), np.empty(len(points), np.float32)
        overlap = self.weights.new_zeros(self.n_clusters, len(self.biases))
        overlap[self.cluster_of, self.branch_of] = 1
        is_divided = bool(overlap.sum(0).max() > 1)
        for rows, view, scores in self._leaf_scores(points):
            branches = floored_softmax(torch.addmm(self.biases, view, self.weights))
            leaf = scores.masked_fill_(self.branch_of != branches.argmax(1, keepdim=True), -torch.inf).argmax(1)
            cluster = self.cluster_of[leaf]
            probability = (branches * overlap[cluster]).sum(1)
            if is_divided:
                probability *= (floored_softmax(scores) * (self.cluster_of == cluster[:, None])).sum(1)
            leaves[rows], confidence[rows] = leaf.numpy(force=True), probability.clamp(max=1).numpy(force=True)
        return leaves, self.cluster_of.numpy(force=True)[leaves], confidence

    def leaves_within(self, points: Tensor, clusters: np.ndarray) -> np.ndarray:
        """Give each cell's leaf in a cluster that has been chosen for it."""
        leaves = np.empty(len(points), np.int64)
        for rows, _, scores in self._leaf_scores(points):
            elsewhere = self.cluster_of != self._stored(clusters[rows])[:, None]
            leaves[rows] = scores.masked_fill_(elsewhere, -torch.inf).argmax(1).numpy(force=True)
        return leaves

    def _leaf_scores(self, points: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for rows in row_blocks(len(points), 4 * (points.shape[1] + len(self.branch_of)), self.center.device):
            view = self._view(points[rows].to(self.center))
            yield rows, view, torch.addmm(self.leaf_biases, view, self.leaf_weights)

    def _fit_rule(self, view: Tensor, leaves: Tensor) -> None:
        # A discriminant of whole branches has smoother boundaries than one of their small leaves.
        self.weights, self.biases = fit_discriminant(view, self.branch_of[leaves], int(self.branch_of.max()) + 1)
        self.leaf_weights, self.leaf_biases = fit_discriminant(view, leaves, len(self.branch_of))

    def _fit_view(self, points: Tensor, seed: int) -> Tensor:
        """Learn the metric in which types are round, and give the cells in it."""
        self.center, self.softness = points.mean(0), points.new_ones(())
        self.radius = _radius(points - self.center)
        sphere = self._on_sphere((points - self.center) / self.radius)
        self.sphere_center = sphere.mean(0)
        sphere -= self.sphere_center
        groups = kmeans(sphere, min(constants.N_GROUPS, len(points) // 30 + 1), seed=seed, n_iter=2 * N_STEPS)[1]
        axes = discriminant_axes(sphere, groups)
        self.axes = axes / _radius(sphere @ axes)
        return self._view(points)

    def _view(self, points: Tensor) -> Tensor:
        return self._on_sphere((self._on_sphere((points - self.center) / self.radius) - self.sphere_center) @ self.axes)

    def _on_sphere(self, points: Tensor) -> Tensor:
        """Draw in the cells that are far from the centre, as deep ones are, and leave the shape of those near it."""
        return points / (points.square().sum(1, keepdim=True) + self.softness).sqrt()

    def _stored(self, array: np.ndarray) -> Tensor:
        dtype = torch.float32 if array.dtype.kind == "f" else torch.long
        return torch.as_tensor(array, dtype=dtype, device=self.center.device)


def _representatives(points: Tensor, seed: int) -> Tensor | slice:
    """Choose a random sample together with the cells that are furthest from it, among which any rare type is."""
    if len(points) <= MAX_CELLS:
        return slice(None)
    rows = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed)).to(points.device)
    n_far = MAX_CELLS // 10
    sample, others = rows[: MAX_CELLS - n_far], rows[MAX_CELLS - n_far :]
    centers = kmeans(points[sample], MIN_LEAVES, seed=seed, n_iter=N_STEPS)[0]
    return torch.cat([sample, others[nearest_neighbors(points, centers, 1)[1][others, 0].topk(n_far).indices]])


def _grow(view: Tensor, plain: Tensor, n_clusters: int, seed: int, n_trees: int) -> tuple[Tree, np.ndarray]:
    """Grow a few trees, and give the one with the median number of real clusters, with each cell's leaf."""
    neighbors = neighbor_graph(view, max(1, min(constants.N_NEIGHBORS, len(view) // 4)), seed)[0].numpy(force=True)
    n_leaves = max(int(constants.LEAVES_PER_ROOT * len(view) ** 0.5), MIN_LEAVES, 2 * n_clusters)
    rng = np.random.default_rng(seed)
    grown: list[tuple[Tree, np.ndarray]] = []
    while len(grown) < n_trees:
        seeds = [int(rng.integers(2**31)) for _ in range(n_trees)]
        for leaves in map_on(view.device, partial(_leaves, view, min(n_leaves, len(view))), seeds):
            tree, order = agglomerate(view.numpy(force=True), plain.numpy(force=True), leaves, neighbors)
            grown.append((tree, np.argsort(order)[leaves]))
            # With few leaves to a cluster, some leaves would hold several types.
            if 3 * tree.n_real > n_leaves:
                n_leaves, grown = 2 * n_leaves, []
                break
    return sorted(grown, key=lambda pair: pair[0].n_real)[len(grown) // 2]


def _leaves(view: Tensor, n_leaves: int, seed: int) -> np.ndarray:
    """Break the cells into small pieces, by k-means and then as a Gaussian mixture."""
    pieces = kmeans(view, n_leaves, seed=seed, n_iter=N_STEPS)[1]
    weights, biases = fit_discriminant(view, pieces, n_leaves, N_STEPS - 1)
    return torch.addmm(biases, view, weights).argmax(1).unique(return_inverse=True)[1].numpy(force=True)


def _radius(centered: Tensor) -> Tensor:
    return centered.square().sum(1).mean().sqrt().clamp_min(1e-15)
