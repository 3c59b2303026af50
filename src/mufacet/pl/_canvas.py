"""Where a plot is drawn, and what becomes of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc
from matplotlib.axes import Axes

Drawn = TypeVar("Drawn", Axes, list[Axes])

_MARGIN_INCHES = 0.08
# Left free for a title of the user's.
_TITLE_INCHES = 0.25


def panels(
    ax: Axes | Sequence[Axes] | np.ndarray | None, n_panels: int, size: tuple[float, float], n_columns: int = 3
) -> list[Axes]:
    """Return the user's axes, or those of a new figure whose panels each measure ``size`` inches."""
    if ax is not None:
        given = list(np.ravel(np.asarray(ax, dtype=object)))
        if len(given) != n_panels:
            raise ValueError(f"This plot has {n_panels} panel(s) but `ax` holds {len(given)}. Pass one axes a panel.")
        return given
    n_columns = min(n_columns, n_panels)
    n_rows = -(-n_panels // n_columns)
    figure = plt.figure(figsize=(size[0] * n_columns, size[1] * n_rows), layout="constrained")
    axes = [figure.add_subplot(n_rows, n_columns, i + 1) for i in range(n_panels)]
    return [_bare(new) for new in axes]


def _bare(ax: Axes) -> Axes:
    ax.grid(False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def panel(ax: Axes | None, size: tuple[float, float]) -> Axes:
    """Return the user's axes, or that of a new figure of ``size`` inches."""
    return panels(ax, 1, size)[0]


@contextmanager
def fitted_panel(ax: Axes | None, size: tuple[float, float]) -> Iterator[Axes]:
    """Yield the user's axes, or new axes of ``size`` inches whose figure then grows to hold their labels.

    This measures the labels once. A layout engine does so twice at every draw, which is slow where there are many.
    """
    if ax is not None:
        yield panel(ax, size)
        return
    figure = plt.figure(figsize=size, layout="none")
    new = _bare(figure.add_axes((0, 0, 1, 1)))
    yield new
    box = figure.get_tightbbox().padded(_MARGIN_INCHES)
    width, height = box.width, box.height + _TITLE_INCHES
    figure.set_size_inches(width, height)
    new.set_position((-box.x0 / width, -box.y0 / height, size[0] / width, size[1] / height))


def finish(drawn: Drawn, show: bool | None) -> Drawn | None:
    """Show the figure or return its axes, as scanpy does; ``None`` follows ``scanpy.settings.autoshow``."""
    if sc.settings.autoshow if show is None else show:
        plt.show()
        return None
    return drawn


def finish_panels(axes: list[Axes], show: bool | None) -> Axes | list[Axes] | None:
    """Do as :func:`finish`, returning a lone panel without its list, as scanpy does."""
    return finish(axes[0], show) if len(axes) == 1 else finish(axes, show)
