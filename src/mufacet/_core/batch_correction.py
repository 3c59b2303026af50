"""Batch and covariate effects on an embedding: a shift for all cells, and a further one near each anchor.

Effects are only ever estimated between cells near the same anchor, so batches that differ in their mix of cell
types, or hold a type of their own, are not forced together. docs/batches.md describes the method.
"""

from copy import deepcopy
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .devices import row_blocks
from .fitted import Fitted
from .kmeans import kmeans

CELLS_PER_ANCHOR = 40
MAX_ANCHORS = 64
ANCHORS_PER_CELL = 6
N_ROUNDS = 3
STEPS_PER_ROUND = 4
SOFTNESS = 0.3
LOCAL_PRIOR_CELLS = 3.0
GLOBAL_PRIOR_CELLS = 1.0
COMPOSITION_VARIANCE = 1.0
EFFECT_DISCOUNT = 1.0


class _Design(NamedTuple):
    """A sparse design matrix: for each cell and covariate, one column and its value."""

    columns: Tensor
    values: Tensor

    def take(self, rows: Tensor | slice) -> "_Design":
        return _Design(self.columns[rows], self.values[rows])

    def times(self, effects: Tensor) -> Tensor:
        return embedding_bag(self.columns, effects, per_sample_weights=self.values, mode="sum")

    def transposed_times(self, points: Tensor, n_columns: int) -> Tensor:
        sums = points.new_zeros(n_columns, points.shape[1])
        for columns, values in zip(self.columns.T, self.values.T):
            sums.index_add_(0, columns, points * values[:, None])
        return sums

    def cross(self, other: "_Design", shape: tuple[int, int]) -> Tensor:
        places = self.columns[:, :, None] * shape[1] + other.columns[:, None, :]
        products = self.values[:, :, None] * other.values[:, None, :]
        return products.new_zeros(shape[0] * shape[1]).index_add_(0, places.flatten(), products.flatten()).view(shape)

    def paired(self, other: "_Design", n_other_columns: int) -> "_Design":
        """Give the interaction of two designs."""
        places = self.columns[:, :, None] * n_other_columns + other.columns[:, None, :]
        return _Design(places.flatten(1), (self.values[:, :, None] * other.values[:, None, :]).flatten(1))


