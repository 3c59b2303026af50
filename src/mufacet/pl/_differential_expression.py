from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mufacet._data.kinds import resolve_name
from mufacet._data.lookup import Data
from mufacet._runtime.log import listing, logger
from mufacet.pl._canvas import finish_panels, fitted_panels
from mufacet.pl._stored import rows_of, stored
from mufacet.pl._text import label, labels

_COLORS = {-1: "#1f77b4", 1: "#d62728"}
_DEFAULT_PANELS = 12
_MAX_NAMES = 14


def differential_expression(
    data: Data,
    *,
    key: str = "differential_expression",
    groups: str | Sequence[str] | None = None,
    modality: str | None = None,
    n_top: int = 6,
    max_pvalue_adj: float = 0.05,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Draw a volcano plot for each group and condition, and name the features that change most surely.

    Parameters
    ----------
    data
        The cells.
    key
        The key of the result of :func:`~mufacet.tl.differential_expression`.
    groups
        The groups to draw. By default all, or the 12 with the most changes.
    modality
        The modality to draw. By default the first that was tested, which is RNA if there is any.
    n_top
        How many rises, and how many falls, to name in each panel; at most 14.
    max_pvalue_adj
        Features this significant are coloured and counted.
    ax
        The axes to draw on, one for each panel.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes, or a list if there are several, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf, numpy as np
    >>> mdata = mf.datasets.simulate(600, n_genes=100, n_peaks=0, n_proteins=0, n_types=2)
    >>> mdata.obs["donor"] = np.arange(600) % 4
    >>> table = mf.tl.differential_expression(mdata, "state", sample_key="donor", groupby="cell_type")
    >>> len(mf.pl.differential_expression(mdata, show=False))
    2
    """
    table, params = (stored(data, key, part, "tl.differential_expression") for part in ("table", "params"))
    if not 0 <= n_top <= _MAX_NAMES:
        raise ValueError(f"A panel has room for 0 to {_MAX_NAMES} names a side, not n_top={n_top}.")
    name = table["modality"].iloc[0] if modality is None else resolve_name(modality, params["modalities"]) or modality
    table = rows_of(rows_of(table, "modality", name), "group", groups)
    table = table.assign(side=np.sign(table["log2_fold_change"]) * (table["pvalue_adj"] <= max_pvalue_adj))
    if groups is None and table["group"].nunique() > _DEFAULT_PANELS:
        n_changes = table["side"].abs().groupby(table["group"], observed=True).sum()
        shown = n_changes.nlargest(_DEFAULT_PANELS).index
        logger.warning(
            "Not drawing %s, which change least. Name them in `groups=`.", listing(n_changes.index.drop(shown))
        )
        table = table[table["group"].isin(shown)]

    parts = table.groupby(["group", "condition"], sort=False, observed=True)
    with fitted_panels(ax, [(3.8, 2.2)] * parts.ngroups) as axes:
        for panel, ((group, condition), rows) in zip(axes, parts):
            _volcano(panel, rows, n_top)
            n_down, n_up = ((rows["side"] == side).sum() for side in _COLORS)
            panel.set_title(f"{label(group)}\n{n_down:,} down, {n_up:,} up in {label(name, 12)}", fontsize=9)
            panel.set_xlabel(
                f"log2 fold change, {label(condition, 18)} over {label(params['reference'], 18)}", fontsize=8
            )
    return finish_panels(axes, show)


def _volcano(ax: Axes, rows: pd.DataFrame, n_top: int) -> None:
    rows = rows.assign(x=rows["log2_fold_change"], y=-np.log10(rows["pvalue"].clip(lower=1e-300)))
    for side, color in {0: "0.75", **_COLORS}.items():
        own = rows[rows["side"] == side]
        ax.scatter(own["x"], own["y"], s=6, color=color, linewidths=0, rasterized=True)
    # The names stand in a column at each edge, beyond the points, so that none can overlap.
    reach = 2 * max(rows["x"].abs().max(), 1)
    ax.set(xlim=(-reach, reach), ylim=(0, 1.05 * max(rows["y"].max(), 3)))
    for side in _COLORS:
        best = rows[rows["side"] == side].nlargest(n_top, "y")
        for place, (name, x, y) in enumerate(
            zip(labels(best.get("feature_name", best["feature"]), 14), best["x"], best["y"])
        ):
            ax.annotate(
                name,
                (x, y),
                (0.5 + 0.265 * side, 0.96 - place * 0.9 / max(n_top, 10)),
                textcoords="axes fraction",
                ha="left" if side > 0 else "right",
                va="center",
                fontsize=7,
                arrowprops={"arrowstyle": "-", "color": "0.6", "linewidth": 0.4, "relpos": ((1 - side) / 2, 0.5)},
            )
    ax.set_ylabel("-log10 p", fontsize=8)
    ax.tick_params(labelsize=8)
