"""The large part of batch effects: each batch's cells follow its modes, which are moved onto the other batches'."""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor

from mufacet._embedding.modes import Modes, closeness, find_modes, hard_centers, some_rows
from mufacet._embedding.registration import Doubt, Registration
from mufacet._fitted import Fitted
from mufacet._linalg.functional import floored_softmax

# A smaller batch has no modes to speak of, and is left to `BatchCorrection`.
MIN_CELLS = 20
MODES_OF_A_BATCH = 24
MODES_OF_ALL = 48
# The cost of a registration grows with the cube of its batches, so further ones are matched to the first result.
BATCHES_AT_ONCE = 16
# In multiples of the largest variance of the noise. Modes need more than 2, and cells follow them at twice this.
TEMPERATURE = 7.0


class Alignment(Fitted):
    """Moves for the levels of categorical covariates, one covariate after another.

    Points are cells by dimensions, and ``known`` is 1 in their measured columns and 0 elsewhere.
    """

    blocks: Tensor  # dimensions x modalities
    whitening: Tensor
    noise: Tensor  # the covariance round modes, after whitening
    modes: Tensor  # modes x dimensions, whitened
    moves: Tensor  # modes x dimensions
    owners: Tensor  # modes x (covariate, level, doubt)
    reference: Tensor  # the modes of all aligned cells: (centres, sizes, known) x modes x dimensions

    def __init__(self) -> None:
        super().__init__("blocks", "whitening", "noise", "modes", "moves", "owners", "reference")

    @property
    def levels(self) -> dict[tuple[int, int], Doubt]:
        """What is in doubt about each covariate and level that was aligned."""
        return {(covariate, level): Doubt(doubt) for covariate, level, doubt in self.owners.tolist()}

    def is_held(self, groups: Tensor) -> Tensor:
        """Mark the cells of the levels that were left in place."""
        held = groups.new_zeros(len(groups), dtype=torch.bool)
        for (covariate, level), doubt in self.levels.items():
            if doubt == Doubt.HELD:
                held |= groups[:, covariate] == level
        return held

    def fit_transform(self, points: Tensor, known: Tensor, blocks: Tensor, groups: Tensor, seed: int) -> Tensor:
        """Learn the moves of ``groups`` (cells by covariates), and give the aligned points."""
        self.blocks = blocks
        some = some_rows(points, seed)
        self._fit_whitening(points[some], known[some], seed)
        self.modes, self.moves, self.owners = points[:0].clone(), points[:0].clone(), groups.new_zeros(0, 3)
        for covariate, codes in enumerate(groups.T):
            levels = _large_levels(codes)
            first, rest = levels[:BATCHES_AT_ONCE], levels[BATCHES_AT_ONCE:]
            if len(first) > 1:
                self._register(points, known, codes, covariate, first, None, seed)
            if rest:
                rows = torch.isin(codes, codes.new_tensor(first))
                aligned = self._moved(points[rows], known[rows], codes[rows], covariate)
                reference = self._modes_of(aligned, known[rows], MODES_OF_ALL, seed)
                self._register(points, known, codes, covariate, rest, reference, seed)
            points = self._moved(points, known, codes, covariate)
        centers, sizes, measured = self._modes_of(points, known, MODES_OF_ALL, seed)
        self.reference = torch.stack([centers, sizes[:, None].expand_as(centers), measured]).float().to(points.device)
        return points

    def transform(self, points: Tensor, known: Tensor, groups: Tensor) -> Tensor:
        """Give the aligned points; each depends on that cell and its levels alone."""
        for covariate, codes in enumerate(groups.T):
            points = self._moved(points, known, codes, covariate)
        return points

    def adapted(self, points: Tensor, known: Tensor, groups: Tensor, n_seen: list[int]) -> Self:
        """Give a copy that also knows the levels from ``n_seen`` on, matched to the unchanged reference."""
        if not len(self.reference):
            return self
        copy, (centers, sizes, measured) = deepcopy(self), self.reference.cpu().double()
        for covariate, codes in enumerate(groups.T):
            unseen = [level for level in _large_levels(codes) if level >= n_seen[covariate]]
            copy._register(points, known, codes, covariate, unseen, Modes(centers, sizes[:, 0], measured), seed=0)
            points = copy._moved(points, known, codes, covariate)
        return copy

    def _fit_whitening(self, points: Tensor, known: Tensor, seed: int) -> None:
        """Scale the noise to a total variance of one, and even it out by half within each modality."""
        residuals = hard_centers(points * known, MODES_OF_ALL, seed)[1] * known
        noise = (residuals.T @ residuals / known.sum(0).clamp_min(1) * (self.blocks @ self.blocks.T)).cpu().double()
        # The floor keeps cells that all coincide from being scaled without bound.
        noise += (1e-6 * float(points.square().mean()) + 1e-20) * torch.eye(len(noise))
        variances, axes = torch.linalg.eigh(noise)
        evened = variances / (variances + variances.mean())
        whitening = axes * (evened / evened.sum() / variances).sqrt() @ axes.T
        self.whitening = whitening.float().to(points.device)
        self.noise = (whitening @ noise @ whitening).float().to(points.device)

    @property
    def _temperature(self) -> float:
        return TEMPERATURE * float(torch.linalg.eigvalsh(self.noise.cpu())[-1])

    def _modes_of(self, points: Tensor, known: Tensor, most: int, seed: int) -> Modes:
        return find_modes(points @ self.whitening, known, self._temperature, most, seed)

    def _register(
        self,
        points: Tensor,
        known: Tensor,
        codes: Tensor,
        covariate: int,
        levels: list[int],
        reference: Modes | None,
        seed: int,
    ) -> None:
        """Add the moves of some levels: towards one another, or towards a reference."""
        blocks, noise = self.blocks.cpu().double(), self.noise.diagonal().cpu().double()
        inverse = torch.linalg.inv(self.whitening.cpu().double())
        for start in range(0, len(levels), BATCHES_AT_ONCE):
            some = levels[start : start + BATCHES_AT_ONCE]
            batches = [self._modes_of(points[codes == x], known[codes == x], MODES_OF_A_BATCH, seed) for x in some]
            everyone = batches if reference is None else [*batches, reference]
            moves, doubts = Registration(everyone, blocks, noise, fixed=reference is not None).solve()
            for level, modes, move, doubt in zip(some, batches, moves, doubts.tolist(), strict=False):
                self.modes = torch.cat([self.modes, modes.centers.float().to(points.device)])
                self.moves = torch.cat([self.moves, (move @ inverse).float().to(points.device)])
                self.owners = torch.cat([self.owners, codes.new_tensor([[covariate, level, doubt]] * len(move))])

    def _moved(self, points: Tensor, known: Tensor, codes: Tensor, covariate: int) -> Tensor:
        levels = [level for own, level in self.levels if own == covariate]
        if not levels:
            return points
        points, temperature = points.clone(), 2 * self._temperature
        for level in levels:
            rows, own = codes == level, (self.owners[:, 0] == covariate) & (self.owners[:, 1] == level)
            scores = closeness(points[rows] @ self.whitening, known[rows], self.modes[own])
            points[rows] -= floored_softmax(scores / temperature) @ self.moves[own] * known[rows]
        return points


def _large_levels(codes: Tensor) -> list[int]:
    """Give the levels that have enough cells, the largest first."""
    sizes, levels = torch.bincount(codes).sort(descending=True, stable=True)
    return levels[sizes >= MIN_CELLS].tolist()
