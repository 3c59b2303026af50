"""Layers of estimates, which are dense and may be lazy, read a block at a time."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
from scipy.sparse import csr_matrix, issparse

from mufacet._biology.moments import CELLS, LEVEL, Sizes, empty_moments
from mufacet._data.barcodes import pair_cells
from mufacet._data.counts import Layer, slot_of
from mufacet._data.lookup import Data
from mufacet._data.sources import Source
from mufacet._io.matrices import RowReader

_ESTIMATES = re.compile("imputed|denoised", re.IGNORECASE)


def refuse_estimates(data: Data, layer: Layer) -> None:
    """Refuse to test a layer of estimates, or gene activities that were summed from one."""
    summed = data.uns.get("gene_activity", {}).get("params", {}).get("layer")
    names = [*layer.values()] if isinstance(layer, Mapping) else [layer]
    if any(_ESTIMATES.search(name or "") for name in [*names, summed]):
        raise ValueError(
            "Imputed values would make the p-values far too small. Test the observed counts. tl.markers takes fold "
            "changes from a layer of estimates that is named in `effect_layer=`."
        )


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


def layer_moments(
    data: Data, source: Source, layer: str, scalings: list[Sizes], groups: np.ndarray, n_groups: int
) -> list[np.ndarray]:
    """Count each group's cells and sum their estimates, in each scaling; ``groups`` follows the data's cells."""
    moments = [empty_moments(n_groups, len(source.columns), source.name) for _ in scalings]
    rows = np.where(groups >= 0, rows_in(data, source), -1)
    for cells, block in read_blocks(layer_reader(source, layer), rows):
        present, codes = np.unique(groups[cells], return_inverse=True)
        for own, way in zip(moments, scalings, strict=True):
            sums = csr_matrix((1 / way.of(block), (codes, np.arange(len(cells))))) @ block
            own[LEVEL, present] += sums.toarray() if issparse(sums) else sums
    for own in moments:
        own[CELLS] = np.bincount(groups[rows >= 0], minlength=n_groups)[:, None]
    return moments
