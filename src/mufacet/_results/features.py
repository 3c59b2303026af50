"""Writing results that have a value for each feature of a modality."""

import threading
from collections.abc import Callable
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from mufacet._data.dataset import Dataset
from mufacet._data.modality import Modality
from mufacet._data.protein_obsm import result_name
from mufacet._results.records import Field
from mufacet._results.writer import Writer
from mufacet._runtime import limits
from mufacet._runtime.log import listing, logger

# Each block of a layer reads its cells anew, so blocks are several times those of a scan.
_BLOCKS_PER_PIECE = 4


def field_of(dataset: Dataset, modality: str, slot: str, key: str) -> Field:
    """Give the field that holds a result of one modality, which the user's object must have."""
    name = dataset.resolve(modality)
    if name not in dataset.present:
        raise ValueError(
            f"The data has no modality {modality!r} to write to, only {listing(dataset.present)}. "
            f"`model.get_imputed({modality!r}, mdata=...)` predicts one that was not measured."
        )
    place = dataset.modalities[name]
    if place.obsm_key is None:
        return Field(slot, key, place.holder)
    return Field("obsm" if slot == "layers" else "uns", result_name(place.obsm_key, key))


def write_estimate(
    writer: Writer, dataset: Dataset, modality: str, compute_rows: Callable[[np.ndarray], np.ndarray]
) -> None:
    """Add a dense layer, given a function from rows of the data set to their values over the model's features.

    A layer too large for memory becomes a dask array, which calls the function whenever it is read or written out.
    Cells that the data set left out get zeros, and features that the model does not know get NaN.
    """
    field, place = field_of(dataset, modality, "layers", str(writer.key)), dataset.modalities[modality]
    n_obs, n_vars = field.owner(writer.data).n_obs, _width(writer, field, place)
    dataset_rows = np.full(n_obs, -1)
    dataset_rows[place.rows[place.rows >= 0]] = np.flatnonzero(place.rows >= 0)
    same_features = np.array_equal(place.columns, np.arange(n_vars))
    known = place.columns >= 0
    # The modalities of one AnnData share the layer.
    earlier = writer.get(field) if len(place.owned) < n_vars else None
    one_at_a_time = threading.Lock()

    def compute(start: int, stop: int) -> np.ndarray:
        rows = dataset_rows[start:stop]
        with one_at_a_time:
            if same_features and (rows >= 0).all():
                return np.asarray(compute_rows(rows), dtype=np.float32)
            block = np.full((len(rows), n_vars), np.nan, np.float32) if earlier is None else _dense(earlier[start:stop])
            block[:, place.owned] = np.nan
            block[:, place.columns[known]] = 0
            if (rows >= 0).any():
                block[np.ix_(rows >= 0, place.columns[known])] = np.asarray(compute_rows(rows[rows >= 0]))[:, known]
            return block

    step = max(1, _BLOCKS_PER_PIECE * limits.BLOCK_VALUES // max(n_vars, len(known)))
    n_bytes = 4 * n_obs * n_vars
    if n_bytes <= min(limits.DENSE_LAYER_BYTES, limits.available_memory() // 4):
        layer = np.empty((n_obs, n_vars), np.float32)
        for start in range(0, n_obs, step):
            layer[start : start + step] = compute(start, start + step)
    else:
        logger.warning("%s would take %.3g GB, so it is a lazy dask array.", field, n_bytes / 1e9)
        layer = _lazy(compute, (n_obs, n_vars), step)
    if place.obsm_key is not None and isinstance(table := writer.data.obsm[place.obsm_key], pd.DataFrame):
        layer = pd.DataFrame(np.asarray(layer), table.index, table.columns)
    writer.put(field, layer)


def write_by_feature(writer: Writer, dataset: Dataset, modality: str, values: np.ndarray) -> None:
    """Add a value for each of the model's features to ``var``, or a row to ``varm``. Other features get zeros."""
    field = field_of(dataset, modality, "var" if values.ndim == 1 else "varm", str(writer.key))
    place, earlier = dataset.modalities[modality], writer.get(field)
    values = values[dataset.schema.features[modality].holders_of(np.arange(len(values)))]
    placed = np.zeros((_width(writer, field, place), *values.shape[1:]), values.dtype)
    # The modalities of one AnnData share the field.
    if earlier is not None and len(place.owned) < len(placed):
        placed[:] = np.asarray(earlier)
        placed[place.owned] = 0
    placed[place.columns[place.columns >= 0]] = values[place.columns >= 0]
    writer.put(field, placed)


def _width(writer: Writer, field: Field, place: Modality) -> int:
    return field.owner(writer.data).n_vars if place.obsm_key is None else len(place.owned)


def _dense(block: Any) -> np.ndarray:
    if hasattr(block, "dask"):
        block = block.compute(scheduler="synchronous")
    return np.array(block.toarray() if issparse(block) else block, dtype=np.float32)


def _lazy(compute: Callable[[int, int], np.ndarray], shape: tuple[int, int], step: int) -> Any:
    import dask.array  # Slow to import, and needed only here.

    # A given name spares dask from hashing the model.
    name = f"estimate-{uuid4().hex}"
    chunks = dask.array.core.normalize_chunks((step, -1), shape)
    graph = {(name, block, 0): (compute, block * step, (block + 1) * step) for block in range(len(chunks[0]))}
    return dask.array.Array(graph, name, chunks, meta=np.empty((0, 0), np.float32))
