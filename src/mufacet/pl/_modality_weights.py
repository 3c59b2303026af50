from matplotlib.axes import Axes

from mufacet import _keys
from mufacet._data.lookup import Data
from mufacet.pl._canvas import finish, panel
from mufacet.pl._cells import groups_of_cells
from mufacet.pl._colors import palette
from mufacet.pl._stored import stored
from mufacet.pl._text import inches, label, labels, legend, legend_inches


def modality_weights(
    data: Data,
    *,
    key: str = _keys.SCMCS,
    groupby: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Plot the mean weight of each modality in each cluster.

    A result with no weights by cell, such as one of scMNMF, gets one bar for each modality.

    Parameters
    ----------
    data
        Cells that a model has embedded.
    key
        The key of that result.
    groupby
        A column of ``obs``, such as the samples. By default the result's clusters.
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
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=0)
    >>> model = mf.tl.scmcs(mdata, max_epochs=5, progress_bar=False)
    >>> len(mf.pl.modality_weights(mdata, groupby="cell_type", show=False).patches)
    8
    """
    overall = stored(data, key, "modality_weights")
    if _keys.modality_weights(key) in data.obsm:
        return finish(_by_group(data, key, groupby or key, ax), show)
    if groupby is not None:
        raise KeyError(
            f"There is no obsm[{_keys.modality_weights(key)!r}] to group. Run `mf.tl.scmcs`, which gives each cell its "
            "weights, or leave `groupby` out."
        )
    weights = dict(sorted(overall.items(), key=lambda item: item[1]))
    names = labels(weights)
    ax = panel(ax, (3.5 + inches(names, 10), 1 + 0.35 * len(names)))
    ax.bar_label(ax.barh(range(len(names)), list(weights.values()), tick_label=names), fmt="%.2f", padding=3)
    ax.margins(x=0.15)
    ax.set(xlabel="Modality weight", title=label(key))
    return finish(ax, show)


def _by_group(data: Data, key: str, groupby: str, ax: Axes | None) -> Axes:
    means = data.obsm[_keys.modality_weights(key)].groupby(groups_of_cells(data, groupby, key), observed=True).mean()
    names, colors = labels(means.index), palette(means.shape[1])
    ax = panel(ax, (3.5 + inches(names) + legend_inches(list(means)), 1.2 + 0.17 * len(names)))
    for (_, widths), (_, ends), color in zip(means.items(), means.cumsum(axis=1).items(), colors, strict=True):
        ax.barh(range(len(names)), widths, left=ends - widths, color=color)
    ax.set_yticks(range(len(names)), names, fontsize=8)
    ax.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5), xlabel="Mean modality weight", ylabel=label(groupby))
    legend(ax, list(means), colors)
    return ax
