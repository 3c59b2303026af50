"""Steps that are easy to take by mistake give the right result or a refusal, never a quietly wrong one."""

import copy
import pickle

import anndata as ad
import mudata as md
import muon as mu
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy.sparse import csr_matrix

import mufacet as mf
from mufacet._data.reading import read_dataset, read_query
from mufacet._data.schema import Schema

pytestmark = pytest.mark.filterwarnings("ignore")


def normalized(adata, *, log):
    adata = adata.copy()
    sc.pp.normalize_total(adata, target_sum=1e4)
    return sc.pp.log1p(adata, copy=True) if log else adata


def unmeasured(dataset, modality="rna"):
    return dataset.schema.features[modality].unmeasured


def test_a_model_leaves_the_facets_of_another_models_embedding(mdata, fit, method, tmp_path):
    query, first = mdata[:30].copy(), fit(mdata)
    second = fit(mdata, modalities=["adt"])
    mf.tl.alternative_clusterings(mdata, n_clusters=[3, 2], use_rep=f"X_{method}", n_starts=8, n_steps=0)
    assert "facet_2" in second.predict(query)
    first.save(tmp_path)
    for model in (first, type(first).load(tmp_path)):
        assert list(model.predict(query)) == [method, f"{method}_confidence"]
    for data in (query, mdata):
        fit(data, model=first)
        assert "facet_1" not in data.obs


@pytest.mark.parametrize("log", [True, False])
def test_a_query_must_be_logged_as_the_training_data_was(mdata, log):
    schema = Schema.from_json(read_dataset(normalized(mdata["rna"], log=log), require_counts=False).schema.to_json())
    for genes in (slice(None), slice(5, None)):
        assert read_query(normalized(mdata["rna"], log=log)[:40, genes], schema).n_cells == 40
        with pytest.raises(ValueError, match="Apply sc" if log else "without sc"):
            read_query(normalized(mdata["rna"], log=not log)[:40, genes], schema)


@pytest.fixture
def samples():
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-0.5, 0.5, 200)
    return {name: ad.AnnData(csr_matrix(rng.poisson(rates, (300, 200)).astype(np.float32))) for name in "ab"}


def joined(samples):
    return ad.concat(samples, join="outer", label="batch", index_unique="-")[:, samples["a"].var_names].copy()


def test_genes_that_an_outer_join_filled_with_zeros_are_unmeasured(samples):
    reference = read_dataset(samples["a"]).schema
    data = joined(samples | {"b": samples["b"][:, 40:]})
    dataset = read_dataset(data, batch_key="batch")
    assert unmeasured(dataset) == {"b": list(range(40))}
    for query, schema in [(data[-5:], dataset.schema), (data[300:], reference)]:
        np.testing.assert_array_equal(read_query(query, schema).modalities["rna"].panels, [np.arange(200) >= 40])


@pytest.mark.parametrize("biology", ["two silent genes", "another cell type", "shallow"])
def test_biology_is_not_taken_for_an_outer_join(samples, biology):
    kept = {
        "two silent genes": np.arange(200) >= 2,
        "another cell type": np.concatenate([np.geomspace(1e-4, 0.1, 80), np.ones(120)]),
        "shallow": 0.01,
    }[biology]
    thinned = np.random.default_rng(1).binomial(samples["b"].X.toarray().astype(int), kept)
    assert not thinned.any(axis=0).all()
    samples["b"].X = csr_matrix(thinned.astype(np.float32))
    assert unmeasured(read_dataset(joined(samples), batch_key="batch")) == {}


@pytest.mark.parametrize(("name", "key"), [("kang_muscat", "condition"), ("pbmc_10x10k", "cell_type")])
def test_real_conditions_and_cell_types_keep_all_their_genes(shared_data, name, key):
    data = md.read_h5mu(shared_data / f"{name}.h5mu")
    assert unmeasured(read_dataset(data, modalities=["rna"], batch_key=key)) == {}


def test_training_options_must_agree_with_a_given_model(mdata, fit, method):
    own = {"modality_weights": {"gex": 2, "atac": 1, "prot": 1}, "categorical_covariate_keys": ("batch",)}
    query, model = mdata[:30].copy(), fit(mdata, **own)
    length = {"scmcs": "max_epochs", "scmnmf": "max_iter"}[method]
    others = {"modality_weights": {"rna": 1, "atac": 1, "adt": 1}, "continuous_covariate_keys": ["age"], length: 7}
    for name, value in (others | {"random_state": 1, "n_clusters": 2, "sample_size": 500}).items():
        with pytest.raises(ValueError, match=f"^{name}=.* cannot apply"):
            fit(query, model=model, **{name: value})
    assert method not in query.obs
    fit(query, model=model, n_clusters=3, sample_size=20_000, **own, **{length: model.train_params_[length]})
    assert query.obs[method].equals(model.predict(query)[method])


def test_a_misspelt_option_is_refused_before_the_data_is_read():
    with pytest.raises(TypeError, match=r"no option 'n_cluster'\. Did you mean 'n_clusters'"):
        mf.tl.scmcs(ad.AnnData(), n_cluster=4, n_latent=8, lr=0.1, num_nodes=1)


def test_normalized_values_take_no_library_size(mdata):
    data = md.MuData({"rna": mdata["rna"], "atac": mdata["atac"], "adt": normalized(mdata["adt"], log=True)})
    model = mf.tl.scmnmf(data, n_clusters=3, n_factors=5, max_iter=5, progress_bar=False)
    with pytest.raises(ValueError, match="normalised values of 'adt'"):
        mf.tl.impute(data, model, library_size=100)
    assert "imputed" not in data["rna"].layers
    with pytest.raises(ValueError, match="normalised values of 'adt'"):
        model.get_imputed("adt", library_size=100)
    with pytest.raises(ValueError, match="ATAC is given as probabilities"):
        model.get_imputed("atac", library_size=100)
    np.testing.assert_allclose(model.get_imputed("rna", library_size=100).sum(axis=1), 100, rtol=1e-3)


