from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from mufacet._data.lookup import Data
from mufacet.pl._canvas import finish
from mufacet.pl._dots import dot_grid
from mufacet.pl._stored import rows_of, stored
from mufacet.pl._text import labels

_DEFAULT_TERMS = 30


def enrichment(
    data: Data,
    *,
    key: str = "enrichment",
    groups: str | Sequence[str] | None = None,
    n_top: int | None = None,
    max_pvalue_adj: float = 0.05,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw a dot plot of the terms that are enriched in each group.

    Parameters
    ----------
    data
        The cells.
    key
        The key of the result of :func:`~mufacet.tl.enrichment`.
    groups
        The groups to show. By default all.
    n_top
        The number of terms of each group. By default as many as keep the plot within 30 terms, and at least one.
    max_pvalue_adj
        Only terms this significant are drawn.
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
    >>> mdata = mf.datasets.simulate(100)
    >>> names = mdata["rna"].var_names
    >>> table = mf.tl.enrichment(mdata, {"first": names[:20], "last": names[-20:]}, genes=names[:10])
    >>> mf.pl.enrichment(mdata, show=False).get_yticklabels()[0].get_text()
    'first'
    """
    table = rows_of(stored(data, key, "table", "tl.enrichment"), "group", groups)
    names = table["group"].unique()
    table = table[table["pvalue_adj"] <= max_pvalue_adj]
    if table.empty:
        raise ValueError(f"No term has an adjusted p-value of at most {max_pvalue_adj}. Raise `max_pvalue_adj`.")
    rank = table.groupby("group", observed=True).cumcount()
    if n_top is None:
        best_ranks = np.sort(rank.groupby(table["term"], observed=True).min())
        n_top = max(1, best_ranks[_DEFAULT_TERMS]) if len(best_ranks) > _DEFAULT_TERMS else len(table)
    terms = table["term"][rank < n_top].unique()
    overlap, pvalue = (
        table.pivot(index="term", columns="group", values=value).reindex(index=terms, columns=names).to_numpy()
        for value in ("overlap", "pvalue_adj")
    )
    most = int(np.nanmax(overlap))
    with dot_grid(
        ax,
        np.nan_to_num(overlap) / most,
        -np.log10(pvalue.clip(min=1e-300)),
        rows=labels(terms, 60),
        columns=labels(names),
        color_title="-log10 adjusted p",
        area_title="Genes",
        area_key={str(n): n / most for n in np.ceil(most * np.array([0.2, 0.5, 1])).astype(int)},
    ) as ax:
        ax.grid(True, color="0.92")
        ax.set_axisbelow(True)
    return finish(ax, show)
