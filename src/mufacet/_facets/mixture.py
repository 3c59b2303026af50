"""A factorial Gaussian mixture, which settles the facets together and gives each cell its probabilities.

A cell has one level of each facet, and a known stratum. Its mean is a sum of one effect for each, plus a shrunken
interaction, and all cells share one covariance. Probabilities are cells by combinations of levels.

References
----------
Ghahramani (1994), Factorial learning and the EM algorithm.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Self

import torch
from torch import Tensor

from mufacet._facets.sample import FEW_CELLS, N_ITER, n_levels
from mufacet._linalg.functional import floored_softmax

# In units of the variance within clusters; it stops near-constant directions from dominating.
RIDGE = 0.1
# The share that is kept of a mean's departure from additivity, and of a proportion's from independence. Monocytes may
# respond more than T cells, and be more often treated, but "treated XOR lymphoid" must fit badly.
INTERACTION = 0.5
# The boundaries settle at once. Further steps let a cluster of the main facet gather the weak responders.
N_EM_STEPS = 3


@dataclass(frozen=True)
class Mixture:
    """``log_prior`` is strata by combinations, and ``means`` adds the dimensions; ``shape`` has the facets' levels."""

    shape: tuple[int, ...]
    log_prior: Tensor
    means: Tensor
    precision: Tensor

    @classmethod
    def from_labels(cls, points: Tensor, strata: Tensor, facets: list[Tensor], n_strata: int) -> Self:
        """Fit the means to known labels, one tensor a facet."""
        shape, combinations = tuple(map(n_levels, facets)), torch.zeros_like(strata)
        for labels, k in zip(facets, shape, strict=True):
            combinations = combinations * k + labels
        certain = torch.nn.functional.one_hot(combinations, math.prod(shape)).to(points)
        return cls._maximized(points, strata, certain, (n_strata, *shape))

    def refit(self, points: Tensor, strata: Tensor, n_iter: int = N_EM_STEPS) -> Self:
        """Run EM on these cells."""
        mixture, grid = self, (len(self.means), *self.shape)
        for _ in range(n_iter):
            mixture = self._maximized(points, strata, floored_softmax(mixture._logits(points, strata)), grid)
        return mixture

    def memberships(self, points: Tensor, strata: Tensor) -> list[Tensor]:
        """Give each facet's probabilities, cells by levels."""
        joint = floored_softmax(self._logits(points, strata)).view(len(points), *self.shape)
        return [joint.movedim(axis, 1).reshape(len(points), k, -1).sum(2) for axis, k in enumerate(self.shape, 1)]

    def labels(self, points: Tensor, strata: Tensor) -> list[Tensor]:
        """Give each facet's likeliest levels."""
        return [membership.argmax(1) for membership in self.memberships(points, strata)]

    def _logits(self, points: Tensor, strata: Tensor) -> Tensor:
        slopes = self.means @ self.precision
        biases = self.log_prior - (slopes * self.means).sum(-1) / 2
        logits = points.new_empty(len(points), biases.shape[1])
        for stratum in range(len(biases)):
            rows = strata == stratum
            logits[rows] = torch.addmm(biases[stratum], points[rows], slopes[stratum].T)
        return logits

    @classmethod
    def _maximized(cls, points: Tensor, strata: Tensor, probabilities: Tensor, grid: tuple[int, ...]) -> Self:
        """Take EM's second step, on a table with an axis for the strata, one for each facet, and the dimensions."""
        extended = torch.cat([points, torch.ones(len(points), 1)], 1)
        table = torch.stack(
            [probabilities[rows].T @ extended[rows] for rows in strata == torch.arange(grid[0])[:, None]]
        )
        sums, counts = table[..., :-1].view(*grid, -1), table[..., -1:].view(*grid, 1) + 1e-3
        axes = range(len(grid))
        others = [[other for other in axes if other != axis] for axis in axes]

        means = torch.zeros_like(sums)
        for pooled in others * N_ITER:
            means += (sums - counts * means).sum(pooled, keepdim=True) / counts.sum(pooled, keepdim=True)
        misfit = (sums - counts * means).sum(0, keepdim=True)
        means += INTERACTION * misfit / (counts.sum(0, keepdim=True) + FEW_CELLS)
        if grid[0] > 1:
            means += INTERACTION * (sums - counts * means) / (counts + FEW_CELLS)

        flat, n_cells = means.flatten(0, -2), counts.sum()
        cross = sums.flatten(0, -2).T @ flat
        scatter = points.T @ points - cross - cross.T + (counts.flatten(0, -2) * flat).T @ flat
        precision = torch.linalg.inv(scatter / n_cells + RIDGE * torch.eye(points.shape[1]))

        independent = reduce(torch.mul, (counts.sum(pooled, keepdim=True) / n_cells for pooled in others))
        prior = torch.lerp(independent, counts / n_cells, INTERACTION).view(grid[0], -1)
        return cls(grid[1:], (prior / prior.sum(1, keepdim=True)).log(), means.flatten(1, -2), precision)
