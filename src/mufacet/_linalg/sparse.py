"""Sparse matrices that are worked on where they are multiplied.

The mathematics is written once, against :class:`SparseMatrix`. Only the steps that it is made of come twice: on the
host SciPy and NumPy are several times faster than torch, and on a GPU the entries should never come back to the host.
"""

from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import coo_matrix, csr_matrix
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from mufacet._runtime.devices import HOST, row_blocks, sum_by

# One number for each stored entry: a NumPy array or a tensor, for arithmetic with others from the same matrix.
Entries = Any
# A GPU gives each bag to one thread, so long rows are summed in pieces of at most this many entries.
PIECE = 128


def place(matrix: csr_matrix, device: torch.device = HOST) -> "SparseMatrix":
    """Make a matrix ready for work on a device. On the host it shares the arrays of ``matrix``."""
    on_host = SparseMatrix(matrix, device)
    # MPS lacks the float64 in which columns are summed.
    return TensorMatrix(*on_host.tensors, matrix.shape[1]) if device.type == "cuda" else on_host


class SparseMatrix:
    """A CSR matrix that SciPy rearranges and ``device`` multiplies. Numbers for each row or column are NumPy arrays."""

    def __init__(self, matrix: csr_matrix, device: torch.device) -> None:
        self._matrix, self.device = matrix, device
        self.shape: tuple[int, int] = matrix.shape
        self.values: Entries = matrix.data
        self.columns: Entries = matrix.indices

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' offsets, and the entries' columns and values, on the device."""
        offsets = torch.as_tensor(self._matrix.indptr, device=self.device)
        columns = torch.as_tensor(self.columns, dtype=offsets.dtype, device=self.device)
        return offsets, columns, torch.as_tensor(self.values, device=self.device)

    @cached_property
    def T(self) -> Self:
        """The transpose, stored by rows too."""
        return type(self)(self._matrix.T.tocsr(), self.device)

    def __matmul__(self, dense: Tensor) -> Tensor:
        if not len(self.values) or 0 in dense.shape:
            return dense.new_zeros((self.shape[0], dense.shape[1]))
        return self._times(dense.contiguous())

    def _times(self, dense: Tensor) -> Tensor:
        offsets, columns, values = self.tensors
        return _bag_sums(dense, offsets, columns, values)

    def dense(self) -> Tensor:
        """Give all entries, on the device."""
        return torch.as_tensor(self._matrix.toarray(), device=self.device)

    def row_lengths(self) -> np.ndarray:
        """Count each row's entries."""
        return np.diff(self._matrix.indptr)

    def column_lengths(self) -> np.ndarray:
        """Count each column's entries."""
        return torch.bincount(self.tensors[1], minlength=self.shape[1]).numpy(force=True)

    def row_sums(self) -> np.ndarray:
        """Sum each row."""
        return self._matrix @ np.ones(self.shape[1], dtype=self.values.dtype)

    def column_sums(self) -> np.ndarray:
        """Sum each column in float64."""
        # In blocks, because bincount widens all that it is given to 16 bytes an entry.
        blocks = row_blocks(len(self.values), 16)
        return sum(
            (np.bincount(self.columns[b], self.values[b], self.shape[1]) for b in blocks), np.zeros(self.shape[1])
        )

    def sum_of_squares(self) -> float:
        """Sum the entries' squares in float64."""
        return float((self.values**2).sum(dtype=float))

    def of_rows(self, numbers: np.ndarray) -> Entries:
        """Give each entry the number of its row."""
        return np.repeat(numbers, self.row_lengths())

    def of_columns(self, numbers: np.ndarray) -> Entries:
        """Give each entry the number of its column."""
        return numbers[self.columns]

    def with_values(self, values: Entries) -> Self:
        """Put new values, as float32, on the same pattern of entries."""
        arrays = values.astype(np.float32, copy=False), self.columns, self._matrix.indptr
        return type(self)(csr_matrix(arrays, shape=self.shape), self.device)

    def scaled(self, factor: float) -> Self:
        """Multiply by a number, keeping the transpose if it has been made."""
        scaled = self.with_values(self.values * factor)
        if "T" in vars(self):
            scaled.T = self.T.scaled(factor)
        return scaled

    def log1p(self) -> Self:
        """Take ``log(1 + x)`` of each entry."""
        return self.with_values(np.log1p(self.values))

    def take_rows(self, rows: np.ndarray) -> Self:
        """Keep some rows, in the order given."""
        return type(self)(self._matrix[rows], self.device)

    def take_columns(self, columns: np.ndarray) -> Self:
        """Keep some columns, each at most once, in the order given."""
        return type(self)(self._matrix[:, columns], self.device)

    def where(self, kept: Entries) -> Self:
        """Drop the entries that are not ``kept``."""
        matrix = self._matrix.copy()
        matrix.data *= kept
        matrix.eliminate_zeros()
        return type(self)(matrix, self.device)

    def moved(self, rows: Entries, columns: Entries, shape: tuple[int, int]) -> Self:
        """Move each entry to a place of its own. Entries that come to share a row keep their order."""
        entries = coo_matrix((self.values, (rows, columns)), shape=shape)
        entries.has_canonical_format = True  # Spares the search for repeats, and with it a sort.
        return type(self)(entries.tocsr(), self.device)


