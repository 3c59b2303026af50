"""Colours of categories, shared with scanpy through ``uns``."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.colors import to_hex
from mudata import MuData
from scanpy.plotting import palettes

from mufacet import _keys
from mufacet._data.lookup import find_obs_column

MISSING = "#d3d3d3"


def palette(n_colors: int) -> list[str]:
    """Return distinct colours: scanpy's, as far as they go."""
    for colors in (palettes.default_20, palettes.default_28, palettes.default_102):
        if n_colors <= len(colors):
            return [to_hex(color) for color in colors[:n_colors]]
    return [to_hex(color) for color in colormaps["turbo"](np.linspace(0, 1, n_colors))]


def category_colors(data: MuData | AnnData, key: str, n_categories: int) -> list[str]:
    """Return the colours of an ``obs`` column's categories: those in ``uns``, or new ones."""
    entry = _keys.colors(key)
    stored = data.uns.get(entry, ())
    if len(stored) >= n_categories:
        return [to_hex(color) for color in stored[:n_categories]]
    colors = palette(n_categories)
    # Writing would turn a view into a copy, and a slash in a key of uns makes saving fail.
    if entry not in data.uns and not data.is_view and "/" not in entry and n_categories <= len(palettes.default_102):
        column = find_obs_column(data, key)
        if column is not None and not pd.api.types.is_numeric_dtype(column):
            data.uns[entry] = colors
    return colors
