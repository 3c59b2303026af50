from collections.abc import Sequence
from itertools import product
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mufacet import _keys
from mufacet._biology.selection import readable_names
from mufacet._checks import check_count
from mufacet._data.lookup import Data
from mufacet._data.sources import find_sources
from mufacet._scmnmf.informative import best_features
from mufacet._scmnmf.results import Wanted, choose_factors, stored_loadings, stored_result, stored_scores
from mufacet.pl._canvas import finish_panels, fitted_panels
from mufacet.pl._colors import palette
from mufacet.pl._text import label, labels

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
        What is drawn and sorted by. ``"informative"`` is the score of :func:`~mufacet.tl.informative_features`: the
        loading times the log of its enrichment over the mean cell. ``"loading"`` is the loading itself, which puts
        abundant genes first in many factors.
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
    >>> model = mf.tl.scmnmf(mdata, n_clusters=4, n_factors=5, progress_bar=False)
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
    informative = order == "informative"
    scores = {name: stored_scores(result, table, "factor") if informative else table for name, table in tables.items()}
    sources = find_sources(data)
    scores = {name: table.set_axis(readable_names(sources[name].var)) for name, table in scores.items()}
    colors = dict(zip(tables, palette(len(tables)), strict=True))
    with fitted_panels(ax, [(1.4, 0.1 + 0.16 * n_top)] * len(pairs), min(len(chosen), 5)) as axes:
        for each, (modality, factor) in zip(axes, pairs, strict=True):
            top = scores[modality][factor].iloc[best_features(scores[modality][factor].to_numpy(), n_top)]
            each.barh(range(len(top)), top.to_numpy(), color=colors[modality])
            each.set_yticks(range(len(top)), labels(top.index))
            each.set(xlim=(0, None), ylim=(n_top - 0.5, -0.5))
            each.tick_params(labelsize=8)
            each.xaxis.set_major_locator(MaxNLocator(2))
            each.set_xlabel("Loading \N{MULTIPLICATION SIGN} log enrichment" if informative else "Loading", fontsize=8)
            each.set_title(f"Factor {factor.removeprefix('factor_')}, {label(modality, 16)}", fontsize=10)
    return finish_panels(axes, show)
