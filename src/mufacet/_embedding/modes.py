"""The modes of a cloud of cells: its dense places, one for each type or state however many cells it has."""

from typing import NamedTuple

import torch
from torch import Tensor

from mufacet._linalg.functional import floored_softmax
from mufacet._linalg.kmeans import group_means, kmeans

CELLS_PER_CENTER = 20
MIN_CENTERS = 4
N_SOFT_STEPS = 8
# A few dozen centres gain nothing from more cells than this.
MAX_CELLS = 6_000
# Centres closer than this squared distance, in units of the noise, are one mode.
SAME_MODE = 0.25
# A mode has a modality if this share of its cells have it.
MIN_MEASURED = 0.2


class Modes(NamedTuple):
    """``centers`` (modes by dimensions), their numbers of cells, and ``known`` (as ``centers``): 1 where measured."""

    centers: Tensor
    sizes: Tensor
    known: Tensor


def closeness(points: Tensor, known: Tensor, centers: Tensor) -> Tensor:
    """Give minus the squared distances (cells by centres) over the ``known`` columns, up to a constant by cell."""
    return torch.addmm(known @ centers.square().T, points * known, centers.T, beta=-1, alpha=2)


def some_rows(points: Tensor, seed: int) -> Tensor:
    """Give at most ``MAX_CELLS`` ascending rows, drawn at random."""
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(seed))
    return order[:MAX_CELLS].sort().values.to(points.device)


def hard_centers(points: Tensor, most: int, seed: int) -> tuple[Tensor, Tensor]:
    """Give at most ``most`` k-means centres, fewer for few cells, and each cell's difference from its centre."""
    k = min(max(len(points) // CELLS_PER_CENTER, MIN_CENTERS), most, len(points))
    _, labels = kmeans(points, k, seed=seed, n_iter=5)
    centers, sizes = group_means(points, labels, k)
    return centers[sizes > 0], points - centers[labels]


def soft_kmeans(points: Tensor, known: Tensor, centers: Tensor, temperature: float, n_steps: int) -> Modes:
    """Move centres to the means of the cells, weighted by ``exp(-distance^2 / temperature)``.

    Above twice the largest variance of a round cloud, all centres within it fall on its mean (Rose, Gurewitz and Fox
    1990). So the noise that k-means has fitted goes, and distinct types stay apart.
    """
    values = points * known
    for _ in range(n_steps):
        weights = floored_softmax(closeness(points, known, centers) / temperature)
        sizes = weights.T @ known
        centers = weights.T @ values / sizes.clamp_min(1e-6)
    return Modes(centers, weights.sum(0), sizes / weights.sum(0)[:, None])


def find_modes(points: Tensor, known: Tensor, temperature: float, most: int, seed: int) -> Modes:
    """Give the distinct modes of points (cells by dimensions) whose noise has a total variance of one."""
    rows, n_cells = some_rows(points, seed), len(points)
    points, known = points[rows], known[rows]
    start, _ = hard_centers(points * known, most, seed)
    centers, sizes, measured = (
        part.cpu().double() for part in soft_kmeans(points, known, start, temperature, N_SOFT_STEPS)
    )
    # Each centre joins the largest one that is near it.
    near = torch.cdist(centers, centers).square() < SAME_MODE
    members = torch.zeros_like(near)
    for center in sizes.argsort(descending=True, stable=True).tolist():
        if not members[:, center].any():
            members[center] = near[center] & ~members.any(0)
    weights = members[members.any(1)] * sizes
    sizes = weights.sum(1)
    weights /= sizes[:, None]
    return Modes(weights @ centers, sizes * n_cells / len(rows), (weights @ measured >= MIN_MEASURED).double())
