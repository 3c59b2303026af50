"""Samples and chunks, from memory and from disk."""

import tracemalloc

import anndata as ad
import mudata as md
import numpy as np
import pytest
from anndata import AnnData

import mufacet as mf
from mufacet._data.reading import read_dataset
from mufacet._io.matrices import RowReader
from mufacet._runtime import limits
from mufacet._runtime.threads import read_ahead

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def mosaic(mdata):
    rng = np.random.default_rng(0)
    kept = {"rna": 100, "atac": 110, "adt": 3}
    data = md.MuData({name: mdata[name][rng.permutation(mdata.n_obs)[:n]].copy() for name, n in kept.items()})
    data.obs["batch"] = ["rare", *["common"] * (data.n_obs - 1)]
    return data


@pytest.fixture(params=["memory", "h5mu", "zarr"])
def dataset(request, mosaic, tmp_path, streaming, monkeypatch):
    monkeypatch.setattr("mufacet._io.backed._BLOCK_ROWS", 16)
    data = mosaic
    if request.param == "h5mu":
        mosaic.write(tmp_path / "cells.h5mu")
        data = md.read_h5mu(tmp_path / "cells.h5mu", backed=True)
    elif request.param == "zarr":
        mosaic.write_zarr(tmp_path / "cells.zarr")
        data = mf.read_backed(tmp_path / "cells.zarr")
    dataset = read_dataset(data, batch_key="batch")
    assert dataset.in_memory == (request.param == "memory")
    return dataset


@pytest.mark.parametrize("seed", [None, 1])
def test_chunks_hold_every_cell_once(dataset, mosaic, seed):
    whole = read_dataset(mosaic, batch_key="batch").sample(1000, 0)
    chunks = list(dataset.chunks(32, shuffle_seed=seed))
    assert sorted(np.concatenate([chunk.index for chunk in chunks])) == list(range(dataset.n_cells))
    for chunk in chunks:
        assert 1 < len(chunk) <= 32
        expected = whole.take(chunk.index)
        np.testing.assert_array_equal(chunk.groups, expected.groups)
        for name, counts in chunk.counts.items():
            np.testing.assert_array_equal(counts.matrix.toarray(), expected.counts[name].matrix.toarray())
            np.testing.assert_array_equal(counts.panel, expected.counts[name].panel)


def test_shuffling_is_seeded_and_shards_divide_the_chunks(dataset):
    def order(seed, shard=(0, 1)):
        return [chunk.index.tolist() for chunk in dataset.chunks(32, shuffle_seed=seed, shard=shard)]

    assert order(1) != order(2)
    assert order(1, (1, 2)) == order(1)[1::2]


def test_a_sample_has_every_batch_and_modality(dataset):
    for seed in range(3):
        sample = dataset.sample(12, seed)
        assert len(sample) == 12
        assert (np.diff(sample.index) > 0).all()
        assert set(sample.groups[:, 0]) == {0, 1}
        assert all(counts.measured.any() for counts in sample.counts.values())


def test_a_view_of_a_backed_file_is_streamed_but_cannot_hold_results(mdata, tmp_path, streaming, dense):
    mdata["rna"].write(tmp_path / "rna.h5ad")
    view = ad.read_h5ad(tmp_path / "rna.h5ad", backed="r")[::3, 10:]
    dataset = read_dataset(view)
    assert not dataset.in_memory
    np.testing.assert_array_equal(dense(dataset, "rna"), mdata["rna"].X[::3, 10:].toarray())
    with pytest.raises(ValueError, match="view of a backed file"):
        mf.tl.scmnmf(view)


@pytest.mark.parametrize("form", ["tocsr", "tocsc", "toarray"])
def test_a_call_reads_a_large_matrix_where_it_is(mosaic, streaming, dense, form):
    for adata in mosaic.mod.values():
        adata.X = getattr(adata.X, form)()
    borrowed, copied = read_dataset(mosaic, copy=False), read_dataset(mosaic)
    assert (borrowed.in_memory, copied.in_memory) == (form == "tocsc", True)
    for name in mosaic.mod:
        np.testing.assert_array_equal(dense(borrowed, name), dense(copied, name))


