from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mufacet import _keys
from mufacet._data.lookup import Data, as_list
from mufacet._runtime.log import listing
from mufacet.pl._canvas import finish_panels, fitted_panels
from mufacet.pl._stored import stored
from mufacet.pl._text import label, labels


def history(
    data: Data,
    *,
    key: str = _keys.SCMCS,
    terms: str | Sequence[str] | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Plot each term of a model's loss over its training.

    Parameters
    ----------
    data
        Cells on which a model was trained.
    key
        The key of that result.
    terms
        The terms to plot; by default all. Each has a panel, as their scales differ, unless ``ax`` is a single axes.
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
    >>> mdata = mf.datasets.simulate(200, n_peaks=0)
    >>> model = mf.tl.scmnmf(mdata, n_clusters=4, n_factors=5, progress_bar=False)
    >>> axes = mf.pl.history(mdata, key="scmnmf", show=False)
    """
    table = stored(data, key, "history")
    names = as_list(terms) or list(table.columns)
    if not set(names) <= set(table.columns):
        raise KeyError(f"The history of {key!r} has the terms {listing(table.columns)}, not {listing(names)}.")
    together = isinstance(ax, Axes) and len(names) > 1
    with fitted_panels(ax, [(2, 1.4)] * (1 if together else len(names)), n_columns=4) as axes:
        lines = []
        for i, name in enumerate(names):
            panel, values = axes[0 if together else i], table[name].dropna()
            lines += panel.plot(values.index, values.to_numpy(), marker="o" if len(values) < 10 else "", markersize=3)
            panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            panel.ticklabel_format(axis="y", style="plain", useOffset=False)
            panel.tick_params(labelsize=8)
            panel.set_xlabel("Epoch or sweep", fontsize=8)
            panel.set_title(label(key if together else name), fontsize=10)
        if together:
            axes[0].legend(lines, labels(names), frameon=False, fontsize=8)
    return finish_panels(axes, show)
