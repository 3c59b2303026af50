"""Covariates, and what alignment leaves of batches: a shift for all cells, and a further one near each anchor.

Effects are estimated between cells near the same anchor, so batches that differ in their mix of cell types, or
hold a type of their own, are not forced together. As in Harmony (Korsunsky et al. 2019), the weights of the anchors
and ridge regressions alternate. docs/batches.md describes the method.
"""

import math
from collections.abc import Iterable
from copy import deepcopy
from typing import Self

import torch
from torch import Tensor

from mufacet._embedding.design import DesignMatrix
from mufacet._embedding.modes import some_rows
from mufacet._fitted import Fitted
from mufacet._linalg.kmeans import group_means, kmeans

MAX_ANCHORS = 64
# A cell's weight on an anchor is exp(-d^2 / REACH), with d in standard deviations of the cells round an anchor.
REACH = 4.0
N_STEPS = 3
# The ridge penalty, as a number of cells that show no effect.
PRIOR_CELLS = 1.0
MIN_ISOTROPY = 0.1
# New cells count for less beyond this multiple of their batch's usual squared distance from the anchors.
UNFAMILIAR_RATIO = 2.0


class BatchCorrection(Fitted):
    """The effects of categorical and continuous covariates on an embedding."""

    n_levels: Tensor
    shifts: Tensor  # design columns x dimensions
    local_shifts: Tensor  # design columns x anchors x dimensions
    anchors: Tensor
    metric: Tensor
    center: Tensor
    spread: Tensor  # the covariance within batches

    def __init__(self) -> None:
        super().__init__("n_levels", "shifts", "local_shifts", "anchors", "metric", "center", "spread")

    def fit(
        self,
        points: Tensor,
        groups: Tensor,
        n_levels: tuple[int, ...],
        covariates: Tensor,
        seed: int,
        aligned: Iterable[tuple[int, int]] = (),
    ) -> Self:
        """Learn the effects of ``groups`` (level codes below ``n_levels``) and of standardised ``covariates``.

        ``aligned`` lists the covariates and levels whose large effects are gone already. The anchors are learned even
        with nothing to remove, because a query may have batches.
        """
        self.n_levels, self.center = groups.new_tensor(n_levels), points.mean(0)
        design, points = DesignMatrix(groups, list(n_levels), covariates), points - self.center
        shared, self.spread = torch.zeros_like(points), _covariance(points)
        if design.n_columns:
            gram = design.gram()
            differences = _ridge(gram, design.transposed_times(points))
            self.spread = _covariance(points - design.times(differences))
            differences[[covariates.shape[1] + sum(n_levels[:covariate]) + level for covariate, level in aligned]] = 0
            shared = design.times(beyond_composition(differences, self.spread))
        else:
            rows = some_rows(points, seed)
            points, shared = points[rows], shared[rows]

        n_anchors = min(MAX_ANCHORS, math.isqrt(len(points)))
        _, labels = kmeans(points - shared, n_anchors, seed=seed, n_iter=5)
        corrected = points - shared
        self.metric = _metric(corrected - group_means(corrected, labels, n_anchors)[0][labels], shared)
        if design.n_columns:
            _, labels = kmeans(corrected @ self.metric, n_anchors, seed=seed, n_iter=5)
        means, sizes = group_means(corrected, labels, n_anchors)
        self.anchors = means[sizes > 0]
        for _ in range(N_STEPS if design.n_columns else 0):
            weights = self._anchor_weights(corrected)
            self.shifts = _shared_shifts(points, design, gram, weights)
            corrected = points - design.times(self.shifts)
            self.anchors = _weighted_means(corrected, weights)
            self.local_shifts = _local_shifts(corrected, design, weights, self.anchors)
            corrected -= _local_offsets(design, weights, self.local_shifts)
        return self

    def offsets(self, points: Tensor, groups: Tensor, covariates: Tensor) -> Tensor:
        """Give what to subtract from each cell, which depends on that cell alone."""
        if not len(self.shifts):
            return torch.zeros_like(points)
        design = DesignMatrix(groups, self.n_levels.tolist(), covariates)
        offsets = shared = design.times(self.shifts)
        for _ in range(N_STEPS):
            weights = self._anchor_weights(points - self.center - offsets)
            offsets = shared + _local_offsets(design, weights, self.local_shifts)
        return offsets

    def adapted(self, points: Tensor, groups: Tensor, n_levels: tuple[int, ...], covariates: Tensor) -> Self:
        """Give a copy that also knows the levels past its own, learned against the unchanged reference."""
        copy, known = deepcopy(self), self.n_seen(len(n_levels))
        if list(n_levels) == known or not len(self.anchors):
            return copy
        unseen = [level >= n_known for n, n_known in zip(n_levels, known) for level in range(n)]
        is_new = torch.tensor([False] * covariates.shape[1] + unseen, device=points.device)
        copy.n_levels = groups.new_tensor(n_levels)
        copy.shifts = points.new_zeros(len(is_new), points.shape[1])
        copy.local_shifts = points.new_zeros(len(is_new), *self.anchors.shape)
        if len(self.shifts):
            copy.shifts[~is_new], copy.local_shifts[~is_new] = self.shifts, self.local_shifts

        rows = (groups >= groups.new_tensor(known)).any(1)
        if not rows.any():
            return copy
        design = DesignMatrix(groups[rows], list(n_levels), covariates[rows])
        new = design.weighted(is_new[design.columns])
        points = points[rows] - self.center - design.times(copy.shifts)
        shifts = beyond_composition(_ridge(new.gram(), new.transposed_times(points)), self.spread)
        corrected = points - new.times(shifts)
        for number in range(4 * N_STEPS):
            weights = self._anchor_weights(corrected)
            expected = weights @ self.anchors
            trust = _familiarity(((corrected - expected) @ self.metric).square().sum(1, keepdim=True), new)
            trusted = new.weighted(trust.sqrt())
            remainder = points - _local_offsets(design, weights, copy.local_shifts)
            shifts = _ridge(trusted.gram(), trusted.transposed_times(trust.sqrt() * (remainder - expected)))
            corrected = remainder - new.times(shifts)
            local_shifts = _local_shifts(corrected, new, trust * weights, self.anchors)
            if number >= 2 * N_STEPS:
                corrected -= _local_offsets(new, weights, local_shifts)
        copy.shifts += shifts
        copy.local_shifts += local_shifts
        return copy

    def n_seen(self, n_covariates: int) -> list[int]:
        """Give the number of known levels of each covariate. A query may have covariates that the reference lacked."""
        return (self.n_levels.tolist() + [0] * n_covariates)[:n_covariates]

    def _anchor_weights(self, corrected: Tensor) -> Tensor:
        anchors = self.anchors @ self.metric
        closeness = torch.addmm(-anchors.square().sum(1), corrected, self.metric @ anchors.T, alpha=2) / REACH
        # Without the floor, far anchors' weights are subnormal numbers, which slow a CPU many times over.
        return (closeness - closeness.amax(1, keepdim=True)).clamp_min(-30).softmax(1)


