from matplotlib.axes import Axes

from mufacet import _keys
from mufacet._data.lookup import Data
from mufacet.pl._canvas import finish, panel
from mufacet.pl._stored import stored
from mufacet.pl._text import inches, label, labels


def modality_weights(
    data: Data, *, key: str = _keys.SCMCS, ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Plot the weight that a model learned for each modality.

    Parameters
    ----------
    data
        Cells on which a model was trained.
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
    >>> model = mf.tl.scmnmf(mdata, n_clusters=4, n_factors=5)
    >>> len(mf.pl.modality_weights(mdata, key="scmnmf", show=False).patches)
    2
    """
    weights = dict(sorted(stored(data, key, "modality_weights").items(), key=lambda item: item[1]))
    names = labels(weights)
    ax = panel(ax, (3.5 + inches(names, 10), 1 + 0.35 * len(names)))
    ax.bar_label(ax.barh(range(len(names)), list(weights.values()), tick_label=names), fmt="%.2f", padding=3)
    ax.margins(x=0.15)
    ax.set(xlabel="Modality weight", title=label(key))
    return finish(ax, show)
