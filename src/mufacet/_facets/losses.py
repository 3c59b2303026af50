"""The losses of scMCs' multiple-clusterings module (Ren et al. 2023, equations 19-25)."""

from itertools import combinations

import torch
from torch import Tensor


def reconstruction_loss(points: Tensor, decoded: Tensor) -> Tensor:
    """Equation 19, over the total variance, so that it does not depend on the embedding's size or scale."""
    return (points - decoded).square().sum() / (points - points.mean(0)).square().sum().clamp_min(1e-12)


def alignment(first: Tensor, second: Tensor) -> Tensor:
    """Equation 20 as normalised linear HSIC across cells (CKA), with no cells-by-cells matrix."""
    first, second = first - first.mean(0), second - second.mean(0)
    scale = torch.linalg.matrix_norm(first.T @ first) * torch.linalg.matrix_norm(second.T @ second)
    return (first.T @ second).square().sum() / scale.clamp_min(1e-12)


def redundancy_loss(heads: list[Tensor]) -> Tensor:
    """Equation 21: the dependence summed over pairs of heads; zero for one head."""
    return sum((alignment(*pair) for pair in combinations(heads, 2)), heads[0].new_zeros(()))


def soft_assignment(head: Tensor, centers: Tensor) -> Tensor:
    """Equation 22: Student-t probabilities of each cell's cluster."""
    squared = head.square().sum(1, keepdim=True) - 2 * head @ centers.T + centers.square().sum(1)
    kernel = 1 / (1 + squared.clamp_min(0))
    return kernel / kernel.sum(1, keepdim=True)


def target_distribution(assignment: Tensor) -> Tensor:
    """Equation 23: the assignment sharpened, with each cluster's weight evened out."""
    weights = assignment.square() / assignment.sum(0)
    return weights / weights.sum(1, keepdim=True)


def clustering_loss(assignment: Tensor) -> Tensor:
    """Equation 24 for one head, averaged over cells, with the target held fixed."""
    target = target_distribution(assignment.detach())
    return (assignment * (assignment.log() - target.log())).sum(1).mean()
