from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from natsort import natsorted

from mufacet._data.lookup import Data
from mufacet._runtime.log import listing, logger
from mufacet.pl._canvas import finish, fitted_panel
from mufacet.pl._colors import palette
from mufacet.pl._stored import rows_of, stored
from mufacet.pl._text import label, labels

_DEFAULT_GROUPS = 30
_LINE_INCHES = 0.15
_TICKS = np.array([0, 0.01, 0.05, 0.1, 0.2, 0.4, 0.6, 1])


def differential_abundance(
    data: Data,
    *,
    key: str = "differential_abundance",
    groups: str | Sequence[str] | None = None,
    max_pvalue_adj: float = 0.05,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw each donor's share of each group by condition, with the fold changes and their adjusted p-values.

    Lines join the samples of one donor, and a bar marks the mean. The axis shows square roots, so that rare groups
    can be seen.

    Parameters
    ----------
    data
        The cells.
    key
        The key of the result of :func:`~mufacet.tl.differential_abundance`.
    groups
        The groups to draw. By default the 30 most significant, in that order.
    max_pvalue_adj
        Changes this significant are written in bold.
    ax
        The axes to draw on.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf, numpy as np
    >>> mdata = mf.datasets.simulate(600, n_genes=10, n_peaks=0, n_proteins=0)
    >>> mdata.obs["donor"] = np.arange(600) % 4
    >>> table = mf.tl.differential_abundance(mdata, "state", sample_key="donor", groupby="cell_type")
    >>> len(mf.pl.differential_abundance(mdata, show=False).get_yticklabels())
    4
    """
    table, shares, params = (
        stored(data, key, part, "tl.differential_abundance") for part in ("table", "shares", "params")
    )
    table = rows_of(table, "group", groups)
    names = table["group"].unique()
    if groups is None and len(names) > _DEFAULT_GROUPS:
        logger.warning("Not drawing %s, which change least. Name them in `groups=`.", listing(names[_DEFAULT_GROUPS:]))
        names = names[:_DEFAULT_GROUPS]
        table = table[table["group"].isin(names)]
    levels = [params["reference"], *natsorted(table["condition"].unique())]
    step = len(levels) + 1
    line = {(name, level): i * step + j for i, name in enumerate(names) for j, level in enumerate(levels)}
    shares = shares.assign(x=np.sqrt(shares["share"]), y=list(map(line.get, zip(shares["group"], shares["condition"]))))
    shares = shares.dropna().sort_values("y")

    with fitted_panel(ax, (4, max(_LINE_INCHES * step * len(names), 1.5))) as ax:
        donors = shares.groupby(["group", "donor"], observed=True).indices.values()
        points = shares[["x", "y"]].to_numpy(float)
        ax.add_collection(LineCollection([points[rows] for rows in donors], colors="0.8", linewidths=0.5, zorder=0))
        for top in range(0, step * len(names), 2 * step):
            ax.axhspan(top - 1, top + step - 1, color="0.96", linewidth=0, zorder=-1)
        dots = []
        for level, color in zip(levels, palette(len(levels))):
            own = shares[shares["condition"] == level]
            dots.append(ax.scatter(own["x"], own["y"], s=12, color=color, alpha=0.7, linewidths=0, clip_on=False))
        means = shares.groupby("y")["share"].mean()
        ax.scatter(np.sqrt(means), means.index, marker="|", s=70, color="black", linewidths=1)
        for test in table.itertuples():
            ax.text(
                1.02,
                line[test.group, test.condition],
                f"\N{MULTIPLICATION SIGN}{2**test.log2_fold_change:.3g}, adjusted p = {test.pvalue_adj:.2g}",
                transform=ax.get_yaxis_transform(),
                va="center",
                fontsize=8,
                fontweight="bold" if test.pvalue_adj <= max_pvalue_adj else "normal",
            )
        ax.set_xticks(np.sqrt(_TICKS), [f"{tick:.0%}" for tick in _TICKS])
        ax.set_yticks(np.arange(len(names)) * step + (len(levels) - 1) / 2, labels(names))
        ax.set(xlim=(-0.01, 1.04 * shares["x"].max()), ylim=(len(names) * step - 1, -1))
        ax.set_xlabel(f"Share of the cells of each {label(params['sample_key'])}", fontsize=8)
        ax.tick_params(labelsize=8)
        style = {"frameon": False, "fontsize": 8, "ncols": min(len(levels), 4), "handletextpad": 0.1}
        ax.legend(dots, labels(levels), loc="lower left", bbox_to_anchor=(0, 1), **style)
    return finish(ax, show)
