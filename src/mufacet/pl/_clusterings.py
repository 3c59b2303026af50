from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mufacet import _keys
from mufacet._biology.selection import clustering_keys
from mufacet._checks import check_count
from mufacet._data.lookup import Data
from mufacet.pl._canvas import finish_panels, fitted_panels
from mufacet.pl._colors import category_colors
from mufacet.pl._scatter import draw_labels, scatter_numbers
from mufacet.pl._values import Column, Feature, affordable_cells, feature_columns, find_columns
from mufacet.pl._view import View, shared_basis, view

_MAX_PANELS = 100


def clusterings(
    data: Data,
    *,
    keys: str | Sequence[str] | None = None,
    layer: str | None = None,
    basis: str | None = None,
    subspaces: bool = False,
    n_columns: int = 3,
    random_state: int = 0,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Draw one UMAP panel for each clustering, number, feature or factor.

    Labels get a legend, with the colours in ``uns[key + "_colors"]``, which are stored there if missing. Numbers get
    a colour bar. Of large data about 50,000 cells are drawn, rare clusters among them. Barcodes that are no cell are
    left out.

    Parameters
    ----------
    data
        The cells.
    keys
        Columns of ``obs``; genes, peaks or proteins, as ``"CD4"`` for every modality that has it or ``"adt:CD4"``;
        factors, as ``"factor_3"`` or ``"<key>:factor_3"``; or columns of a table in ``obsm``, as
        ``"scmcs_modality_weights:rna"``. By default every clustering that mufacet has stored.
    layer
        The layer from which features are read, such as ``"imputed"``. By default ``X``. Counts of genes and proteins
        are drawn as ``log(1 + count)``, the genes' at the median cell's depth. Other values are drawn as they are.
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
    >>> len(mf.pl.clusterings(mdata, keys=["cell_type", mdata["rna"].var_names[0]], basis="protein", show=False))
    2
    """
    check_count("n_columns", n_columns)
    keys = list(dict.fromkeys(clustering_keys(data, keys)))
    if len(keys) > _MAX_PANELS:
        raise ValueError(f"{len(keys):,} keys exceed the limit of {_MAX_PANELS} in one figure. Plot fewer.")
    found = find_columns(data, keys, layer)
    labeled = [each.values for each in found if isinstance(each, Column) and isinstance(each.values, pd.Categorical)]
    finest = max(labeled, key=lambda values: len(values.categories), default=pd.Categorical(np.zeros(data.n_obs)))
    features = [each for each in found if isinstance(each, Feature)]
    sources = {feature.source.name: feature.source for feature in features}
    among = np.all([affordable_cells(data, source, layer) for source in sources.values()], axis=0)

    shared = shared_basis(data, basis, keys[0])
    own = [_keys.embedding(each.key) if subspaces and isinstance(each, Column) else shared for each in found]
    bases = [name if name in data.obsm else shared for name in own]
    views = {name: view(data, name, finest.codes, random_state, among) for name in dict.fromkeys(bases)}
    read = {
        name: feature_columns(
            data, source, [each.position for each in features if each.source.name == name], layer, views[shared].rows
        )
        for name, source in sources.items()
    }
    columns = [each if isinstance(each, Column) else read[each.source.name][each.position] for each in found]

    # Many clusters need room for their numbers.
    side = float(np.clip(0.55 * np.sqrt(len(np.unique(finest.codes))), 3.2, 5.5))
    with fitted_panels(ax, [(side, side)] * len(columns), n_columns) as axes:
        for panel, column, name in zip(axes, columns, bases, strict=True):
            _draw(panel, data, column, views[name])
    return finish_panels(axes, show)


def _draw(ax: Axes, data: Data, column: Column, shown: View) -> None:
    values = column.values
    if isinstance(values, pd.Categorical):
        colors = category_colors(data, column.key, len(values.categories))
        draw_labels(ax, shown.points, values.codes[shown.rows], values.categories, colors)
    else:
        scatter_numbers(ax, shown.points, values[shown.rows], column.unit)
    shown.decorate(ax)
    ax.set_title(column.title)
