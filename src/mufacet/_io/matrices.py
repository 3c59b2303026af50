"""Reading rows of any matrix that an AnnData can hold, as canonical float32 CSR."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import h5py
import numpy as np
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from dask import is_dask_collection
from scipy import sparse
from scipy.sparse import csr_matrix

from mufacet._io.keeping import without_dask
from mufacet._linalg.csr import row_runs, take_rows
from mufacet._linalg.sparse import place, stack
from mufacet._runtime import limits
from mufacet._runtime.threads import parallel_map

X, RAW = ".X", ".raw"
BYTES_PER_VALUE = 8


@dataclass(frozen=True)
class RowReader:
    """Some ``columns`` of a matrix in memory, in a file or in a dask array; a column of -1 reads as zeros.

    ``fetch`` gives the matrix anew for each read, because writing a backed object closes its file. ``stored_rows``
    places the rows in that matrix, if they are not all of it in order. ``pooling``, columns by features, adds
    columns up as they are read.
    """

    fetch: Callable[[], Any]
    columns: np.ndarray
    stored_rows: np.ndarray | None = None
    pooling: csr_matrix | None = None

    @classmethod
    def of(cls, adata: AnnData, slot: str, columns: np.ndarray) -> Self:
        """Read ``X``, ``RAW`` or a layer; ``columns`` are positions among that slot's features."""
        if adata.isbacked and slot in (X, RAW):
            if not adata.is_view:
                return cls(lambda: _matrix(adata, slot), columns)
            # Asking a backed view for its matrix would load all of it.
            parent = adata._adata_ref
            if slot == X:
                columns = np.arange(parent.n_vars)[adata._vidx][columns]
            return cls(lambda: _matrix(parent, slot), columns, np.arange(parent.n_obs)[adata._oidx])
        matrix = _matrix(adata, slot)
        if sparse.issparse(matrix) and matrix.format == "csr" and matrix.indices.dtype != matrix.indptr.dtype:
            # As read from some files. SciPy would widen all the indices each time that a row is taken.
            matrix = csr_matrix((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
        return cls(lambda: without_dask(matrix), columns)

    def select(self, columns: np.ndarray) -> Self:
        """Keep or reorder columns; -1 adds an empty one."""
        return replace(self, columns=np.where(columns >= 0, self.columns[columns], -1))

    def take(self, rows: np.ndarray) -> Self:
        """Keep or reorder rows, reading nothing; -1 adds an empty one."""
        return replace(self, stored_rows=self.position(rows))

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self.fetch().shape[0] if self.stored_rows is None else len(self.stored_rows)

    @property
    def in_memory(self) -> bool:
        """Whether the matrix is a NumPy or SciPy one."""
        return _in_memory(self.fetch())

    @property
    def by_column(self) -> bool:
        """Whether reading any row means reading all."""
        matrix = self.fetch()
        if sparse.issparse(matrix):
            return matrix.format != "csr"
        if is_dask_collection(matrix):
            return bool(matrix.numblocks[0] == 1 < matrix.numblocks[1])
        return isinstance(matrix, CSCDataset)

    @cached_property
    def seekable(self) -> bool:
        """Whether one row can be read without unpacking its neighbours."""
        values = _values(self.fetch())
        return self.in_memory or (isinstance(values, h5py.Dataset) and values.compression is None)

    @cached_property
    def n_values(self) -> int:
        """The number of values stored; estimated from the first block of a sparse dask array."""
        matrix = self.fetch()
        if is_dask_collection(matrix) and sparse.issparse(matrix._meta):
            first = matrix.blocks[0, 0].compute()
            return int(first.nnz / max(1, np.prod(first.shape)) * matrix.size)
        return int(matrix.nnz if sparse.issparse(matrix) else np.prod(_values(matrix).shape))

    @cached_property
    def n_nonzero(self) -> int:
        """About how many values a copy would hold."""
        matrix = self.fetch()
        if isinstance(matrix, np.ndarray):
            some = matrix[:: max(1, len(matrix) // 64)]
            return np.count_nonzero(some) * len(matrix) // len(some) * len(self.columns) // matrix.shape[1]
        return self.n_values * self.n_rows // matrix.shape[0] * len(self.columns) // matrix.shape[1]

    @cached_property
    def unit_rows(self) -> int:
        """The number of rows that cost no more to read than one of them."""
        matrix = self.fetch()
        if is_dask_collection(matrix):
            return matrix.chunksize[0]
        values = _values(matrix)
        return 1 if self.seekable else max(1, values.chunks[0] * matrix.shape[0] // max(1, values.shape[0]))

    @cached_property
    def block_rows(self) -> int:
        """The number of rows, in whole units, that hold a bounded number of values."""
        rows = limits.BLOCK_VALUES * self.fetch().shape[0] // max(1, self.n_values)
        return max(1, rows // self.unit_rows) * self.unit_rows

    def require_resident(self, modality: str, reason: str) -> None:
        """Refuse a matrix on disk that cannot be streamed, unless it fits in memory while being rearranged."""
        limits.require_memory(
            3 * BYTES_PER_VALUE * self.n_values,
            f"Modality {modality!r} {reason}, so it cannot be streamed, and reading it whole",
            "Write every modality as CSR, with the cells in the same order.",
        )

    def position(self, rows: np.ndarray) -> np.ndarray:
        """Give the places of rows in the stored matrix, or -1 for empty ones."""
        return rows if self.stored_rows is None else np.where(rows >= 0, self.stored_rows[rows], -1)

    def read(self, rows: np.ndarray) -> csr_matrix:
        """Copy rows, in the order given; a row of -1 reads as empty."""
        positions = self.position(rows)
        present = positions >= 0
        positions = positions[present]
        matrix = self.fetch()
        if not len(positions):
            width = len(self.columns) if self.pooling is None else self.pooling.shape[1]
            return csr_matrix((len(rows), width), dtype=np.float32)
        if isinstance(matrix, CSCDataset):
            matrix = matrix.to_memory()
        if sparse.issparse(matrix) and matrix.format != "csr":
            result = self._tidy((matrix if matrix.format == "csc" else matrix.tocsr())[positions])
        elif _in_memory(matrix):
            starts = range(self.block_rows, len(positions), self.block_rows)
            runs = row_runs(matrix, positions) if sparse.issparse(matrix) else np.split(positions, starts)
            result = self._stack(parallel_map(lambda run: self._tidy(matrix[run]), runs), len(positions))
        else:
            ascending, inverse = np.unique(positions, return_inverse=True)
            result = self._stack(map(self._tidy, self._blocks(matrix, ascending)), len(ascending))
            if not np.array_equal(ascending, positions):
                result = take_rows(result, inverse)
        return result if present.all() else spread_rows(result, present)

    def _blocks(self, matrix: Any, ascending: np.ndarray) -> Iterator[Any]:
        breaks = np.diff(ascending // self.block_rows) > 0
        gaps = np.diff(ascending) > max(self.unit_rows, 64)
        # Runs with wide gaps between them are read one by one, unless they are so short that seeking rows is better.
        if not self.seekable or np.count_nonzero(gaps) * 8 < len(ascending):
            breaks |= gaps
        for rows in np.split(ascending, np.flatnonzero(breaks) + 1):
            start, stop = int(rows[0]), int(rows[-1]) + 1
            # One seek costs about as much as reading this many values.
            if self.seekable and len(rows) * 2**15 < (stop - start) * self.n_values / matrix.shape[0]:
                yield matrix[rows]
                continue
            block = matrix[start:stop].compute() if is_dask_collection(matrix) else matrix[start:stop]
            yield block if len(rows) == stop - start else block[rows - start]

    def _stack(self, blocks: Iterator[csr_matrix], n_rows: int) -> csr_matrix:
        expected = self.n_nonzero * n_rows // self.n_rows
        return stack(map(place, blocks), expected + expected // 2).csr

    def _tidy(self, block: Any) -> csr_matrix:
        """Convert a block that nothing else refers to."""
        with np.errstate(over="ignore"):
            if sparse.issparse(block):
                # Casting comes first, so that repeated entries of a small integer type add up without overflow.
                block = csr_matrix(block.tocsr())
                block.data = block.data.astype(np.float32, copy=False)
            else:
                block = _compress(np.asarray(block))
        if not np.array_equal(self.columns, np.arange(block.shape[1])):
            kept = np.flatnonzero(self.columns >= 0)
            block = block[:, self.columns[kept]]
            indices = kept.astype(block.indices.dtype)[block.indices]
            block = csr_matrix((block.data, indices, block.indptr), shape=(block.shape[0], len(self.columns)))
        if self.pooling is not None:
            # An outer join of dense matrices has NaN for the other samples' peaks.
            block.data[np.isnan(block.data)] = 0
            block = block @ self.pooling
        block.sum_duplicates()
        if not block.data.all():
            block.eliminate_zeros()
        return block


def spread_rows(matrix: csr_matrix, present: np.ndarray) -> csr_matrix:
    """Insert an empty row wherever ``present`` is false, sharing the values."""
    indptr = matrix.indptr[np.concatenate([[0], np.cumsum(present)])]
    return csr_matrix((matrix.data, matrix.indices, indptr), shape=(len(present), matrix.shape[1]))


def entry_rows(matrix: csr_matrix) -> np.ndarray:
    """Give the row of each stored value."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def _matrix(adata: AnnData, slot: str) -> Any:
    return adata.X if slot == X else adata.raw.X if slot == RAW else adata.layers[slot]


def _in_memory(matrix: Any) -> bool:
    return isinstance(matrix, np.ndarray) or sparse.issparse(matrix)


def _values(matrix: Any) -> Any:
    return matrix.group["data"] if isinstance(matrix, CSRDataset | CSCDataset) else matrix


def _compress(dense: np.ndarray) -> csr_matrix:
    """Do what ``csr_matrix(dense)`` does, several times faster and for float16 too."""
    stored = dense != 0
    flat = np.flatnonzero(stored)
    indptr = np.searchsorted(flat, np.arange(len(dense) + 1) * dense.shape[1])
    indices = flat - np.repeat(np.arange(len(dense)) * dense.shape[1], np.diff(indptr))
    return csr_matrix((dense.ravel()[flat].astype(np.float32), indices, indptr), shape=dense.shape)