def test_imputing_follows_an_object_that_was_normalized_and_filtered(mdata, fit):
    data = md.MuData({"rna": mdata["rna"], "adt": mdata["adt"][:19:-1].copy()})
    model = fit(data)
    expected = {name: model.get_imputed(name) for name in data.mod}
    sc.pp.normalize_total(data["rna"])
    sc.pp.log1p(data["rna"])
    mu.pp.filter_obs(data, np.arange(data.n_obs) % 3 > 0)
    mf.tl.impute(data, model)
    for name, adata in data.mod.items():
        np.testing.assert_allclose(adata.layers["imputed"], expected[name].loc[adata.obs_names], rtol=1e-2, atol=1e-3)
    mu.pp.filter_var(data["rna"], np.arange(60) > 0)
    mf.tl.impute(data, model)
    rna = data["rna"]
    np.testing.assert_allclose(rna.layers["imputed"], expected["rna"].loc[rna.obs_names, rna.var_names], rtol=1e-2)
    with pytest.raises(ValueError, match="Found no raw counts"):
        mf.tl.impute(data.copy(), model)


def test_renamed_barcodes_stop_only_what_needs_them(mdata, fit):
    query, rna = mdata["rna"][:30].copy(), mdata["rna"].copy()
    rna.obs["label"] = mdata.obs["cell_type"]
    model = fit(rna)
    expected = model.predict(query, labels="label")
    rna.obs_names = "new_" + rna.obs_names
    pd.testing.assert_frame_equal(model.predict(query), expected.iloc[:, :2])
    with pytest.raises(ValueError, match=r"Restore its obs_names.*`reference=`"):
        model.predict(query, labels="label")
    mf.tl.transfer_labels(query, model, "label", reference=rna)
    assert (query.obs["predicted_label"].cat.codes == expected["label"].cat.codes).mean() > 0.9


def test_a_model_can_be_pickled_and_copied(mdata, fit, method):
    query, model = mdata[:30].copy(), fit(mdata)
    mf.tl.alternative_clusterings(mdata, n_clusters=[3, 2], use_rep=f"X_{method}", n_starts=8, n_steps=0)
    unpickled, copied = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for twin in (unpickled, copied):
        assert twin.module is not model.module
        pd.testing.assert_frame_equal(twin.predict(query), model.predict(query))
        pd.testing.assert_frame_equal(twin.get_imputed("adt", mdata=query), model.get_imputed("adt", mdata=query))
    np.testing.assert_array_equal(copied.get_latent_representation(), mdata.obsm[f"X_{method}"])
    with pytest.raises(ValueError, match="without data"):
        unpickled.get_latent_representation()


def test_a_streaming_model_can_be_pickled(mdata, tmp_path, streaming):
    mdata.write(tmp_path / "cells.h5mu")
    model = mf.tl.scmnmf(mf.read_backed(tmp_path / "cells.h5mu"), n_clusters=3, n_factors=5, max_iter=5)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).predict(mdata), model.predict(mdata))


def test_only_mufacets_own_columns_are_replaced(mdata, fit, method):
    mdata.obs["leiden"], mdata.uns["leiden"] = "0", {"params": {"resolution": 1}}
    mdata.obs["label"], mdata.obs["label_confidence"] = "T cell", 0.9
    before = mdata.obs.copy()
    for key in ("cell_type", "leiden", "label"):
        with pytest.raises(ValueError, match=rf"would replace (obs|uns)\['{key}'\]"):
            fit(mdata, key_added=key)
    pd.testing.assert_frame_equal(mdata.obs, before)
    model = fit(mdata)
    subset = mdata[:60].copy()
    subset.uns.clear()
    fit(subset, model=model)
    assert subset.uns[method]["n_clusters"] == 3


def test_a_backed_zarr_store_is_not_written_over(tmp_path):
    mdata = mf.datasets.simulate(50, n_genes=30, n_peaks=0)
    mdata.write_zarr(tmp_path / "cells.zarr")
    backed = mf.read_backed(tmp_path / "cells.zarr")
    with pytest.raises(ValueError, match="would destroy"):
        backed.write_zarr(tmp_path / "cells.zarr")
    backed.write_zarr(tmp_path / "other.zarr")
    for name in ("cells.zarr", "other.zarr"):
        assert md.read_zarr(tmp_path / name)["rna"].X.sum() == mdata["rna"].X.sum()


def test_markers_go_with_the_clustering_that_they_describe():
    mdata = mf.datasets.simulate(100, n_genes=60, n_peaks=0)
    mf.tl.scmnmf(mdata, n_clusters=4, n_factors=4, progress_bar=False)
    mf.tl.markers(mdata, "scmnmf")
    mf.tl.markers(mdata, "cell_type", key_added="by_type")
    mf.tl.scmnmf(mdata, n_clusters=2, n_factors=4, progress_bar=False)
    assert "markers" not in mdata.uns
    assert "by_type" in mdata.uns


def test_facets_do_not_replace_the_users_numbered_columns():
    adata = ad.AnnData(obs=pd.DataFrame({"state_1": "mine"}, index=[f"c{i}" for i in range(50)]))
    adata.obsm["X_pca"] = np.random.default_rng(0).normal(size=(50, 4))
    with pytest.raises(ValueError, match="would replace obs\\['state_1'\\]"):
        mf.tl.alternative_clusterings(adata, use_rep="X_pca", key_added="state")
    assert (adata.obs["state_1"] == "mine").all()
