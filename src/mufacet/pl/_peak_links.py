import numpy as np
from matplotlib.axes import Axes

from mufacet._data.lookup import Data
from mufacet.pl._canvas import finish, panel
from mufacet.pl._stored import rows_of, stored
from mufacet.pl._text import label


def peak_links(
    data: Data,
    gene: str,
    *,
    key: str = "peak_links",
    max_pvalue_adj: float = 0.05,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Plot a gene's correlation with each peak round it, with arcs from its start to the linked ones.

    Parameters
    ----------
    data
        The cells.
    gene
        The gene. Case is ignored unless it tells two genes apart.
    key
        The key of the result of :func:`~mufacet.tl.link_peaks`.
    max_pvalue_adj
        Peaks this significant count as linked.
    ax
        The axes to draw on.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf, pandas as pd
    >>> mdata = mf.datasets.simulate(200)
    >>> genes = pd.DataFrame({"chrom": "chr1", "start": 50_000, "end": 60_000, "gene": mdata["rna"].var_names[:5]})
    >>> links = mf.tl.link_peaks(mdata, genes)
    >>> mf.pl.peak_links(mdata, links["gene"][0], show=False).get_ylabel()
    'Correlation'
    """
    table = rows_of(stored(data, key, "table", "tl.link_peaks"), "gene", gene)
    distance, correlation = table["distance"].to_numpy() / 1000, table["correlation"].to_numpy()
    linked = (table["pvalue_adj"] <= max_pvalue_adj).to_numpy()

    ax = panel(ax, (7, 2.8))
    ax.axhline(0, color="0.7", linewidth=0.8)
    turn = np.linspace(0, np.pi / 2, 30)
    for x, y in zip(distance[linked], correlation[linked]):
        ax.plot(x * (1 - np.cos(turn)), y * np.sin(turn), color="C3", linewidth=0.8, alpha=0.5)
    ax.scatter(distance[~linked], correlation[~linked], s=10, color="0.6", label="Other peaks")
    ax.scatter(distance[linked], correlation[linked], s=20, color="C3", label=f"Adjusted p ≤ {max_pvalue_adj:g}")
    ax.scatter([0], [0], marker=">", color="k", zorder=3, label="Transcription start")
    ax.set(xlabel="Distance downstream of the start (kb)", ylabel="Correlation", title=label(table["gene"].iloc[0]))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8)
    return finish(ax, show)
