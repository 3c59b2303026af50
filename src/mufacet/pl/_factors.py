from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mufacet import _keys
from mufacet._biology.selection import readable_names
from mufacet._checks import check_count
from mufacet._data.lookup import Data, as_list, get_embedding
from mufacet._data.sources import find_sources
from mufacet._scmnmf.informative import best_features
from mufacet._scmnmf.results import Wanted, choose_factors, stored_loadings, stored_result, stored_scores
from mufacet.pl._canvas import finish, fitted_panels, inset
from mufacet.pl._cells import groups_of_cells
from mufacet.pl._colors import palette
from mufacet.pl._text import label, labels, legend

MAX_GROUPS = 200
_ROW_INCHES, _COLUMN_INCHES = 0.17, 0.2
# A modality or a feature helps to name a factor only if it counts for this share of the best one.
_MIN_SHARE = 0.1


def factors(
    data: Data,
    *,
    key: str = _keys.SCMNMF,
    groupby: str | Sequence[str] | None = None,
    factors: Wanted | None = None,
    n_top: int = 3,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
) -> list[Axes] | None:
    """Show which cells use each scMNMF factor, and how much of each modality it explains.

    Parameters
    ----------
    data
        Cells on which :func:`~mufacet.tl.scmnmf` was run.
    key
        The key of that result.
    groupby
        The ``obs`` columns in whose groups the scores are averaged, a panel each. By default the clusters.
    factors
        The names or numbers, counting from 1, of the factors to show. By default all.
    n_top
        How many of a modality's most informative features name each factor. Peaks name only a factor that nothing
        else does.
    ax
        The axes to draw on: one for each of ``groupby``, and one more.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes of the mean scores, followed by that of the variance explained, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=0)
    >>> model = mf.tl.scmnmf(mdata, n_clusters=4, n_factors=5, progress_bar=False)
    >>> usage, variance = mf.pl.factors(mdata, groupby="cell_type", show=False)
    >>> usage.images[0].get_array().shape
    (5, 4)
    """
    check_count("n_top", n_top, least=0, most=10)
    explained = stored_result(data, key)["variance_explained"]
    chosen = list(explained.index) if factors is None else choose_factors(explained.index, factors)
    columns = {name: groups_of_cells(data, name, key, MAX_GROUPS) for name in as_list(groupby) or [key]}
    scores = pd.DataFrame(get_embedding(data, _keys.embedding(key)), columns=explained.index)[chosen]
    rows, names = np.arange(len(chosen)), _names(data, key, chosen, n_top)

    height = max(_ROW_INCHES * len(chosen), 0.6)
    sizes = [(max(_COLUMN_INCHES * len(groups.categories), 0.5), height) for groups in columns.values()]
    with fitted_panels(ax, [*sizes, (1.8, height)], len(columns) + 1, gap=0.15) as axes:
        for usage, (name, groups) in zip(axes, columns.items()):
            means = scores.groupby(groups, observed=True).mean().to_numpy().T
            relative = means / means.max(1, keepdims=True).clip(min=1e-12)
            image = usage.imshow(relative, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
            ticks = labels(groups.categories)
            usage.set_xticks(range(len(ticks)), ticks, fontsize=8, rotation=90 if max(map(len, ticks)) > 2 else 0)
            usage.set_title(label(name), fontsize=10)
        _draw_variance(axes[-1], explained, chosen)
        for each in axes[1:]:
            each.set_yticks(rows, [])
        axes[0].set_yticks(rows, names, fontsize=8, ha="left")
        longest = max(text.get_window_extent().width for text in axes[0].get_yticklabels())
        axes[0].tick_params("y", pad=4 + 1.06 * longest * 72 / axes[0].figure.dpi)
        bar = inset(axes[0], (0, 0), (-1.5, -0.25, 1.1, 0.08))
        axes[0].figure.colorbar(image, cax=bar, orientation="horizontal", ticks=[0, 0.5, 1])
        bar.set_xlabel("Mean score, relative\nto the highest group", fontsize=8)
        bar.tick_params(labelsize=8)
    return finish(axes, show)


def _draw_variance(ax: Axes, explained: pd.DataFrame, chosen: list[str]) -> None:
    colors, thickness = palette(explained.shape[1]), 0.8 / explained.shape[1]
    for position, (modality, color) in enumerate(zip(explained.columns, colors, strict=True)):
        starts = np.arange(len(chosen)) - 0.4 + position * thickness
        ax.barh(starts, explained.loc[chosen, modality], thickness, align="edge", color=color)
    key = legend(ax, [f"{modality} ({total:.1%} in all)" for modality, total in explained.sum().items()], colors)
    key.set_loc("lower left")
    key.set_bbox_to_anchor((-0.05, 1))
    ax.xaxis.set(major_locator=MaxNLocator(3), major_formatter=FuncFormatter(lambda share, _: f"{100 * share:.3g}%"))
    ax.set_xlabel("Variance explained", fontsize=8)
    ax.set_ylim(len(chosen) - 0.5, -0.5)
    ax.tick_params(labelsize=8)


def _names(data: Data, key: str, chosen: list[str], n_top: int) -> list[str]:
    """Give each factor's number, and its top features in the modalities that it explains."""
    result, sources = stored_result(data, key), find_sources(data)
    has_loadings = n_top and any(key in source.adata.varm for source in sources.values())
    tables = stored_loadings(data, key) if has_loadings else {}
    scores = {
        name: stored_scores(result, tables[name].set_axis(readable_names(sources[name].var)), "factor")
        for name in sorted(tables, key=lambda name: sources[name].kind != "rna")
    }
    # Far more of a few antibodies can be explained than of sparse genes, so each modality is set against its own total.
    shares = result["variance_explained"] / result["variance_explained"].sum().clip(lower=1e-12)
    names = []
    for factor in chosen:
        explained = shares.loc[factor]
        telling = [name for name in scores if explained.get(name, np.inf) >= _MIN_SHARE * explained.max()]
        parts = []
        for name in [name for name in telling if sources[name].kind != "atac"] or telling:
            own = scores[name][factor].to_numpy()
            best = best_features(own - _MIN_SHARE * own.max(), 1 if sources[name].kind == "atac" else n_top)
            prefix = "" if sources[name].kind == "rna" or len(scores) == 1 else f"{label(name, 10)}: "
            width = 26 if sources[name].kind == "atac" else 14
            parts += [prefix + ", ".join(labels(scores[name].index[best], width))] if len(best) else []
        number = factor.removeprefix("factor_")
        names.append(f"{number}: {'; '.join(parts)}" if parts else number)
    return names
