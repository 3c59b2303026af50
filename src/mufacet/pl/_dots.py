"""A grid of dots whose area and colour each show a number."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mufacet.pl._canvas import fitted_panel, inset

_STEP_INCHES = 0.17
_KEY_INCHES = 0.18
_MAX_AREA = 110
_MAX_LINES = 600


@contextmanager
def dot_grid(
    ax: Axes | None,
    area: np.ndarray,
    color: np.ndarray,
    *,
    rows: list[str],
    columns: list[str],
    color_title: str,
    area_title: str,
    area_key: Mapping[str, float],
) -> Iterator[Axes]:
    """Draw rows by columns of dots with areas from 0 to 1, and the keys to their colours and areas.

    A new figure makes room for what is added to the axes inside the ``with`` block.
    """
    if max(area.shape) > _MAX_LINES:
        raise ValueError(f"{len(rows)} by {len(columns)} dots exceed the limit of {_MAX_LINES} a side. Plot fewer.")
    width, height = max(_STEP_INCHES * len(columns), 1), max(_STEP_INCHES * len(rows), 0.8)
    with fitted_panel(ax, (width, height)) as ax:
        y, x = np.nonzero(area > 0)
        dots = ax.scatter(
            x, y, _MAX_AREA * area[y, x], color[y, x], cmap="Reds", vmin=0, edgecolors="0.4", linewidths=0.3
        )
        ax.tick_params(labelsize=8)
        ax.tick_params("x", labelrotation=90 if max(map(len, columns)) > 1 else 0)
        ax.set_xticks(range(len(columns)), columns)
        ax.set_yticks(range(len(rows)), rows)
        ax.set(xlim=(-0.7, len(columns) - 0.3), ylim=(len(rows) - 0.3, -0.7))

        # Under the legend, so that a tall plot has both keys in one place.
        bar = inset(ax, (1, 1), (0.2, -1.4 - _KEY_INCHES * len(area_key), 0.1, 0.9))
        ax.figure.colorbar(dots, cax=bar).set_label(color_title, fontsize=8)
        bar.tick_params(labelsize=8)
        handles = [Line2D([], [], ls="", marker="o", color="0.5", ms=np.sqrt(_MAX_AREA * a)) for a in area_key.values()]
        style = {"frameon": False, "fontsize": 8, "title_fontsize": 8, "alignment": "left", "handlelength": 2}
        ax.legend(handles, list(area_key), title=area_title, loc="upper left", bbox_to_anchor=(1, 1), **style)
        yield ax