class BatchCorrection(Fitted):
    """The effects of categorical and continuous covariates on an embedding."""

    n_levels: Tensor
    shifts: Tensor
    local_shifts: Tensor
    anchors: Tensor
    metric: Tensor
    spread: Tensor

    def __init__(self) -> None:
        super().__init__("n_levels", "shifts", "local_shifts", "anchors", "metric", "spread")

    def fit(self, points: Tensor, groups: Tensor, n_levels: tuple[int, ...], covariates: Tensor, seed: int) -> Self:
        """Learn the effects of ``groups`` (level codes below ``n_levels``) and of standardised ``covariates``."""
        self.n_levels = torch.tensor(n_levels, dtype=torch.long, device=points.device)
        n_columns = sum(n_levels) + covariates.shape[1]
        if not n_columns:
            return self
        design = self._design(groups, covariates)
        gram = design.cross(design, (n_columns, n_columns))
        everyone = _Design(design.columns.new_zeros(len(points), 1), points.new_ones(len(points), 1))
        differences = _within_anchor_regression(points, design, gram, everyone, 1)
        residuals = points - design.times(differences)
        self.spread = torch.atleast_2d(torch.cov(residuals.T, correction=0))
        self.shifts = _beyond_composition(differences, gram.diagonal(), self.spread)
        corrected = points - design.times(self.shifts)

        n_anchors = min(len(points), max(8, min(len(points) // CELLS_PER_ANCHOR, MAX_ANCHORS)))
        noise = self.spread.trace()
        for round_ in range(N_ROUNDS):
            metric = _discounting_metric(points - corrected, noise)
            scaled = corrected @ metric
            centres, labels = kmeans(scaled, n_anchors, seed=seed + round_, n_iter=5)
            noise = (scaled - centres[labels]).square().sum(1).mean()
            unit = (SOFTNESS * noise).sqrt().clamp_min(1e-6)
            self.metric = metric / unit
            self.anchors = centres @ _on_host(torch.linalg.inv, metric)
            for _ in range(STEPS_PER_ROUND):
                near = self._near_anchors(corrected)
                self.shifts = _within_anchor_regression(points, design, gram, near, n_anchors)
                shifted = points - design.times(self.shifts)
                sizes = near.cross(everyone, (n_anchors, 1))
                self.anchors = torch.where(sizes > 0, near.transposed_times(shifted, n_anchors) / sizes, self.anchors)
                self.local_shifts = _local_regression(shifted, design, n_columns, near, self.anchors)
                corrected = shifted - self._local_offsets(design, near)
        return self

    def offsets(self, points: Tensor, groups: Tensor, covariates: Tensor) -> Tensor:
        """Give what to subtract from each cell, which depends on that cell alone."""
        if not len(self.shifts):
            return torch.zeros_like(points)
        design = self._design(groups, covariates)
        offsets = design.times(self.shifts)
        for rows in row_blocks(len(points), len(self.anchors)):
            shifted, local = points[rows] - offsets[rows], points.new_zeros(())
            for _ in range(STEPS_PER_ROUND):
                local = self._local_offsets(design.take(rows), self._near_anchors(shifted - local))
            offsets[rows] += local
        return offsets

    def adapted(self, points: Tensor, groups: Tensor, n_levels: tuple[int, ...], covariates: Tensor) -> Self:
        """Give a copy that also knows the levels past its own, learned against the unchanged reference."""
        known = self.n_levels.tolist()
        if list(n_levels) == known:
            return self
        copy = deepcopy(self)
        copy.n_levels = self.n_levels.new_tensor(n_levels)
        is_new = torch.cat(
            [torch.zeros(covariates.shape[1], dtype=torch.bool)]
            + [torch.arange(n) >= k for n, k in zip(n_levels, known)]
        ).to(points.device)
        n_columns, n_anchors = len(is_new), len(self.anchors)
        copy.shifts = points.new_zeros(n_columns, points.shape[1])
        copy.local_shifts = points.new_zeros(n_columns, n_anchors, points.shape[1])
        copy.shifts[~is_new], copy.local_shifts[~is_new] = self.shifts, self.local_shifts

        design = copy._design(groups, covariates)
        rows = is_new[design.columns].any(1)
        points, design = points[rows] - design.take(rows).times(copy.shifts), design.take(rows)
        unseen = _Design(design.columns, design.values * is_new[design.columns])
        seen = _Design(design.columns, design.values - unseen.values)
        gram = unseen.cross(unseen, (n_columns, n_columns))
        differences = _ridge(gram, unseen.transposed_times(points - self.anchors.mean(0), n_columns))
        shifts = _beyond_composition(differences, gram.diagonal(), self.spread)
        corrected = points - unseen.times(shifts)
        for step in range(N_ROUNDS * STEPS_PER_ROUND):
            near = copy._near_anchors(corrected)
            target = points - copy._local_offsets(seen, near)
            shifts = _ridge(gram, unseen.transposed_times(target - near.times(self.anchors), n_columns))
            corrected = target - unseen.times(shifts)
            if step >= STEPS_PER_ROUND:
                copy.local_shifts[is_new] = _local_regression(corrected, unseen, n_columns, near, self.anchors)[is_new]
                corrected = corrected - copy._local_offsets(unseen, near)
        copy.shifts += shifts
        return copy

    def _design(self, groups: Tensor, covariates: Tensor) -> _Design:
        n_cells, n_continuous = covariates.shape
        starts = n_continuous + self.n_levels.cumsum(0) - self.n_levels
        continuous = torch.arange(n_continuous, device=groups.device).expand(n_cells, -1)
        return _Design(
            torch.cat([continuous, groups + starts], dim=1),
            torch.cat([covariates, covariates.new_ones(groups.shape)], dim=1),
        )

    def _near_anchors(self, corrected: Tensor) -> _Design:
        anchors = self.anchors @ self.metric
        closeness = torch.addmm(-anchors.square().sum(1), corrected @ self.metric, anchors.T, alpha=2)
        closeness, nearest = closeness.topk(min(ANCHORS_PER_CELL, len(anchors)))
        return _Design(nearest, closeness.softmax(1))

    def _local_offsets(self, design: _Design, near: _Design) -> Tensor:
        return design.paired(near, len(self.anchors)).times(self.local_shifts.flatten(0, 1))


def _on_host(function, *arguments):
    return function(*(a.cpu().double() for a in arguments)).to(arguments[0].dtype).to(arguments[0].device)


def _ridge(gram: Tensor, moments: Tensor) -> Tensor:
    return _on_host(torch.linalg.solve, gram + GLOBAL_PRIOR_CELLS * torch.eye(len(gram), device=gram.device), moments)


def _within_anchor_regression(points: Tensor, design: _Design, gram: Tensor, near: _Design, n_anchors: int) -> Tensor:
    mix = near.cross(design, (n_anchors, len(gram)))
    sizes = near.transposed_times(points.new_ones(len(points), 1), n_anchors).clamp_min(1e-12)
    means = near.transposed_times(points, n_anchors) / sizes
    shifts = _ridge(gram - mix.T @ (mix / sizes), design.transposed_times(points, len(gram)) - mix.T @ means)
    return shifts


def _local_regression(points: Tensor, design: _Design, n_columns: int, near: _Design, anchors: Tensor) -> Tensor:
    n_anchors = len(anchors)
    shifts = points.new_zeros(n_columns * n_anchors, points.shape[1])
    for v in range(design.columns.shape[1]):
        one = _Design(design.columns[:, v : v + 1], design.values[:, v : v + 1])
        pairs = one.paired(near, n_anchors)
        mass = one.cross(near, (n_columns, n_anchors))
        squares = _Design(one.columns, one.values.square()).cross(near, (n_columns, n_anchors))
        sums = pairs.transposed_times(points, len(shifts)) - (mass[:, :, None] * anchors).flatten(0, 1)
        own = sums / (squares.view(-1, 1) + LOCAL_PRIOR_CELLS)
        points = points - pairs.times(own)
        shifts += own
    return shifts.view(n_columns, n_anchors, -1)


def _beyond_composition(differences: Tensor, sizes: Tensor, spread: Tensor) -> Tensor:
    axes = _on_host(lambda s: torch.linalg.eigh(s).eigenvectors, spread)
    variances = ((spread @ axes) * axes).sum(0).clamp_min(0)
    effect = differences.square().mean(1, keepdim=True)
    share = effect / (effect + COMPOSITION_VARIANCE * variances).clamp_min(1e-30)
    return (differences @ axes * share) @ axes.T


def _discounting_metric(offsets: Tensor, noise: Tensor) -> Tensor:
    scatter = torch.atleast_2d(torch.cov(offsets.T, correction=0)) * (
        EFFECT_DISCOUNT * offsets.shape[1] / noise.clamp_min(1e-12)
    )
    return _on_host(lambda s: torch.linalg.cholesky(torch.linalg.inv(s + torch.eye(len(s)))), scatter)
