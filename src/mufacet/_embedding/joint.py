"""All modalities' components side by side: weighted by their signal, complete, and free of batch effects."""

from copy import deepcopy
from itertools import permutations
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from mufacet._data.chunk import Chunk, Kind
from mufacet._embedding.agreement import (
    N_PREDICTORS,
    check_donors,
    predictable_share,
    warn_if_unrelated,
    warn_of_idle_modalities,
)
from mufacet._embedding.alignment import Alignment
from mufacet._embedding.batch_correction import BatchCorrection
from mufacet._embedding.cell_weights import CellWeights, Measurement, as_weights
from mufacet._embedding.filling import choose_donors, fill
from mufacet._embedding.pca import PCA
from mufacet._embedding.sample_quality import SampleQuality
from mufacet._fitted import Fitted
from mufacet._linalg.scaled_pattern import Normalized

SMALL_PANEL = 12
# The test of signal misses weak components where features differ in noise, so every component keeps some weight.
RELIABILITY_FLOOR = 0.2
# An antibody panel is chosen to tell types apart, so it packs them into few components.
WORTH = {"adt": 4}


def component_weights(pca: PCA, kind: Kind, share: float | None = None) -> Tensor:
    """Give the variance that each of a modality's components gets in the joint space, up to a common factor."""
    # Noise that differs between cells passes for weak signal, so a doubtful component counts less than its reliability.
    # On a small panel the reliability errs the other way.
    certainty = pca.reliability if len(pca.mean) <= SMALL_PANEL else pca.reliability.square()
    within = (pca.variances / pca.noise).sqrt() * certainty.clamp_min(RELIABILITY_FLOOR)
    if share is None:
        share = float(pca.reliability.clamp_min(RELIABILITY_FLOOR / 4).pow(4).sum()) * WORTH.get(kind, 1)
    return within / within.sum() * share


class Placement(NamedTuple):
    """Where cells lie in the joint space, as cells by dimensions, and their ``weights`` as cells by modalities.

    ``corrected`` is ``points`` before the weights by cell, and with no scatter where a modality was filled in. Adding
    ``offsets`` to it gives the scores as they were measured.
    """

    points: Tensor
    offsets: Tensor
    weights: Tensor
    corrected: Tensor


