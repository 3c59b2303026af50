"""Keeping the counts that lazy matrices read, whatever is written over their file.

Writing a zarr store deletes it first, and zarr reads a missing chunk as zeros. The matrices therefore read from hard
links to the store's files, which outlive that deletion. An HDF5 file is held open, so that HDF5 refuses to truncate it.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import h5py
import zarr
from anndata.io import sparse_dataset
from dask import is_dask_collection

from mufacet._runtime.log import logger

# By the name of its dask array, which any operation changes: each open CSR matrix of an HDF5 file, and its check.
_stored: dict[str, tuple[Any, Callable[[], None]]] = {}
# Each open HDF5 file, with its device and inode, and its stamp when it was opened.
_held: "weakref.WeakKeyDictionary[Keeper, tuple[h5py.File, object, object]]" = weakref.WeakKeyDictionary()


def is_zarr_group(path: Path) -> bool:
    """Tell whether a path is the folder of a zarr group."""
    return (path / "zarr.json").exists() or (path / ".zgroup").exists()


class Keeper:
    """Protects a file or store for as long as any array that went through :meth:`guard` exists."""

    def __init__(self, source: Path) -> None:
        self._source = self._read_from = source
        # For each matrix, a file that is written anew whenever the matrix is, as a path below the source.
        self._witnesses: list[Path] = []

    def open(self) -> Any:
        """Give the root group."""
        if not self._source.is_dir():
            status, stamp = self._source.stat(), _stamp(self._source)
            # HDF5 would take what it knows of a file from a handle that was opened before the file was written over.
            for earlier, inode, its_stamp in list(_held.values()):
                if inode == (status.st_dev, status.st_ino) and its_stamp != stamp:
                    earlier.close()
            file = h5py.File(self._source, "r")
            _held[self] = file, (status.st_dev, status.st_ino), stamp
            weakref.finalize(self, file.close)
            return file
        # A folder among the groups of an enclosing store would be read as one of them, and deleted with them.
        store = self._source
        while store != store.parent and is_zarr_group(store.parent):
            store = store.parent
        try:
            self._read_from = _linked_copy(self._source, beside=store)
        except OSError as error:
            logger.info("Cannot link to the files of %s (%s). Writing over it would lose the counts.", store, error)
        else:
            weakref.finalize(self, _release, self._read_from, self._source, store, self._witnesses, os.getpid())
        return zarr.open_group(self._read_from, mode="r")

    def guard(self, array: Any, element: Any) -> Any:
        """Make the dask array of a stored element keep this protection alive, and fail if the element changes."""
        witness = Path()
        if self._read_from.is_dir():
            witness = Path(element.path, "zarr.json" if element.metadata.zarr_format == 3 else ".zattrs")
            self._witnesses.append(witness)
        check = partial(_check_unchanged, self._read_from / witness, _stamp(self._read_from / witness), self._source)
        guarded = array.map_blocks(self._checked, check, meta=array._meta, name=f"read-backed-{uuid4().hex}")
        if isinstance(element, h5py.Group) and element.attrs["encoding-type"] == "csr_matrix":
            _stored[guarded.name] = sparse_dataset(element), check
            weakref.finalize(self, _stored.pop, guarded.name)
        return guarded

    def _checked(self, block: Any, check: Callable[[], None]) -> Any:
        check()
        return block


def without_dask(matrix: Any) -> Any:
    """Give the stored matrix behind an array of :meth:`Keeper.guard`, for as long as that exists; any other as it is.

    It reads runs of rows four times faster than dask does, and scattered rows ten times.
    """
    if not is_dask_collection(matrix) or matrix.name not in _stored:
        return matrix
    stored, check = _stored[matrix.name]
    check()
    return stored


def _check_unchanged(witness: Path, stamp: tuple[int, int] | None, source: Path) -> None:
    if _stamp(witness) != stamp:
        raise OSError(
            f"The counts opened from {source} have since been deleted or replaced, or their file was touched, so this "
            "object can no longer read them. Open an intact file with mufacet.read_backed."
        )


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns


def _linked_copy(source: Path, beside: Path) -> Path:
    copy = Path(tempfile.mkdtemp(prefix=f".{beside.name}.kept-", dir=beside.parent))
    try:
        for folder, _, files in os.walk(source, followlinks=True):
            target = copy / Path(folder).relative_to(source)
            target.mkdir(exist_ok=True)
            for name in files:
                file = os.path.join(folder, name)
                os.link(os.path.realpath(file) if os.path.islink(file) else file, os.path.join(target, name))
    except BaseException:
        shutil.rmtree(copy)
        raise
    return copy


def _release(copy: Path, source: Path, store: Path, witnesses: list[Path], owner: int) -> None:
    """Remove the links, unless the store was written over: that write may have failed, or held only some cells."""
    if os.getpid() != owner or not copy.exists():
        return
    if store.exists() and any(_stamp(source / file) != _stamp(copy / file) for file in witnesses):
        kept = copy.rename(copy.with_name(copy.name.removeprefix(".")))
        logger.warning("%s was written over while open. Its earlier contents are in %s.", source, kept)
    else:
        shutil.rmtree(copy, ignore_errors=True)
