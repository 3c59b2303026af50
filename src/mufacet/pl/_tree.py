from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator, ScalarFormatter

from mufacet import _keys
from mufacet._checks import check_count
from mufacet._cluster.stored import StoredTree, stored_tree
from mufacet._cluster.tree import KINDS, Tree
from mufacet._data.lookup import Data, obs_column
from mufacet.pl._canvas import finish, fitted_panel
from mufacet.pl._colors import category_colors, palette
from mufacet.pl._text import label

# The colour, line and meaning of each kind of split.
STYLES: dict[str, tuple[str, Literal["solid", "dashed", "dotted"], str]] = {
    "real": ("0.1", "solid", "Real split"),
    "minor": ("#1f77b4", "dashed", "Minor split, of close variants"),
    "gradient": ("#d95f02", "dotted", "Cut through a gradient"),
    "outliers": ("0.6", "dotted", "A few outliers"),
}
_ROW_INCHES = 0.17


def tree(
    data: Data,
    *,
    key: str = _keys.SCMCS,
    n_clusters: int | None = None,
    groupby: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw the tree of clusters, with real splits as solid lines and cuts through gradients as dotted ones.

    Each split stands at the number of clusters that :func:`~mufacet.tl.recut` needs in order to make it.

    Parameters
    ----------
    data
        Cells on which :func:`~mufacet.tl.scmcs` or :func:`~mufacet.tl.scmnmf` was run.
    key
        The key of that result or of a cut, whose clusters name and colour the tips.
    n_clusters
        Draw the tree down to this many clusters. By default it goes ten splits beyond those of ``key``.
    groupby
        A column of ``obs``, such as cell types. Each tip shows its most common label, with its share.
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
    >>> mdata = mf.datasets.simulate(200, n_peaks=0)
    >>> model = mf.tl.scmnmf(mdata, n_factors=5, progress_bar=False)
    >>> mf.pl.tree(mdata, key="scmnmf", groupby="cell_type", show=False).get_xlabel()
    'Number of clusters'
    """
    stored = stored_tree(data, key)
    splits = stored.tree.splits()
    if n_clusters is None:
        is_made = stored.cluster_of[splits] != stored.cluster_of[stored.tree.parents[splits]]
        is_drawn = is_made | (np.arange(len(splits)) < len(stored.names) + 9)
    else:
        check_count("n_clusters", n_clusters)
        is_drawn = np.arange(len(splits)) < n_clusters - 1
    levels, heads = 2 + np.flatnonzero(is_drawn), stored.tree.heads(splits[is_drawn])
    end = 1.15 * levels.max(initial=2)
    tips, lines, kinds = _layout(stored.tree, splits[is_drawn], levels, end)
    texts, colors = _tips(data, key, groupby, stored, heads, tips)

    with fitted_panel(ax, (4.5, max(1.2, _ROW_INCHES * len(tips)))) as ax:
        handles = []
        for kind in np.unique(kinds):
            color, line, meaning = STYLES[KINDS[kind]]
            ax.add_collection(LineCollection(list(lines[kinds == kind]), colors=color, linestyles=line, linewidths=1.2))
            handles.append(Line2D([], [], color=color, linestyle=line, linewidth=1.2, label=meaning))
        ax.scatter(np.full(len(tips), end), np.arange(len(tips)), s=36, c=colors, zorder=3, clip_on=False)
        ax.set(xscale="log", xlim=(1.6, end), ylim=(len(tips) - 0.5, -0.7), xlabel="Number of clusters")
        ticks = np.array([2, 3, 5, 10, 20, 30, 50, 100, 200, 500, 1000])
        ax.set_xticks(ticks[ticks <= end])
        ax.xaxis.set(major_formatter=ScalarFormatter(), minor_locator=NullLocator())
        ax.set_yticks(np.arange(len(tips)), texts, fontsize=8)
        ax.tick_params(axis="y", length=0, pad=7, labelleft=False, labelright=True)
        ax.spines["left"].set_visible(False)
        if handles:
            ax.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=8)
    return finish(ax, show)


def _layout(tree: Tree, splits: np.ndarray, levels: np.ndarray, end: float) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Give the tips from top to bottom, and each split's bracket (four points) with its kind."""
    parents, tips = [], [0]
    for leaf in splits.tolist():
        parent = leaf
        while parent not in tips:
            parent = int(tree.parents[parent])
        parents.append(parent)
        tips.insert(tips.index(parent) + 1, leaf)
    reached = {leaf: (end, float(row)) for row, leaf in enumerate(tips)}
    lines = []
    for leaf, parent, level in list(zip(splits.tolist(), parents, levels.tolist(), strict=True))[::-1]:
        upper, lower = reached[parent], reached[leaf]
        lines.append([upper, (level, upper[1]), (level, lower[1]), lower])
        reached[parent] = level, (upper[1] + lower[1]) / 2
    return tips, np.array(lines), tree.kinds[splits[::-1]]


def _tips(
    data: Data, key: str, groupby: str | None, stored: StoredTree, heads: np.ndarray, tips: list[int]
) -> tuple[list[str], list[str]]:
    """Give each tip's text and colour, from the clusters that it has cells of."""
    categories = list(dict.fromkeys(stored.names))
    color_of = dict(zip(categories, palette(len(categories)), strict=True))
    if key in data.obs.columns:
        shown = obs_column(data, key).astype("category").cat.categories.astype(str)
        color_of |= zip(shown, category_colors(data, key, len(shown)), strict=True)
    tip_of = np.where(stored.leaves >= 0, heads[stored.leaves], -1)
    annotation = None if groupby is None else obs_column(data, groupby)
    texts, colors = [], []
    for tip in tips:
        names = [stored.names[c] for c in np.unique(stored.cluster_of[(heads == tip) & (stored.tree.sizes > 0)])]
        rows = np.flatnonzero(tip_of == tip)
        text = f"{label(' + '.join(names))}  ({len(rows):,} cells)"
        if annotation is not None and len(counts := annotation.iloc[rows].value_counts().loc[lambda n: n > 0]):
            text += f"  {counts.iloc[0] / len(rows):.0%} {label(counts.index[0])}"
        texts.append(text)
        colors.append(color_of[names[0]])
    return texts, colors
