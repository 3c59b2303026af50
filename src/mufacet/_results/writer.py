"""Writing results to a MuData or AnnData, in forms that survive h5mu and zarr.

Arrays are given with rows as in ``data.obs_names``. Each writer returns the fields that it wrote, for the log line.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mufacet import _keys
from mufacet._data.covariates import as_strings
from mufacet._data.lookup import Data, facet_columns, facet_keys, in_memory, modalities_of, obs_column, results_with


def check_writable(data: Data, key_added: str) -> None:
    """Refuse, before any work, a key or an object under which results could not be stored."""
    if not isinstance(data, Data):
        raise TypeError(f"Expected a MuData or an AnnData, got {type(data).__name__}.")
    if not isinstance(key_added, str) or key_added in ("", ".", "..", "_index") or "/" in key_added:
        raise ValueError(f"key_added={key_added!r} could not be saved to a file. Use a name with no '/' in it.")
    if {_keys.embedding(key_added), _keys.membership(key_added)} & set(modalities_of(data)):
        raise ValueError(f"key_added={key_added!r} clashes with the name of a modality. Choose another.")
    if data.is_view and data.isbacked:
        raise ValueError(
            "Results cannot be stored in a view of a backed file. Write the subset to its own file with "
            "`.copy(filename)`, or use the model classes, which return results instead of storing them."
        )


def check_clustering_key(data: Data, key_added: str) -> None:
    """Refuse also a key under which a model's clusters would replace a column that mufacet did not write."""
    check_writable(data, key_added)
    result = data.uns.get(key_added)
    # scanpy's clusterings have ``params`` in uns too.
    if isinstance(result, Mapping) and "params" in result and "n_clusters" in result:
        return
    taken = [column for column in (key_added, _keys.confidence(key_added)) if column in data.obs.columns]
    # Joined or rebuilt objects lose uns, and are known by numbered clusters with a confidence beside them.
    if len(taken) == 2 and all(name.isdigit() for name in as_strings(obs_column(data, key_added)).categories):
        return
    if taken:
        raise ValueError(
            f"key_added={key_added!r} would replace obs[{taken[0]!r}], which is not a result of mufacet's models. "
            "Choose another key_added, or delete that column first."
        )


def make_actual(data: Data) -> None:
    """Give a view its own data, so that writing leaves its parent alone."""
    if data.is_view or not isinstance(data.obs, pd.DataFrame):
        data.obs = in_memory(data.obs).copy()


def as_clustering(codes: np.ndarray, n_clusters: int | None = None) -> pd.Categorical:
    """Turn codes into the categories "0", "1", ...; a negative code is a missing value."""
    n_clusters = max(n_clusters or 0, int(np.max(codes, initial=-1)) + 1)
    return pd.Categorical.from_codes(codes, pd.Index([str(code) for code in range(n_clusters)], dtype=object))


def write_clustering(
    data: Data, key: str, labels: np.ndarray | pd.Categorical, confidence: np.ndarray | None = None
) -> list[str]:
    """Store integer codes or a categorical in ``obs[key]``, dropping the colours and confidences of an earlier one."""
    make_actual(data)
    data.obs[key] = labels if isinstance(labels, pd.Categorical) else as_clustering(np.asarray(labels))
    data.uns.pop(f"{key}_colors", None)
    if confidence is None:
        _drop_columns(data, _keys.confidence(key))
        return [f"obs[{key!r}]"]
    data.obs[_keys.confidence(key)] = np.array(confidence, dtype=np.float32)
    return [f"obs[{key!r}]", f"obs[{_keys.confidence(key)!r}]"]


def write_embedding(data: Data, key: str, points: np.ndarray) -> list[str]:
    """Store a float32 copy in ``obsm[key]``."""
    make_actual(data)
    data.obsm[key] = np.array(points, dtype=np.float32, order="C")
    return [f"obsm[{key!r}]"]


def write_uns(data: Data, key: str, result: Mapping[str, Any]) -> list[str]:
    """Replace ``uns[key]`` by the storable form of a result."""
    make_actual(data)
    data.uns[key] = storable(result)
    return [f"uns[{key!r}]"]


def storable(value: Any) -> Any:
    """Convert a value to one that h5mu and zarr can hold; entries that are ``None`` are left out."""
    if isinstance(value, Mapping):
        return {_storable_key(key): storable(item) for key, item in value.items() if item is not None}
    if isinstance(value, pd.DataFrame):
        table = value.rename(columns=_storable_key).infer_objects()
        for name in table.columns[[pd.api.types.is_string_dtype(dtype) for dtype in table.dtypes]]:
            table[name] = pd.Series(_strings(table[name].fillna("")), index=table.index, dtype=object)
        if not pd.api.types.is_numeric_dtype(table.index):
            table.index = pd.Index(_strings(table.index), dtype=object)
        return table.rename_axis(index=None, columns=None)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.copy()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bool | int | float | str):
        return value
    if pd.api.types.is_list_like(value):
        items = [storable(item) for item in (sorted(value, key=str) if isinstance(value, set | frozenset) else value)]
        if all(isinstance(item, str) for item in items) or all(isinstance(item, int | float) for item in items):
            return items
        return {str(position): item for position, item in enumerate(items)}
    return str(value)


def drop_result(data: Data, key: str, *, keep_facets: bool = False) -> None:
    """Remove a clustering and all that is stored under its key, with the facets found in its embedding."""
    make_actual(data)
    for facets in [] if keep_facets else facet_keys(data, _keys.embedding(key)):
        drop_facets(data, facets)
    drop_clustering(data, key)
    data.uns.pop(key, None)
    for adata in modalities_of(data).values() or [data]:
        if key in adata.varm:
            del adata.varm[key]


def drop_facets(data: Data, key: str) -> None:
    """Remove the facets ``key_1``, ``key_2``, ... with their subspaces, confidences, colours and explanations."""
    make_actual(data)
    for column in facet_columns(data, key):
        drop_clustering(data, column)
    for stale in [key, *results_with(data, "facet_key", key)]:
        data.uns.pop(stale, None)


def drop_clustering(data: Data, key: str) -> None:
    """Remove one ``obs`` column with its confidence, colours, markers, embedding and memberships."""
    make_actual(data)
    _drop_columns(data, key, _keys.confidence(key))
    for stale in [f"{key}_colors", *results_with(data, "groupby", key)]:
        data.uns.pop(stale, None)
    for name in (_keys.embedding(key), _keys.membership(key)):
        if name in data.obsm:
            del data.obsm[name]


def _drop_columns(data: Data, *columns: str) -> None:
    for column in columns:
        if column in data.obs.columns:
            del data.obs[column]


def _strings(values: Any) -> np.ndarray:
    return np.array([str(value) for value in values], dtype=object)


def _storable_key(key: object) -> str:
    # Files read "/" as a path; the division slash looks the same and is safe.
    name = str(key).replace("/", "\N{DIVISION SLASH}")
    return f"({name})" if name in ("", ".", "..", "_index") else name
