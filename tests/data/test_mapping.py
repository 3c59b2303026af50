"""Both models on real studies and new cells."""

from types import SimpleNamespace

import mudata as md
import muon as mu
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import mufacet as mf
from mufacet._data.reading import read_dataset
from mufacet._model.reference import Reference
from mufacet._runtime import limits

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def cells():
    options = {"n_genes": 150, "n_peaks": 0, "n_types": 3, "type_effect": 2.0, "state_effect": 1.5, "n_batches": 2}
    return mf.datasets.simulate(400, **options)


@pytest.fixture(scope="module")
def model(cells, fit, method):
    reference = cells[:300].copy()
    model = fit(reference, batch_key="batch", **{"scmcs": {"max_epochs": 30}, "scmnmf": {"n_factors": 8}}[method])
    mf.tl.alternative_clusterings(reference, n_clusters=[3, 2], use_rep=f"X_{method}")
    return model


@pytest.fixture
def query(cells):
    return cells[300:].copy()


def agreement(one, other):
    return np.mean(np.asarray(one, dtype=str) == np.asarray(other, dtype=str))


def test_the_order_of_a_querys_cells_and_features_does_not_matter(model, query):
    shuffled = md.MuData({"prot": query["adt"][::-1, ::-1].copy(), "gex": query["rna"][:, ::-1].copy()})
    shuffled.obs["batch"] = query.obs["batch"]
    expected = model.predict(query, labels="cell_type")
    pd.testing.assert_frame_equal(model.predict(shuffled, labels="cell_type").loc[query.obs_names], expected)


@pytest.mark.parametrize("change", ["none", "missing genes", "one modality", "unseen batch", "no batch column"])
def test_annotations_are_transferred(model, query, change):
    truth = query.obs["cell_type"]
    rna = query["rna"][:, 45:].copy() if change == "missing genes" else query["rna"]
    data = rna if change == "one modality" else md.MuData({"rna": rna, "adt": query["adt"]})
    for holder in (data, rna, query["adt"]):
        holder.obs = holder.obs[[]]
    if change != "no batch column":
        data.obs["batch"] = "new" if change == "unseen batch" else query.obs["batch"]
    mf.tl.transfer_labels(data, model, "cell_type")
    assert agreement(data.obs["predicted_cell_type"], truth) > 0.85
    assert data.obs["predicted_cell_type_confidence"].between(1 / 3, 1).all()


def test_mapping_writes_clusters_and_facets_and_trains_nothing(model, query, fit, method, tmp_path):
    before = model.get_latent_representation()
    fit(query)
    mf.tl.alternative_clusterings(query, n_clusters=[2, 2, 2], use_rep=f"X_{method}", n_starts=8, n_steps=0)
    assert fit(query, model=model) is model
    np.testing.assert_array_equal(model.get_latent_representation(), before)
    table = model.predict(query)
    assert list(table) == [f"{key}{end}" for key in (method, "facet_1", "facet_2") for end in ("", "_confidence")]
    pd.testing.assert_frame_equal(query.obs[list(table)], table)
    assert "facet_3" not in query.obs
    assert query.obsm["X_facet_2"].shape == (100, model.adata.obsm["X_facet_2"].shape[1])
    query.write(tmp_path / "query.h5mu")
    assert md.read_h5mu(tmp_path / "query.h5mu").uns[method]["coverage"] == {"rna": 1, "adt": 1}


def test_the_reference_gets_its_own_facets_back(model):
    table = model.predict(model.adata.copy())
    assert all(agreement(table[facet], model.adata.obs[facet]) > 0.9 for facet in ("facet_1", "facet_2"))


def test_transfer_from_another_reference_with_a_threshold_keeps_an_earlier_one(model, cells, query):
    mf.tl.transfer_labels(query, model, "state")
    reference = cells[:200].copy()
    reference.obs["coin"] = np.random.default_rng(0).choice(["heads", "tails", None], 200)
    mf.tl.transfer_labels(query, model, "coin", reference=reference, min_confidence=0.65)
    unsure = query.obs["predicted_coin_confidence"] < 0.65
    assert 0 < unsure.sum() < len(unsure)
    assert query.obs["predicted_coin"].isna().equals(unsure)
    assert "predicted_state" in query.obs


def test_bad_transfers_are_refused(model, query):
    with pytest.raises(KeyError, match="no column 'celltype'"):
        mf.tl.transfer_labels(query, model, "celltype")
    query.obs["score"] = np.linspace(0, 1, query.n_obs)
    with pytest.raises(ValueError, match="Only categories"):
        mf.tl.transfer_labels(query, model, "score", reference=query)
    with pytest.raises(ValueError, match="n_neighbors"):
        model.predict(query, n_neighbors=0)
    with pytest.raises(TypeError, match="must be a trained"):
        mf.tl.transfer_labels(query, "models/atlas", "cell_type")
    assert "predicted" not in query.uns


def test_a_bounded_reference_keeps_rare_labels(mdata, monkeypatch):
    monkeypatch.setattr(limits, "REFERENCE_CELLS", 20)
    mdata.obs["label"] = ["rare", *["common"] * 119]
    dataset = read_dataset(mdata)
    source = SimpleNamespace(dataset=dataset, embed=lambda rows: dataset.user_rows[rows, None])
    voters = Reference().gathered(mdata, source, ["label"], None).voters["label"]
    assert len(voters.codes) == 20
    assert voters.points[voters.codes == voters.categories.index("rare")].tolist() == [[0]]


