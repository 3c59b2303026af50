from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patheffects import withStroke

from mufacet._biology.selection import categories, clustering_keys
from mufacet._data.lookup import Data
from mufacet.pl._canvas import finish, panel
from mufacet.pl._cells import is_cell
from mufacet.pl._colors import MISSING, category_colors
from mufacet.pl._text import inches, label, labels

_MAX_CLUSTERS = 100
_HALF_WIDTH = 0.02
_LINE_INCHES = 0.14
_FLOW_INCHES = 3


def sankey(
    data: Data,
    *,
    keys: Sequence[str] | None = None,
    min_fraction: float = 0.01,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw how cells flow between clusterings, with the clusters ordered so that few ribbons cross.

    Parameters
    ----------
    data
        The cells. Those with no label in a column are shown as ``NA``, and barcodes that are no cell are left out.
    keys
        Two or more ``obs`` columns of at most 100 values, from left to right. By default every clustering that
        mufacet has stored.
    min_fraction
        A ribbon is hidden if it holds less than this share of both of its clusters.
    ax
        The axes to draw on.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf
    >>> ax = mf.pl.sankey(mf.datasets.simulate(200), keys=["cell_type", "state"], show=False)
    >>> [text.get_text() for text in ax.get_xticklabels()]
    ['cell_type', 'state']
    """
    keys = clustering_keys(data, keys)
    if len(keys) < 2:
        raise ValueError(f"A Sankey plot needs two clusterings, and there is only {keys[0]!r}. Name them in `keys=`.")
    cells = is_cell(data, keys[0])
    if not cells.any():
        raise ValueError("None of these barcodes is a cell, so there is nothing to draw.")
    codes, names, colors = zip(*(_nodes(data, key, cells) for key in keys))
    flows = [
        np.bincount(left * (right.max() + 1) + right, minlength=(left.max() + 1) * (right.max() + 1)).reshape(
            left.max() + 1, -1
        )
        * (_FLOW_INCHES / cells.sum())
        for left, right in pairwise(codes)
    ]
    sizes = [flows[0].sum(axis=1), *(flow.sum(axis=0) for flow in flows)]
    orders = _untangled(flows, sizes)
    # Every cluster has room for its name, however small it is.
    slots = [np.maximum(size, _LINE_INCHES) + 0.02 for size in sizes]
    height = max(slot.sum() for slot in slots)
    tops = []
    for size, slot, order in zip(sizes, slots, orders):
        slot = slot + (height - slot.sum()) / len(slot)
        tops.append(np.cumsum(slot[order])[np.argsort(order)] - (slot + size) / 2)

    ax = panel(ax, (2.6 * len(flows) + inches(names[0]) + inches(names[-1]) + 0.6, height + 0.5))
    for x, flow in enumerate(flows):
        visible = (flow > 0) & (flow >= min_fraction * np.minimum.outer(sizes[x], sizes[x + 1]))
        shapes = _ribbons(flow, visible, x, tops[x : x + 2], orders[x : x + 2])
        ax.add_collection(PolyCollection(shapes, facecolors=colors[x][visible.nonzero()[0]], alpha=0.5, linewidths=0))
    halo = [withStroke(linewidth=2, foreground="white")]
    for x, (top, size) in enumerate(zip(tops, sizes)):
        ax.bar(x, size, 2 * _HALF_WIDTH, top, color=colors[x], edgecolor=colors[x], linewidth=0.5)
        side, align = (1, "left") if x else (-1, "right")
        for y, name in zip(top + size / 2, names[x]):
            ax.text(x + 2 * side * _HALF_WIDTH, y, name, ha=align, va="center", fontsize=8, path_effects=halo)
    ax.set_xticks(range(len(keys)), [label(key, 24) for key in keys])
    ax.set(xlim=(-_HALF_WIDTH, len(flows) + _HALF_WIDTH), ylim=(height, 0), yticks=[])
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return finish(ax, show)


def _nodes(data: Data, key: str, cells: np.ndarray) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Return each cell's node, and the name and colour of each node that has cells."""
    column = categories(data, key, _MAX_CLUSTERS)
    codes, present = pd.factorize(column.codes[cells], sort=True)
    colors = np.array([*category_colors(data, key, len(column.categories)), MISSING])
    return codes, labels(np.array([*column.categories, "NA"], dtype=object)[present]), colors[present]


def _untangled(flows: list[np.ndarray], sizes: list[np.ndarray]) -> list[np.ndarray]:
    """Sweep to and fro, sorting each column's nodes by the mean rank of their main partners."""
    orders = [np.argsort(-size, kind="stable") for size in sizes]
    forward = [(x, x + 1, flow.T) for x, flow in enumerate(flows)]
    backward = [(moved, fixed, flow.T) for fixed, moved, flow in reversed(forward)]
    for fixed, moved, flow in (forward + backward) * 3 + forward:
        orders[moved] = np.argsort(flow**2 @ np.argsort(orders[fixed]) / (flow**2).sum(axis=1), kind="stable")
    return orders


def _ribbons(
    flow: np.ndarray, visible: np.ndarray, x: int, tops: list[np.ndarray], orders: list[np.ndarray]
) -> list[np.ndarray]:
    """Return the outline of each visible flow; within a node they are stacked in the order of their other ends."""
    leaves = tops[0][:, None] + np.cumsum(flow[:, orders[1]], axis=1)[:, np.argsort(orders[1])]
    arrives = tops[1] + np.cumsum(flow[orders[0]], axis=0)[np.argsort(orders[0])]
    along = np.linspace(0, 1, 24)
    xs = x + _HALF_WIDTH + along * (1 - 2 * _HALF_WIDTH)
    edges = leaves[visible, None] + (arrives - leaves)[visible, None] * along**2 * (3 - 2 * along)
    return [np.column_stack([[*xs, *xs[::-1]], [*y, *y[::-1] - width]]) for y, width in zip(edges, flow[visible])]
