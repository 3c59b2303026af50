"""From a description of the cells back to every feature of a modality, factorised or not, on the scale of the data."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._core.cells import Counts
from mufacet._core.fitted import Fitted
from mufacet._core.kmeans import kmeans
from mufacet._core.sparse import column_sums, per_entry, with_values
from mufacet._scmnmf.target import Target
from mufacet._scmnmf.updates import TINY, descend_rows

N_PASSES = 8
# Antibody counts span orders of magnitude. Their logarithm would be swayed by the background, this root much less.
ROOT = 4
MAX_LANDMARKS = 256
CELLS_PER_LANDMARK = 12
SHARPNESS = 4.0
BRIDGE_RIDGE = 0.1


class RateReadout(Fitted):
    """A non-negative regression of each feature's count per unit of depth; of its value, if it is not a count."""

    coefficients: Tensor
    typical_depth: Tensor

    def __init__(self, is_counts: bool, is_binary: bool) -> None:
        super().__init__("coefficients", "typical_depth")
        self.is_counts, self.is_binary = is_counts, is_counts and is_binary

    def fit(self, counts: Counts, depth: Tensor, basis: Tensor) -> None:
        """Learn from cells with these total counts, described by the non-negative rows of ``basis``."""
        self.typical_depth = depth[depth > 0].median()
        # Scaling both sides by the root of the depth weights each cell by the precision of its rates.
        root = (depth.sqrt() if self.is_counts else torch.ones_like(depth))[None]
        values = (1 if self.is_binary else counts.matrix.data) / per_entry(counts.matrix, root[0].numpy(force=True))
        target = Target([replace(counts, matrix=with_values(counts.matrix, values))], basis.device)
        weighted, coverage = basis * root, target.coverage
        coefficients = target.collect(weighted)
        for features, gram in zip(coverage.features, coverage.cell_products(weighted, weighted), strict=True):
            linear = coefficients[:, features]
            start = linear / gram.sum(1, keepdim=True).clamp(min=TINY)
            coefficients[:, features] = descend_rows(start, gram, linear, N_PASSES)
        # Coefficients cannot go below zero, which inflates rare features until each is brought to its total.
        fitted = coverage.collect(root, weighted, coefficients)
        self.coefficients = coefficients * target.collect(root) / fitted.clamp(min=TINY)

    def forward(self, basis: Tensor, depth: Tensor, features: Tensor) -> Tensor:
        """Give cells by ``features`` at each cell's ``depth``, or at a typical one where that is 0."""
        values = basis.T @ self.coefficients[:, features]
        if not self.is_counts:
            return values
        depth = torch.where(depth > 0, depth, self.typical_depth)
        if self.is_binary:
            return values.mul_(depth[:, None]).clamp_(max=1)
        return values.mul_((depth / (self.coefficients.sum(1) @ basis).clamp(min=TINY))[:, None])


class AntibodyReadout(Fitted):
    """A ridge regression of a root of the counts. Depth is not divided out, as it differs between cell types."""

    coefficients: Tensor
    calibration: Tensor

    def __init__(self, ridge: float = 1e-3) -> None:
        super().__init__("coefficients", "calibration")
        self.ridge = ridge

    def fit(self, counts: Counts, depth: Tensor, basis: Tensor) -> None:
        """Learn from cells described by the rows of ``basis``."""
        target = Target([replace(counts, matrix=counts.matrix.power(1 / ROOT))], basis.device)
        # The mean is taken out first, so that the ridge shrinks towards it.
        mean = target.regress(target.ones)
        centred = Target(target.blocks, basis.device, target.ones, mean)
        self.coefficients = torch.cat([mean, centred.regress(basis, self.ridge)])
        # The power of a mean root is too small; each antibody's total puts that right.
        measured = basis.new_tensor(counts.panels[counts.panel] & counts.measured[:, None])
        fitted = (self._uncalibrated(basis) * measured).sum(0)
        self.calibration = basis.new_tensor(column_sums(counts.matrix)) / fitted.clamp(min=TINY)

    def forward(self, basis: Tensor, depth: Tensor, features: Tensor) -> Tensor:
        """Give cells by ``features`` at each cell's ``depth``, or at its predicted one where that is 0."""
        expected = self._uncalibrated(basis) * self.calibration
        return expected[:, features] * torch.where(depth > 0, depth / expected.sum(1).clamp(min=TINY), 1)[:, None]

    def _uncalibrated(self, basis: Tensor) -> Tensor:
        return torch.addmm(self.coefficients[0], basis.T, self.coefficients[1:]).clamp(min=0.1) ** ROOT


class Bridge(Fitted):
    """A kernel regression of antibodies on the other modalities, for cells that have no antibody counts.

    A readout from W would mislead there, because it learns to lean on the factors that the antibodies alone decide.
    """

    landmarks: Tensor

    def __init__(self) -> None:
        super().__init__("landmarks")
        self.readout = AntibodyReadout(BRIDGE_RIDGE)

    def fit(self, counts: Counts, depth: Tensor, others: Tensor, seed: int) -> None:
        """Learn from cells at the positions ``others`` in the other modalities' components."""
        known = normalize(others[counts.measured])
        n_landmarks = int(np.clip(len(known) // CELLS_PER_LANDMARK, 1, MAX_LANDMARKS))
        self.landmarks, _ = kmeans(known, n_landmarks, seed=seed, n_iter=5)
        self.readout.fit(counts, depth, self._basis(others))

    def forward(self, others: Tensor, depth: Tensor, features: Tensor) -> Tensor:
        """Give cells by ``features``, as :class:`AntibodyReadout` does."""
        return self.readout(self._basis(others), depth, features)

    def _basis(self, others: Tensor) -> Tensor:
        points = normalize(others)
        nearness = torch.softmax(SHARPNESS * (2 * points @ self.landmarks.T - self.landmarks.square().sum(1)), dim=1)
        return torch.cat([points, nearness], dim=1).T
