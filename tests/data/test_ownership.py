"""No call changes what mufacet did not write, and each removes only what it makes stale."""

import warnings
from contextlib import suppress
from pathlib import Path

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest

import mufacet as mf
from mufacet._results.ownership import records_of
from mufacet._results.records import Field
from mufacet._results.writer import Writer

pytestmark = pytest.mark.filterwarnings("ignore")
NMF = {"n_clusters": 3, "n_factors": 4, "max_iter": 3, "progress_bar": False}


def contents(data):
    """Give every field of an object and of its modalities as text."""
    found = {}
    for holder, part in [(None, data), *getattr(data, "mod", {}).items()]:
        for slot in ("obs", "var", "obsm", "varm", "uns", *(["layers"] if isinstance(part, ad.AnnData) else [])):
            for name, value in getattr(part, slot).items():
                value = value.toarray() if hasattr(value, "toarray") else value
                found[Field(slot, name, holder)] = repr(value if slot == "uns" else np.asarray(value).tolist())
    return found


def find_facets(data, **options):
    with warnings.catch_warnings(action="ignore"):
        mf.tl.alternative_clusterings(data, **{"n_clusters": [3, 2], "use_rep": "X_scmnmf", "n_steps": 0} | options)


@pytest.fixture(scope="module")
def reference(_simulated):
    data = _simulated.copy()
    model = mf.tl.scmnmf(data, **NMF)
    find_facets(data)
    return model


@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_of_calls_changes_a_key_that_mufacet_did_not_write(mdata, reference, seed):
    rng, keys = np.random.default_rng(seed), ["a", "b", "c", "facet", "a_1", "a_state", "a_confidence"]
    mdata.obsm["X_pca"] = rng.normal(size=(mdata.n_obs, 3))
    theirs = {
        Field("obs", "{}"): "mine",
        Field("obs", "{}_2"): "mine",
        Field("obs", "{}_state"): "mine",
        Field("obs", "{}_confidence"): 0.5,
        Field("obsm", "X_{}"): np.ones((mdata.n_obs, 2)),
        Field("obsm", "X_{}_1"): np.ones((mdata.n_obs, 2)),
        Field("obsm", "{}_membership"): np.ones((mdata.n_obs, 2)),
        Field("uns", "{}"): {"params": {"resolution": 1}, "table": 1, "n_clusters": 2},
        Field("layers", "{}", "adt"): mdata["adt"].X / 3,
        Field("var", "{}", "rna"): "mine",
        Field("varm", "{}", "atac"): np.ones((mdata["atac"].n_vars, 2)),
    }
    calls = [
        lambda key: mf.tl.scmnmf(mdata, model=reference, key_added=key),
        lambda key: mf.tl.scmnmf(mdata, key_added=key, **NMF),
        lambda key: mf.tl.impute(mdata, reference, key_added=key),
        lambda key: mf.tl.transfer_labels(mdata, reference, "state", key_added=key),
        lambda key: find_facets(mdata, use_rep="X_pca", n_clusters=[2, 2], key_added=key),
        lambda key: mf.tl.markers(mdata, "cell_type", key_added=key),
        lambda key: mf.pp.select_features(mdata, n_top=70, key_added=key),
        lambda key: mf.tl.enrichment(mdata, {"set": mdata["rna"].var_names[:9]}, genes="gene_1", key_added=key),
    ]
    foreign, n_stored = contents(mdata), 0
    for _ in range(10):
        pattern, value = list(theirs.items())[rng.integers(len(theirs))]
        if not (field := pattern._replace(name=pattern.name.format(rng.choice(keys)))).exists(mdata):
            field.container(mdata)[field.name] = value
            foreign[field] = contents(mdata)[field]
        before = contents(mdata)
        try:
            calls[rng.integers(len(calls))](str(rng.choice(keys)))
            n_stored += 1
        except (ValueError, KeyError):
            assert contents(mdata) == before
        assert foreign.items() <= contents(mdata).items()
    assert n_stored


def test_a_key_is_refused_before_any_work_and_named_with_its_owner(mdata, monkeypatch):
    model = mf.tl.scmnmf(mdata, **NMF)
    mdata.obsm["X_pca"], mdata.obs["predicted_state"] = np.ones((mdata.n_obs, 2)), "mine"
    mdata["rna"].layers["counts"], mdata["rna"].var["highly_variable"] = mdata["rna"].X.copy(), True
    for owner, name in [(mf.SCMNMF, "train"), (mf.SCMCS, "train"), (mf.SCMNMF, "project"), (mf.SCMNMF, "estimator")]:
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("the work was started"))
    refusals = {
        r"obsm\['X_pca'\], which tl.scmnmf did not write": lambda: mf.tl.scmnmf(mdata, key_added="pca"),
        r"uns\['scmnmf'\], which is a result of tl.scmnmf": lambda: mf.tl.scmcs(mdata, key_added="scmnmf"),
        r"mod\['rna'\].layers\['counts'\]": lambda: mf.tl.impute(mdata, model, key_added="counts"),
        r"obs\['predicted_state'\]": lambda: mf.tl.transfer_labels(mdata, model, "state"),
        r"var\['highly_variable'\]": lambda: mf.pp.select_features(mdata),
    }
    for message, call in refusals.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_clusters_that_the_user_has_named_are_theirs(mdata):
    mf.tl.scmnmf(mdata, **NMF)
    find_facets(mdata)
    mdata.obs["facet_2"] = mdata.obs["facet_2"].cat.rename_categories(["control", "treated"])
    mf.tl.scmnmf(mdata, **NMF)
    assert "facet_1" not in mdata.obs
    assert set(mdata.obs["facet_2"]) == {"control", "treated"}
    mdata.obs["scmnmf"] = mdata.obs["scmnmf"].cat.rename_categories(["T", "B", "NK"])
    with pytest.raises(ValueError, match="whose labels you have changed"):
        mf.tl.scmnmf(mdata, **NMF)


