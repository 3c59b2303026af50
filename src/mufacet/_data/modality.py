"""One modality of a data set, held in memory or read from disk on demand."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_matrix

from mufacet._data.scan import Scan, drop_nan
from mufacet._io.matrices import BYTES_PER_VALUE, RowReader
from mufacet._runtime import limits
from mufacet._runtime.prefetch import read_ahead


@dataclass(frozen=True)
class Place:
    """Where a modality came from, and so where its results go.

    ``holder`` is its key in a MuData, or ``None`` for an AnnData, and ``slot`` is the matrix that was read. ``rows``
    and ``columns`` give the position there of each of the data set's cells and features, or -1. ``owned`` lists all the
    columns there that are this modality's.
    """

    holder: str | None
    slot: str
    rows: np.ndarray
    columns: np.ndarray
    owned: np.ndarray


@dataclass(frozen=True)
class Modality:
    """The values of a modality for every cell of a data set; ``place`` is ``None`` if a query lacks the modality."""

    values: csr_matrix | RowReader
    place: Place | None
    panel: np.ndarray
    panels: np.ndarray
    has_nan: bool = False

    @classmethod
    def absent(cls, n_cells: int, n_features: int) -> Self:
        """Stand in for a modality that no cell has."""
        empty = csr_matrix((n_cells, n_features), dtype=np.float32)
        return cls(empty, None, np.full(n_cells, -1), np.ones((1, n_features), dtype=bool))

    def read(self, rows: np.ndarray | None) -> csr_matrix:
        """Give the values of some cells or, with no copy if they are in memory, of all."""
        if not isinstance(self.values, RowReader):
            return self.values if rows is None else self.values[rows]
        assert self.place is not None
        block = self.values.read(self.place.rows if rows is None else self.place.rows[rows])
        if self.has_nan:
            drop_nan(block)
        return block

    def take(self, rows: np.ndarray) -> Self:
        """Keep some of the cells, reading nothing from disk."""
        return replace(
            self,
            values=self.values if isinstance(self.values, RowReader) else self.values[rows],
            place=None if self.place is None else replace(self.place, rows=self.place.rows[rows]),
            panel=self.panel[rows],
        )


def streamed_modalities(readers: dict[str, RowReader], rows: dict[str, np.ndarray], copy: bool) -> list[str]:
    """Choose the modalities to leave where they are, refusing at once if the others cannot be held in memory."""
    large = [name for name, r in readers.items() if not (copy and r.in_memory) and r.n_values > limits.RESIDENT_VALUES]
    streamed = [name for name in large if not readers[name].by_column]
    order = storage_order([(readers[name], rows[name]) for name in streamed]) if streamed else np.empty(0, int)
    for name in list(streamed):
        reader, visited = readers[name], rows[name][order]
        blocks = reader.position(visited[visited >= 0]) // reader.block_rows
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


def storage_order(on_disk: list[tuple[RowReader, np.ndarray]]) -> np.ndarray:
    """Order cells as the largest matrix stores them, then those that it lacks as the next does."""
    largest_last = sorted(on_disk, key=lambda entry: entry[0].n_values)
    return np.lexsort([np.where(rows >= 0, reader.position(rows), np.inf) for reader, rows in largest_last])


def scan_values(reader: RowReader, rows: np.ndarray, scan: Scan, *, stream: bool) -> csr_matrix | RowReader:
    """Pass all values through ``scan``, and give them as a copy in memory or, when streaming, as their reader."""
    if not stream:
        matrix = reader.read(rows)
        scan.add(np.arange(len(rows)), matrix)
        return matrix
    order = storage_order([(reader, rows)])[: np.count_nonzero(rows >= 0)]
    blocks = np.split(order, np.flatnonzero(np.diff(reader.position(rows[order]) // reader.block_rows)) + 1)
    for cells, block in zip(blocks, read_ahead(lambda cells: reader.read(rows[cells]), blocks), strict=True):
        scan.add(cells, block)
    return reader
