"""Where a plot is drawn, and what becomes of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox, ScaledTranslation

Drawn = TypeVar("Drawn", Axes, list[Axes])

_MARGIN_INCHES = 0.08
# Left free for a title of the user's.
_TITLE_INCHES = 0.25
# Between one panel's labels and the next one's: several times what parts a label from its own panel.
_GAP_INCHES = 0.3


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
    figure.set_layout_engine("constrained", w_pad=_GAP_INCHES / 3, h_pad=_GAP_INCHES / 3)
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
def fitted_panels(
    ax: Axes | Sequence[Axes] | np.ndarray | None,
    sizes: Sequence[tuple[float, float]],
    n_columns: int = 3,
    gap: float = _GAP_INCHES,
) -> Iterator[list[Axes]]:
    """Yield the user's axes, or new ones of ``sizes`` inches whose figure then grows to hold their labels apart.

    This measures the labels once. A layout engine does so twice at every draw, which is slow where there are many.
    """
    if ax is not None:
        yield panels(ax, len(sizes), sizes[0])
        return
    # Until they are measured the panels stand side by side, so that a colour bar's place tells whose it is.
    unit = np.max(sizes, axis=0) * (len(sizes), 1)
    figure = plt.figure(figsize=tuple(unit), layout="none")
    try:
        axes = [_bare(figure.add_axes((i / len(sizes), 0, w, h))) for i, (w, h) in enumerate(sizes / unit)]
        yield axes
    except BaseException:
        plt.close(figure)
        raise
    owners = np.array([int(part.get_position().intervalx.mean() * len(sizes)) for part in figure.axes])
    groups = [[figure.axes[i] for i in np.flatnonzero(owners == owner)] for owner in range(len(sizes))]
    boxes = [Bbox.union([part.get_tightbbox() or part.bbox for part in group]) for group in groups]
    # Each panel's reach to the left, down, right and up from its top left corner, in inches.
    corners = np.array([(each.get_position(original=True).x0, each.get_position(original=True).y1) for each in axes])
    corners *= unit
    reach = (np.array([box.extents for box in boxes]) / figure.dpi - np.tile(corners, 2)) * (-1, -1, 1, 1)
    # Text is a few per cent longer at some resolutions than at others.
    reach += 0.06 * (reach - np.array([(0, height, width, 0) for width, height in sizes])).clip(min=0)
    rows, columns = np.divmod(np.arange(len(sizes)), n_columns)
    x, width = _places(columns, reach[:, 0], reach[:, 2], gap)
    y, height = _places(rows.max() - rows, reach[:, 1], reach[:, 3], gap)
    size = np.array([width, height + _TITLE_INCHES])
    figure.set_size_inches(*size)
    for group, shift in zip(groups, np.column_stack([x, y]) - corners, strict=True):
        for part in group:
            part.set_position(Bbox((part.get_position(original=True).get_points() * unit + shift) / size))
            part.set_in_layout(True)


def _places(slots: np.ndarray, before: np.ndarray, after: np.ndarray, gap: float) -> tuple[np.ndarray, float]:
    """Line up the panels of each row or column; give each one's place and the whole length."""
    places, end = np.zeros(len(slots)), _MARGIN_INCHES
    for slot in np.unique(slots):
        own = slots == slot
        places[own] = end + before[own].max()
        end += before[own].max() + after[own].max() + gap
    return places, end - gap + _MARGIN_INCHES


@contextmanager
def fitted_panel(ax: Axes | None, size: tuple[float, float]) -> Iterator[Axes]:
    """Do as :func:`fitted_panels` for one panel."""
    with fitted_panels(ax, [size]) as axes:
        yield axes[0]


def inset(ax: Axes, corner: tuple[float, float], bounds: tuple[float, float, float, float]) -> Axes:
    """Add small axes, such as a colour bar's, whose ``bounds`` are in inches from a ``corner`` of ``ax``."""
    origin = ScaledTranslation(*corner, ax.transAxes)  # type: ignore[arg-type]
    return ax.inset_axes(bounds, transform=ax.figure.dpi_scale_trans + origin)


def finish(drawn: Drawn, show: bool | None) -> Drawn | None:
    """Show the figure or return its axes, as scanpy does; ``None`` follows ``scanpy.settings.autoshow``."""
    if sc.settings.autoshow if show is None else show:
        plt.show()
        return None
    return drawn


def finish_panels(axes: list[Axes], show: bool | None) -> Axes | list[Axes] | None:
    """Do as :func:`finish`, returning a lone panel without its list, as scanpy does."""
    return finish(axes[0], show) if len(axes) == 1 else finish(axes, show)
