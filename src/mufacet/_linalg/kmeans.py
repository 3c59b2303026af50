"""k-means on a device."""

import torch
from torch import Tensor

from mufacet._runtime.devices import pick, row_blocks, sum_by, widened


def nearest_center(points: Tensor, centers: Tensor) -> Tensor:
    """Give the index of each point's nearest centre."""
    norms = centers.square().sum(1)
    blocks = row_blocks(len(points), len(centers), points.device)
    return torch.cat([torch.addmm(norms, points[rows], centers.T, alpha=-2).min(1).indices for rows in blocks])


def group_means(points: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Give each group's mean and size; an empty group's mean is zero."""
    sizes = torch.bincount(labels, minlength=k)
    return sum_by(labels, points, k) / sizes.clamp_min(1)[:, None], sizes


def kmeans_plusplus(points: Tensor, k: int, seed: int) -> Tensor:
    """Draw ``k`` of the points, each in proportion to its squared distance from those before (k-means++)."""
    draws = torch.rand(k, generator=torch.Generator().manual_seed(seed)).to(points.device)
    norms, doubled = points.square().sum(1), 2 * points
    chosen = [(draws[:1] * len(points)).long().clamp_max(len(points) - 1)]
    distance = torch.full_like(norms, torch.inf)
    for draw in draws[1:, None]:
        last = chosen[-1]
        distance = torch.minimum(distance, (norms + pick(norms, last) - doubled @ pick(points, last)).clamp_min(0))
        total = widened(distance).cumsum(0).to(distance)
        chosen.append(torch.searchsorted(total, draw * total[-1]).clamp_max(len(points) - 1))
    return points[torch.cat(chosen)]


def kmeans(points: Tensor, k: int, *, seed: int, n_iter: int = 20) -> tuple[Tensor, Tensor]:
    """Run Lloyd's algorithm from a k-means++ start, and give the centres and each point's label."""
    centers = kmeans_plusplus(points, k, seed)
    labels = nearest_center(points, centers)
    for _ in range(n_iter):
        means, sizes = group_means(points, labels, k)
        centers = torch.where(sizes[:, None] > 0, means, centers)
        previous, labels = labels, nearest_center(points, centers)
        if torch.equal(previous, labels):
            break
    return centers, labels
