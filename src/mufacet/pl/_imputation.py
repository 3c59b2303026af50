from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from mufacet import _keys
from mufacet._biology.layers import layer_reader, read_blocks, rows_in
from mufacet._biology.selection import Features, locate
from mufacet._data.counts import find_counts
from mufacet._data.lookup import Data
from mufacet._data.sources import Source, find_sources
from mufacet._io.matrices import RowReader
from mufacet.pl._canvas import finish, panels
from mufacet.pl._scatter import MAX_POINTS, point_size
from mufacet.pl._text import label
from mufacet.pl._view import View, shared_basis, view

_MAX_FEATURES = 30
_N_BINS = 20
_LAZY_BLOCKS = 32


def imputation(
    data: Data,
    features: Features,
    *,
    layer: str = _keys.IMPUTED,
    basis: str | None = None,
    random_state: int = 0,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
) -> list[Axes] | None:
    """Compare observed with imputed values: both on the UMAP, and one against the other.

    Both are scaled to the median cell's depth. In the third panel cells are binned by their imputed value, and bins
    of honest estimates lie on the diagonal. Peaks are compared as open or not, and as probabilities.

    Parameters
    ----------
    data
        Cells with a layer of estimates. Of large data a sample is drawn.
    features
        Up to 30 features, a row of panels each, or a mapping from modalities to them.
    layer
        The layer of estimates.
    basis
        The ``obsm`` entry to draw, as in :func:`clusterings`.
    random_state
        Seed of the sample and the layout.
    ax
        The axes to draw on, three for each feature.
    show
        Whether to show the figure. By default as ``scanpy.settings.autoshow`` says.

    Returns
    -------
    The axes, row by row, unless the figure is shown.

    Examples
    --------
    >>> import mufacet as mf
    >>> mdata = mf.datasets.simulate(200, n_peaks=0)
    >>> model = mf.tl.scmcs(mdata, n_clusters=4, max_epochs=2, progress_bar=False)
    >>> mf.tl.impute(mdata, model)
    >>> len(mf.pl.imputation(mdata, mdata["rna"].var_names[:2], show=False))
    6
    """
    sources = find_sources(data)
    # A bare name may also occur in a modality that was not imputed.
    imputed = [source for source in sources.values() if layer in source.adata.layers]
    located = locate(imputed or list(sources.values()), features)
    n_features = sum(map(len, located.values()))
    if n_features > _MAX_FEATURES:
        raise ValueError(f"{n_features} features exceed the limit of {_MAX_FEATURES} in one figure. Plot fewer.")
    readers = {name: layer_reader(sources[name], layer) for name in located}
    rows = {name: rows_in(data, sources[name]) for name in located}
    among = np.unique(np.concatenate([_affordable(readers[name], rows[name]) for name in located]))
    shown = view(data, shared_basis(data, basis), np.zeros(data.n_obs, dtype=np.int64), random_state, among)

    axes = panels(ax, 3 * n_features, (3.1, 2.6))
    free = iter(axes)
    for name, positions in located.items():
        source, own = sources[name], rows[name][shown.rows]
        observed, depth = _values(source, find_counts(source, None, "counts").reader, own, positions)
        estimated, estimated_depth = _values(source, readers[name], own, positions)
        if source.kind == "atac":
            observed = np.sign(observed)
        else:
            typical = np.nanmedian(depth)
            observed, estimated = observed * typical / depth, estimated * typical / estimated_depth
        for i, position in enumerate(positions):
            title = f"{label(source.var.index[position], 26)} ({label(name, 10)})"
            _draw([next(free) for _ in range(3)], shown, observed[:, i], estimated[:, i], title)
    return finish(axes, show)


def _affordable(reader: RowReader, rows: np.ndarray) -> np.ndarray:
    """Return the cells to draw from: of a lazy layer, those in a few blocks, as any cell costs its whole block."""
    n_blocks = -(-reader.n_rows // reader.block_rows)
    stride = 1 if reader.in_memory else max(1, min(n_blocks // _LAZY_BLOCKS, reader.n_rows // MAX_POINTS))
    return np.flatnonzero((rows >= 0) & (rows // reader.block_rows % stride == 0))


def _values(source: Source, reader: RowReader, rows: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return some features' values and each cell's total; NaN where a cell lacks the modality."""
    values, sizes = np.full((len(rows), len(features)), np.nan), np.full((len(rows), 1), np.nan)
    everything = np.ones(len(source.columns), dtype=np.float32)
    for cells, block in read_blocks(reader, rows):
        chosen, totals = block[:, features], block @ everything
        measured = totals > 0
        values[cells[measured]] = (chosen if isinstance(chosen, np.ndarray) else chosen.toarray())[measured]
        sizes[cells[measured], 0] = totals[measured]
    return values, sizes


def _draw(axes: list[Axes], shown: View, observed: np.ndarray, estimated: np.ndarray, title: str) -> None:
    for panel, values, kind in zip(axes, (observed, estimated), ("observed", "imputed")):
        known = ~np.isnan(values)
        positive = values[values > 0]
        # Zeros go underneath, or sparse counts would vanish; among the rest the order stays random.
        order = np.flatnonzero(known)[np.argsort(values[known] > 0, kind="stable")]
        limit = np.quantile(positive, 0.99) if len(positive) else 1
        x, y = shown.points[order].T
        dots = panel.scatter(x, y, point_size(len(values)), values[order], vmin=0, vmax=limit, lw=0, rasterized=True)
        panel.figure.colorbar(dots, ax=panel, shrink=0.7).ax.tick_params(labelsize=8)
        shown.decorate(panel)
        panel.set_title(f"{title}\n{kind}", fontsize=9)

    both = np.flatnonzero(~np.isnan(observed + estimated))
    bins = [cells for cells in np.array_split(both[np.argsort(estimated[both])], _N_BINS) if len(cells)]
    predicted, seen = ([values[cells].mean() for cells in bins] for values in (estimated, observed))
    errors = [1.96 * observed[cells].std() / np.sqrt(len(cells)) for cells in bins]
    axes[2].axline((0, 0), slope=1, color="0.6", linewidth=0.8)
    axes[2].errorbar(predicted, seen, errors, fmt="o", markersize=3, linewidth=0.8)
    axes[2].set(xlabel="Imputed, mean of a bin", ylabel="Observed, mean ± 95%")
