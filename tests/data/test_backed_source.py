"""The counts of an opened file survive what is written over it, or else reading them fails."""

import errno
import gc
import os
import pickle
import shutil

import anndata as ad
import mudata as md
import numpy as np
import pytest
from scipy.sparse import csr_matrix

import mufacet as mf
from mufacet._io import keeping

pytestmark = pytest.mark.filterwarnings("ignore")

COUNTS = np.random.default_rng(0).poisson(2, (30, 8)).astype(np.float32)


def cells():
    rna, adt = ad.AnnData(csr_matrix(COUNTS)), ad.AnnData(COUNTS + 1)
    adt.var_names = "CD" + adt.var_names
    return md.MuData({"rna": rna, "adt": adt})


def assert_intact(mdata, rows=slice(None)):
    rna, adt = (x.compute() if hasattr(x, "dask") else x for x in (mdata["rna"].X, mdata["adt"].X))
    np.testing.assert_array_equal(rna.toarray(), COUNTS[rows])
    np.testing.assert_array_equal(adt, COUNTS[rows] + 1)


@pytest.fixture
def store(tmp_path):
    cells().write_zarr(tmp_path / "cells.zarr")
    return tmp_path / "cells.zarr"


@pytest.mark.parametrize(
    ("write", "rows"),
    [
        (lambda data, path: md.write_zarr(path, data), slice(None)),
        (lambda data, path: data.copy().write_zarr(path), slice(None)),
        (lambda data, path: data[:10].write_zarr(path), slice(10)),
    ],
    ids=["function", "copy", "view"],
)
def test_writing_over_the_store_writes_the_counts(store, write, rows):
    backed = mf.read_backed(store)
    write(backed, store)
    assert_intact(md.read_zarr(store), rows)
    assert_intact(backed)


def test_the_earlier_store_is_kept_when_one_modality_replaces_it(store, monkeypatch):
    warned = []
    monkeypatch.setattr(keeping.logger, "warning", lambda *message: warned.extend(message))
    rna = mf.read_backed(store)["rna"].copy()
    gc.collect()
    rna.write_zarr(store)
    np.testing.assert_array_equal(ad.read_zarr(store).X.toarray(), COUNTS)
    del rna
    gc.collect()
    (kept,) = store.parent.glob("cells.zarr.kept-*")
    assert kept in warned
    assert_intact(md.read_zarr(kept))


@pytest.mark.parametrize("deleted", [False, True])
def test_nothing_is_left_beside_a_store_that_was_not_written_over(store, deleted):
    backed = mf.read_backed(store)
    if deleted:
        shutil.rmtree(store)
    assert_intact(backed)
    assert pickle.loads(pickle.dumps(backed["rna"].X)).compute().sum() == COUNTS.sum()
    del backed
    gc.collect()
    assert list(store.parent.iterdir()) == ([] if deleted else [store])


def test_a_modality_opened_by_itself_leaves_the_enclosing_store_alone(store):
    before = set(store.rglob("*"))
    adt = mf.read_backed(store / "mod" / "adt")
    assert set(store.rglob("*")) == before
    adt.copy().write_zarr(store)
    np.testing.assert_array_equal(ad.read_zarr(store).X, COUNTS + 1)


@pytest.mark.parametrize("modality", ["rna", "adt"])
def test_without_hard_links_lost_counts_are_an_error(store, monkeypatch, modality):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    with monkeypatch.context() as patch:
        patch.setattr(os, "link", refuse)
        backed = mf.read_backed(store)
    assert list(store.parent.iterdir()) == [store]
    assert_intact(backed)
    with pytest.raises(OSError, match="deleted or replaced"):
        backed[modality].write_zarr(store)
    cells().write_zarr(store)
    with pytest.raises(OSError, match="deleted or replaced"):
        backed[modality].X.compute()


def test_a_copy_protects_an_hdf5_file_for_as_long_as_it_exists(tmp_path):
    path = tmp_path / "cells.h5mu"
    cells().write(path)
    copy = mf.read_backed(path).copy()
    gc.collect()
    with pytest.raises(OSError, match="already open"):
        copy.write(path)
    assert_intact(copy)
    del copy
    gc.collect()
    cells()[:10].copy().write(path)
    assert_intact(md.read_h5mu(path), slice(10))


def test_a_replaced_hdf5_file_is_not_read_in_place_of_the_first(tmp_path):
    ad.AnnData(COUNTS).write(tmp_path / "cells.h5ad")
    ad.AnnData(np.vstack([COUNTS + 1, COUNTS])).write(tmp_path / "other.h5ad")
    backed = mf.read_backed(tmp_path / "cells.h5ad")
    (tmp_path / "other.h5ad").replace(tmp_path / "cells.h5ad")
    with pytest.raises(OSError, match="deleted or replaced"):
        backed.X.compute()


def test_a_file_that_was_written_over_in_place_opens_as_it_now_is(mdata, tmp_path):
    path, other = tmp_path / "cells.h5mu", tmp_path / "fewer.h5mu"
    mdata.write(path)
    mdata[:40].copy().write(other)
    earlier = mf.read_backed(path)
    shutil.copyfile(other, path)
    assert (mf.read_backed(path)["rna"].X.compute() != mdata["rna"].X[:40]).nnz == 0
    with pytest.raises(OSError, match="deleted or replaced"):
        mf.tl.scmnmf(earlier, progress_bar=False)
