"""Opening a file with all its matrices left on disk."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  It adds the zstd and Blosc filters, with which SnapATAC2 writes.
from anndata import AnnData
from anndata.experimental import read_elem_lazy
from anndata.io import read_elem
from mudata import MuData

from mufacet._io.keeping import Keeper, is_zarr_group

_BLOCK_ROWS = 1024
_BLOCK_VALUES = 2**20
_GENOME_COLUMNS = 10**7
_SLOTS = ("obs", "var", "uns", "obsm", "varm", "obsp", "varp")


def read_backed(path: str | os.PathLike[str]) -> MuData | AnnData:
    """Open a ``.h5mu``, ``.h5ad`` or zarr store with ``X``, the layers and ``raw`` left on disk.

    ``mudata.read_h5mu(path, backed=True)`` works with mufacet too, but it loads every layer and has no
    counterpart for zarr.

    Parameters
    ----------
    path
        The file or store. It is only read: write results to another path, because the object reads from this one.
        While a zarr store is open, a hidden folder of hard links beside it keeps its counts from being written over.

    Returns
    -------
    A MuData or AnnData whose matrices are dask arrays, as are SnapATAC2's fragments. Annotations are in memory.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import mufacet as mf
    >>> path = pathlib.Path(tempfile.mkdtemp()) / "cells.h5mu"
    >>> mf.datasets.simulate(100, n_genes=50, n_peaks=0).write(path)
    >>> mf.read_backed(path)["rna"].X
    dask.array<...shape=(100, 50)...>
    """
    path = Path(path).expanduser().resolve()
    if path.exists() and not (h5py.is_hdf5(path) or is_zarr_group(path)):
        raise ValueError(f"{path} is neither HDF5 nor zarr. Read a Cell Ranger folder with muon.read_10x_mtx.")
    keeper = Keeper(path)
    root = keeper.open()
    if "mod" in root:
        order = root["mod"].attrs.get("mod-order", list(root["mod"]))
        modalities = {name: _read_modality(root["mod"][name], keeper) for name in order}
        slots = _read_slots(root, (*_SLOTS, "obsmap", "varmap"))
        data = MuData(modalities, **slots, axis=int(root.attrs.get("axis", 0)))
    elif "obs" in root:
        data = _read_modality(root, keeper)
    else:
        raise ValueError(f"{path} holds neither a MuData nor an AnnData. Read a 10x file with muon.read_10x_h5.")
    if path.is_dir():
        data.write_zarr = partial(_write_elsewhere, data, path)
    return data


def _write_elsewhere(data: MuData | AnnData, source: Path, store: Any, *args: Any, **kwargs: Any) -> None:
    """Write to zarr, but not over the source: zarr would delete it first, and the hard links may not exist."""
    if isinstance(store, str | os.PathLike) and source.is_relative_to(Path(store).expanduser().resolve()):
        raise ValueError(f"The counts are read from {source}, so writing there would destroy them. Use another path.")
    type(data).write_zarr(data, store, *args, **kwargs)


def _read_modality(group: Any, keeper: Keeper) -> AnnData:
    layers = {name: _lazy(group["layers"][name], keeper) for name in group.get("layers", [])}
    raw = {"X": _lazy(group["raw/X"], keeper), "var": read_elem(group["raw/var"])} if "raw/X" in group else None
    has_x = "X" in group and group["X"].attrs.get("encoding-type") != "null"
    obsm = {
        name: _lazy(element, keeper) if _spans_genome(element) else read_elem(element)
        for name, element in ((name, group["obsm"][name]) for name in group.get("obsm", []))
    }
    slots = _read_slots(group, tuple(slot for slot in _SLOTS if slot != "obsm"))
    return AnnData(_lazy(group["X"], keeper) if has_x else None, layers=layers, raw=raw, obsm=obsm, **slots)


def _spans_genome(element: Any) -> bool:
    """Tell SnapATAC2's fragments, which have a column for every base and are larger than the counts."""
    return element.attrs.get("encoding-type") == "csr_matrix" and element.attrs["shape"][1] > _GENOME_COLUMNS


def _read_slots(group: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: read_elem(group[name]) for name in names if name in group}


def _lazy(element: Any, keeper: Keeper) -> Any:
    by_column = element.attrs.get("encoding-type") == "csc_matrix"
    is_sparse = "shape" in element.attrs
    n_rows = (element.attrs["shape"] if is_sparse else element.shape)[0]
    n_values = math.prod((element["data"] if is_sparse else element).shape)
    rows = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES * n_rows // max(1, n_values)))
    array = read_elem_lazy(element, chunks=(-1, _BLOCK_ROWS) if by_column else (rows, -1))
    return keeper.guard(array, element)
