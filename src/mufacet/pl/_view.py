"""The cells of a picture, and where they lie."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from mufacet import _keys
from mufacet._data.lookup import Data, get_embedding
from mufacet._results.stored import facet_columns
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
        ax.set_xlabel(label(self.name, 48), fontsize=8, color="0.4")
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


def view(data: Data, basis: str, codes: np.ndarray, seed: int, among: np.ndarray | None = None) -> View:
    """Lay out a sample of the cells (of those at ``among``) that keeps the rare ones of ``codes``."""
    points = get_embedding(data, basis)
    among = np.arange(len(points)) if among is None else among
    if points.shape[1] == 2 or "umap" in basis:
        rows = among[drawn_cells(codes[among], MAX_POINTS, seed)]
        return View(rows, points[rows, :2], basis)
    from mufacet.pl._layout import MAX_CELLS, layout  # Imports torch, which a stored UMAP does not need.

    rows = among[drawn_cells(codes[among], MAX_CELLS, seed)]
    return View(rows, layout(points[rows], seed), f"UMAP of {basis}" if points.shape[1] > 2 else basis)
