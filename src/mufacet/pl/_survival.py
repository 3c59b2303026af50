from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from mufacet._data.lookup import Data
from mufacet.pl._canvas import finish_panels, fitted_panels
from mufacet.pl._stored import rows_of, stored
from mufacet.pl._text import label

_COLORS = {"low": "#1f77b4", "high": "#d62728"}
_DEFAULT_GENES = 3


def survival(
    data: Data,
    *,
    key: str = "survival",
    genes: str | Sequence[str] | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Draw Kaplan-Meier curves, with 95% bands and ticks for censored patients.

    Parameters
    ----------
    data
        The cells.
    key
        The key of the result of :func:`~mufacet.tl.survival`.
    genes
        The genes to draw, a panel each. By default the three most significant.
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
    >>> mdata = mf.datasets.simulate(100)
    >>> cohort = pd.DataFrame({"time": range(1, 21), "event": 1, "A": range(20, 0, -1)})
    >>> table = mf.tl.survival(mdata, cohort, genes=["A"])
    >>> mf.pl.survival(mdata, show=False).get_ylabel()
    'Survival'
    """
    table, curves, params = (stored(data, key, part, "tl.survival") for part in ("table", "curves", "params"))
    table = table.head(_DEFAULT_GENES) if genes is None else rows_of(table, "gene", genes)
    with fitted_panels(ax, [(2.7, 2.1)] * len(table)) as axes:
        for panel, test in zip(axes, table.itertuples()):
            for level, color in _COLORS.items():
                curve = curves[(curves["gene"] == test.gene) & (curves["level"] == level)]
                time = np.append(0, curve["time"])
                alive, lower, upper = (np.append(1, curve[name]) for name in ("survival", "lower", "upper"))
                panel.step(time, alive, where="post", color=color, label=f"{level} (n = {curve['at_risk'].max()})")
                panel.fill_between(time, lower, upper, step="post", color=color, alpha=0.15, linewidth=0)
                censored = curve[curve["censored"] > 0]
                panel.scatter(censored["time"], censored["survival"], marker="|", s=16, color=color, linewidths=0.6)
            summary = f"hazard ratio {test.hazard_ratio:.2f}, adjusted p = {test.pvalue_adj:.2g}"
            panel.set_title(f"{label(test.gene)}\n{summary}", fontsize=9)
            panel.set(xlabel=label(params["time_key"]), ylabel="Survival", xlim=(0, None), ylim=(0, 1.03))
            panel.legend(frameon=False, fontsize=8)
    return finish_panels(axes, show)