def test_normalizing_or_filtering_the_training_data_in_place_changes_no_result(mdata, fit):
    query = mdata[:30].copy()
    model = fit(mdata)
    embedding, table = model.get_latent_representation(), model.predict(query, labels="cell_type")
    sc.pp.normalize_total(mdata["rna"])
    sc.pp.log1p(mdata["rna"])
    np.testing.assert_array_equal(model.get_latent_representation(mdata), embedding)
    mu.pp.filter_obs(mdata, np.arange(mdata.n_obs) < 110)
    assert agreement(model.predict(query, labels="cell_type")["cell_type"], table["cell_type"]) > 0.9


def test_a_rerun_leaves_no_stale_facet(mdata, fit, method):
    model = fit(mdata)
    fresh = list(mdata.obs), sorted(mdata.obsm), sorted(mdata.uns)
    mf.tl.alternative_clusterings(mdata, n_clusters=[3, 2], use_rep=f"X_{method}")
    facets = mdata.obs["facet_2"].copy()
    fit(mdata, model=model)
    assert mdata.obs["facet_2"].equals(facets)
    mdata.uns[f"{method}_colors"] = ["red"]
    fit(mdata, n_clusters=2)
    assert (list(mdata.obs), sorted(mdata.obsm), sorted(mdata.uns)) == fresh
    assert list(mdata.obs[method].cat.categories) == ["0", "1"]


def test_imputing_never_replaces_the_counts(mdata, fit):
    mdata["adt"].layers["counts"], mdata["adt"].X = mdata["adt"].X, mdata["adt"].X.log1p()
    with pytest.raises(ValueError, match="holds the counts of 'adt'"):
        mf.tl.impute(mdata, fit(mdata), key_added="counts")
    assert "counts" not in mdata["rna"].layers


def test_a_lazy_layer_of_lazy_data_equals_the_table(mdata, fit, tmp_path, streaming, monkeypatch):
    monkeypatch.setattr(limits, "DENSE_LAYER_BYTES", 0)
    mdata.write(tmp_path / "cells.h5mu")
    lazy = mf.read_backed(tmp_path / "cells.h5mu")
    model = fit(lazy)
    mf.tl.impute(lazy, model, modalities="rna")
    lazy.write(tmp_path / "results.h5mu")
    layer, table = md.read_h5mu(tmp_path / "results.h5mu")["rna"].layers["imputed"], model.get_imputed("gex")
    np.testing.assert_allclose(layer, table, rtol=1e-3, atol=1e-5)
    chosen = list(table.columns[[7, 2]])
    pd.testing.assert_frame_equal(model.get_imputed("rna", features=chosen), table[chosen], rtol=1e-3)
    monkeypatch.setattr(limits, "available_memory", lambda: 1000)
    with pytest.raises(MemoryError, match=r"120 cells by 60 features needs about .*`features=`"):
        model.get_imputed("rna")


def awkward_studies(mdata):
    rna, adt = mdata["rna"], mdata["adt"]
    yield "50 cells, two antibodies", md.MuData({"rna": rna[:50].copy(), "adt": adt[:50, :2].copy()}), {}
    yield "antibodies alone", md.MuData({"adt": adt.copy()}), {}
    yield "mosaic", md.MuData({"rna": rna[:100].copy(), "adt": adt[60:].copy()}), {}
    yield "257 cells", mf.datasets.simulate(257, n_genes=60, n_peaks=0), {}
    corrected = mdata.copy()
    corrected["rna"].X = rna.X.toarray() * np.random.default_rng(0).uniform(0.7, 1, rna.shape) * (np.arange(60) > 4)
    yield "fractional counts, empty features", corrected, {}
    batches = mdata.copy()
    batches.obs["batch"], batches.obs["age"] = np.repeat(["a", "b", "one"], [60, 59, 1]), np.arange(120) % 7
    batches["adt"].X = adt.X.toarray()
    batches["adt"].X[60:119, :3] = np.nan
    covariates = {"categorical_covariate_keys": ["state"], "continuous_covariate_keys": ["age"]}
    yield "batches with their own panels", batches, {"batch_key": "batch", **covariates}


def test_awkward_studies_give_complete_results(mdata, fit, method):
    for name, data, options in awkward_studies(mdata):
        fit(data, **options)
        assert np.isfinite(data.obsm[f"X_{method}"]).all(), name
        assert data.obsm[f"X_{method}"].std() > 0, name
        assert data.obs[method].notna().all(), name


@pytest.mark.parametrize("name", ["neurips_small.h5mu", "cellranger_citeseq"])
def test_files_from_other_tools_run(shared_data, fit, method, name):
    path = shared_data / "asfound" / name
    data = mu.read_10x_mtx(path) if path.is_dir() else md.read_h5mu(path)
    model = fit(data)
    assert list(model.dataset.is_counts.values()) == [True, True]
    assert np.isfinite(data.obsm[f"X_{method}"]).all()
    assert data.obs[method].nunique() > 1
