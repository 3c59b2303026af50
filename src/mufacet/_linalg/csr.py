"""SciPy's CSR matrices, rearranged a block of rows at a time, on several threads.

The first touch of fresh memory can cost more than all the work that is then done in it. So nothing here holds a large
matrix twice, and the threads share the writing too.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import numpy as np
from numba import njit
from scipy.sparse import csr_matrix

from mufacet._runtime.threads import parallel_each, parallel_map

# The host works on blocks of rows with about this many entries: they stay in the cache, and their memory is used again.
BLOCK_ENTRIES = 2**19


def wrap(values: np.ndarray, columns: np.ndarray, offsets: np.ndarray, n_columns: int) -> csr_matrix:
    """Wrap arrays as they are. SciPy's constructor would copy a view of a much larger array."""
    matrix = csr_matrix((len(offsets) - 1, n_columns), dtype=values.dtype)
    matrix.data, matrix.indices, matrix.indptr = values, columns, offsets
    return matrix


def entry_blocks(offsets: np.ndarray, n_blocks: int = 1) -> list[slice]:
    """Split rows into runs with about as many entries as ``n_blocks`` blocks."""
    size = n_blocks * BLOCK_ENTRIES
    bounds = np.unique([0, *np.searchsorted(offsets, np.arange(size, offsets[-1], size)), len(offsets) - 1]).tolist()
    return [slice(start, stop) for start, stop in pairwise(bounds)] or [slice(0, 0)]


def row_view(matrix: csr_matrix, rows: slice) -> csr_matrix:
    """Give a run of rows that shares the matrix's entries."""
    offsets = matrix.indptr[rows.start : rows.stop + 1]
    entries = slice(offsets[0], offsets[-1])
    return wrap(matrix.data[entries], matrix.indices[entries], offsets - offsets[0], matrix.shape[1])


def row_runs(matrix: csr_matrix, rows: np.ndarray) -> list[np.ndarray]:
    """Split a list of rows into runs with about a block of entries each."""
    offsets = np.concatenate([[0], np.cumsum(matrix.indptr[rows + 1] - matrix.indptr[rows])])
    return [rows[run] for run in entry_blocks(offsets)]


def join_rows(first: csr_matrix, others: Iterable[csr_matrix], capacity: int) -> csr_matrix:
    """Join runs of rows as they come. ``capacity`` is a guess at the entries; what is not written takes no memory."""
    stores = [[np.empty(capacity, first.dtype), np.empty(capacity, np.int32)]]
    lengths = [np.zeros(1, np.int64)]

    def copies() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        used = 0
        for block in chain([first], others):
            if used + block.nnz > len(stores[-1][0]):
                stores[-1] = [array[:used] for array in stores[-1]]
                stores.append([np.empty(max(capacity, block.nnz), array.dtype) for array in stores[-1]])
                used = 0
            for array, part in zip(stores[-1], (block.data, block.indices), strict=True):
                yield array[used : used + block.nnz], part
            used += block.nnz
            lengths.append(np.diff(block.indptr))
        stores[-1] = [array[:used] for array in stores[-1]]

    parallel_each(lambda pair: np.copyto(*pair), copies())
    values, columns = stores[0] if len(stores) == 1 else map(np.concatenate, zip(*stores, strict=True))
    index_type = np.int32 if len(values) < 2**31 else np.int64
    offsets = np.concatenate(lengths).cumsum(dtype=index_type)
    return wrap(values, columns.astype(index_type, copy=False), offsets, first.shape[1])


def take_rows(matrix: csr_matrix, rows: np.ndarray) -> csr_matrix:
    """Copy the rows at some positions, in the order given."""
    first, *others = row_runs(matrix, rows)
    if not others:
        return matrix[rows]
    return join_rows(matrix[first], parallel_map(matrix.__getitem__, others), int(np.diff(matrix.indptr)[rows].sum()))


def transposed(matrix: csr_matrix) -> csr_matrix:
    """Give the transpose. Each run of rows is told where its entries of each column go, and then moves them alone."""
    runs = entry_blocks(matrix.indptr, 8)
    counts = np.stack(list(parallel_map(lambda rows: column_counts(row_view(matrix, rows)), runs)))
    offsets = np.concatenate([[0], counts.sum(0).cumsum()])
    starts = offsets[:-1] + counts.cumsum(0) - counts
    values, rows = np.empty_like(matrix.data), np.empty_like(matrix.indices)
    # Every run writes all over the result, so threads would wait for the same fresh pages.
    pages = [page for array in (values, rows) for page in np.array_split(array, len(runs))]
    parallel_each(lambda page: page.fill(0), pages)

    def move(number: int) -> None:
        run = runs[number]
        _move_by_column(matrix.data, matrix.indices, matrix.indptr, run.start, run.stop, starts[number], values, rows)

    parallel_each(move, range(len(runs)))
    return wrap(values, rows, offsets.astype(matrix.indptr.dtype), matrix.shape[0])


@njit(nogil=True, cache=True)
def _move_by_column(
    values: np.ndarray,
    columns: np.ndarray,
    offsets: np.ndarray,
    start: int,
    stop: int,
    places: np.ndarray,
    new_values: np.ndarray,
    new_rows: np.ndarray,
) -> None:
    for row in range(start, stop):
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            column = np.uint32(columns[entry])
            place = np.uint64(places[column])
            new_values[place], new_rows[place] = values[entry], row
            places[column] += 1


def column_sums(matrix: csr_matrix, *, squared: bool = False) -> np.ndarray:
    """Sum each column's entries, or their squares, in float64."""
    return _column_sums(matrix.indices, matrix.data**2 if squared else matrix.data, matrix.shape[1])


@njit(nogil=True, cache=True)
def _column_sums(columns: np.ndarray, values: np.ndarray, n_columns: int) -> np.ndarray:
    sums = np.zeros(n_columns)
    for entry in range(len(columns)):
        sums[np.uint32(columns[entry])] += values[entry]
    return sums


def column_counts(matrix: csr_matrix) -> np.ndarray:
    """Count the entries of each column."""
    counts = np.zeros((1, matrix.shape[1]), np.int32)
    count_by_group(matrix.indices, matrix.indptr, np.zeros(matrix.shape[0], np.int64), counts)
    return counts[0].astype(np.int64)


@njit(nogil=True, cache=True)
def count_by_group(columns: np.ndarray, offsets: np.ndarray, groups: np.ndarray, counts: np.ndarray) -> None:
    """Add each row's entries to its group's row of ``counts``, unless that is -1."""
    for row, group in enumerate(groups):
        if group >= 0:
            own = counts[group]
            for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                own[np.uint32(columns[entry])] += 1


@njit(nogil=True, cache=True)
def renumbered(
    values: np.ndarray, columns: np.ndarray, offsets: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move each entry to its column's place, and drop those whose place is -1."""
    new_values, new_columns, new_offsets = np.empty_like(values), np.empty_like(columns), np.zeros_like(offsets)
    n = 0
    for row in range(len(offsets) - 1):
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            # Every entry is written and only the kept are counted, which spares a branch that cannot be predicted.
            place = places[np.uint32(columns[entry])]
            new_values[np.uint64(n)], new_columns[np.uint64(n)] = values[entry], place
            n += place >= 0
        new_offsets[row + 1] = n
    return new_values[:n], new_columns[:n], new_offsets
