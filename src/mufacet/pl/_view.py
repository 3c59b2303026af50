"""The cells of a picture, and where they lie."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mufacet import _keys
from mufacet._data.lookup import Data, get_embedding, obs_column
from mufacet._results.stored import facet_columns
from mufacet.pl._cells import is_cell
from mufacet.pl._scatter import MAX_POINTS, drawn_cells
from mufacet.pl._text import label


class View(NamedTuple):
    """Some of the data's cells, with their places in the plane."""

    rows: np.ndarray
    points: np.ndarray
    name: str

    def decorate(self, ax: Axes) -> None:
        """Name the axes, whose units mean nothing."""
        ax.set(xticks=[], yticks=[])
        ax.set_xlabel(label(self.name, 48), fontsize=8, color="0.4", labelpad=0)
        ax.spines[:].set_visible(False)


def shared_basis(data: Data, basis: str | None, preferred: str = _keys.SCMCS) -> str:
    """Name the ``obsm`` entry to draw: the given one, else scanpy's UMAP, else a model's embedding."""
    if basis is not None:
        return basis if basis in data.obsm or basis.startswith("X_") else f"X_{basis}"
    usual = [_keys.embedding(key) for key in ("umap", _keys.SCMCS, _keys.SCMNMF)]
    # A facet's own subspace hides the other facets, so the embedding that they were found in comes before it.
    stem = preferred.rpartition("_")[0]
    if preferred in facet_columns(data, stem):
        usual.append(str(data.uns.get(stem, {}).get("params", {}).get("use_rep")))
    usual.append(_keys.embedding(preferred))
    return next((key for key in usual if key in data.obsm), usual[1])


def view(
    data: Data,
    basis: str,
    codes: np.ndarray,
    seed: int,
    among: np.ndarray | None = None,
    *,
    flat: bool = False,
    max_cells: int = MAX_POINTS,
) -> View:
    """Lay out a sample of the cells (of those marked in ``among``) that keeps the rare ones of ``codes``.

    With ``flat`` the first two dimensions are drawn, however many there are.
    """
    key = basis.removeprefix("X_")
    points, placed = _points(data, basis)
    placed &= is_cell(data, key)
    cells = np.flatnonzero(placed if among is None else placed & among)
    if not len(cells):
        raise ValueError(f"None of these barcodes is a cell with a place in obsm[{basis!r}].")
    if flat or points.shape[1] <= 2 or "umap" in basis.lower():
        rows = cells[drawn_cells(codes[cells], max_cells, seed)]
        jitter = np.random.default_rng(seed).normal(size=len(rows))
        return View(
            rows,
            np.column_stack([points[rows, :2], jitter])[:, :2],
            f"first two axes of {basis}" if flat and points.shape[1] > 2 else basis,
        )
    from mufacet.pl._layout import MAX_CELLS, extend, layout  # Imports torch, which a stored UMAP does not need.

    # The embedding's own clusters choose the cells that shape the picture, so it is the same whatever colours it.
    own = pd.factorize(obs_column(data, key))[0] if key in data.obs.columns else codes
    anchors = np.flatnonzero(placed)[drawn_cells(own[placed], min(MAX_CELLS, max_cells), seed)]
    places = np.full((len(points), 2), np.nan, np.float32)
    places[anchors] = layout(points[anchors], seed)
    rows = cells[drawn_cells(codes[cells], max_cells, seed)]
    others = np.setdiff1d(rows, anchors)
    places[others] = extend(points[anchors], places[anchors], points[others], seed)
    return View(rows, places[rows], f"UMAP of {basis}")


def _points(data: Data, basis: str) -> tuple[np.ndarray, np.ndarray]:
    """Give an embedding, and which rows it places: a UMAP of the real cells alone has NaN for the rest."""
    stored = data.obsm.get(basis)
    if isinstance(stored, np.ndarray) and stored.ndim == 2:
        return stored.astype(np.float32, copy=False), np.asarray(np.isfinite(stored).all(axis=1))
    return get_embedding(data, basis), np.ones(data.n_obs, bool)
