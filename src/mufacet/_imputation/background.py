"""The ambient and unspecific part of antibody counts.

In cells that lack an antigen, the log count is normal round the antibody's level in that batch plus the cell's own
uptake. Cells that have it lie anywhere above. The two are told apart by EM.

References
----------
Mulè, Martins and Tsang (2022), Nature Communications 13: the level in negative cells is that in empty droplets, and
isotype controls share each cell's uptake.
"""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from mufacet._fitted import Fitted
from mufacet._runtime.devices import sum_by

N_ROUNDS = 15
# The negative cells are first taken to lie round this quantile.
START_QUANTILE = 0.1
# Standard deviations, in natural logs: the least and most of the negative cells, and that of the cells' uptake.
SPREAD_RANGE = (0.2, 0.5)
UPTAKE_SPREAD = 0.5
# The range, in natural logs, over which positive cells are spread.
POSITIVE_RANGE = 4.0
# A batch's level is drawn towards that of all batches, as by this many cells.
PRIOR_CELLS = 10
# An antibody whose lowest cells lie this many deviations above the others' background is on all cells.
UBIQUITOUS = 2.5
# How much backgrounds differ at least, in natural logs: between antibodies, and from the soup's profile.
PANEL_SPREAD, PROFILE_SPREAD = 1.0, 0.3


class Background(Fitted):
    """Holds ``levels`` (batches by antibodies, all batches last), ``spreads``, and the ``log_odds`` of being off."""

    levels: Tensor
    spreads: Tensor
    log_odds: Tensor

    def __init__(self) -> None:
        super().__init__("levels", "spreads", "log_odds")

    def fit(self, counts: Tensor, batch: Tensor, n_batches: int, isotypes: Tensor, soup: Tensor | None) -> Self:
        """Learn from expected counts, given a mask of ``isotypes`` and any empty droplets' mean counts."""
        values = _logged(counts)
        uptake = (values - values.median(0).values).median(1, keepdim=True).values
        level = (values - uptake).quantile(START_QUANTILE, dim=0)
        self.levels = level.expand(n_batches + 1, -1)
        self.spreads, self.log_odds = torch.full_like(level, SPREAD_RANGE[0]), torch.zeros_like(level)
        for _ in range(N_ROUNDS):
            off = self._is_off(values - self.levels[batch] - uptake)
            uptake = self._uptake(values - self.levels[batch], off)
            level = (off * (values - uptake)).sum(0) / off.sum(0).clamp_min(1e-6)
            shifts = sum_by(batch, off * (values - uptake - level), n_batches + 1)
            self.levels = level + shifts / (sum_by(batch, off, n_batches + 1) + PRIOR_CELLS)
            # Only the lower side is free of weakly positive cells.
            below = (values - uptake - self.levels[batch]).clamp_max(0)
            squares = below.square().sum(0) / (below < 0).sum(0).clamp_min(1)
            self.spreads = squares.sqrt().clamp(*SPREAD_RANGE)
            self.log_odds = torch.where(isotypes, 1e4, off.mean(0).logit(1e-3))
        self._lower_ubiquitous(isotypes, None if soup is None else _logged(soup))
        return self

    def forward(self, counts: Tensor, batch: Tensor) -> Tensor:
        """Give the expected counts above background. A ``batch`` that has no level of its own takes that of all."""
        levels = self.levels[batch.clamp_max(len(self.levels) - 1)]
        excess = _logged(counts) - levels
        uptake = torch.zeros_like(excess[:, :1])
        for _ in range(N_ROUNDS // 3):
            uptake = self._uptake(excess, self._is_off(excess - uptake))
        return (1 - self._is_off(excess - uptake)) * (counts - (levels + uptake).exp()).clamp_min(0)

    def _is_off(self, excess: Tensor) -> Tensor:
        """Give the chance that a log count this far above the background is background all the same."""
        z = excess / self.spreads
        as_off = -z.square() / 2 - (self.spreads * math.sqrt(2 * math.pi)).log()
        # Positive cells set in two deviations above the background.
        as_on = logsigmoid(2 * (z - 2)) - math.log(POSITIVE_RANGE)
        return torch.where(z > 0, (self.log_odds + as_off - as_on).sigmoid(), 1)

    def _uptake(self, excess: Tensor, off: Tensor) -> Tensor:
        weights = off / self.spreads.square()
        return (weights * excess).sum(1, keepdim=True) / (weights.sum(1, keepdim=True) + UPTAKE_SPREAD**-2)

    def _lower_ubiquitous(self, isotypes: Tensor, soup: Tensor | None) -> None:
        """Give an antibody with no negative cells the background that the soup, or else the panel, suggests."""
        excess, least = (self.levels[-1], PANEL_SPREAD) if soup is None else (self.levels[-1] - soup, PROFILE_SPREAD)
        usual = excess.median()
        spread = (1.48 * (excess - usual).abs().median()).clamp(least, 1.5 * least)
        # Most of a small panel may be on all cells. Isotypes and the soup itself never are.
        if isotypes.any() or soup is not None:
            usual = usual.minimum((excess[isotypes].mean() if isotypes.any() else 0 * usual) + 2 * least)
        is_on_all = (excess - usual > UBIQUITOUS * spread) & ~isotypes
        self.levels = self.levels - is_on_all * (excess - usual)
        self.log_odds = torch.where(is_on_all, -5.0, self.log_odds)


def _logged(counts: Tensor) -> Tensor:
    return counts.clamp_min(1e-2).log()