def test_a_rerun_removes_what_was_computed_from_it_and_nothing_else(mdata):
    mf.tl.scmnmf(mdata, key_added="other", **NMF)
    find_facets(mdata, use_rep="X_other", key_added="kept")
    mf.tl.markers(mdata, "other", key_added="kept_markers")
    mf.tl.scmnmf(mdata, **NMF)
    fresh = set(contents(mdata))
    find_facets(mdata)
    mf.tl.explain_facets(mdata), mf.tl.markers(mdata, "facet_1"), mf.tl.informative_features(mdata)
    mdata.uns["facet_2_colors"] = ["red", "blue"]
    mf.tl.scmnmf(mdata, **NMF)
    assert set(contents(mdata)) == fresh


def test_labels_and_layers_add_up_under_one_key(mdata, reference):
    for label, modality in [("cell_type", "rna"), ("state", "adt"), ("cell_type", "rna")]:
        mf.tl.transfer_labels(mdata, reference, label)
        mf.tl.impute(mdata, reference, modalities=modality)
    assert {"predicted_cell_type", "predicted_state"} <= set(mdata.obs)
    assert [name for name, adata in mdata.mod.items() if "imputed" in adata.layers] == ["rna", "adt"]


def test_mapped_facets_go_beside_the_querys_own(mdata, reference):
    mf.tl.scmnmf(mdata, **NMF)
    find_facets(mdata, n_clusters=[2, 2])
    own = contents(mdata)
    for _ in range(2):
        mf.tl.scmnmf(mdata, model=reference, key_added="atlas")
        assert own.items() <= contents(mdata).items()
        assert mdata.obs["atlas_facet_1"].nunique() == 3


@pytest.mark.parametrize("failing_step", range(6))
def test_an_interrupted_write_changes_nothing(mdata, monkeypatch, failing_step):
    with Writer(mdata, "tl.test", "result") as writer:
        writer.result({"run": 1})
        for column in ("replaced", "removed", "removed_too"):
            writer.labels(column, np.zeros(mdata.n_obs, int))
    mdata.obs["last"] = 1
    before, steps = list(contents(mdata).items()), iter(range(100))

    def interrupt(data, slot):
        if slot is not None and next(steps) == failing_step:
            raise KeyboardInterrupt

    monkeypatch.setattr("mufacet._results.writer._make_actual", interrupt)
    with suppress(KeyboardInterrupt), Writer(mdata, "tl.test", "result") as writer:
        writer.result({"run": 2})
        writer.labels("replaced", np.ones(mdata.n_obs, int), np.ones(mdata.n_obs))
        writer.embedding("X_new", np.ones((mdata.n_obs, 2)))
    assert list(contents(mdata).items()) == before


def test_results_stored_by_the_first_release_are_known_as_ours():
    stored = md.read_h5mu(Path(__file__).parent / "saved" / "results.h5mu")
    records = records_of(stored)
    assert set(records) == set(stored.uns)
    assert records["facet"].call == "tl.alternative_clusterings"
    with pytest.raises(ValueError, match=r"which is a result of tl\.markers"):
        mf.tl.informative_features(stored, key_added="markers")
    mf.pp.select_features(stored)
    model = mf.tl.scmnmf(stored, **NMF)
    mf.tl.impute(stored, model, key_added="scmnmf_imputed"), mf.tl.transfer_labels(stored, model, "cell_type")
    assert "informative_features" not in stored.uns
    assert {"facet", "facet_explanation", "markers"} <= set(stored.uns)
    mf.tl.scmcs(stored, n_clusters=2, max_epochs=1, progress_bar=False)
    assert not {"facet", "facet_explanation", "markers", "facet_1", "X_facet_2"} & {f.name for f in contents(stored)}


def test_a_plot_leaves_the_users_colours(mdata):
    mdata.obsm["X_umap"], mdata.uns["cell_type_colors"] = np.ones((mdata.n_obs, 2)), ["red"]
    mf.pl.clusterings(mdata, keys="cell_type", show=False)
    assert mdata.uns["cell_type_colors"] == ["red"]


def test_records_survive_a_file(mdata, tmp_path):
    mf.tl.scmnmf(mdata, **NMF)
    mdata.write(tmp_path / "cells.h5mu")
    back = md.read_h5mu(tmp_path / "cells.h5mu")
    assert records_of(back) == records_of(mdata)
    pd.testing.assert_series_equal(back.obs["scmnmf"].astype(str), mdata.obs["scmnmf"].astype(str))
