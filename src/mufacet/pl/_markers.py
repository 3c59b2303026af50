import numpy as np
from matplotlib.axes import Axes

from mufacet._biology.layers import layer_moments
from mufacet._biology.moments import CELLS, DETECTED, LEVEL, fit_scalings, group_moments
from mufacet._biology.selection import Features, categories, locate, readable_names
from mufacet._data.lookup import Data
from mufacet._data.reading import read_dataset
from mufacet._data.sources import choose_sources
from mufacet._results.stored import get_result
from mufacet.pl._canvas import finish
from mufacet.pl._dots import dot_grid
from mufacet.pl._stored import stored
from mufacet.pl._text import label, labels


def markers(
    data: Data,
    *,
    key: str = "markers",
    n_top: int = 2,
    features: Features | None = None,
    groupby: str | None = None,
    layer: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw a dot plot of markers, with the modalities side by side.

    A dot's colour is the group's mean normalised level, as a share of the highest group's. Its area is the share of
    cells with a count, on a scale for each modality, since peaks are seen in far fewer cells than proteins.

    Parameters
    ----------
    data
        The cells.
    key
        The key of the result of :func:`~mufacet.tl.markers`.
    n_top
        The number of markers of each group in each modality.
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
    params = {}
    if features is None or groupby is None:
        params = get_result(data, key, "tl.markers")["params"]
        groupby = groupby or str(params["groupby"])
    if features is None:
        table = stored(data, key, "table")
        if table.empty:
            raise ValueError(f"uns[{key!r}] lists no markers. Rerun tl.markers with looser thresholds.")
        best = table[table["rank"] <= n_top].groupby("modality", observed=True)["feature"]
        features = {name: list(names) for name, names in best}
    sources = choose_sources(data, params.get("modalities"), any_kind=True)
    located = locate(sources, features)
    sources = [source for source in sources if source.name in located]
    groups = categories(data, groupby).remove_unused_categories()
    n_groups = len(groups.categories)

    counts = params.get("layer")
    counts = {name: slot for name, slot in counts.items() if name in located} if isinstance(counts, dict) else counts
    kinds = {source.name: source.kind for source in sources}
    dataset = read_dataset(data, modalities=kinds, layer=counts, require_counts=False, copy=False)
    scalings = {name: ways[:1] for name, ways in fit_scalings(dataset).items()}
    observed = group_moments(dataset, scalings, dataset.from_user_order(groups.codes), n_groups, located)
    areas, colors, names, area_key = [], [], [], {}
    for source in sources:
        shown, moments = located[source.name], observed[source.name][0]
        fraction = _means(moments, DETECTED)
        if layer is not None:
            moments = layer_moments(data, source, layer, scalings[source.name], groups.codes, n_groups)[0][:, :, shown]
        level = _means(moments, LEVEL)
        areas.append(fraction / max(fraction.max(), 1e-12))
        colors.append(level / np.maximum(level.max(axis=0), 1e-12))
        names += labels(readable_names(source.var)[shown])
        where = f" in {label(source.name, 12)}" if len(sources) > 1 else ""
        area_key[f"{fraction.max():.0%}{where}"] = 1.0

    with dot_grid(
        ax,
        # A trace of area keeps an estimate's colour in sight where nothing was observed.
        np.hstack(areas).clip(min=0.02),
        np.hstack(colors),
        rows=labels(groups.categories),
        columns=names,
        color_title="Relative mean" if layer is None else f"Relative mean\n({label(layer, 12)})",
        area_title="Cells with a count",
        area_key=area_key,
    ) as ax:
        ends = np.cumsum([area.shape[1] for area in areas]) - 0.5
        for source, start, end in zip(sources, [-0.5, *ends], ends) if len(sources) > 1 else ():
            ax.text(
                (start + end) / 2,
                1.01,
                label(source.name),
                transform=ax.get_xaxis_transform(),
                ha="center",
                va="bottom",
            )
        for end in ends[:-1]:
            ax.axvline(end, color="0.5", linewidth=0.8)
        ax.set_ylabel(label(groupby))
    return finish(ax, show)


def _means(moments: np.ndarray, moment: int) -> np.ndarray:
    return moments[moment] / np.maximum(moments[CELLS], 1)
