"""All modalities' components side by side: weighted by their signal, complete, and free of batch effects."""

from copy import deepcopy
from itertools import permutations
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from mufacet._data.chunk import Chunk, Kind
from mufacet._embedding.agreement import N_PREDICTORS, check_donors, predictable_share, warn_if_unrelated
from mufacet._embedding.batch_correction import BatchCorrection
from mufacet._embedding.pca import PCA
from mufacet._fitted import Fitted
from mufacet._linalg.neighbors import nearest_neighbors
from mufacet._linalg.sparse import SparseMatrix

N_DONORS = 4_096
N_NEIGHBORS = 10
SMALL_PANEL = 12
RELIABILITY_FLOOR = 0.05
# An antibody panel is chosen to tell types apart, so it packs them into few components.
WORTH = {"adt": 4}


def component_weights(pca: PCA, kind: Kind, share: float | None = None) -> Tensor:
    """Give the variance that each of a modality's components gets in the joint space, up to a common factor."""
    reliability = pca.reliability.clamp_min(RELIABILITY_FLOOR)
    within = (pca.variances / pca.noise).sqrt() * reliability
    if share is None:
        share = float(reliability.pow(4).sum()) * WORTH.get(kind, 1)
    return within / within.sum() * share


class JointSpace(Fitted):
    """The linear joint embedding that both models start from."""

    weights: Tensor
    donors: Tensor
    donor_measured: Tensor

    def __init__(self, kinds: dict[str, Kind]) -> None:
        super().__init__("weights", "donors", "donor_measured")
        self.names = list(kinds)
        # A list, because torch restricts the names in a ModuleDict and users' names are free text.
        self.parts = nn.ModuleList(PCA() for _ in kinds)
        self.correction = BatchCorrection()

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

    def fit_transform(self, cells: Chunk, seed: int, shares: dict[str, float] | None = None) -> Tensor:
        """Learn the components, weights and batch effects, and give the cells' positions.

        ``shares`` sets every modality's weight, in place of the learned ones.
        """
        points = self.fit_uncorrected(cells, seed, shares, {})
        return points - self.offsets(points, cells)

    def fit_uncorrected(
        self, cells: Chunk, seed: int, shares: dict[str, float] | None, normalized: dict[str, SparseMatrix]
    ) -> Tensor:
        """Learn as ``fit_transform`` does, and give the positions with the batch effects still in them.

        ``normalized`` holds the values of the modalities whose normalisers have been fitted already.
        """
        measured = self._measured(cells)
        check_donors(self.names, measured)
        scores = [pca.fit_transform(cells.counts[name], seed, normalized.get(name)) for name, pca in self.pcas.items()]
        self._vouch_for_small_panels(scores, measured)
        warn_if_unrelated(self.names, scores, [part.reliability for part in self.pcas.values()], measured)
        variances = torch.cat(
            [
                component_weights(pca, cells.counts[name].kind, shares[name] if shares else None)
                for name, pca in self.pcas.items()
            ]
        )
        self.weights = (variances / variances.sum()).sqrt()
        points = torch.cat(scores, dim=1) * self.weights
        if len(self.names) > 1:
            order = np.random.default_rng(seed).permutation(len(cells))
            patterns = measured[order] @ 2.0 ** np.arange(len(self.names))
            rows = np.concatenate([order[patterns == pattern][:N_DONORS] for pattern in np.unique(patterns)])
            self.donors, self.donor_measured = points[rows], torch.as_tensor(measured[rows], device=points.device)
        points = self._filled(points, measured)
        groups, covariates = self._design(cells)
        self.correction.fit(points, groups, cells.n_levels, covariates, seed)
        return points

    def transform(self, cells: Chunk) -> Tensor:
        """Give the cells' positions; each depends on that cell alone."""
        points = self.uncorrected(cells, {})
        return points - self.offsets(points, cells)

    def offsets(self, points: Tensor, cells: Chunk) -> Tensor:
        """Give the part of the uncorrected positions that is due to batches and covariates."""
        return self.correction.offsets(points, *self._design(cells))

    def adapted(self, cells: Chunk) -> Self:
        """Give a copy that has also learned the effects of these cells' unseen batches."""
        if not cells.n_levels:
            return self
        groups, covariates = self._design(cells)
        copy = deepcopy(self)
        copy.correction = self.correction.adapted(self.uncorrected(cells, {}), groups, cells.n_levels, covariates)
        return copy

    def _vouch_for_small_panels(self, scores: list[Tensor], measured: np.ndarray) -> None:
        """Count as signal what another modality predicts: a few markers of different types look like noise alone."""
        pcas = list(self.pcas.values())
        for own, other in permutations(range(len(scores)), 2):
            both, pca = measured[:, own] & measured[:, other], pcas[own]
            if len(pca.mean) <= SMALL_PANEL and both.sum() > 2 * N_PREDICTORS:
                shared = predictable_share(scores[own][both], scores[other][both]).to(pca.reliability)
                pca.reliability = pca.reliability.maximum(shared)

    def _design(self, cells: Chunk) -> tuple[Tensor, Tensor]:
        device = self.weights.device
        return torch.as_tensor(cells.groups, device=device), torch.as_tensor(cells.covariates, device=device)

    def _measured(self, cells: Chunk) -> np.ndarray:
        absent = np.zeros(len(cells), dtype=bool)
        return np.column_stack([cells.counts[name].measured if name in cells.counts else absent for name in self.names])

    def uncorrected(self, cells: Chunk, normalized: dict[str, SparseMatrix]) -> Tensor:
        """Give the cells' positions with the batch effects still in them, using the ``normalized`` values at hand."""
        scores = [
            pca.transform(cells.counts[name], normalized.get(name))
            if name in cells.counts
            else self.weights.new_zeros(len(cells), width)
            for (name, pca), width in zip(self.pcas.items(), self.widths, strict=True)
        ]
        return self._filled(torch.cat(scores, dim=1) * self.weights, self._measured(cells))

    def _filled(self, points: Tensor, measured: np.ndarray) -> Tensor:
        """Give a cell that lacks a modality the mean of its nearest donors, found in the modalities that they share."""
        incomplete = measured.any(1) & ~measured.all(1)
        owner = np.repeat(np.arange(len(self.names)), self.widths)
        donor_measured = self.donor_measured.numpy(force=True)
        for pattern in np.unique(measured[incomplete], axis=0):
            rows = np.flatnonzero((measured == pattern).all(1))
            own, known = points[rows], pattern.copy()
            # A modality filled in one round can bridge to another in the next.
            for target in np.tile(np.flatnonzero(~pattern), len(pattern) - 1):
                if known[target]:
                    continue
                shared = _best_bridge(donor_measured, target, known)
                if shared.any():
                    donors = self.donors[donor_measured[:, target] & donor_measured[:, shared].all(1)]
                    nearest, _ = nearest_neighbors(own[:, shared[owner]], donors[:, shared[owner]], N_NEIGHBORS)
                    own[:, owner == target] = donors[:, owner == target][nearest].mean(1)
                    known[target] = True
            points[rows] = own
        return points


def _best_bridge(donor_measured: np.ndarray, target: int, known: np.ndarray) -> np.ndarray:
    """Choose among the known modalities those that donors of ``target`` have too: many of them, in many donors."""
    overlaps, sizes = np.unique(donor_measured[donor_measured[:, target]] & known, axis=0, return_counts=True)
    return overlaps[np.argmax(overlaps.sum(1) * np.log1p(sizes))]
