from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

from mufacet import _keys
from mufacet._biology.selection import categories, clustering_keys
from mufacet._data.lookup import Data
from mufacet.pl._canvas import finish_panels, panels
from mufacet.pl._colors import category_colors
from mufacet.pl._scatter import scatter_categories
from mufacet.pl._text import label, legend, legend_inches
from mufacet.pl._view import shared_basis, view

_MAX_LEGEND = 100
_SHORT_NAME = 3
_SMALL_SHARE = 0.02


def clusterings(
    data: Data,
    *,
    keys: str | Sequence[str] | None = None,
    basis: str | None = None,
    subspaces: bool = False,
    n_columns: int = 3,
    random_state: int = 0,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Draw one UMAP panel for each clustering.

    Of large data a sample is drawn, in which rare clusters are kept: 50,000 cells, or 15,000 if they have to be laid
    out. Colours are those in ``uns[key + "_colors"]``, and are stored there if missing.

    Parameters
    ----------
    data
        The cells.
    keys
        Any ``obs`` columns. By default every clustering that mufacet has stored.
    basis
        The ``obsm`` entry to draw. By default ``X_umap``, or else a model's embedding. One with more than two
        dimensions is laid out by UMAP for this figure.
    subspaces
        Draw each clustering that has an embedding of its own, as facets do, on that.
    n_columns
        The number of panels in a row.
    random_state
        Seed of the sample and the layout.
    ax
        The axes to draw on, one for each panel.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes, or a list if there are several, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200)
    >>> mdata.obsm["X_protein"] = mdata["adt"].X.log1p().toarray()
    >>> len(mf.pl.clusterings(mdata, keys=["cell_type", "state"], basis="protein", show=False))
    2
    """
    columns = {key: categories(data, key) for key in clustering_keys(data, keys)}
    shared = shared_basis(data, basis, next(iter(columns)))
    bases = {
        key: _keys.embedding(key) if subspaces and _keys.embedding(key) in data.obsm else shared for key in columns
    }
    finest = max(columns.values(), key=lambda column: len(column.categories))
    views = {name: view(data, name, finest.codes, random_state) for name in dict.fromkeys(bases.values())}
    listed = {key: _legend_entries(column) for key, column in columns.items()}
    legends = [legend_inches(columns[key].categories[entries]) for key, entries in listed.items()]
    width = 3.6 + float(np.mean([max(legends[i::n_columns]) for i in range(min(n_columns, len(legends)))]))

    axes = panels(ax, len(columns), (width, 3.8), n_columns)
    for panel, (key, column) in zip(axes, columns.items()):
        colors = category_colors(data, key, len(column.categories))
        shown = views[bases[key]]
        codes = column.codes[shown.rows]
        scatter_categories(panel, shown.points, codes, colors)
        shown.decorate(panel)
        panel.set_title(label(key))
        if len(listed[key]):
            legend(panel, column.categories[listed[key]], [colors[code] for code in listed[key]])
        if all(len(str(name)) <= _SHORT_NAME for name in column.categories):
            _name_clusters(panel, shown.points, codes, column.categories)
    return finish_panels(axes, show)


def _legend_entries(column: pd.Categorical) -> np.ndarray:
    present = np.setdiff1d(column.codes, [-1])
    return present if len(present) <= _MAX_LEGEND else present[:0]


def _name_clusters(ax: Axes, points: np.ndarray, codes: np.ndarray, names: pd.Index) -> None:
    """Write each name on the cell nearest to its cluster's median, which may itself lie between islands."""
    for code in np.setdiff1d(codes, [-1]):
        own = points[codes == code]
        x, y = own[np.abs(own - np.median(own, axis=0)).sum(axis=1).argmin()]
        # A cluster that is mixed with others has no place to call its own.
        if np.mean(codes[np.argsort(np.abs(points - (x, y)).sum(axis=1))[: min(len(own), 30)]] == code) < 0.6:
            continue
        # A name would hide a small cluster, so it goes just above.
        lift = 7 if len(own) < _SMALL_SHARE * len(points) else 0
        text = ax.annotate(label(names[code]), (x, y), (0, lift), textcoords="offset points", ha="center", va="center")
        text.set(fontsize=8, fontweight="bold", path_effects=[withStroke(linewidth=2.5, foreground="white")])
