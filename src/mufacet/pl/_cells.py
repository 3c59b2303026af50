"""Which barcodes a plot shows."""

import numpy as np
import pandas as pd

from mufacet import _keys
from mufacet._biology.selection import MAX_GROUPS, categories
from mufacet._data.lookup import Data, obs_column


def is_cell(data: Data, key: str | None = None) -> np.ndarray:
    """Mark the barcodes that the clustering ``key`` took for cells, or that any did if there is no such clustering.

    The others have no label and an embedding of zeros. That outlasts the records, which joined objects lose.
    """
    keys = [column for column in data.obs.columns if _keys.embedding(column) in data.obsm]
    if key in keys:
        keys = [key]
    elif models := [name for name in keys if _keys.leaf(name) in data.obs.columns]:
        keys = models
    absent = np.full(data.n_obs, bool(keys))
    for name in keys:
        absent &= obs_column(data, name).isna().to_numpy()
        if absent.any():
            absent &= ~np.asarray(data.obsm[_keys.embedding(name)]).any(axis=1)
    return ~absent


def groups_of_cells(data: Data, groupby: str, key: str | None = None, max_groups: int = MAX_GROUPS) -> pd.Categorical:
    """Give a column's groups without the barcodes that are no cell, which would dilute a sample's mean."""
    groups = categories(data, groupby, max_groups)
    codes = np.where(is_cell(data, key), groups.codes, -1)
    # Where only such barcodes have a label, they are what the user asks about.
    return (
        pd.Categorical.from_codes(codes, dtype=groups.dtype) if codes.max() >= 0 else groups
    ).remove_unused_categories()
