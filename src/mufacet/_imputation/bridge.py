"""Predicting antibody counts from the other modalities."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._data.chunk import Chunk
from mufacet._embedding.joint import JointSpace
from mufacet._fitted import Fitted
from mufacet._imputation.readout import ridge_regression
from mufacet._linalg.kmeans import kmeans

# Antibody counts span orders of magnitude. Their logarithm would be swayed by the background, this root much less.
ROOT = 4
MAX_LANDMARKS = 256
CELLS_PER_LANDMARK = 12
SHARPNESS = 4.0
RIDGE = 0.1
# The spread that log depth gets beside unit vectors.
DEPTH_WEIGHT = 0.2


class Bridge(Fitted):
    """A kernel regression of the antibodies ``name`` on the other modalities, for cells that have no antibody counts.

    A read-out from the embedding does worse there: it learns to lean on what the antibodies alone decide.
    """

    depth_moments: Tensor
    landmarks: Tensor
    coefficients: Tensor
    calibration: Tensor

    def __init__(self, name: str) -> None:
        super().__init__("depth_moments", "landmarks", "coefficients", "calibration")
        self.name = name

    def fit(self, joint: JointSpace, cells: Chunk, positions: Tensor, seed: int) -> None:
        """Learn from cells at these positions in the joint space."""
        counts, depths = cells.counts[self.name], self._log_depths(joint, cells)
        mean = depths.nanmean(0)
        self.depth_moments = torch.stack([mean, (depths - mean).square().nanmean(0).sqrt().clamp(min=0.1)])
        points = self._points(joint, positions, depths)
        n_landmarks = int(np.clip(counts.measured.sum() // CELLS_PER_LANDMARK, 1, MAX_LANDMARKS))
        self.landmarks, _ = kmeans(points[counts.measured], n_landmarks, seed=seed, n_iter=5)
        terms = self._terms(points)
        ridge = RIDGE * terms[counts.measured].square().sum(0)
        ridge[0] = 0
        self.coefficients = ridge_regression(replace(counts, matrix=counts.matrix.power(1 / ROOT)), terms, ridge)
        # The power of a mean root is too small; each antibody's total puts that right.
        fitted = self._uncalibrated(terms) * terms.new_tensor(counts.panels[counts.panel] & counts.measured[:, None])
        self.calibration = terms.new_tensor(counts.on(terms.device).column_sums()) / fitted.sum(0).clamp(min=1e-30)

    def forward(self, joint: JointSpace, cells: Chunk, positions: Tensor) -> Tensor:
        """Give expected counts, cells by antibodies, at the predicted depth."""
        points = self._points(joint, positions, self._log_depths(joint, cells))
        return self._uncalibrated(self._terms(points)) * self.calibration

    def _log_depths(self, joint: JointSpace, cells: Chunk) -> Tensor:
        others = [part.normalizer.depth(cells.counts[name]) for name, part in joint.pcas.items() if name != self.name]
        depths = joint.weights.new_tensor(np.column_stack(others))
        return torch.where(depths > 0, depths.log(), torch.nan)

    def _points(self, joint: JointSpace, positions: Tensor, depths: Tensor) -> Tensor:
        parts = zip(joint.names, positions.split(joint.widths, dim=1), strict=True)
        others = torch.cat([part for name, part in parts if name != self.name], dim=1)
        standard = ((depths - self.depth_moments[0]) / self.depth_moments[1]).nan_to_num().clamp(-3, 3)
        return torch.cat([normalize(others), DEPTH_WEIGHT * standard], dim=1)

    def _terms(self, points: Tensor) -> Tensor:
        nearness = torch.softmax(SHARPNESS * (2 * points @ self.landmarks.T - self.landmarks.square().sum(1)), dim=1)
        return torch.cat([torch.ones_like(points[:, :1]), points, nearness], dim=1)

    def _uncalibrated(self, terms: Tensor) -> Tensor:
        return (terms @ self.coefficients).clamp(min=0.1) ** ROOT
