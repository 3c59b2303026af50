from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from mufacet._data.lookup import Data
from mufacet.pl._canvas import finish_panels, panels
from mufacet.pl._colors import palette
from mufacet.pl._stored import rows_of, stored
from mufacet.pl._text import inches, labels

_DEFAULT_MODULES = 6


def interaction_modules(
    data: Data,
    *,
    key: str = "interaction_modules",
    modules: str | Sequence[str] | None = None,
    max_genes: int = 50,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Draw each module's genes on a ring, joined by their interactions.

    Parameters
    ----------
    data
        The cells.
    key
        The key of the result of :func:`~mufacet.tl.interaction_modules`.
    modules
        The modules to draw, a panel each. By default the best six.
    max_genes
        Of a larger module, only this many of the best-connected genes are drawn.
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
    >>> edges = pd.DataFrame({"node1": ["A", "B", "C"], "node2": ["B", "C", "A"]})
    >>> table = mf.tl.interaction_modules(mdata, edges, genes=["A", "B", "C"])
    >>> mf.pl.interaction_modules(mdata, show=False).get_title()
    'Module 0: 3 genes'
    """
    table, edges = (stored(data, key, part, "tl.interaction_modules") for part in ("table", "edges"))
    if table.empty:
        raise ValueError(f"uns[{key!r}] lists no module. Rerun tl.interaction_modules with more genes or edges.")
    chosen = list(rows_of(table, "module", modules).groupby("module", sort=False, observed=True))
    chosen = chosen[:_DEFAULT_MODULES] if modules is None else chosen
    drawn = [pd.Index(members.nlargest(max_genes, "degree")["gene"].astype(str)) for _, members in chosen]
    radius = max(0.7, 0.022 * max(map(len, drawn)))
    reach = 1.15 + max(inches(labels(genes, 16)) for genes in drawn) / radius
    axes = panels(ax, len(chosen), (2 * radius * reach + 0.3, 2 * radius * reach + 0.4))
    for panel, (module, members), genes, color in zip(axes, chosen, drawn, palette(len(chosen))):
        angles = 2 * np.pi * np.arange(len(genes)) / len(genes)
        places = np.column_stack([np.cos(angles), np.sin(angles)])
        ends = np.column_stack([genes.get_indexer(edges[side]) for side in ("a", "b")])
        lines = places[ends[(ends >= 0).all(axis=1)]]
        panel.add_collection(LineCollection(list(lines), colors="0.5", linewidths=min(1, 4 / np.sqrt(len(lines) + 1))))
        panel.scatter(places[:, 0], places[:, 1], s=40, color=color, zorder=3)
        for (x, y), angle, name in zip(1.12 * places, np.degrees(angles), labels(genes, 16)):
            turn, align = (angle, "left") if x >= 0 else (angle - 180, "right")
            panel.text(x, y, name, rotation=turn, rotation_mode="anchor", ha=align, va="center", fontsize=8)
        part = "" if len(genes) == len(members) else f"{len(genes)} of "
        panel.set_title(f"Module {module}: {part}{len(members)} genes", fontsize=10)
        panel.set(xlim=(-reach, reach), ylim=(-reach, reach), aspect="equal")
        panel.set_axis_off()
    return finish_panels(axes, show)
