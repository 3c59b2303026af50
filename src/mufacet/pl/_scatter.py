"""Scatter plots of cells that stay quick and legible at any number."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

from mufacet.pl._colors import MISSING

MAX_POINTS = 50_000


def drawn_cells(codes: np.ndarray, max_cells: int = MAX_POINTS, seed: int = 0) -> np.ndarray:
    """Choose about ``max_cells`` rows, in random order so that no category hides another; rare ones are kept."""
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
