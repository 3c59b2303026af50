"""Values in the forms that survive h5mu and zarr. Any other makes a write fail, and destroys the user's file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd


def as_clustering(codes: np.ndarray, n_clusters: int | None = None) -> pd.Categorical:
    """Turn codes into the categories "0", "1", ...; a negative code is a missing value."""
    n_clusters = max(n_clusters or 0, int(np.max(codes, initial=-1)) + 1)
    return pd.Categorical.from_codes(codes, pd.Index([str(code) for code in range(n_clusters)], dtype=object))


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


def _strings(values: Any) -> np.ndarray:
    return np.array([str(value) for value in values], dtype=object)


def _storable_key(key: object) -> str:
    # Files read "/" as a path; the division slash looks the same and is safe.
    name = str(key).replace("/", "\N{DIVISION SLASH}")
    return f"({name})" if name in ("", ".", "..", "_index") else name
