"""A sparse matrix whose values follow from its rows and columns, and so need not be stored."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mufacet._linalg.sparse import SparseMatrix


@dataclass(frozen=True)
class ScaledPattern:
    """Each entry of ``pattern`` is the product of its row's number in ``rows`` and its column's in ``columns``.

    Normalised peaks are of this form. It has the methods of :class:`SparseMatrix` that a fit needs.
    """

    pattern: SparseMatrix
    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, pattern: SparseMatrix, rows: np.ndarray, columns: np.ndarray) -> Self:
        """Take the numbers to the pattern's device."""
        as_tensor = partial(torch.as_tensor, dtype=torch.float32, device=pattern.device)
        return cls(pattern, as_tensor(rows), as_tensor(columns))

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def device(self) -> torch.device:
        return self.pattern.device

    @property
    def dtype(self) -> torch.dtype:
        return self.rows.dtype

    @property
    def T(self) -> Self:
        return type(self)(self.pattern.T, self.columns, self.rows)

    def __matmul__(self, dense: Tensor) -> Tensor:
        return self.rows[:, None] * (self.pattern @ (self.columns[:, None] * dense))

    def row_squares(self) -> np.ndarray:
        """Sum each row's squares."""
        return (self.rows.square() * (self.pattern @ self.columns.square()[:, None])[:, 0]).numpy(force=True)

    def column_sums(self) -> np.ndarray:
        return self._column_moments[0]

    def column_squares(self) -> np.ndarray:
        return self._column_moments[1]

    def sum_of_squares(self) -> float:
        return float(self.row_squares().sum(dtype=float))

    def scaled_in_place(self, factor: float) -> Self:
        return replace(self, rows=factor * self.rows)

    def take_columns(self, columns: np.ndarray) -> Self:
        return type(self)(self.pattern.take_columns(columns), self.rows, self.columns[columns])

    def masked(self, mask: np.ndarray, groups: np.ndarray) -> Self:
        return replace(self, pattern=self.pattern.masked(mask, groups))

    def stored(self) -> SparseMatrix:
        """Give the same matrix with a value for each entry."""
        pattern, rows, columns = self.pattern, self.rows.numpy(force=True), self.columns.numpy(force=True)
        return pattern.with_values(pattern.of_rows(rows) * pattern.of_columns(columns))

    @cached_property
    def _column_moments(self) -> np.ndarray:
        sums = self.pattern.T @ torch.stack([self.rows, self.rows.square()], 1)
        return (sums.T * torch.stack([self.columns, self.columns.square()])).numpy(force=True).astype(float)


# What a normaliser gives.
Normalized = SparseMatrix | ScaledPattern
