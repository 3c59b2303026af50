from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mufacet import metrics as known
from mufacet._data.lookup import as_list
from mufacet._runtime.log import listing
from mufacet.pl._canvas import finish_panels, fitted_panels
from mufacet.pl._colors import palette
from mufacet.pl._text import label, labels


def metrics(
    scores: pd.DataFrame,
    *,
    by: str = "clustering",
    metrics: str | Sequence[str] | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Draw box plots of scores over data sets or seeds, one panel a metric and one box a method.

    Parameters
    ----------
    scores
        One row a run, such as tables of :func:`~mufacet.tl.evaluate` put together with ``pandas.concat``.
    by
        The column that names the methods.
    metrics
        The columns to plot. By default those named after a function of :mod:`mufacet.metrics`.
    ax
        The axes to draw on, one for each panel.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes, or a list if there are several, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf, pandas as pd
    >>> tables = [
    ...     mf.tl.evaluate(mf.datasets.simulate(100, random_state=seed), clusterings="state", labels="cell_type")
    ...     for seed in range(3)
    ... ]
    >>> mf.pl.metrics(pd.concat(tables), metrics="ari", show=False).get_xlabel()
    'ari'
    """
    if not isinstance(scores, pd.DataFrame):
        raise TypeError(f"Expected a table of scores, got {type(scores).__name__}. Make one with mufacet.tl.evaluate.")
    names = as_list(metrics) or [name for name in scores.columns if str(name).lower() in dir(known)]
    if scores.empty or not names or not {by, *names} <= set(scores.columns):
        raise KeyError(
            f"The table has {len(scores)} rows and the columns {listing(scores.columns)}. "
            "Name that of the methods in `by=`, and those of the scores in `metrics=`."
        )
    methods = dict(iter(scores.groupby(by, sort=False, observed=True)))
    ticks = labels(methods)
    with fitted_panels(ax, [(2.1, 0.3 + 0.3 * len(methods))] * len(names), n_columns=4) as axes:
        for i, (panel, name) in enumerate(zip(axes, names)):
            runs = [rows[name].dropna().to_numpy(dtype=float) for rows in methods.values()]
            boxes = panel.boxplot(
                runs,
                orientation="horizontal",
                widths=0.6,
                patch_artist=True,
                showfliers=False,
                medianprops={"color": "k"},
            )
            for position, (box, color, values) in enumerate(zip(boxes["boxes"], palette(len(runs)), runs), start=1):
                box.set_facecolor((color, 0.5))
                panel.scatter(values, np.full(len(values), position), s=9, color="0.2", linewidths=0, zorder=3)
            panel.set_yticks(range(1, len(runs) + 1), ticks)
            panel.locator_params("x", nbins=4)
            panel.tick_params(labelleft=ax is not None or i % 4 == 0)
            panel.set(xlabel=label(name), ylim=(len(runs) + 0.6, 0.4))
    return finish_panels(axes, show)