class TensorMatrix(SparseMatrix):
    """A matrix whose entries are tensors, and stay on their device through every step."""

    def __init__(self, offsets: Tensor, columns: Tensor, values: Tensor, n_columns: int) -> None:
        self.offsets, self.columns, self.values = offsets, columns, values
        self.shape, self.device = (len(offsets) - 1, n_columns), values.device
        self.tensors = offsets, columns, values

    @cached_property
    def T(self) -> Self:
        return self.moved(self.columns, self._rows(), (self.shape[1], self.shape[0]))

    @cached_property
    def _pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        """The pieces' offsets among the entries, the rows' offsets among the pieces, and the pieces' numbers."""
        bounds = torch.cat([self.offsets, self._range(0, len(self.values), PIECE)]).unique()
        return bounds, torch.searchsorted(bounds, self.offsets).to(bounds), self._range(len(bounds) - 1)

    def _times(self, dense: Tensor) -> Tensor:
        bounds, offsets, numbers = self._pieces
        return _bag_sums(_bag_sums(dense, bounds, self.columns, self.values), offsets, numbers)

    def dense(self) -> Tensor:
        return self.values.new_zeros(self.shape).index_put_((self._rows(), self.columns), self.values)

    def row_lengths(self) -> np.ndarray:
        return self.offsets.diff().numpy(force=True)

    def row_sums(self) -> np.ndarray:
        return (self @ self.values.new_ones(self.shape[1], 1)).numpy(force=True).ravel()

    def column_sums(self) -> np.ndarray:
        return sum_by(self.columns, self.values.double(), self.shape[1]).numpy(force=True)

    def of_rows(self, numbers: np.ndarray) -> Entries:
        return torch.as_tensor(numbers, device=self.device).index_select(0, self._rows())

    def of_columns(self, numbers: np.ndarray) -> Entries:
        return torch.as_tensor(numbers, device=self.device).index_select(0, self.columns)

    def with_values(self, values: Entries) -> Self:
        return type(self)(self.offsets, self.columns, values.float(), self.shape[1])

    def log1p(self) -> Self:
        return self.with_values(self.values.log1p())

    def take_rows(self, rows: np.ndarray) -> Self:
        chosen = torch.as_tensor(rows, device=self.device)
        lengths = self.offsets.diff()[chosen]
        offsets = pad(lengths.cumsum(0), (1, 0)).to(lengths)
        entries = (self.offsets[chosen] - offsets[:-1]).repeat_interleave(lengths)
        entries += self._range(len(entries))
        return self._gathered(offsets, entries, self.columns, self.shape[1])

    def take_columns(self, columns: np.ndarray) -> Self:
        places = np.full(self.shape[1], -1, np.int32)
        places[columns] = np.arange(len(columns))
        renumbered = self.of_columns(places).to(self.columns)
        return type(self)(self.offsets, renumbered, self.values, len(columns)).where(renumbered >= 0)

    def where(self, kept: Entries) -> Self:
        entries = kept.nonzero().ravel()
        return self._gathered(torch.searchsorted(entries, self.offsets.long()), entries, self.columns, self.shape[1])

    def moved(self, rows: Entries, columns: Entries, shape: tuple[int, int]) -> Self:
        rows, entries = rows.sort(stable=True)
        return self._gathered(torch.searchsorted(rows, self._range(shape[0] + 1).to(rows)), entries, columns, shape[1])

    def _gathered(self, offsets: Tensor, entries: Tensor, columns: Tensor, n_columns: int) -> Self:
        columns, values = (part.index_select(0, entries) for part in (columns, self.values))
        return type(self)(offsets.to(self.offsets), columns.to(self.offsets), values, n_columns)

    def _rows(self) -> Tensor:
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.values))

    def _range(self, *bounds: Any) -> Tensor:
        return torch.arange(*bounds, dtype=self.offsets.dtype, device=self.device)


def _bag_sums(dense: Tensor, offsets: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum rows of ``dense`` in bags: unlike torch's sparse layouts, this is deterministic and runs on every device."""
    weights = None if weights is None else weights.to(dense.dtype)
    return embedding_bag(rows, dense, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)