class JointSpace(Fitted):
    """The joint embedding that both models start from. docs/joint-space.md describes it.

    Scores are scaled, judged by sample, aligned, filled in, corrected, and last weighted by cell.
    """

    weights: Tensor
    donors: Tensor
    donor_measured: Tensor
    donor_scatter: Tensor

    def __init__(self, kinds: dict[str, Kind]) -> None:
        super().__init__("weights", "donors", "donor_measured", "donor_scatter")
        self.names = list(kinds)
        # A list, because torch restricts the names in a ModuleDict and users' names are free text.
        self.parts = nn.ModuleList(PCA() for _ in kinds)
        self.samples = SampleQuality()
        self.alignment = Alignment()
        self.correction = BatchCorrection()
        self.cell_weights = CellWeights()

    @property
    def pcas(self) -> dict[str, PCA]:
        """Each modality's reduction."""
        return {name: part for name, part in zip(self.names, self.parts, strict=True) if isinstance(part, PCA)}

    @property
    def widths(self) -> list[int]:
        """The number of columns that each modality has in the joint space."""
        return [len(pca.variances) for pca in self.pcas.values()]

    @property
    def reliability(self) -> Tensor:
        """The share of each column's variance that is signal."""
        return torch.cat([pca.reliability for pca in self.pcas.values()])

    def modality_weights(self) -> dict[str, float]:
        """Give each modality's share of the joint space's variance."""
        shares = (float(part.square().sum()) for part in self.weights.split(self.widths))
        return dict(zip(self.names, shares, strict=True))

    def transform(self, cells: Chunk) -> Tensor:
        """Give the cells' positions; each depends on that cell and its covariates alone."""
        return self.place(self.scores(cells), cells).points

    def fit_scores(self, cells: Chunk, seed: int, normalized: dict[str, Normalized] | None = None) -> list[Tensor]:
        """Learn the components. ``normalized`` holds the values of modalities whose normalisers are fitted already."""
        measured, values = self._measured(cells), normalized or {}
        check_donors(self.names, measured)
        scores = [pca.fit_transform(cells.counts[name], seed, values.get(name)) for name, pca in self.pcas.items()]
        self._vouch_for_small_panels(scores, measured)
        warn_if_unrelated(self.names, scores, [part.reliability for part in self.pcas.values()], measured)
        return scores

    def scores(self, cells: Chunk, normalized: dict[str, Normalized] | None = None) -> list[Tensor]:
        """Give each modality's scores (cells by components, of unit variance), which are zero where it is absent."""
        return [
            pca.transform(cells.counts[name], (normalized or {}).get(name))
            if name in cells.counts
            else self.weights.new_zeros(len(cells), width)
            for (name, pca), width in zip(self.pcas.items(), self.widths, strict=True)
        ]

    def fit_placement(
        self, scores: list[Tensor], cells: Chunk, seed: int, shares: dict[str, float] | None = None
    ) -> Placement:
        """Learn all that follows the components, and place the cells.

        ``shares`` sets every modality's weight in place of the learned ones, and then none is set aside in any batch.
        """
        variances = torch.cat(
            [
                component_weights(pca, cells.counts[name].kind, shares[name] if shares else None)
                for name, pca in self.pcas.items()
            ]
        )
        self.weights = (variances / variances.sum()).sqrt()
        if shares is None:
            warn_of_idle_modalities(self.modality_weights())
        raw, blocks, (groups, covariates) = torch.cat(scores, dim=1) * self.weights, self._blocks, self._design(cells)
        several, depths = len(self.names) > 1, self._log_depths(cells)
        if several:
            noise, measured = self.weights.square() * (1 - self.reliability), self._tensor(self._measured(cells))
            self.samples.fit(raw, blocks, noise, measured, depths, _batch(groups), judge=shares is None)
        usable = self._measurement(cells, depths)
        known = usable.measured.float() @ blocks.T
        aligned = self.alignment.fit_transform(raw * known, known, blocks, groups, seed)
        if several:
            rows = self._tensor(choose_donors(usable.measured.numpy(force=True), seed))
            self.donors, self.donor_measured = aligned[rows], usable.measured[rows]
        filled, lenders = self._fill(aligned, usable)
        self.correction.fit(filled, groups, cells.n_levels, covariates, seed, self.alignment.levels)
        corrected = filled - self.correction.offsets(filled, groups, covariates)
        if several:
            self.cell_weights.fit(corrected, blocks, usable, seed)
            points, _, expected = self.cell_weights.transform(corrected[rows], self._shares, usable.take(rows))
            self.donor_scatter = points - expected
        return self._weighted(raw, filled, corrected, lenders, cells, usable)

    def place(self, scores: list[Tensor], cells: Chunk) -> Placement:
        """Place cells that have these scores; each depends on that cell and its covariates alone."""
        raw, (groups, covariates) = torch.cat(scores, dim=1) * self.weights, self._design(cells)
        usable = self._measurement(cells, self._log_depths(cells))
        known = usable.measured.float() @ self._blocks.T
        filled, lenders = self._fill(self.alignment.transform(raw * known, known, groups), usable)
        corrected = filled - self.correction.offsets(filled, groups, covariates)
        return self._weighted(raw, filled, corrected, lenders, cells, usable)

    def adapted(self, cells: Chunk, scores: list[Tensor] | None = None) -> Self:
        """Give a copy that has also learned these cells' unseen batches, against the unchanged reference.

        If the reference had no batches, all the levels of ``cells`` are unseen.
        """
        if not cells.n_levels:
            return self
        raw, (groups, covariates) = torch.cat(scores or self.scores(cells), dim=1) * self.weights, self._design(cells)
        copy, n_seen, depths = deepcopy(self), self.correction.n_seen(len(cells.n_levels)), self._log_depths(cells)
        copy.samples = self.samples.adapted(raw, self._tensor(self._measured(cells)), depths, _batch(groups), n_seen[0])
        usable = copy._measurement(cells, depths)
        known = usable.measured.float() @ self._blocks.T
        copy.alignment = self.alignment.adapted(raw * known, known, groups, n_seen)
        filled, _ = self._fill(copy.alignment.transform(raw * known, known, groups), usable)
        free = ~copy.alignment.is_held(groups)
        copy.correction = self.correction.adapted(filled[free], groups[free], cells.n_levels, covariates[free])
        return copy

    def _weighted(
        self, raw: Tensor, filled: Tensor, corrected: Tensor, lenders: Tensor, cells: Chunk, usable: Measurement
    ) -> Placement:
        """Weight the corrected points by cell, and gather the result."""
        observed = self._tensor(self._measured(cells)).float() @ self._blocks.T
        offsets = torch.lerp(filled, raw, observed) - corrected
        # One modality has nothing to be weighed against, and a model of format 1 has no weights by cell.
        if not len(self.donor_scatter):
            return Placement(corrected, offsets, as_weights(self._shares, usable.measured), corrected)
        points, weights, _ = self.cell_weights.transform(corrected, self._shares, usable)
        # A mean of donors is less noisy than a measurement, and such cells would be one another's neighbours. So each
        # borrows the scatter of one donor round its state.
        parts = zip(self.donor_scatter.split(self.widths, dim=1), lenders.T, strict=True)
        borrowed = torch.cat([scatter[lender] * (lender >= 0)[:, None] for scatter, lender in parts], dim=1)
        return Placement(points + borrowed, offsets, weights, corrected)

    def _fill(self, points: Tensor, usable: Measurement) -> tuple[Tensor, Tensor]:
        measured, donor_measured = usable.measured.numpy(force=True), self.donor_measured.numpy(force=True)
        return fill(points, measured, self.widths, self.donors, donor_measured)

    def _measurement(self, cells: Chunk, log_depths: Tensor) -> Measurement:
        """Say what can be used of each cell: a modality that failed in its batch is left out, if it has another."""
        measured = self._tensor(self._measured(cells))
        if not len(self.samples.trust):
            return Measurement(measured, log_depths, torch.ones_like(log_depths))
        trust, usual = self.samples.of(_batch(self._design(cells)[0]))
        sound = measured & (trust > 0)
        return Measurement(torch.where(sound.any(1, keepdim=True), sound, measured), log_depths - usual, trust)

    def _log_depths(self, cells: Chunk) -> Tensor:
        """Give cells by modalities. Depth only compares modalities, and says nothing of values that are not counts."""
        depths = np.ones((len(cells), len(self.names)), np.float32)
        for column, (name, pca) in enumerate(self.pcas.items()):
            if len(self.names) > 1 and name in cells.counts and not cells.counts[name].normalized:
                depths[:, column] = pca.normalizer.depth(cells.counts[name])
        return self._tensor(np.log(np.maximum(depths, 1)))

    def _vouch_for_small_panels(self, scores: list[Tensor], measured: np.ndarray) -> None:
        """Count as signal what another modality predicts: a few markers of different types look like noise alone."""
        pcas = list(self.pcas.values())
        for own, other in permutations(range(len(scores)), 2):
            both, pca = measured[:, own] & measured[:, other], pcas[own]
            if len(pca.mean) <= SMALL_PANEL and both.sum() > 2 * N_PREDICTORS:
                shared = predictable_share(scores[own][both], scores[other][both]).to(pca.reliability)
                pca.reliability = pca.reliability.maximum(shared)

    @property
    def _blocks(self) -> Tensor:
        """Dimensions by modalities, with 1 in each modality's columns."""
        return self._tensor(np.repeat(np.eye(len(self.names), dtype=np.float32), self.widths, axis=0))

    @property
    def _shares(self) -> Tensor:
        return self.weights.square() @ self._blocks

    def _design(self, cells: Chunk) -> tuple[Tensor, Tensor]:
        return self._tensor(cells.groups), self._tensor(cells.covariates)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.weights.device)

    def _measured(self, cells: Chunk) -> np.ndarray:
        absent = np.zeros(len(cells), dtype=bool)
        return np.column_stack([cells.counts[name].measured if name in cells.counts else absent for name in self.names])


def _batch(groups: Tensor) -> Tensor:
    """Give the codes of the first categorical covariate. Without one, all cells are one batch."""
    return groups[:, 0] if groups.shape[1] else groups.new_zeros(len(groups))
