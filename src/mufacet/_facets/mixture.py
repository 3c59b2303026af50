"""A factorial Gaussian mixture, fitted from many starts at once.

A cell has one level on each axis of a grid. Its mean is a sum of one effect for each axis, plus a shrunken
interaction, and all cells share one covariance. Every tensor here has the starts on its first dimension and the
cells on its last.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

# In units of the variance within clusters; it stops near-constant directions from dominating.
RIDGE = 0.1
_CELLS_FOR_INTERACTION = 10.0
# PyTorch's exp2 is several times faster than its exp on AMD processors.
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Mixture:
    """A batch of fitted mixtures; ``counts`` is starts by grid, and both kinds of means add the dimensions."""

    counts: Tensor
    log_prior: Tensor
    means: Tensor
    observed_means: Tensor
    precision: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of levels on each axis."""
        return tuple(self.counts.shape[1:])

    def select(self, starts: list[int]) -> Self:
        """Keep some of the starts."""
        return replace(self, **{name: value[starts] for name, value in vars(self).items()})

    def posterior(self, points: Tensor, allowed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Give each cell's probabilities on the grid, and its log-density less the terms that no level changes.

        ``allowed`` is a boolean that broadcasts to the probabilities and marks the levels that a cell may take.
        """
        means = self.means.flatten(1, -2)
        slopes = means @ self.precision
        logits = (slopes @ points.T).add_((self.log_prior.flatten(1) - (slopes * means).sum(-1) / 2)[..., None])
        if allowed is not None:
            logits.unflatten(1, self.shape).masked_fill_(~allowed, -torch.inf)
        top = logits.amax(1, keepdim=True)
        # The floor keeps clear of denormal numbers, which are many times slower on a CPU.
        odds = logits.sub_(top).clamp_(min=-30).mul_(_LOG2_E).exp2_()
        total = odds.sum(1, keepdim=True)
        return odds.div_(total).unflatten(1, self.shape), (total.log() + top)[:, 0]

    def log_likelihood(self, points: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Give each start's mean log-density, with the ridge's penalty."""
        dimensions = points.shape[1]
        scatter = points.T @ points / len(points) + RIDGE * torch.eye(dimensions, device=points.device)
        log_determinant = 2 * torch.linalg.cholesky(self.precision).diagonal(dim1=1, dim2=2).log().sum(1)
        shared = log_determinant - (self.precision * scatter).sum((1, 2)) - dimensions * math.log(2 * math.pi)
        return self.posterior(points, allowed)[1].mean(1) + shared / 2

    def table(self, axis: int, *, observed: bool = False) -> tuple[Tensor, Tensor]:
        """Give counts and means with all other axes as the rows and the levels of ``axis`` as the columns."""
        means = self.observed_means if observed else self.means
        levels = self.shape[axis]
        counts = self.counts.movedim(axis + 1, -1).reshape(len(means), -1, levels)
        return counts, means.movedim(axis + 1, -2).reshape(*counts.shape, -1)

    def effects(self, axes: Sequence[int]) -> Tensor:
        """Give, on the grid, how far its levels on ``axes`` move a cell from the mean of cells otherwise like it."""
        centers = self.means
        for axis in axes:
            shares = (
                marginal(self.counts[..., None], axis)
                .div(self.counts.sum())
                .reshape(-1, *[1] * (len(self.shape) - axis))
            )
            centers = (shares * centers).sum(axis + 1, keepdim=True)
        return self.means - centers


def marginal(probabilities: Tensor, axis: int) -> Tensor:
    """Sum probabilities on the grid over every axis but one."""
    moved = probabilities.movedim(axis + 1, -2)
    return moved.reshape(len(moved), -1, *moved.shape[-2:]).sum(1)


def labels_of(probabilities: Tensor, axis: int) -> Tensor:
    """Give each start's likeliest level on one axis for each cell."""
    return marginal(probabilities, axis).max(1).indices


def expected(values: Tensor, probabilities: Tensor) -> Tensor:
    """Average vectors on the grid under each cell's probabilities, for a batch of one."""
    return probabilities[0].flatten(0, -2).T @ values[0].flatten(0, -2)


def on_grid(labels: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    """Turn labels, one tensor an axis with or without a dimension of starts, into certain probabilities."""
    cell = torch.zeros_like(labels[0])
    for axis_labels, levels in zip(labels, shape, strict=True):
        cell = cell * levels + axis_labels
    return only(torch.atleast_2d(cell), math.prod(shape)).float().unflatten(1, shape)


def only(labels: Tensor, levels: int) -> Tensor:
    """Allow each cell just its own level on the last axis of a grid."""
    return labels[..., None, :] == torch.arange(levels, device=labels.device)[:, None]


def fit_mixture(
    points: Tensor,
    probabilities: Tensor,
    *,
    n_iter: int,
    interaction: float = 0.5,
    dependence: float = 0.0,
    allowed: Tensor | None = None,
    included: Tensor | None = None,
) -> tuple[Mixture, Tensor]:
    """Run EM from ``probabilities``, and give the mixtures with their last probabilities.

    ``interaction`` is the share that is kept of a mean's departure from additivity, and ``dependence`` the share
    kept of the proportions' departure from independence. ``included`` (starts by cells) marks the cells that each
    start learns from; all cells get probabilities.
    """
    shape = tuple(probabilities.shape[1:-1])
    levels = torch.meshgrid(*(torch.arange(size, device=points.device) for size in shape), indexing="ij")
    design = torch.cat([only(level.flatten(), size) for level, size in zip(levels, shape, strict=True)]).T.float()
    scatter = points.T @ points if included is None else (points.T * included[:, None]) @ points
    for _ in range(n_iter):
        weights = probabilities.flatten(1, -2)
        if included is not None:
            weights = weights * included[:, None]
        mixture = _maximise(points, weights, scatter, design, shape, interaction, dependence)
        probabilities, _ = mixture.posterior(points, allowed)
    return mixture, probabilities


def _maximise(
    points: Tensor,
    weights: Tensor,
    scatter: Tensor,
    design: Tensor,
    shape: tuple[int, ...],
    interaction: float,
    dependence: float,
) -> Mixture:
    counts = weights.sum(-1, keepdim=True) + 1e-3
    total = counts.sum(1, keepdim=True)
    sums = weights @ points
    observed = sums / counts

    # Each axis's effects are fixed only up to a constant, which the small diagonal settles.
    normal = design.T @ (counts * design) + 1e-5 * total * torch.eye(design.shape[1], device=points.device)
    additive = design @ torch.linalg.solve(normal, design.T @ sums)
    means = additive + interaction * counts / (counts + _CELLS_FOR_INTERACTION) * (observed - additive)

    misfit = observed - means
    covariance = (scatter - sums.mT @ observed + (counts * misfit).mT @ misfit) / total
    covariance = covariance + RIDGE * torch.eye(points.shape[1], device=points.device)

    precision = torch.linalg.inv(covariance)

    independent = (design @ (design.T @ counts / total).log()).exp()
    prior = torch.lerp(independent, counts / total, dependence)
    return Mixture(
        counts=counts.reshape(-1, *shape),
        log_prior=prior.clamp_min(1e-30).log().reshape(-1, *shape),
        means=means.unflatten(1, shape),
        observed_means=observed.unflatten(1, shape),
        precision=(precision + precision.mT) / 2,
    )
