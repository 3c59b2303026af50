"""Finding columns and embeddings, with errors that say what is there instead."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy.sparse import issparse

from mufacet import _keys
from mufacet._runtime.log import listing

Data: TypeAlias = MuData | AnnData

_WRITERS = {_keys.SCMCS: "tl.scmcs", _keys.SCMNMF: "tl.scmnmf", _keys.FACET: "tl.alternative_clusterings"}


def as_list(names: str | Sequence[str] | None) -> list[str]:
    """Accept one name, several or none."""
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def check_is_data(data: object) -> None:
    """Refuse anything but a MuData or an AnnData."""
    if not isinstance(data, Data):
        is_snapatac = hasattr(data, "to_memory") or hasattr(data, "to_adata")
        way_out = " For an object that SnapATAC2 has opened, close it and open its file with mufacet.read_backed."
        raise TypeError(f"Expected a MuData or an AnnData, got {type(data)}.{way_out if is_snapatac else ''}")


def modalities_of(data: Data) -> Mapping[str, AnnData]:
    """Give a MuData's modalities; an AnnData has none."""
    return data.mod if isinstance(data, MuData) else {}


def find_obs_column(data: Data, key: str) -> pd.Series | None:
    """Look a column up as :func:`obs_column` does, giving ``None`` where there is none."""
    modalities = modalities_of(data)
    prefix, _, column = key.partition(":")
    # mudata 0.3 keeps copies under "modality:column", which go stale when the modality is edited.
    if prefix in modalities and column in modalities[prefix].obs.columns:
        return _aligned(modalities[prefix], column, data.obs_names).rename(key)
    top = _aligned(data, key, data.obs_names) if key in data.obs.columns else None
    if top is not None and not top.hasnans:
        return top
    holders = {name: adata for name, adata in modalities.items() if key in adata.obs.columns}
    merged = top
    for adata in holders.values():
        values = _aligned(adata, key, data.obs_names)
        if merged is None:
            merged = values
            continue
        known, new = merged.to_numpy(dtype=object), values.to_numpy(dtype=object)
        both = merged.notna().to_numpy() & values.notna().to_numpy()
        if top is None and (known[both] != new[both]).any():
            raise ValueError(
                f"The modalities {listing(holders)} disagree about obs[{key!r}]. "
                f"Name the one to use, as in '{next(iter(holders))}:{key}'."
            )
        if (merged.isna().to_numpy() & values.notna().to_numpy()).any():
            merged = pd.Series(np.where(merged.notna(), known, new), data.obs_names, name=key).infer_objects()
    return merged


def obs_column(data: Data, key: str) -> pd.Series:
    """Give a column of the top-level ``obs`` or a modality's (also as ``"rna:key"``), one value a cell of ``data``."""
    values = find_obs_column(data, key)
    if values is None:
        inner = [f"{name}:{column}" for name, adata in modalities_of(data).items() for column in adata.obs.columns]
        columns = dict.fromkeys([*data.obs.columns, *inner])
        raise KeyError(f"There is no column {key!r} in obs.{run_first(key)} The columns are: {listing(columns, 30)}.")
    return values


def get_embedding(data: Data, key: str) -> np.ndarray:
    """Give ``obsm[key]`` as a finite float32 array of cells by dimensions, which must not be modified."""
    available = [name for name in data.obsm if name not in modalities_of(data)]
    if key not in available:
        for name, adata in modalities_of(data).items():
            if key in adata.obsm:
                raise KeyError(
                    f"obsm[{key!r}] is in the modality {name!r}, not at the top level. Pass `mdata[{name!r}]`, or copy "
                    "it to `mdata.obsm` in the order of `mdata.obs_names`."
                )
        raise KeyError(f"There is no obsm[{key!r}].{run_first(key)} The embeddings are: {listing(available)}.")
    stored = data.obsm[key]
    points = np.ascontiguousarray(stored.toarray() if issparse(stored) else stored, dtype=np.float32)
    if points.ndim != 2:
        raise ValueError(f"obsm[{key!r}] has shape {points.shape}; an embedding is a matrix of cells by dimensions.")
    broken = ~np.isfinite(points).all(axis=1)
    if broken.any():
        raise ValueError(
            f"obsm[{key!r}] has NaN or infinite values in {broken.sum()} cells. Remove those cells or recompute it."
        )
    return points


def in_memory(table: Any) -> pd.DataFrame:
    """Give ``obs`` or ``var`` as a DataFrame, reading it if ``anndata.experimental.read_lazy`` left it on disk."""
    return table if isinstance(table, pd.DataFrame) else table.to_memory()


def _aligned(holder: Data, column: str, obs_names: pd.Index) -> pd.Series:
    values = in_memory(holder.obs[[column]])[column]
    if values.index.equals(obs_names):
        return values
    if not values.index.is_unique:
        raise ValueError(
            f"obs[{column!r}] cannot be matched to the cells, because its modality repeats barcodes. "
            "Make the barcodes unique, or copy the column to the top-level obs."
        )
    return values.reindex(obs_names)


def run_first(key: str) -> str:
    """Name the call that writes a key, if it is a default one."""
    stem = key.removeprefix("X_").partition("_")[0]
    return f" Run mufacet.{_WRITERS[stem]} first." if stem in _WRITERS else ""
