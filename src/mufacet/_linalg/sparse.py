"""Sparse matrices that are worked on where they are multiplied.

The mathematics is written once, against :class:`SparseMatrix`. Only the steps that it is made of come twice: on the
host SciPy and numba are several times faster than torch, and on a GPU the entries should never come back to the host.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial, reduce
from itertools import chain
from typing import Any, Self, cast

import numpy as np
import torch
from scipy.sparse import coo_matrix, csr_matrix
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from mufacet._linalg import csr
from mufacet._linalg.csr import entry_blocks, row_view, wrap
from mufacet._runtime.devices import HOST, sum_by
from mufacet._runtime.threads import Piece, parallel_each, parallel_map

# One number for each stored entry: a NumPy array or a tensor, for arithmetic with others from the same matrix.
Entries = Any
# A GPU gives each bag to one thread, so long rows are summed in pieces of at most this many entries.
PIECE = 128


def place(matrix: csr_matrix, device: torch.device = HOST) -> "SparseMatrix":
    """Make a matrix ready for work on a device. On the host it shares the arrays of ``matrix``."""
    on_host = SparseMatrix(matrix, device)
    # MPS lacks the float64 in which columns are summed.
    return TensorMatrix(*on_host.tensors, matrix.shape[1]) if device.type == "cuda" else on_host


def stack(blocks: Iterator["SparseMatrix"], capacity: int) -> "SparseMatrix":
    """Join runs of rows as they come. ``capacity`` is a guess at the entries."""
    first, second = next(blocks), next(blocks, None)
    if second is None:
        return first
    others = (block.csr for block in chain([second], blocks))
    return SparseMatrix(csr.join_rows(first.csr, others, capacity), first.device)


class SparseMatrix:
    """A CSR matrix that SciPy rearranges and ``device`` multiplies. Numbers for each row or column are NumPy arrays."""

    def __init__(self, matrix: csr_matrix, device: torch.device) -> None:
        self._matrix, self.device = matrix, device
        self.shape: tuple[int, int] = matrix.shape
        self.values: Entries = matrix.data
        self.columns: Entries = matrix.indices

    @property
    def csr(self) -> csr_matrix:
        """The matrix of a host, for SciPy."""
        return self._matrix

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' offsets, and the entries' columns and values, on the device."""
        offsets = torch.as_tensor(self._matrix.indptr, device=self.device)
        columns = torch.as_tensor(self.columns, dtype=offsets.dtype, device=self.device)
        return offsets, columns, torch.as_tensor(self.values, device=self.device)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values, and so of products."""
        return self.tensors[2].dtype

    @cached_property
    def T(self) -> Self:
        """The transpose, stored by rows too."""
        return type(self)(csr.transposed(self._matrix), self.device)

    def __matmul__(self, dense: Tensor) -> Tensor:
        if not len(self.values) or 0 in dense.shape:
            return dense.new_zeros((self.shape[0], dense.shape[1]))
        # A single column counts as contiguous with any stride, and then misses the quick kernel.
        return self._times(dense.contiguous().view(-1).view(dense.shape))

    def _times(self, dense: Tensor) -> Tensor:
        if self.device.type != "cpu" or len(self._parts) == 1:
            return _bag_sums(dense, *self.tensors)
        # Rows that fill whole cache lines are fetched faster.
        padded = pad(dense, (0, -dense.shape[1] % 16)) if dense.shape[1] > 8 else dense
        products = parallel_map(lambda part: _bag_sums(padded, *part.tensors)[:, : dense.shape[1]], self._parts)
        return torch.cat(list(products))

    @cached_property
    def _parts(self) -> list["SparseMatrix"]:
        """Runs of rows that are worth a thread each in a product."""
        runs = entry_blocks(self._matrix.indptr, 2)
        return [SparseMatrix(row_view(self._matrix, rows), self.device) for rows in runs]

    def _over_blocks(self, work: Callable[[csr_matrix], Piece]) -> Iterator[Piece]:
        runs = entry_blocks(self._matrix.indptr)
        return parallel_map(lambda rows: work(row_view(self._matrix, rows)), runs)

    def dense(self) -> Tensor:
        """Give all entries, on the device."""
        return torch.as_tensor(self._matrix.toarray(), device=self.device)

    def row_lengths(self) -> np.ndarray:
        """Count each row's entries."""
        return np.diff(self._matrix.indptr)

    def column_lengths(self) -> np.ndarray:
        """Count each column's entries."""
        return reduce(np.add, self._over_blocks(csr.column_counts))

    def row_sums(self) -> np.ndarray:
        """Sum each row."""
        sums, filled = np.zeros(self.shape[0], self.values.dtype), self.row_lengths() > 0
        sums[filled] = np.add.reduceat(self.values, self._matrix.indptr[:-1][filled])
        return sums

    def column_sums(self) -> np.ndarray:
        """Sum each column in float64."""
        return reduce(np.add, self._over_blocks(csr.column_sums))

    def column_squares(self) -> np.ndarray:
        """Sum each column's squares in float64."""
        return reduce(np.add, self._over_blocks(partial(csr.column_sums, squared=True)))

    def sum_of_squares(self) -> float:
        """Sum the entries' squares in float64."""
        return float(sum(self._over_blocks(lambda block: np.square(block.data).sum(dtype=float))))

    def of_rows(self, numbers: np.ndarray) -> Entries:
        """Give each entry the number of its row."""
        return np.repeat(numbers, self.row_lengths())

    def of_columns(self, numbers: np.ndarray) -> Entries:
        """Give each entry the number of its column."""
        return numbers.take(self.columns)

    def with_values(self, values: Entries) -> Self:
        """Put new values, as float32, on the same pattern of entries."""
        arrays = values.astype(np.float32, copy=False), self.columns, self._matrix.indptr
        return type(self)(wrap(*arrays, self.shape[1]), self.device)

    def stored(self) -> Self:
        """Give the matrix with a value for each entry, as this one has."""
        return self

    def pattern(self) -> Self:
        """Give a one for each entry. The ones are booleans, which take little room and which a product skips."""
        ones = np.ones(len(self.values), bool)
        return type(self)(wrap(ones, self.columns, self._matrix.indptr, self.shape[1]), self.device)

    def update(self, new_values: Callable[[Self, slice], Entries]) -> None:
        """Replace the values in place, given a function of a run of rows and their positions. No one may share them."""

        def replace(rows: slice) -> None:
            block = type(self)(row_view(self._matrix, rows), self.device)
            block.values[:] = new_values(block, rows)

        parallel_each(replace, entry_blocks(self._matrix.indptr))

    def scaled_in_place(self, factor: float) -> Self:
        """Multiply by a number, keeping the transpose if it has been made. This matrix must not be used again."""
        self.values *= factor
        scaled = self.with_values(self.values)
        if "T" in vars(self):
            scaled.T = self.T.scaled_in_place(factor)
        return scaled

    def log1p(self) -> Self:
        """Take ``log(1 + x)`` of each entry."""
        return self.with_values(np.log1p(self.values))

    def take_rows(self, rows: np.ndarray) -> Self:
        """Keep some rows, in the order given."""
        return type(self)(self._matrix[rows], self.device)

    def take_columns(self, columns: np.ndarray) -> Self:
        """Keep some columns, each at most once, in the order given."""
        places = np.full(self.shape[1], -1, self.columns.dtype)
        places[columns] = np.arange(len(columns))

        def taken(block: csr_matrix) -> SparseMatrix:
            arrays = csr.renumbered(block.data, block.indices, block.indptr, places)
            return SparseMatrix(wrap(*arrays, len(columns)), self.device)

        return cast(Self, stack(self._over_blocks(taken), len(self.values)))

    def where(self, kept: Entries) -> Self:
        """Drop the entries that are not ``kept``."""
        entries = np.flatnonzero(kept)
        offsets = np.searchsorted(entries, self._matrix.indptr).astype(self._matrix.indptr.dtype)
        return type(self)(wrap(self.values[entries], self.columns[entries], offsets, self.shape[1]), self.device)

    def masked(self, mask: np.ndarray, groups: np.ndarray) -> Self:
        """Keep in each row the columns that its group's row of ``mask`` marks."""

        def kept(rows: slice) -> SparseMatrix:
            block = SparseMatrix(row_view(self._matrix, rows), self.device)
            return block.where(mask.ravel().take(block.of_rows(groups[rows] * self.shape[1]) + block.columns))

        return cast(Self, stack(parallel_map(kept, entry_blocks(self._matrix.indptr)), len(self.values)))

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

    def column_lengths(self) -> np.ndarray:
        return torch.bincount(self.columns, minlength=self.shape[1]).numpy(force=True)

    def column_squares(self) -> np.ndarray:
        return self.with_values(self.values**2).column_sums()

    def sum_of_squares(self) -> float:
        return float(self.values.square().sum(dtype=torch.float64))

    def update(self, new_values: Callable[[Self, slice], Entries]) -> None:
        self.values[:] = new_values(self, slice(0, self.shape[0]))

    def column_sums(self) -> np.ndarray:
        return sum_by(self.columns, self.values.double(), self.shape[1]).numpy(force=True)

    def of_rows(self, numbers: np.ndarray) -> Entries:
        return torch.as_tensor(numbers, device=self.device).index_select(0, self._rows())

    def of_columns(self, numbers: np.ndarray) -> Entries:
        return torch.as_tensor(numbers, device=self.device).index_select(0, self.columns)

    def with_values(self, values: Entries) -> Self:
        return type(self)(self.offsets, self.columns, values.float(), self.shape[1])

    def pattern(self) -> Self:
        return type(self)(self.offsets, self.columns, torch.ones_like(self.values, dtype=torch.bool), self.shape[1])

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

    def masked(self, mask: np.ndarray, groups: np.ndarray) -> Self:
        return self.where(torch.as_tensor(mask, device=self.device)[self.of_rows(groups), self.columns])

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
    weights = None if weights is None or weights.dtype == torch.bool else weights.to(dense.dtype)
    return embedding_bag(rows, dense, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)