def test_models_and_lazy_layers_outlive_a_normalization_in_place(mdata, fit, streaming, monkeypatch):
    monkeypatch.setattr(limits, "DENSE_LAYER_BYTES", 0)
    query = mdata.copy()
    model = fit(mdata)
    expected = model.get_imputed("rna", mdata=query)
    mf.tl.impute(query, model)
    for data in (mdata, query):
        data["rna"].X.data[:] = 0.5
    np.testing.assert_allclose(query["rna"].layers["imputed"].compute(), expected, rtol=1e-3)
    np.testing.assert_allclose(model.get_imputed("rna"), expected, rtol=1e-3)


def test_a_file_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RESIDENT_VALUES", 0)
    monkeypatch.setattr(limits, "BLOCK_VALUES", 20_000)
    monkeypatch.setattr("mufacet._runtime.threads._cpu_count", lambda: 2)
    x = mf.datasets.simulate(500, n_genes=1000, n_peaks=0, n_proteins=0, depth=5)["rna"].X[np.arange(8000) % 500]
    md.MuData({"rna": ad.AnnData(x)}).write(tmp_path / "cells.h5mu")
    backed = md.read_h5mu(tmp_path / "cells.h5mu", backed=True)
    tracemalloc.start()
    total = sum(chunk.counts["rna"].matrix.nnz for chunk in read_dataset(backed).chunks(200, shuffle_seed=0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == x.nnz
    assert peak < (x.data.nbytes + x.indices.nbytes) / 3


def test_a_file_in_use_cannot_be_overwritten(mdata, tmp_path):
    mdata.write(tmp_path / "cells.h5mu")
    lazy = mf.read_backed(tmp_path / "cells.h5mu")
    assert list(lazy.obs["cell_type"]) == list(mdata.obs["cell_type"])
    with pytest.raises(OSError, match="already open"):
        lazy.write(tmp_path / "cells.h5mu")
    lazy.write(tmp_path / "other.h5mu")
    assert (md.read_h5mu(tmp_path / "other.h5mu")["rna"].X != mdata["rna"].X).nnz == 0


def test_reading_ahead_keeps_the_order_and_passes_errors_on():
    pieces = read_ahead(lambda n: 6 // n, [3, 2, 0, 1])
    assert [next(pieces), next(pieces)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(pieces)


def test_samples_and_chunks_of_wide_data_are_bounded_by_their_values(mdata, monkeypatch):
    dataset = read_dataset(mdata)
    per_cell = sum(adata.X.nnz for adata in mdata.mod.values()) / mdata.n_obs
    monkeypatch.setattr(limits, "CHUNK_VALUES", int(20.5 * per_cell))
    monkeypatch.setattr(limits, "SAMPLE_VALUES", int(50.5 * per_cell))
    assert [len(chunk) for chunk in dataset.chunks(1000)] == [20] * 6
    assert (dataset.sample_size(), dataset.sample_size(110)) == (50, 110)


def test_an_opened_matrix_is_read_without_dask_until_it_is_changed(mdata, tmp_path):
    mdata.write(tmp_path / "cells.h5mu")
    rna, counts = mf.read_backed(tmp_path / "cells.h5mu")["rna"], mdata["rna"].X
    rows, columns = np.array([7, 2, 50]), np.arange(rna.n_vars)
    reader = RowReader.of(rna, ".X", columns)
    assert reader.seekable
    assert (reader.read(rows) != counts[rows]).nnz == 0
    for changed, expected in ((rna.X * 2, counts * 2), (rna.X[::-1], counts[::-1])):
        assert (RowReader.of(AnnData(changed), ".X", columns).read(rows) != expected[rows]).nnz == 0
