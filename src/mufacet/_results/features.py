"""Writing results that have a value for each feature of a modality."""

import threading
from collections.abc import Callable
from typing import Any
from uuid import uuid4

import numpy as np
from anndata import AnnData
from scipy.sparse import issparse

from mufacet._data.dataset import Dataset
from mufacet._data.lookup import Data, in_memory, modalities_of
from mufacet._data.modality import Place
from mufacet._results.writer import make_actual
from mufacet._runtime import limits
from mufacet._runtime.log import listing, logger

# Each block of a layer reads its cells anew, so blocks are several times those of a scan.
_BLOCKS_PER_PIECE = 4


def check_layer(data: Data, dataset: Dataset, modality: str, key: str) -> None:
    """Refuse, before anything is written, a layer that has no modality to go to or that would replace counts."""
    place = _place(dataset, modality)
    if key == place.slot:
        raise ValueError(
            f"layers[{key!r}] holds the counts of {modality!r}, which would be lost. Use another key_added."
        )


def write_estimate(
    data: Data, dataset: Dataset, modality: str, key: str, compute_rows: Callable[[np.ndarray], np.ndarray]
) -> list[str]:
    """Store a dense layer, given a function from rows of the data set to their values over the model's features.

    A layer too large for memory becomes a dask array, which calls the function whenever it is read or written out.
    Cells that the data set left out get zeros, and features that the model does not know get NaN.
    """
    adata, place, prefix = _destination(data, dataset, modality)
    dataset_rows = np.full(adata.n_obs, -1)
    dataset_rows[place.rows[place.rows >= 0]] = np.flatnonzero(place.rows >= 0)
    n_obs, n_vars = adata.shape
    same_features = np.array_equal(place.columns, np.arange(n_vars))
    known = place.columns >= 0
    # The modalities of one AnnData share the layer.
    earlier = adata.layers.get(key) if len(place.owned) < n_vars else None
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
        logger.warning("%slayers[%r] would take %.3g GB, so it is a lazy dask array.", prefix, key, n_bytes / 1e9)
        layer = _lazy(compute, (n_obs, n_vars), step)
    adata.layers[key] = layer
    return [f"{prefix}layers[{key!r}]"]


def write_varm(data: Data, dataset: Dataset, modality: str, key: str, values: np.ndarray) -> list[str]:
    """Store a row for each of the model's features in ``varm[key]``; other features of the modality get zeros."""
    adata, place, prefix = _destination(data, dataset, modality)
    blank = np.zeros((adata.n_vars, *values.shape[1:]), np.float32)
    adata.varm[key] = _placed(values, place, adata.varm.get(key), blank)
    return [f"{prefix}varm[{key!r}]"]


def write_var(data: Data, dataset: Dataset, modality: str, key: str, values: np.ndarray) -> list[str]:
    """Store a number or flag for each of the model's features in ``var[key]``; other features get zero or false."""
    adata, place, prefix = _destination(data, dataset, modality)
    adata.var = var = in_memory(adata.var)
    adata.var[key] = _placed(values, place, var.get(key), np.zeros(adata.n_vars, values.dtype))
    return [f"{prefix}var[{key!r}]"]


def _place(dataset: Dataset, modality: str) -> Place:
    place = dataset.assays[dataset.resolve(modality)].place
    if place is None:
        raise ValueError(
            f"The data has no modality {modality!r} to write to, only {listing(dataset.present)}. "
            f"`model.get_imputed({modality!r}, mdata=...)` predicts one that was not measured."
        )
    return place


def _destination(data: Data, dataset: Dataset, modality: str) -> tuple[AnnData, Place, str]:
    place = _place(dataset, modality)
    make_actual(data)
    adata = data if place.holder is None else modalities_of(data)[place.holder]
    make_actual(adata)
    return adata, place, "" if place.holder is None else f"mod[{place.holder!r}]."


def _placed(values: np.ndarray, place: Place, earlier: Any, blank: np.ndarray) -> np.ndarray:
    """Fill a modality's rows of ``blank``, keeping what other modalities of the same AnnData wrote."""
    if len(place.owned) < len(blank) and earlier is not None and earlier.shape == blank.shape:
        blank[:] = np.asarray(earlier)
        blank[place.owned] = 0
    blank[place.columns[place.columns >= 0]] = values[place.columns >= 0]
    return blank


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
