from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mufacet import _keys
from mufacet._data.lookup import Data
from mufacet._results.stored import get_result
from mufacet.pl._canvas import finish, panel
from mufacet.pl._text import label


def cluster_stability(
    data: Data, *, key: str = _keys.SCMCS, ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Plot the evidence on which the number of clusters was chosen.

    Parameters
    ----------
    data
        Cells that were clustered with ``n_clusters=None``.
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
    >>> model = mf.tl.scmnmf(mdata, n_factors=5)
    >>> mf.pl.cluster_stability(mdata, key="scmnmf", show=False).get_xlabel()
    'Number of clusters'
    """
    result = get_result(data, key)
    if "n_clusters_evidence" not in result:
        raise ValueError(f"The number of clusters in {key!r} was not chosen from the data. Rerun with n_clusters=None.")
    evidence = result["n_clusters_evidence"].sort_values("n_clusters")
    numbers, stability, spread = (evidence[name].to_numpy() for name in ("n_clusters", "stability", "stability_sd"))

    ax = panel(ax, (5.5, 3.2))
    ax.fill_between(numbers, stability - spread, (stability + spread).clip(max=1), color="C0", alpha=0.2, linewidth=0)
    ax.plot(numbers, stability, "o-", markersize=3, color="C0")
    ax.axvline(result["n_clusters"], color="0.3", linestyle=":")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Number of clusters", title=f"{label(key)}: {result['n_clusters']} chosen")
    ax.set_ylabel("Stability under resampling ± s.d.", color="C0")
    right = ax.twinx()
    right.plot(numbers, evidence["score"].to_numpy(), "s-", markersize=3, color="C1")
    right.set_ylabel("Score (the highest is chosen)", color="C1")
    right.grid(False)
    return finish(ax, show)
