"""Every facet and what it means, on one page."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mufacet import _keys
from mufacet._biology.selection import categories
from mufacet._data.lookup import Data, get_embedding
from mufacet._facets.stored import explanation_key, stored_facets
from mufacet._results.stored import get_result
from mufacet.pl._canvas import finish, panels
from mufacet.pl._colors import MISSING, category_colors
from mufacet.pl._scatter import scatter_categories
from mufacet.pl._text import label, labels, legend

_BAR_COLOUR = "#607080"
_MAX_BARS = 14
_ANNOTATIONS = 6
_PANELS = 4


def facets(
    data: Data,
    *,
    key: str = _keys.FACET,
    explanation: str | None = None,
    ax: Sequence[Axes] | np.ndarray | None = None,
    show: bool | None = None,
) -> list[Axes] | None:
    """Draw a row for each facet: its subspace, its markers, the annotations that it goes with, and its scores.

    Parameters
    ----------
    data
        Cells with the results of :func:`~mufacet.tl.alternative_clusterings` and :func:`~mufacet.tl.explain_facets`.
    key
        The ``key_added`` of the first.
    explanation
        The ``key_added`` of the second, if it was given one.
    ax
        Axes to draw on, four for each facet.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes, row by row, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf
    >>> import scanpy as sc
    >>> mdata = mf.datasets.simulate(400, n_peaks=0, n_proteins=0, n_types=3, state_effect=1.5)
    >>> mdata.obsm["X_pca"] = sc.pp.pca(np.log1p(mdata["rna"].X.toarray()), n_comps=10)
    >>> mf.tl.alternative_clusterings(mdata, n_clusters=[3, 2], use_rep="X_pca")
    >>> tables = mf.tl.explain_facets(mdata)
    >>> len(mf.pl.facets(mdata, show=False))
    8
    """
    result, columns = stored_facets(data, key)
    tables = get_result(data, explanation or explanation_key(key), "tl.explain_facets")
    axes = panels(ax, _PANELS * len(columns), (3.5, 3.2), n_columns=_PANELS)
    for number, facet in enumerate(columns):
        cells, markers, annotations, scores = axes[_PANELS * number : _PANELS * (number + 1)]
        clusters = categories(data, facet)
        colors = category_colors(data, facet, len(clusters.categories))
        evidence = result["evidence"].loc[facet]
        own = {name: tables[name][tables[name]["facet"] == facet] for name in ("markers", "modalities", "associations")}

        points = get_embedding(data, _keys.embedding(facet))
        scatter_categories(cells, np.pad(points, ((0, 0), (0, 1))), clusters.codes, colors)
        legend(cells, list(clusters.categories), colors)
        cells.set_title(f"{label(facet)}: {evidence['strength']:.0%} of variance", fontsize=10, fontweight="bold")
        cells.set_xlabel("first two axes of its subspace", fontsize=8)

        _draw_markers(markers, own["markers"], dict(zip(clusters.categories.astype(str), colors, strict=True)))
        strongest = own["associations"].head(_ANNOTATIONS)
        _bars(annotations, strongest["column"], strongest["association"], _BAR_COLOUR, "annotations")
        annotations.set_xlim(0, 1)
        annotations.set_xlabel("association (0 is chance)", fontsize=8)
        _draw_scores(scores, facet, evidence, tables["quality"].loc[facet], tables["diversity"], own["modalities"])
    return finish(axes, show)


def _bars(ax: Axes, names: Sequence[str], values: Sequence[float], colors: str | list[str], title: str) -> None:
    ax.barh(range(len(names)), values, color=colors or None)
    ax.set_yticks(range(len(names)), labels(names, 26))
    ax.set_ylim(max(len(names), _ANNOTATIONS) - 0.4, -0.6)
    ax.tick_params(labelsize=8)
    ax.set_title(title if len(names) else f"no {title}", fontsize=10)


def _draw_markers(ax: Axes, table: pd.DataFrame, colors: dict[str, str]) -> None:
    """Show the best few markers of each of the largest clusters, whatever their modality."""
    best = table.sort_values("score", ascending=False).groupby("group").head(max(1, _MAX_BARS // len(colors)))
    places = {group: place for place, group in enumerate(colors)}
    best = best.sort_values("group", key=lambda groups: groups.map(places), kind="stable").head(_MAX_BARS)
    names = best["feature"] + (" (" + best["modality"] + ")" if table["modality"].nunique() > 1 else "")
    _bars(ax, names, best["log2_fold_change"], [colors.get(group, MISSING) for group in best["group"]], "markers")
    ax.set_xlabel("log2 fold change, other facets fixed", fontsize=8)


def _draw_scores(
    ax: Axes, facet: str, evidence: pd.Series, quality: pd.Series, diversity: pd.DataFrame, modalities: pd.DataFrame
) -> None:
    scores = {
        f"carried by {name}": share for name, share in zip(modalities["modality"], modalities["share"], strict=True)
    }
    scores |= {
        "stability": evidence["stability"],
        "gap (p < 1e-9)" if evidence["pvalue"] < 1e-9 else f"gap (p = {evidence['pvalue']:.1g})": evidence["gap"],
        "follows depth": evidence["depth_share"],
        "silhouette": quality["silhouette"],
        "Dunn index": quality["dunn"],
    }
    for pair in diversity[(diversity["facet"] == facet) | (diversity["other"] == facet)].itertuples():
        other = pair.other if pair.facet == facet else pair.facet
        scores |= {f"1 - NMI, {other}": pair.one_minus_nmi, f"1 - Jaccard, {other}": pair.one_minus_jaccard}
    shown = pd.Series(scores, dtype=float).dropna()
    _bars(ax, list(shown.index), shown.clip(0, 1).tolist(), _BAR_COLOUR, "scores")
    for place, value in enumerate(shown):
        ax.text(min(max(value, 0), 1) + 0.02, place, f"{value:.2f}", va="center", fontsize=8)
    ax.set(xlim=(0, 1.2), xticks=[0, 0.5, 1])
