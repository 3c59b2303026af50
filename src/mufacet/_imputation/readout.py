"""From an embedding to an estimate of every feature, whether or not it was trained on."""

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._data.chunk import Counts
from mufacet._fitted import Fitted
from mufacet._imputation.poisson import poisson_regression
from mufacet._linalg.functional import floored_softmax
from mufacet._linalg.kmeans import group_means, nearest_center
from mufacet._linalg.sparse import SparseMatrix
from mufacet._runtime.devices import map_blocks, sum_by

# Groups of cells times features in one regression; beyond it, like cells are pooled.
BUDGET = 500_000
MIN_GROUPS = 192
N_PANEL_ROUNDS = 6


def targets(counts: Counts, device: torch.device, features: np.ndarray | None = None) -> SparseMatrix:
    """Give what decoders fit, for some features or all: counts, or for ATAC whether a peak was seen."""
    matrix = counts.on(device) if features is None else counts.on(device).take_columns(features)
    return matrix.with_values(matrix.values > 0) if counts.kind == "atac" else matrix


def panel_groups(counts: Counts) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Group features by the panels that hold them, and give each group's features and the cells that measured it."""
    if len(counts.panels) == 1 and counts.panels.all():
        yield np.arange(counts.panels.shape[1]), counts.measured
        return
    patterns, group = np.unique(counts.panels.T, axis=0, return_inverse=True)
    for number, pattern in enumerate(patterns):
        yield np.flatnonzero(group == number), pattern[counts.panel] & counts.measured


def solve_ridge(gram: Tensor, moments: Tensor, ridge: Tensor | float) -> Tensor:
    """Solve normal equations, with enough added to the ridge that they are never singular."""
    damping = ridge + torch.finfo(gram.dtype).eps * (1 + gram.diagonal())
    return torch.linalg.solve(gram + damping.diag(), moments)


def ridge_regression(counts: Counts, terms: Tensor, ridge: Tensor) -> Tensor:
    """Regress each feature on the terms, over the cells that measured it."""
    coefficients = (counts.on(terms.device).T @ terms).T.contiguous()
    for features, cells in panel_groups(counts):
        coefficients[:, features] = solve_ridge(terms[cells].T @ terms[cells], coefficients[:, features], ridge)
    return coefficients


class LinearReadout(Fitted):
    """A ridge regression on the data's own scale, for a modality that holds normalised values."""

    coefficients: Tensor

    def __init__(self) -> None:
        super().__init__("coefficients")

    def fit(self, counts: Counts, terms: Tensor, precision: Tensor, seed: int) -> None:
        """Learn each feature from the cells that measured it."""
        self.coefficients = ridge_regression(counts, terms, precision)

    def forward(self, counts: Counts, terms: Tensor, elsewhere: list[Tensor]) -> Tensor:
        """Give cells by features; ``elsewhere`` holds the cells' terms as if they were of other batches."""
        return torch.stack([(each @ self.coefficients).clamp_(min=0) for each in elsewhere or [terms]]).mean(0)


