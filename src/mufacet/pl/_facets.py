"""Every facet and what it means, on one page."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mufacet import _keys
from mufacet._biology.selection import categories
from mufacet._biology.specificity import most_specific
from mufacet._data.lookup import Data
from mufacet._data.sources import find_sources
from mufacet._facets.stored import explanation_key, own_columns, stored_facets
from mufacet._results.stored import get_result
from mufacet.pl._canvas import finish, fitted_panels
from mufacet.pl._colors import MISSING, category_colors
from mufacet.pl._scatter import draw_labels
from mufacet.pl._text import label, labels
from mufacet.pl._view import View, view

_BAR_COLOR = "#607080"
_BAR_INCHES = 0.15
# The markers of a facet with few clusters, and of one with many.
_USUAL_BARS, _MAX_BARS = 18, 30
# A marker is left out if its specificity is less than this share of the best in its modality.
_MIN_SPECIFICITY = 0.1
_MAX_CELLS = 5_000
_ANNOTATIONS = 6
_PANELS = 4


def facets(
    data: Data,
    *,
    key: str = _keys.FACET,
    explanation: str | None = None,
    random_state: int = 0,
    ax: Sequence[Axes] | np.ndarray | None = None,
    show: bool | None = None,
) -> list[Axes] | None:
    """Draw a row for each facet: its subspace, its markers, the annotations that it goes with, and its scores.

    The markers are each cluster's most specific ones. A cluster with none that the other cells lack shows none.

    Parameters
    ----------
    data
        Cells with the results of :func:`~mufacet.tl.alternative_clusterings` and :func:`~mufacet.tl.explain_facets`.
    key
        The ``key_added`` of the first.
    explanation
        The ``key_added`` of the second, if it was given one.
    random_state
        Seed of the UMAP of a facet with more than three clusters.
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
    kinds = {name: source.kind for name, source in find_sources(data).items()}
    # 0.1 stored the associations with mufacet's own columns too.
    hidden = set() if "obs_keys" in tables["params"] else own_columns(data)
    parts = ("markers", "modalities", "associations")
    own = {facet: {name: tables[name][tables[name]["facet"] == facet] for name in parts} for facet in columns}
    clusters = {facet: categories(data, facet) for facet in columns}
    best = {facet: _best_markers(own[facet], clusters[facet].categories.astype(str), kinds) for facet in columns}
    views = {facet: _subspace(data, facet, clusters[facet], random_state) for facet in columns}

    heights = [max(2.6, _BAR_INCHES * len(best[facet]), _BAR_INCHES * (7 + 2 * len(columns))) for facet in columns]
    sizes = [size for height in heights for size in [(height, height), (1.9, height), (1.6, 1.4), (1.8, height)]]
    with fitted_panels(ax, sizes, _PANELS) as axes:
        for number, facet in enumerate(columns):
            cells, markers, annotations, scores = axes[_PANELS * number : _PANELS * (number + 1)]
            names, shown, evidence = clusters[facet].categories, views[facet], result["evidence"].loc[facet]
            colors = category_colors(data, facet, len(names))
            draw_labels(cells, shown.points, clusters[facet].codes[shown.rows], names, colors)
            shown.decorate(cells)
            cells.set_title(f"{label(facet)}: {evidence['strength']:.0%} of variance", fontsize=10, fontweight="bold")

            _draw_markers(markers, best[facet], dict(zip(names.astype(str), colors, strict=True)), len(kinds) > 1)
            associations = own[facet]["associations"]
            strongest = associations[~associations["column"].isin(hidden)].head(_ANNOTATIONS)
            _bars(annotations, strongest["column"], strongest["association"], _BAR_COLOR, "annotations")
            annotations.set(xlim=(0, 1), xticks=[0, 0.5, 1])
            annotations.set_xlabel("association (0 is chance)", fontsize=8)
            quality, modalities = tables["quality"].loc[facet], own[facet]["modalities"]
            _draw_scores(scores, facet, evidence, quality, tables["diversity"], modalities)
    return finish(axes, show)


def _subspace(data: Data, facet: str, clusters: pd.Categorical, seed: int) -> View:
    # The means of three clusters lie in a plane, where they need no UMAP.
    flat = len(clusters.categories) <= 3
    return view(data, _keys.embedding(facet), clusters.codes, seed, flat=flat, max_cells=_MAX_CELLS)


def _bars(ax: Axes, names: Sequence[str], values: Sequence[float], colors: str | list[str], title: str) -> None:
    ax.barh(range(len(names)), values, color=colors or None)
    ax.set_yticks(range(len(names)), labels(names))
    ax.set_ylim(max(len(names), _ANNOTATIONS) - 0.4, -0.6)
    ax.tick_params(labelsize=8)
    ax.set_title(title if len(names) else f"no {title}", fontsize=10)


def _best_markers(tables: Mapping[str, pd.DataFrame], groups: pd.Index, kinds: Mapping[str, str]) -> pd.DataFrame:
    """Take the most specific markers of the largest clusters, from each modality in turn."""
    table = most_specific(tables["markers"], kinds)
    highest = table.groupby("modality", observed=True)["specificity"].transform("max")
    table = table[table["specificity"] >= _MIN_SPECIFICITY * highest]
    shares = dict(zip(tables["modalities"]["modality"], tables["modalities"]["share"], strict=True))
    turns = [-shares[name] for name in table["modality"]], table["rank"], groups.get_indexer(table["group"])
    by_group = table.iloc[np.lexsort(turns)].groupby("group", observed=True)
    return by_group.head(max(1, _USUAL_BARS // len(groups))).head(_MAX_BARS)


def _draw_markers(ax: Axes, table: pd.DataFrame, colors: dict[str, str], name_modality: bool) -> None:
    names = table.get("feature_name", table["feature"]).astype(str)
    names += " (" + table["modality"].astype(str) + ")" if name_modality else ""
    title = "markers" if len(table) < _MAX_BARS else f"markers of {_MAX_BARS} of {len(colors)} clusters"
    _bars(ax, names, table["log2_fold_change"], [colors.get(group, MISSING) for group in table["group"]], title)
    # Colours alone do not tell many clusters apart.
    for place in np.flatnonzero(~table["group"].duplicated()).tolist():
        group, change = table[["group", "log2_fold_change"]].iloc[place]
        ax.text(change, place, f" cluster {label(group, 12)}", va="center", fontsize=7, color="0.3")
    ax.margins(x=0.35)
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
    _bars(ax, list(shown.index), shown.clip(0, 1).tolist(), _BAR_COLOR, "scores")
    for place, value in enumerate(shown):
        ax.text(min(max(value, 0), 1) + 0.02, place, f"{value:.2f}", va="center", fontsize=8)
    ax.set(xlim=(0, 1.2), xticks=[0, 0.5, 1])
