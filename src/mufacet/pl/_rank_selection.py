from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mufacet._data.lookup import Data
from mufacet._results.stored import get_result
from mufacet.pl._canvas import finish, panels


def rank_selection(
    data: Data, *, key: str = "rank_selection", ax: Sequence[Axes] | None = None, show: bool | None = None
) -> list[Axes] | None:
    """Plot the held-out error and the stability of each number of factors.

    Parameters
    ----------
    data
        Cells on which :func:`~mufacet.tl.select_rank` was run.
    key
        The key of that result.
    ax
        Two axes to draw on.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The two axes, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=0)
    >>> table = mf.tl.select_rank(mdata, ranks=[2, 4, 8], n_restarts=2)
    >>> [ax.get_title() for ax in mf.pl.rank_selection(mdata, show=False)]
    ['Error', 'Stability']
    """
    result = get_result(data, key, "tl.select_rank")
    if "n_factors" not in result:
        raise KeyError(f"uns[{key!r}] holds no ranks. Run mufacet.tl.select_rank first, and pass its key.")
    table, chosen = result["table"], result["n_factors"]
    axes = error, stability = panels(ax, 2, (3.8, 3.0))
    style: dict = {"marker": "o", "markersize": 3}
    error.errorbar(table["n_factors"], table["held_out_error"], table["standard_error"], label="Held out", **style)
    error.plot(table["n_factors"], table["training_error"], color="0.6", label="Training", **style)
    error.set(title="Error", ylabel="Share of variance left")
    stability.plot(table["n_factors"], table["stability"], **style)
    stability.set(
        title="Stability", ylabel="Correlation between restarts", ylim=(min(0, table["stability"].min()), 1.03)
    )
    for each in axes:
        each.axvline(chosen, color="0.3", linestyle=":", label=f"Chosen: {chosen}")
        each.xaxis.set_major_locator(MaxNLocator(integer=True))
        each.set_xlabel("Number of factors")
    error.legend(frameon=False, fontsize=8)
    return finish(axes, show)
