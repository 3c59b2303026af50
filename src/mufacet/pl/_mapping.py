from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.preprocessing import normalize

from mufacet import _keys
from mufacet._data.lookup import Data, get_embedding
from mufacet._runtime.log import listing
from mufacet.pl._canvas import finish, fitted_panels
from mufacet.pl._colors import MISSING, category_colors
from mufacet.pl._scatter import color_bar, drawn_cells, point_size, scatter_categories
from mufacet.pl._stored import stored
from mufacet.pl._text import legend

_MAX_CELLS = 20_000
_MAX_LEGEND = 100
_UNKNOWN = "#000000"


def mapping(
    data: Data,
    label: str | None = None,
    *,
    key: str = "predicted",
    random_state: int = 0,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
) -> list[Axes] | None:
    """Draw a query over its reference: the reference's labels, the query's, and the confidence in them.

    The map is a UMAP of the sample of the reference that :func:`mufacet.tl.transfer_labels` stored. A query cell is
    drawn among its nearest reference cells, however far they are. So look for the black crosses, which are the cells
    of no known type, and for low confidence; a place on the map is no evidence of a match.

    Parameters
    ----------
    data
        The query.
    label
        The annotation that was transferred. By default the first of the latest call.
    key
        The ``key_added`` of :func:`mufacet.tl.transfer_labels`.
    random_state
        Seed of the layout, and of the sample that is drawn of more than 20,000 cells.
    ax
        Three axes to draw on.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The three axes, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(300, n_genes=100, n_peaks=0)
    >>> reference, query = mdata[:200].copy(), mdata[200:].copy()
    >>> model = mf.tl.scmnmf(reference, n_clusters=4, n_factors=8, progress_bar=False)
    >>> mf.tl.transfer_labels(query, model, "cell_type")
    >>> [ax.get_title() for ax in mf.pl.mapping(query, show=False)]
    ['Reference', 'Query', 'Confidence']
    """
    from mufacet.pl._layout import extend, layout  # Imports torch.

    samples, params = stored(data, key, "reference", "tl.transfer_labels"), data.uns[key]["params"]
    column = _keys.predicted(key, params["labels"][0] if label is None else label)
    if column not in samples:
        raise KeyError(f"obs[{column!r}] was not transferred, only {listing(samples)}. Run tl.transfer_labels for it.")
    known, names = samples[column], pd.Index(samples[column]["labels"])
    codes, colors = names.get_indexer(data.obs[column]), _colors(data, column, names)
    confidence = data.obs[_keys.confidence(column)].to_numpy()
    unknown = (codes < 0) & (data.obs[_keys.novelty(column)].to_numpy() > params["max_novelty"])
    # A barcode that was left out has no place.
    placed = np.flatnonzero((confidence > 0) | unknown)
    rows = placed[drawn_cells(np.where(unknown, len(names), codes)[placed], _MAX_CELLS, random_state)]
    anchors = normalize(known["points"]).astype(np.float32)
    background = layout(anchors, random_state)
    points = extend(anchors, background, normalize(get_embedding(data, _keys.embedding(column))[rows]), random_state)
    # The cells of an unknown type often share their nearest reference cells, and would hide one another.
    spread = np.where(unknown[rows], 0.06, 0.01)[:, None] * background.std()
    points = points + spread * np.random.default_rng(random_state).normal(size=points.shape)

    entries = dict(zip(names, colors, strict=True)) if len(names) <= _MAX_LEGEND else {}
    if unknown.any():
        entries[f"unknown ({unknown.sum():,})"] = _UNKNOWN
    with fitted_panels(ax, [(3.2, 3.2)] * 3) as axes:
        of_reference, of_query, of_confidence = axes
        scatter_categories(of_reference, background, np.asarray(known["codes"]), colors)
        style: dict[str, Any] = {"s": point_size(len(rows)), "rasterized": True}
        for panel in (of_query, of_confidence):
            panel.scatter(
                background[:, 0], background[:, 1], 2 * point_size(len(background)), MISSING, lw=0, rasterized=True
            )
        if not unknown[rows].all():
            scatter_categories(of_query, points[~unknown[rows]], codes[rows][~unknown[rows]], colors)
        of_query.scatter(*points[unknown[rows]].T, color=_UNKNOWN, marker="x", linewidths=0.5, **style)
        if entries:
            handle = legend(of_query, list(entries), list(entries.values()), column).get_lines()[-1]
            handle.set_marker("x" if unknown.any() else "o")
        x, y = points.T
        color_bar(of_confidence, of_confidence.scatter(x, y, c=confidence[rows], vmin=0, vmax=1, lw=0, **style), "")
        for panel, title in zip(axes, ("Reference", "Query", "Confidence"), strict=True):
            panel.set(xticks=[], yticks=[], title=title, xlim=of_query.get_xlim(), ylim=of_query.get_ylim())
            # Without frames, the islands of one map would pass for the next one's.
            panel.spines[:].set(visible=True, color="0.8")
    return finish(axes, show)


def _colors(data: Data, column: str, names: pd.Index) -> list[str]:
    """Give the colours of the reference's labels: the column's own, and grey for those that it no longer has."""
    categories = data.obs[column].astype("category").cat.categories
    colors = [*category_colors(data, column, len(categories)), MISSING]
    return [colors[position] for position in categories.get_indexer(names)]