class Readout(Fitted):
    """The output layer of a decoder: a log-linear model of one modality's rates, and each feature's spread round it."""

    coefficients: Tensor
    dispersion: Tensor
    depth_coefficients: Tensor
    depth_range: Tensor

    def __init__(self) -> None:
        super().__init__("coefficients", "dispersion", "depth_coefficients", "depth_range")

    def fit(self, counts: Counts, terms: Tensor, precision: Tensor, seed: int) -> None:
        """Learn from the cells that have the modality."""
        if not counts.measured.all():
            terms, counts = terms[counts.measured], counts.take(counts.measured)
        matrix = targets(counts, terms.device)
        depth = totals = terms.new_tensor(matrix.row_sums())
        pooled, group = _pooled(terms, totals, max(MIN_GROUPS, BUDGET // matrix.shape[1]), seed)
        moments = (matrix.T @ pooled[group]).T
        panel, panels = (
            torch.as_tensor(counts.panel, dtype=torch.long, device=terms.device),
            terms.new_tensor(counts.panels),
        )
        self.coefficients, squares = torch.empty_like(moments), torch.empty_like(moments[0])
        # The share of a cell's counts that its panel holds depends on its type, so rates and depths are found in turn.
        for turn in range(1 if counts.panels.all() else N_PANEL_ROUNDS):
            if turn:
                depth = totals / (floored_softmax(pooled @ self.coefficients) @ panels.T)[group, panel]
            for features, cells in panel_groups(counts):
                exposure = sum_by(group[cells], depth[cells], len(pooled))[:, None] + 1e-6
                solve = partial(_solve, pooled, exposure, moments[:, features], precision)
                solved = list(map_blocks(solve, len(features), 4 * len(pooled), terms.device))
                self.coefficients[:, features], squares[features] = (torch.cat(part, dim=-1) for part in zip(*solved))
        self.depth_coefficients = torch.linalg.solve(terms.T @ terms + precision.diag(), terms.T @ depth.log())
        self.depth_range = torch.stack(depth.aminmax())
        # For gamma-Poisson counts, x (x - 1) has the mean (1 + dispersion) times the squared mean.
        products = matrix.values * (matrix.values - 1).clip(0)
        pairs = matrix.with_values(products / matrix.of_rows(depth.numpy(force=True))).column_sums()
        # Twice the standard error is taken off, so that Poisson noise is not mistaken for spread.
        error = (2 / (squares * depth.mean()).clamp_min(1e-6)).sqrt()
        self.dispersion = (terms.new_tensor(pairs) / squares.clamp_min(1e-20) - 1 - 2 * error).clamp(0, 10)

    def rates(self, terms: Tensor) -> Tensor:
        """Give each feature's expected share of a cell's counts."""
        return floored_softmax(terms @ self.coefficients)

    def forward(self, counts: Counts, terms: Tensor, elsewhere: list[Tensor]) -> Tensor:
        """Give expected counts, or for ATAC probabilities, at each cell's own depth.

        ``elsewhere`` holds the cells' terms as if they were of other batches, over which the estimate is averaged.
        """
        rates = self.rates(terms)
        totals = terms.new_tensor(targets(counts, terms.device).row_sums())[:, None]
        seen = totals.sign() if counts.panels.all() else totals.sign() * terms.new_tensor(counts.panels[counts.panel])
        share = 1 if counts.panels.all() else (rates * seen).sum(1, keepdim=True)
        usual = (terms @ self.depth_coefficients).exp().clamp(*self.depth_range)[:, None]
        depth = torch.where(totals > 0, totals / share, usual)
        if elsewhere:
            rates = reduce(Tensor.add_, map(self.rates, elsewhere)) / len(elsewhere)
        if counts.kind == "atac":
            # Equal to the expected number where that is small, and never above 1.
            return rates.mul_(depth).tanh_()
        if elsewhere:
            # What a cell's own counts add to the model is mixed up with its batch's effect on its type.
            return rates.mul_(depth)
        # The posterior mean: a feature that varies beyond the embedding keeps part of the cell's own count.
        spread = self.dispersion * seen
        kept = counts.on(terms.device).dense().mul_(spread).add_(1)
        rates = kept.mul_(rates).div_(spread.mul_(rates).mul_(depth).add_(1))
        return normalize(rates, p=1, dim=1, eps=1e-30).mul_(depth)


def _solve(pooled: Tensor, exposure: Tensor, moments: Tensor, precision: Tensor, block: slice) -> tuple[Tensor, Tensor]:
    """Give a block of features' coefficients, and the sums of their squared fitted counts over the exposure."""
    coefficients, fitted = poisson_regression(pooled, exposure, moments[:, block], precision)
    return coefficients, (fitted.square() / exposure).sum(0)


def _pooled(terms: Tensor, weights: Tensor, n_groups: int, seed: int) -> tuple[Tensor, Tensor]:
    """Pool like cells into at most ``n_groups``, and give the groups' weighted mean terms and each cell's group."""
    if n_groups >= len(terms):
        return terms, torch.arange(len(terms), device=terms.device)
    centers = terms[torch.randperm(len(terms), generator=torch.Generator().manual_seed(seed))[:n_groups]]
    for _ in range(2):
        group = nearest_center(terms, centers).unique(return_inverse=True)[1]
        sums = group_means(terms * weights[:, None], group, int(group.max()) + 1)[0]
        centers = sums / sums[:, :1]
    return centers, group
