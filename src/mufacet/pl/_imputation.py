from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from mufacet import _keys
from mufacet._biology.layers import layer_reader, rows_in
from mufacet._biology.selection import Features, locate, readable_names
from mufacet._data.counts import find_counts
from mufacet._data.lookup import Data
from mufacet._data.sources import find_sources
from mufacet.pl._canvas import finish, fitted_panels
from mufacet.pl._scatter import scatter_numbers
from mufacet.pl._text import label
from mufacet.pl._values import affordable_cells, read_features
from mufacet.pl._view import View, shared_basis, view

_MAX_FEATURES = 30
_N_BINS = 20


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
    among = np.all([affordable_cells(data, sources[name], layer) for name in located], axis=0)
    among &= np.any([rows_in(data, sources[name]) >= 0 for name in located], axis=0)
    shown = view(data, shared_basis(data, basis), np.zeros(data.n_obs, dtype=np.int64), random_state, among)

    pairs = []
    for name, positions in located.items():
        source, own = sources[name], rows_in(data, sources[name])[shown.rows]
        observed, depth = read_features(find_counts(source, None, "counts").reader, own, positions)
        estimated, estimated_depth = read_features(layer_reader(source, layer), own, positions)
        if source.kind == "atac":
            observed = np.sign(observed)
        else:
            typical = np.nanmedian(depth)
            observed, estimated = observed * typical / depth, estimated * typical / estimated_depth
        for i, position in enumerate(positions):
            title = f"{label(readable_names(source.var)[position], 26)} ({label(name, 10)})"
            pairs.append((observed[:, i], estimated[:, i], title))
    with fitted_panels(ax, [(2.3, 2.1)] * 3 * n_features) as axes:
        for i, pair in enumerate(pairs):
            _draw(axes[3 * i : 3 * i + 3], shown, *pair)
    return finish(axes, show)


def _draw(axes: list[Axes], shown: View, observed: np.ndarray, estimated: np.ndarray, title: str) -> None:
    for panel, values, kind in zip(axes, (observed, estimated), ("observed", "imputed")):
        scatter_numbers(panel, shown.points, values)
        shown.decorate(panel)
        panel.set_title(f"{title}\n{kind}", fontsize=9)

    both = np.flatnonzero(~np.isnan(observed + estimated))
    bins = [cells for cells in np.array_split(both[np.argsort(estimated[both])], _N_BINS) if len(cells)]
    predicted, seen = ([values[cells].mean() for cells in bins] for values in (estimated, observed))
    errors = [1.96 * observed[cells].std() / np.sqrt(len(cells)) for cells in bins]
    axes[2].axline((0, 0), slope=1, color="0.6", linewidth=0.8)
    axes[2].errorbar(predicted, seen, errors, fmt="o", markersize=3, linewidth=0.8)
    axes[2].set_xlabel("Imputed, mean of a bin", fontsize=8)
    axes[2].set_ylabel("Observed, mean ± 95%", fontsize=8)
    axes[2].set_title(f"{title}\ncalibration", fontsize=9)
    axes[2].tick_params(labelsize=8)
    axes[2].locator_params(nbins=4)
