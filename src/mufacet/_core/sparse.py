"""Sparse-by-dense products on any device."""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch.nn.functional import embedding_bag


class SparseMatrix:
    """A CSR matrix on a device, for ``A @ dense`` and ``A.T @ dense``.

    The product is an embedding bag: unlike torch's sparse layouts it is deterministic and runs on every device.
    """

    def __init__(self, matrix: csr_matrix, device: torch.device | str = "cpu") -> None:
        self._host = matrix
        self.shape: tuple[int, int] = matrix.shape
        self.offsets = torch.as_tensor(matrix.indptr, device=device)
        self.columns = torch.as_tensor(matrix.indices, dtype=self.offsets.dtype, device=device)
        self.values = torch.as_tensor(matrix.data, device=device)

    @cached_property
    def T(self) -> "SparseMatrix":
        """The transpose, stored by rows too."""
        return SparseMatrix(self._host.T.tocsr(), self.values.device)

    def __matmul__(self, dense: torch.Tensor) -> torch.Tensor:
        if 0 in dense.shape:
            return dense.new_zeros((self.shape[0], dense.shape[1]))
        weights = self.values.to(dense.dtype)
        return embedding_bag(
            self.columns,
            dense.contiguous(),
            self.offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )


def row_sums(matrix: csr_matrix) -> np.ndarray:
    """Sum each row."""
    return matrix @ np.ones(matrix.shape[1], dtype=matrix.dtype)


def column_sums(matrix: csr_matrix, values: np.ndarray | None = None) -> np.ndarray:
    """Sum each column in float64, with ``values`` in place of the stored ones."""
    return np.bincount(matrix.indices, matrix.data if values is None else values, matrix.shape[1])


def per_entry(matrix: csr_matrix, by_row: np.ndarray) -> np.ndarray:
    """Repeat one number a row for each of its stored entries."""
    return np.repeat(by_row, np.diff(matrix.indptr))


def with_values(matrix: csr_matrix, values: np.ndarray) -> csr_matrix:
    """Put new values on the same pattern of entries."""
    return csr_matrix((values.astype(np.float32, copy=False), matrix.indices, matrix.indptr), shape=matrix.shape)
