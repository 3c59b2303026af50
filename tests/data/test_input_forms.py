"""Every ordinary form of input gives the same result as the clean one."""

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr

import mufacet as mf
from mufacet._data.reading import read_dataset

NAMES = ("rna", "atac", "adt")
FORMS = {}


def form(function):
    FORMS[function.__name__] = function
    return function


def rebuilt(mdata, change=lambda adata: adata, names=NAMES, **extra):
    return md.MuData({new: change(mdata[old].copy()) for old, new in zip(NAMES, names)} | extra)


def with_x(convert):
    def change(adata):
        adata.X = convert(adata.X)
        return adata

    return lambda mdata, _: rebuilt(mdata, change)


def log_normalized(counts):
    return sp.csr_matrix(np.log1p(1e4 * counts.toarray() / np.maximum(counts.toarray().sum(1, keepdims=True), 1)))


def with_explicit_zeros(x):
    rows, columns = np.indices(x.shape)
    return sp.csr_matrix((x.toarray().ravel(), (rows.ravel(), columns.ravel())), x.shape)


def with_unsorted_indices(x):
    order = np.concatenate([np.arange(start, stop)[::-1] for start, stop in zip(x.indptr, x.indptr[1:])])
    return sp.csr_matrix((x.data[order], x.indices[order], x.indptr), x.shape)


