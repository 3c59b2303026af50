from collections.abc import Sequence
from itertools import product
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mufacet import _keys
from mufacet._checks import check_count
from mufacet._data.lookup import Data
from mufacet._scmnmf.informative import best_features
from mufacet._scmnmf.results import Wanted, choose_factors, stored_loadings, stored_result, stored_scores
from mufacet.pl._canvas import finish_panels, panels
from mufacet.pl._colors import palette
from mufacet.pl._text import inches, label, labels

N_DEFAULT_FACTORS = 4
MAX_FEATURES = 100


def loadings(
    data: Data,
    *,
    key: str = _keys.SCMNMF,
    factors: Wanted | None = None,
    modalities: str | Sequence[str] | None = None,
    n_top: int = 10,
    order: Literal["informative", "loading"] = "informative",
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Show the loadings that characterise some scMNMF factors, with a panel for each factor in each modality.

    Parameters
    ----------
    data
        Cells on which :func:`~mufacet.tl.scmnmf` was run.
    key
        The key of that result.
    factors
        The names or numbers, counting from 1, of the factors to show. By default the first four.
    modalities
        The modalities to show. By default all that were factorised.
    n_top
        The number of features in a panel, at most 100.
    order
        ``"informative"`` ranks features as :func:`~mufacet.tl.informative_features` does. ``"loading"`` ranks them
        by size, which puts abundant genes first in many factors.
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
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=0)
    >>> model = mf.tl.scmnmf(mdata, n_clusters=4, n_factors=5)
    >>> [ax.get_title() for ax in mf.pl.loadings(mdata, factors=1, show=False)]
    ['Factor 1, rna', 'Factor 1, adt']
    """
    check_count("n_top", n_top, most=MAX_FEATURES)
    if order not in ("informative", "loading"):
        raise ValueError(f"order={order!r} is unknown. Use 'informative' or 'loading'.")
    result, tables = stored_result(data, key), stored_loadings(data, key, modalities)
    names = result["variance_explained"].index
    chosen = list(names[:N_DEFAULT_FACTORS]) if factors is None else choose_factors(names, factors)
    pairs = list(product(tables, chosen))
    scores = {
        name: table if order == "loading" else stored_scores(result, table, "factor") for name, table in tables.items()
    }
    largest = [
        tables[name][factor].iloc[best_features(scores[name][factor].to_numpy(), n_top)] for name, factor in pairs
    ]
    width = 1.6 + inches(text for top in largest for text in labels(top.index))
    axes = panels(ax, len(pairs), (width, 0.9 + 0.16 * n_top), n_columns=min(len(chosen), 5))
    colors = dict(zip(tables, palette(len(tables))))
    for each, (modality, factor), top in zip(axes, pairs, largest):
        each.barh(range(len(top)), top.to_numpy(), color=colors[modality])
        each.set_yticks(range(len(top)), labels(top.index), fontsize=8)
        each.set(xlabel="Loading", xlim=(0, None), ylim=(n_top - 0.5, -0.5))
        each.xaxis.set_major_locator(MaxNLocator(3))
        each.set_title(f"Factor {factor.removeprefix('factor_')}, {label(modality, 16)}", fontsize=10)
    return finish_panels(axes, show)
