"""Layers of estimates, which are dense and may be lazy, read a block at a time."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_matrix, issparse

from mufacet._biology.moments import CELLS, LEVEL, empty_moments, row_sizes
from mufacet._data.barcodes import pair_cells
from mufacet._data.counts import slot_of
from mufacet._data.lookup import Data
from mufacet._data.sources import Source
from mufacet._io.matrices import RowReader


def layer_reader(source: Source, layer: str) -> RowReader:
    """Return the reader of a modality's layer."""
    slot = slot_of(source.adata, layer)
    if slot is None:
        raise KeyError(f"Modality {source.name!r} has no layer {layer!r}. Run mufacet.tl.impute first.")
    return RowReader.of(source.adata, slot, source.columns)


def rows_in(data: Data, source: Source) -> np.ndarray:
    """Return the modality's row for each of the data's cells, or -1."""
    return pair_cells(data.obs_names, [source])[source.name]


def read_blocks(reader: RowReader, rows: np.ndarray) -> Iterator[tuple[np.ndarray, csr_matrix | np.ndarray]]:
    """Yield positions in ``rows`` with their values, in the order of storage; -1 is skipped and NaN reads as 0."""
    order = np.argsort(rows, kind="stable")[np.count_nonzero(rows < 0) :]
    matrix = reader.fetch()
    for cells in np.split(order, np.flatnonzero(np.diff(rows[order] // reader.block_rows)) + 1):
        if isinstance(matrix, np.ndarray):
            block = np.asarray(matrix[rows[cells]], dtype=np.float32)
            block = block if len(reader.columns) == block.shape[1] else block[:, reader.columns]
        else:
            block = reader.read(rows[cells])
        values = block.data if issparse(block) else block
        values[np.isnan(values)] = 0
        yield cells, block


def layer_moments(data: Data, source: Source, layer: str, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """Count each group's cells and sum their normalised estimates; ``groups`` follows the data's cells."""
    moments = empty_moments(n_groups, len(source.columns), source.name)
    rows = np.where(groups >= 0, rows_in(data, source), -1)
    total_size = 0.0
    for cells, block in read_blocks(layer_reader(source, layer), rows):
        sizes = row_sizes(block, source.kind, np.ones(block.shape[1]))
        present, codes = np.unique(groups[cells], return_inverse=True)
        sums = csr_matrix((1 / sizes, (codes, np.arange(len(cells)))), shape=(len(present), len(cells))) @ block
        moments[LEVEL, present] += sums.toarray() if issparse(sums) else sums
        total_size += sizes.sum()
    moments[CELLS] = np.bincount(groups[rows >= 0], minlength=n_groups)[:, None]
    if source.kind != "adt":
        moments[LEVEL] *= total_size / max(int(np.count_nonzero(rows >= 0)), 1)
    return moments