def _covariance(points: Tensor) -> Tensor:
    centered = points - points.mean(0)
    return centered.T @ centered / len(points)


def _ridge(gram: Tensor, moments: Tensor) -> Tensor:
    # The small decompositions run on the host, because MPS has no float64.
    system = gram.cpu().double() + PRIOR_CELLS * torch.eye(len(gram))
    return torch.linalg.solve(system, moments.cpu().double()).to(moments.dtype).to(moments.device)


def beyond_composition(differences: Tensor, spread: Tensor) -> Tensor:
    """Keep the part of each difference in means that another mix of cell types would not explain.

    A change of mix moves a mean along the axes on which cells vary within batches; a batch effect moves it any way.
    """
    variances, axes = (part.to(spread.device) for part in torch.linalg.eigh(spread.cpu()))
    effect = differences.square().mean(1, keepdim=True)
    return (differences @ axes * effect / (effect + variances.clamp_min(1e-30))) @ axes.T


def _metric(noise: Tensor, shared: Tensor) -> Tensor:
    """Whiten the scatter round the anchors, and discount the directions in which batches are known to differ."""
    n_cells, n_dimensions = noise.shape
    within, effects = _covariance(noise).cpu().double(), _covariance(shared).cpu().double()
    isotropy = max(MIN_ISOTROPY, n_dimensions / (n_cells + n_dimensions))
    floor = isotropy * within.diagonal().mean() + 1e-5 * effects.trace() + 1e-30
    covariance = (1 - isotropy) * within + effects + floor * torch.eye(n_dimensions)
    return torch.linalg.cholesky(torch.linalg.inv(covariance)).to(noise.dtype).to(noise.device)


def _familiarity(distances: Tensor, design: DesignMatrix) -> Tensor:
    """Weigh down cells far further from the reference than others of their batch: they may be of a type it lacks."""
    usual = torch.zeros_like(distances)
    for _, rows, _ in design.occupied():
        usual[rows] = distances[rows].quantile(0.25)
    return (UNFAMILIAR_RATIO * usual / distances.clamp_min(1e-30)).clamp(1e-3, 1) ** 4


def _weighted_means(points: Tensor, weights: Tensor) -> Tensor:
    return weights.T @ points / weights.sum(0)[:, None]


def _shared_shifts(points: Tensor, design: DesignMatrix, gram: Tensor, weights: Tensor) -> Tensor:
    """Regress on the design with an intercept for each anchor, so that only like cells are compared."""
    mix = design.transposed_times(weights)
    moments = design.transposed_times(points) - mix @ _weighted_means(points, weights)
    shifts = _ridge(gram - (mix / weights.sum(0)) @ mix.T, moments)
    # The intercepts leave a constant free; it is chosen so that the average cell stays where it is.
    widths = [design.n_columns - sum(design.n_levels), *design.n_levels]
    for levels, sizes in zip(shifts.split(widths)[1:], gram.diagonal().split(widths)[1:]):
        levels -= sizes @ levels / len(points)
    return shifts


def _local_shifts(points: Tensor, design: DesignMatrix, weights: Tensor, anchors: Tensor) -> Tensor:
    """Regress the cells round each anchor on one column after another, each taking what those before it left."""
    points, shifts = points.clone(), points.new_zeros(design.n_columns, *anchors.shape)
    for column, rows, values in design.occupied():
        scaled = weights[rows] * values
        moments = scaled.T @ points[rows] - scaled.sum(0)[:, None] * anchors
        shifts[column] = moments / (scaled.T @ values + PRIOR_CELLS)
        points[rows] -= scaled @ shifts[column]
    return shifts


def _local_offsets(design: DesignMatrix, weights: Tensor, shifts: Tensor) -> Tensor:
    offsets = weights.new_zeros(len(weights), shifts.shape[2])
    for column, rows, values in design.occupied():
        offsets[rows] += (weights[rows] * values) @ shifts[column]
    return offsets
