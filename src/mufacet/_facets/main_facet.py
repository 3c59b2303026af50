"""The main facet: the tree of clusters of the cells, once the other facets are taken out."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.special import entr

from mufacet._cluster.clustering import N_TREES, Clustering
from mufacet._embedding.alignment import Alignment
from mufacet._facets.mixture import RIDGE
from mufacet._facets.sample import combined, level_means, n_levels
from mufacet._linalg.kmeans import group_means


def without(points: Tensor, facets: list[Tensor], seed: int) -> Tensor:
    """Take facets out of the embedding as if they were batches, so each may be as large as it is in each type."""
    if not facets:
        return points
    for labels in facets:
        points = points - level_means(points, labels)
    known, one_block = torch.ones_like(points), torch.ones(points.shape[1], 1)
    return Alignment().fit_transform(points, known, one_block, torch.stack(facets, 1), seed)


def tree_clusters(points: Tensor, seed: int, at_least: int = 1, n_trees: int = N_TREES) -> Tensor:
    """Give the tree's real clusters, or if those are too few, more."""
    clustering = Clustering().fit(points, min(at_least, len(points)), seed, n_trees)
    tree, leaves = clustering.tree, clustering.assign(points)[0]
    return combined(torch.as_tensor(tree.cut(max(tree.n_real, at_least))[leaves]))


def merged(points: Tensor, labels: Tensor, k: int, others: Tensor) -> Tensor:
    """Join clusters until ``k`` are left, each time at the least cost to the likelihood of one shared covariance.

    The top of the tree would rather halve a large lineage than keep a small, distant one apart (Fraley 1998).
    Two clusters count as closer as far as ``others``, the codes of the other facets, tell them apart: they may be one
    type that responds strongly.
    """
    while (n_clusters := n_levels(labels)) > k:
        means, sizes = group_means(points, labels, n_clusters)
        covariance = (points - means[labels]).T.cov().view(points.shape[1], -1) + RIDGE * torch.eye(points.shape[1])
        means = means @ torch.linalg.cholesky(torch.linalg.inv(covariance))
        first, second = torch.triu_indices(n_clusters, n_clusters, 1)
        a, b = sizes[first] / len(points), sizes[second] / len(points)
        spread = a * b / (a + b) * (means[first] - means[second]).square().sum(1)
        table = group_means(one_hot(others).float(), labels, n_clusters)[0] * sizes[:, None] / len(points)
        entropy, left = _split_entropy(a, b), _split_entropy(table[first], table[second]).sum(1)
        pair = (left / entropy.clamp_min(1e-12) * spread.log1p() / 2 - entropy).argmin()
        labels = combined(torch.where(labels == second[pair], first[pair], labels))
    return labels


def _split_entropy(a: Tensor, b: Tensor) -> Tensor:
    """Give the information, for each cell of the study, in telling apart two groups with these shares of the cells."""
    return entr(a) + entr(b) - entr(a + b)
