"""Scatter plots of cells that stay quick and legible at any number."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_rgba_array

from mufacet.pl._cluster_names import name_clusters
from mufacet.pl._colors import MISSING
from mufacet.pl._text import legend

MAX_POINTS = 50_000
_MAX_LEGEND = 100
_SHORT_NAME = 3
_EXTENDS = {(False, False): "neither", (True, False): "min", (False, True): "max", (True, True): "both"}


def drawn_cells(codes: np.ndarray, max_cells: int = MAX_POINTS, seed: int = 0) -> np.ndarray:
    """Choose about ``max_cells`` rows, in random order so that no category hides another; rare ones are kept."""
    codes = codes.astype(np.int64)
    sizes = np.bincount(codes + 1)
    floor = min(100, max_cells / len(sizes))
    chance = np.maximum(max_cells / len(codes), floor / sizes[codes + 1])
    rng = np.random.default_rng(seed)
    return rng.permutation(np.flatnonzero(rng.random(len(codes)) < chance))


def point_size(n_points: int) -> float:
    """Return a marker area, in points squared, at which this many cells fill a panel without hiding one another."""
    return float(np.clip(30_000 / max(n_points, 1), 1, 30))


def scatter_categories(ax: Axes, points: np.ndarray, codes: np.ndarray, colors: list[str]) -> None:
    """Draw cells coloured by category code; -1 is missing, and grey."""
    rows = drawn_cells(codes)
    rgba = to_rgba_array([*colors, MISSING])[codes[rows]]
    ax.scatter(points[rows, 0], points[rows, 1], c=rgba, s=point_size(len(rows)), linewidths=0, rasterized=True)
    ax.set(xticks=[], yticks=[])


def draw_labels(ax: Axes, points: np.ndarray, codes: np.ndarray, names: pd.Index, colors: list[str]) -> None:
    """Do as :func:`scatter_categories`, with a legend, and with short names also on their clusters."""
    scatter_categories(ax, points, codes, colors)
    present = np.setdiff1d(codes, [-1])
    if 0 < len(present) <= _MAX_LEGEND:
        legend(ax, names[present], [colors[code] for code in present])
    if all(len(str(name)) <= _SHORT_NAME for name in names[present]):
        name_clusters(ax, points, codes, names)


def scatter_numbers(ax: Axes, points: np.ndarray, values: np.ndarray, unit: str = "") -> None:
    """Draw cells coloured by a number, with a colour bar that a few outliers do not stretch; NaN is grey."""
    known, size = np.isfinite(values), point_size(len(values))
    # Zeros go underneath, or sparse counts would vanish; among the rest the order stays random.
    order = np.flatnonzero(known)[np.argsort(values[known] != 0, kind="stable")]
    values, (x, y) = values[order], points.T
    low, high = _limits(values)
    signed = low < 0 < high
    low, high = (-max(-low, high), max(-low, high)) if signed else (low, high)
    style: dict[str, Any] = {"linewidths": 0, "rasterized": True}
    dots = ax.scatter(
        x[order], y[order], s=size, c=values, cmap="coolwarm" if signed else "viridis", vmin=low, vmax=high, **style
    )
    if not known.all():
        ax.scatter(x[~known], y[~known], s=size, color=MISSING, zorder=0.5, **style)
    color_bar(ax, dots, unit, _EXTENDS[bool((values < low).any()), bool((values > high).any())])
    ax.set(xticks=[], yticks=[])


def _limits(values: np.ndarray) -> tuple[float, float]:
    """Give the 1st percentile, and the 99th of the values that are not zero, which may be very few."""
    if not values.any():
        return 0, 1
    low, high = np.quantile(values, 0.01), max(np.quantile(values, 0.99), np.quantile(values[values != 0], 0.99))
    low, high = (low, high) if low < high else (values.min(), values.max())
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def color_bar(ax: Axes, colored: ScalarMappable, unit: str, extend: str = "neither") -> None:
    """Put a small colour bar close to the right of the axes."""
    shrink = min(0.8, 2 * ax.figure.dpi / ax.bbox.height)
    bar = ax.figure.colorbar(colored, ax=ax, fraction=0.04, pad=0.02, shrink=shrink, panchor=False, extend=extend)
    bar.set_label(unit, fontsize=8)
    bar.ax.tick_params(labelsize=8)
    bar.ax.yaxis.get_offset_text().set(fontsize=8, ha="left")
