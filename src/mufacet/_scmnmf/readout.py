"""From scores and memberships back to every feature of a modality, on the scale of the data."""

from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mufacet._core.cells import Counts, Kind
from mufacet._core.fitted import Fitted
from mufacet._core.sparse import column_sums, per_entry, with_values
from mufacet._scmnmf.target import Target
from mufacet._scmnmf.updates import TINY, descend_rows

RIDGE = 1e-3
N_PASSES = 8


class Readout(Fitted):
    """A regression of all of a modality's features, factorised or not, on a non-negative description of the cells.

    Genes and peaks are linear in it, per unit of depth. Antibodies span orders of magnitude, so their logarithm is.
    """

    coefficients: Tensor
    calibration: Tensor
    typical_depth: Tensor

    def __init__(self, kind: Kind, is_counts: bool) -> None:
        super().__init__("coefficients", "calibration", "typical_depth")
        self.is_counts = is_counts
        self.is_binary = is_counts and kind == "atac"
        self.is_logarithmic = is_counts and kind == "adt"

    def fit(self, counts: Counts, depth: np.ndarray, basis: Tensor) -> Self:
        """Learn from cells with these total counts, described by the rows of ``basis``."""
        matrix = counts.matrix
        self.typical_depth = basis.new_tensor(np.median(depth[counts.measured]))
        if self.is_logarithmic:
            return self._fit_logarithms(counts, basis)
        # Scaling both sides by the root of the depth weights each cell by the precision of its rates.
        root = np.sqrt(depth if self.is_counts else np.ones_like(depth)).astype(np.float32)
        values = (1 if self.is_binary else matrix.data) / per_entry(matrix, root)
        target = Target([replace(counts, matrix=with_values(matrix, values))], basis.device)
        root_row = basis.new_tensor(root)[None]
        weighted = basis * root_row
        coefficients = target.collect(weighted)
        for features, gram in zip(
            target.coverage.features, target.coverage.cell_products(weighted, weighted), strict=True
        ):
            linear = coefficients[:, features]
            start = linear / gram.sum(1, keepdim=True).clamp(min=TINY)
            coefficients[:, features] = descend_rows(start, gram, linear, N_PASSES)
        # Coefficients cannot go below zero, which inflates rare features until each is brought to its total.
        fitted = target.coverage.collect(root_row, weighted, coefficients)
        self.coefficients = coefficients * target.collect(root_row) / fitted.clamp(min=TINY)
        return self

    def forward(self, basis: Tensor, depth: Tensor, features: Tensor, library_size: float | None = None) -> Tensor:
        """Give cells by ``features`` at each cell's ``depth``, 0 where it is unknown, or else at ``library_size``."""
        if library_size is not None:
            depth = torch.full_like(depth, library_size)
        if self.is_logarithmic:
            expected = self._exponential(basis) * self.calibration
            total = expected.sum(1).clamp(min=TINY)
            return expected[:, features] * torch.where(depth > 0, depth / total, 1)[:, None]
        values = basis.T @ self.coefficients[:, features]
        if not self.is_counts:
            return values
        depth = torch.where(depth > 0, depth, self.typical_depth)
        if self.is_binary:
            return values.mul_(depth[:, None]).clamp_(max=1)
        return values.mul_((depth / (self.coefficients.sum(1) @ basis).clamp(min=TINY))[:, None])

    def _fit_logarithms(self, counts: Counts, basis: Tensor) -> Self:
        target = Target([replace(counts, matrix=counts.matrix.log1p())], basis.device)
        self.coefficients = target.regress(basis, RIDGE)
        # The exponential of a mean logarithm is too small; each antibody's total puts that right.
        measured = basis.new_tensor(counts.panels[counts.panel] & counts.measured[:, None])
        fitted = (self._exponential(basis) * measured).sum(0)
        self.calibration = basis.new_tensor(column_sums(counts.matrix)) / fitted.clamp(min=TINY)
        return self

    def _exponential(self, basis: Tensor) -> Tensor:
        return (basis.T @ self.coefficients).clamp(1e-3, 30).expm1()
