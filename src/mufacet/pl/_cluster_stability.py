from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mufacet import _keys
from mufacet._cluster.stored import stored_tree
from mufacet._cluster.tree import KINDS, Tree
from mufacet._data.lookup import Data
from mufacet._results.stored import get_result
from mufacet.pl._canvas import finish, panel
from mufacet.pl._text import label
from mufacet.pl._tree import STYLES


def cluster_stability(
    data: Data, *, key: str = _keys.SCMCS, ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Plot the evidence for each number of clusters: how far the cells thin out across the split that it adds.

    Parameters
    ----------
    data
        Cells on which :func:`~mufacet.tl.scmcs` or :func:`~mufacet.tl.scmnmf` was run.
    key
        The key of that result.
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
    >>> mf.pl.cluster_stability(mdata, key="scmnmf", show=False).get_xlabel()
    'Number of clusters'
    """
    result = get_result(data, key)
    tree = None if "n_clusters_evidence" in result else stored_tree(data, key).tree
    ax = panel(ax, (5.5 if tree is None else 7.0, 3.2))
    if tree is None:
        _draw_version_1(ax, result)
    else:
        _draw_splits(ax, tree, 2 * max(tree.n_real, int(result["n_clusters"])) + 10)
    ax.axvline(result["n_clusters"], color="0.3", linestyle=":")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Number of clusters", title=f"{label(key)}: {result['n_clusters']} chosen")
    return finish(ax, show)


def _draw_splits(ax: Axes, tree: Tree, n_splits: int) -> None:
    splits = tree.splits()[:n_splits]
    for kind in np.unique(tree.kinds[splits]):
        color, _, meaning = STYLES[KINDS[kind]]
        places = np.flatnonzero(tree.kinds[splits] == kind)
        ax.plot(places + 2, tree.density[splits[places]].clip(max=2), "o", markersize=4, color=color, label=meaning)
    ax.axhline(1, color="0.7", linewidth=0.8, zorder=0)
    ax.set(ylabel="Cells between the sides,\nover those of an even gradient", ylim=(-0.05, 2.05))
    if len(splits):
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)


def _draw_version_1(ax: Axes, result: Mapping[str, Any]) -> None:
    """Draw the stability and score by which mufacet 0.1 chose."""
    evidence = result["n_clusters_evidence"].sort_values("n_clusters")
    numbers, stability, spread = (evidence[name].to_numpy() for name in ("n_clusters", "stability", "stability_sd"))
    ax.fill_between(numbers, stability - spread, (stability + spread).clip(max=1), color="C0", alpha=0.2, linewidth=0)
    ax.plot(numbers, stability, "o-", markersize=3, color="C0")
    ax.set_ylabel("Stability under resampling ± s.d.", color="C0")
    right = ax.twinx()
    right.plot(numbers, evidence["score"].to_numpy(), "s-", markersize=3, color="C1")
    right.set_ylabel("Score (the highest is chosen)", color="C1")
    right.grid(False)