def with_split_entries(x):
    parts = np.column_stack([x.data // 2, x.data - x.data // 2]).ravel()
    return sp.csr_matrix((parts, np.repeat(x.indices, 2), 2 * x.indptr), x.shape)


def with_wide_pointers(x):
    x.indptr = x.indptr.astype(np.int64)
    return x


FORMS.update(
    wide_pointers=with_x(with_wide_pointers),
    csc=with_x(sp.csc_matrix),
    csr_array=with_x(sp.csr_array),
    csc_array_int64=with_x(lambda x: sp.csc_array(x, dtype=np.int64)),
    uint16=with_x(lambda x: x.astype(np.uint16)),
    dense_int32=with_x(lambda x: x.toarray().astype(np.int32)),
    dense_fortran_float64=with_x(lambda x: np.asfortranarray(x.toarray(), dtype=np.float64)),
    explicit_zeros=with_x(with_explicit_zeros),
    unsorted_indices=with_x(with_unsorted_indices),
    split_entries=with_x(with_split_entries),
    names_upper=lambda mdata, _: rebuilt(mdata, names=("RNA", "ATAC", "ADT")),
    names_muon=lambda mdata, _: rebuilt(mdata, names=("gex", "peaks", "prot")),
    names_10x=lambda mdata, _: rebuilt(mdata, names=("Gene Expression", "Peaks", "Antibody Capture")),
    names_compound=lambda mdata, _: rebuilt(mdata, names=("gene", "atac_filtered", "CITE-seq")),
)


@form
def modalities_reversed(mdata, _):
    return md.MuData({name: mdata[name] for name in NAMES[::-1]})


@form
def cells_shuffled(mdata, _):
    rng = np.random.default_rng(0)
    return rebuilt(mdata, lambda adata: adata[rng.permutation(adata.n_obs)].copy())


@form
def unrelated_modalities(mdata, _):
    tags = ad.AnnData(np.full((mdata.n_obs, 2), -1.0), obs=mdata.obs[[]], var=pd.DataFrame(index=["a", "b"]))
    tags.var["feature_types"] = "Antibody Capture"
    receptors = ad.AnnData(obs=pd.DataFrame(index=[*mdata.obs_names[:5], "elsewhere"]))
    return rebuilt(mdata, hto=tags, guide_rna=tags.copy(), airr=receptors)


@form
def view(mdata, _):
    return empty_cells(mdata, _, fill=3)[mdata.obs_names]


@form
def empty_cells(mdata, _, fill=0):
    def change(adata):
        empty = ad.AnnData(sp.csr_matrix(np.full((3, adata.n_vars), fill, np.float32)), var=adata.var)
        empty.obs_names = ["a", "cell", "z"]
        return ad.concat([empty, adata])

    return rebuilt(mdata, change)


@form
def counts_in_layer(mdata, _):
    def change(adata):
        adata.layers["umi"], adata.X = adata.X, log_normalized(adata.X)
        adata.layers["spliced"] = adata.layers["umi"] * 2
        return adata

    return rebuilt(mdata, change)


@form
def scaled_with_counts_twice(mdata, _):
    def change(adata):
        adata.layers.update(counts=adata.X, backup=adata.X.tocsc(), lognorm=log_normalized(adata.X))
        adata.X = adata.X.toarray() - adata.X.toarray().mean(0)
        return adata

    return rebuilt(mdata, change)


@form
def counts_in_raw(mdata, _):
    def change(adata):
        wider = ad.concat([adata[:, ::-1], ad.AnnData(adata.X[:, :2], obs=adata.obs[[]])], axis=1)
        adata.raw, adata.X = wider, log_normalized(adata.X)
        return adata

    return rebuilt(mdata, change)


@form
def binarized(mdata, _):
    mdata["atac"].layers["counts"], mdata["atac"].X = mdata["atac"].X, mdata["atac"].X > 0
    return mdata


@form
def no_x(mdata, _):
    return rebuilt(mdata, lambda adata: ad.AnnData(obs=adata.obs, var=adata.var, layers={"counts": adata.X}))


@form
def repeated_feature_names(mdata, _):
    def change(adata):
        adata.var_names = [f"feature{i // 2}" for i in range(adata.n_vars)]
        return adata

    return rebuilt(mdata, change)


@form
def anndata_with_feature_types(mdata, _):
    parts = {"Antibody Capture": mdata["adt"], "Gene Expression": mdata["rna"], "Peaks": mdata["atac"]}
    guides = ad.AnnData(mdata["rna"].X[:, :3], obs=mdata.obs[[]])
    return ad.concat(parts | {"CRISPR Guide Capture": guides}, axis=1, label="feature_types")


@form
def backed(mdata, folder):
    cells_shuffled(mdata, folder).write(folder / "cells.h5mu")
    return md.read_h5mu(folder / "cells.h5mu", backed=True)


@form
def backed_dense_compressed(mdata, folder):
    FORMS["dense_int32"](mdata, folder).write(folder / "cells.h5mu", compression="gzip")
    return md.read_h5mu(folder / "cells.h5mu", backed=True)


@form
def backed_csc(mdata, folder):
    FORMS["csc"](mdata, folder).write(folder / "cells.h5mu")
    return md.read_h5mu(folder / "cells.h5mu", backed=True)


@form
def backed_raw(mdata, folder):
    counts_in_raw(mdata, folder).write(folder / "cells.h5mu")
    return md.read_h5mu(folder / "cells.h5mu", backed=True)


@form
def backed_anndata(mdata, folder):
    anndata_with_feature_types(mdata, folder).write(folder / "cells.h5ad")
    return ad.read_h5ad(folder / "cells.h5ad", backed="r")


@form
def lazy_layers(mdata, folder):
    counts_in_layer(mdata, folder).write(folder / "cells.h5mu")
    return mf.read_backed(folder / "cells.h5mu")


@form
def lazy_zarr(mdata, folder):
    counts_in_raw(mdata, folder).write_zarr(folder / "cells.zarr")
    return mf.read_backed(folder / "cells.zarr")


@form
def zarr_datasets(mdata, folder):
    mdata.write_zarr(folder / "cells.zarr")
    stored = zarr.open_group(folder / "cells.zarr/mod", mode="r")
    matrices = {name: ad.io.sparse_dataset(stored[name]["X"]) for name in NAMES}
    return md.MuData({name: ad.AnnData(x, obs=mdata[name].obs, var=mdata[name].var) for name, x in matrices.items()})


@form
def anndata_read_lazy(mdata, folder):
    pytest.importorskip("xarray")
    anndata_with_feature_types(mdata, folder).write_zarr(folder / "cells.zarr")
    return ad.experimental.read_lazy(folder / "cells.zarr")


ON_DISK = [name for name in FORMS if any(word in name for word in ("backed", "lazy", "zarr"))]
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_same_cells(dataset, clean):
    assert list(dataset.obs_names) == list(clean.obs_names)
    assert list(dataset.kinds.values()) == list(NAMES)
    for counts, expected in zip(dataset.sample(1000, 0).counts.values(), clean.sample(1000, 0).counts.values()):
        assert type(counts.matrix) is sp.csr_matrix
        assert counts.matrix.dtype == np.float32
        for part in ("data", "indices", "indptr"):
            np.testing.assert_array_equal(getattr(counts.matrix, part), getattr(expected.matrix, part))
        np.testing.assert_array_equal(counts.panel, expected.panel)


def test_the_clean_form_is_read_exactly(mdata, dense):
    dataset = read_dataset(mdata)
    assert dataset.obs_names.is_monotonic_increasing
    for name in NAMES:
        np.testing.assert_array_equal(dense(dataset, name), mdata[name].X.toarray())


@pytest.mark.parametrize("name", FORMS)
def test_form_gives_the_clean_study(mdata, tmp_path, name):
    data = FORMS[name](mdata.copy(), tmp_path)
    dataset = read_dataset(data)
    assert_same_cells(dataset, read_dataset(mdata))
    assert list(dataset.from_user_order(data.obs_names)) == list(dataset.obs_names)


@pytest.mark.parametrize("name", ON_DISK)
def test_streamed_form_gives_the_clean_study(mdata, tmp_path, streaming, name):
    dataset = read_dataset(FORMS[name](mdata.copy(), tmp_path))
    assert dataset.in_memory == (name == "backed_csc")
    assert_same_cells(dataset, read_dataset(mdata))


@pytest.fixture(scope="module")
def clean_result(_simulated, fit):
    clean = _simulated.copy()
    fit(clean)
    return clean


@pytest.mark.parametrize("name", FORMS)
def test_form_gives_the_clean_result(mdata, tmp_path, fit, method, clean_result, name):
    data = FORMS[name](mdata, tmp_path)
    fit(data)
    rows = data.obs_names.get_indexer(clean_result.obs_names)
    np.testing.assert_array_equal(data.obsm[f"X_{method}"][rows], clean_result.obsm[f"X_{method}"])
    assert list(data.obs[method].iloc[rows]) == list(clean_result.obs[method])
    assert np.isfinite(data.obsm[f"X_{method}"]).all()
    assert data.obs[method].notna().sum() == len(rows)


@pytest.mark.parametrize("name", ["backed", "lazy_zarr"])
def test_streamed_form_gives_the_clean_result(mdata, tmp_path, streaming, fit, method, clean_result, name):
    data = FORMS[name](mdata, tmp_path)
    assert not fit(data).dataset.in_memory
    rows = data.obs_names.get_indexer(clean_result.obs_names)
    np.testing.assert_allclose(data.obsm[f"X_{method}"][rows], clean_result.obsm[f"X_{method}"], atol=1e-3)
