"""One modality of a data set, held in memory or read from disk on demand."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_matrix

from mufacet._data.scan import Scan, drop_nan
from mufacet._io.matrices import BYTES_PER_VALUE, RowReader
from mufacet._linalg.csr import entry_blocks, row_view, take_rows
from mufacet._runtime import limits
from mufacet._runtime.threads import one_thread_an_operation, parallel_each, read_ahead


@dataclass(frozen=True)
class Modality:
    """The checked values of a modality, with a row for each cell of a data set and a column for each model feature.

    ``panel`` and ``panels`` are as in :class:`~mufacet._data.chunk.Counts`, ``depths`` has each cell's total, and
    ``checksums`` a number that changes with any of its values.

    The other fields say where the values came from, and so where results go. ``holder`` is the key in a MuData, or
    ``None`` for an AnnData, and ``slot`` is the matrix that was read, or ``None`` if a query lacks the modality.
    ``rows`` and ``columns`` give the position there of each cell and feature, or -1. ``owned`` lists all the columns
    there that are this modality's. ``obsm_key`` is set for antibodies that were read from ``obsm``.
    """

    values: csr_matrix | RowReader
    panel: np.ndarray
    panels: np.ndarray
    depths: np.ndarray
    checksums: np.ndarray
    has_nan: bool
    holder: str | None
    slot: str | None
    rows: np.ndarray
    columns: np.ndarray
    owned: np.ndarray
    obsm_key: str | None = None

    @classmethod
    def absent(cls, n_cells: int, n_features: int) -> Self:
        """Stand in for a modality that no cell has."""
        return cls(
            values=csr_matrix((n_cells, n_features), dtype=np.float32),
            panel=np.full(n_cells, -1),
            panels=np.ones((1, n_features), dtype=bool),
            depths=np.zeros(n_cells, np.float32),
            checksums=np.zeros(n_cells, np.float32),
            has_nan=False,
            holder=None,
            slot=None,
            rows=np.full(n_cells, -1),
            columns=np.full(n_features, -1),
            owned=np.empty(0, int),
        )

    def read(self, rows: np.ndarray | None) -> csr_matrix:
        """Give the values of some cells or of all, with no copy if they are a run of rows in memory."""
        if not isinstance(self.values, RowReader):
            if rows is not None and len(rows) and (np.diff(rows) == 1).all():
                return row_view(self.values, slice(rows[0], rows[-1] + 1))
            return self.values if rows is None else take_rows(self.values, rows)
        block = self.values.read(np.arange(len(self.panel)) if rows is None else rows)
        if self.has_nan:
            drop_nan(block)
        return block

    def take(self, rows: np.ndarray) -> Self:
        """Keep some of the cells, reading nothing from disk."""
        values = self.values.take(rows) if isinstance(self.values, RowReader) else self.values[rows]
        by_cell = {name: getattr(self, name)[rows] for name in ("panel", "depths", "checksums", "rows")}
        return replace(self, values=values, **by_cell)


def streamed_modalities(readers: dict[str, RowReader], copy: bool) -> list[str]:
    """Choose the modalities to leave where they are, refusing at once if the others cannot be held in memory."""
    large = [name for name, r in readers.items() if not (copy and r.in_memory) and r.n_values > limits.RESIDENT_VALUES]
    streamed = [name for name in large if not readers[name].by_column]
    order = storage_order([readers[name] for name in streamed]) if streamed else np.empty(0, int)
    for name in list(streamed):
        reader = readers[name]
        visited = reader.position(order)
        blocks = visited[visited >= 0] // reader.block_rows
        # Following another modality's order would unpack each compressed block many times over.
        if not reader.seekable and np.count_nonzero(np.diff(blocks)) > 4 * len(np.unique(blocks)):
            reader.require_resident(name, "is compressed and lists its cells in another order than the others")
            streamed.remove(name)
    held = [reader for name, reader in readers.items() if name not in streamed]
    limits.require_memory(
        sum(BYTES_PER_VALUE * reader.n_nonzero for reader in held),
        "A working copy of the counts",
        "Write the data to a file and open it with mufacet.read_backed, so that it is streamed.",
    )
    return streamed


def storage_order(readers: list[RowReader]) -> np.ndarray:
    """Order cells as the largest matrix stores them, then those that it lacks as the next does."""
    largest_last = sorted(readers, key=lambda reader: reader.n_values)
    positions = [reader.position(np.arange(reader.n_rows)) for reader in largest_last]
    return np.lexsort([np.where(position >= 0, position, np.inf) for position in positions])


@one_thread_an_operation()
def scan_values(reader: RowReader, scan: Scan, *, stream: bool) -> csr_matrix | RowReader:
    """Pass all values through ``scan``, and give them as a copy in memory or, when streaming, as their reader."""
    if not stream:
        cells = np.arange(reader.n_rows)
        matrix = reader.read(cells)
        parallel_each(lambda run: scan.add(cells[run], row_view(matrix, run)), entry_blocks(matrix.indptr))
        if scan.has_nan:
            drop_nan(matrix)
        return matrix
    order = storage_order([reader])
    order = order[reader.position(order) >= 0]
    blocks = np.split(order, np.flatnonzero(np.diff(reader.position(order) // reader.block_rows)) + 1)
    deque(read_ahead(lambda cells: scan.add(cells, reader.read(cells)), blocks), maxlen=0)
    return reader
