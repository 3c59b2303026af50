from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from mufacet._biology.layers import layer_moments
from mufacet._biology.moments import CELLS, DETECTED, LEVEL, fit_scalings, group_moments
from mufacet._biology.selection import Features, locate, readable_names
from mufacet._biology.specificity import most_specific
from mufacet._checks import check_count
from mufacet._data.lookup import Data
from mufacet._data.reading import read_dataset
from mufacet._data.sources import choose_sources
from mufacet._results.stored import get_result
from mufacet.pl._canvas import finish
from mufacet.pl._cells import groups_of_cells
from mufacet.pl._dots import dot_grid
from mufacet.pl._stored import stored
from mufacet.pl._text import inches, label, labels

_MANY_GROUPS = 30
# The shares of cells that a whole dot can stand for, and the parts of one that the legend shows.
_FULL_SHARES = np.array([0.01, 0.02, 0.04, 0.1, 0.2, 0.4, 1])
_KEY_AREAS = (0.1, 0.25, 0.5, 1.0)


def markers(
    data: Data,
    *,
    key: str = "markers",
    n_top: int | None = None,
    order: Literal["specificity", "rank"] = "specificity",
    features: Features | None = None,
    groupby: str | None = None,
    layer: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw a dot plot of markers, with the modalities side by side.

    A dot's colour is the group's mean normalised level, as a share of the highest group's. Its area is the share of
    cells with a count. Peaks are seen in few cells, so they may have a scale of their own, which the legend gives.

    Parameters
    ----------
    data
        The cells.
    key
        The key of the result of :func:`~mufacet.tl.markers`.
    n_top
        The number of markers of each group in each modality. By default two, or one if there are over 30 groups.
    order
        Which markers come first: those that the other cells lack most, or those of the best ``"rank"`` in the test,
        which favours abundant genes.
    features
        Features to show instead, or a mapping from modalities to them. With ``groupby``, no stored result is needed.
    groupby
        The ``obs`` column of the groups. By default the one that was tested.
    layer
        A layer of estimates, such as ``"imputed"``, from which to take the colours.
    ax
        The axes to draw on.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(300)
    >>> table = mf.tl.markers(mdata, "cell_type")
    >>> len(mf.pl.markers(mdata, show=False).get_yticklabels())
    4
    """
    if order not in ("specificity", "rank"):
        raise ValueError(f"order={order!r} is unknown. Use 'specificity' or 'rank'.")
    params = {}
    if features is None or groupby is None:
        params = get_result(data, key, "tl.markers")["params"]
        groupby = groupby or str(params["groupby"])
    if features is None:
        table = stored(data, key, "table")
        if table.empty:
            raise ValueError(f"uns[{key!r}] lists no markers. Rerun tl.markers with looser thresholds.")
        if n_top is None:
            n_top = 2 if table["group"].nunique() <= _MANY_GROUPS else 1
        check_count("n_top", n_top)
        if order == "specificity":
            table = most_specific(table, params["modalities"])
        best = table[table["rank"] <= n_top].groupby("modality", observed=True)["feature"]
        features = {name: list(names) for name, names in best}
    sources = choose_sources(data, params.get("modalities"), any_kind=True)
    located = locate(sources, features)
    sources = [source for source in sources if source.name in located]
    groups = groups_of_cells(data, groupby)
    n_groups = len(groups.categories)

    counts = params.get("layer")
    counts = {name: slot for name, slot in counts.items() if name in located} if isinstance(counts, dict) else counts
    kinds = {source.name: source.kind for source in sources}
    dataset = read_dataset(data, modalities=kinds, layer=counts, require_counts=False, copy=False)
    scalings = {name: ways[:1] for name, ways in fit_scalings(dataset).items()}
    observed = group_moments(dataset, scalings, dataset.from_user_order(groups.codes), n_groups, located)
    areas, colors, names, scales = [], [], [], {}
    for source in sources:
        shown, moments = located[source.name], observed[source.name][0]
        fraction = _means(moments, DETECTED)
        if layer is not None:
            moments = layer_moments(data, source, layer, scalings[source.name], groups.codes, n_groups)[0][:, :, shown]
        level = _means(moments, LEVEL)
        scales[source.name] = (
            _FULL_SHARES[np.argmax(fraction.max() - 1e-9 <= _FULL_SHARES)] if source.kind == "atac" else 1
        )
        areas.append(fraction / scales[source.name])
        colors.append(level / np.maximum(level.max(axis=0), 1e-12))
        names += labels(readable_names(source.var)[shown])

    with dot_grid(
        ax,
        # A trace of area keeps an estimate's colour in sight where nothing was observed.
        np.hstack(areas).clip(min=0.02),
        np.hstack(colors),
        rows=labels(groups.categories),
        columns=names,
        color_title="Relative mean" if layer is None else f"Relative mean\n({label(layer, 12)})",
        area_title="Cells with a count",
        area_key=_area_key(scales),
    ) as ax:
        ends = np.cumsum([area.shape[1] for area in areas]) - 0.5
        # A name may be longer than its columns are wide, so crowded ones are turned upright.
        crowded = any(inches([label(source.name)], 10) > 0.17 * area.shape[1] for source, area in zip(sources, areas))
        for source, start, end in zip(sources, [-0.5, *ends], ends) if len(sources) > 1 else ():
            name = ax.text((start + end) / 2, 1.01, label(source.name), transform=ax.get_xaxis_transform())
            name.set(ha="center", va="bottom", rotation=90 * crowded, fontsize=10)
        for end in ends[:-1]:
            ax.axvline(end, color="0.5", linewidth=0.8)
        ax.set_ylabel(label(groupby), fontsize=10)
    return finish(ax, show)


def _area_key(scales: dict[str, float]) -> dict[str, float]:
    """Name each dot of the legend by its share of cells, and by that in any modality with another scale."""
    usual = max(scales.values())
    others = {label(name, 12): scale for name, scale in scales.items() if scale != usual}
    return {
        f"{100 * area * usual:g}%" + "".join(f" ({name}: {100 * area * own:g}%)" for name, own in others.items()): area
        for area in _KEY_AREAS
    }


def _means(moments: np.ndarray, moment: int) -> np.ndarray:
    return moments[moment] / np.maximum(moments[CELLS], 1)
