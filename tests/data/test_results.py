"""Storing results: what survives a file, what a rerun removes, and layers of any size."""

from pathlib import Path

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest

from mufacet._data.lookup import get_embedding, get_result, obs_column
from mufacet._data.reading import read_dataset, read_query
from mufacet._results.features import write_estimate, write_var, write_varm
from mufacet._results.writer import drop_result, write_clustering, write_embedding, write_uns
from mufacet._runtime import limits

pytestmark = pytest.mark.filterwarnings("ignore")


def doubled(dataset, modality):
    return lambda rows: 2 * dataset.read(rows).counts[modality].matrix.toarray()


@pytest.mark.parametrize("suffix", ["h5mu", "zarr"])
def test_awkward_values_survive_a_file(mdata, tmp_path, suffix):
    table = pd.DataFrame({"CD4/CD8": ["a", None], 3: [1.0, 2.0], "flag": [True, False]}, index=["x", "y"])
    result = {
        "tuple": (1, 2),
        "set": {"b", "a"},
        "path": Path("a"),
        "none": None,
        "mixed": [1, None, {"a": np.float32(2)}],
        "empty": [],
        "names": pd.Index(["a", "b"]),
        "by key": {1: "one", "a/b": 2, "": 3},
        "table": table,
        "no rows": table.iloc[:0],
    }
    write_uns(mdata, "result", result)
    write_clustering(mdata, "result", np.arange(mdata.n_obs) % 11, np.ones(mdata.n_obs))
    write, read = (mdata.write, md.read_h5mu) if suffix == "h5mu" else (mdata.write_zarr, md.read_zarr)
    write(tmp_path / f"cells.{suffix}")
    back = read(tmp_path / f"cells.{suffix}")
    stored = back.uns["result"]
    assert set(stored) == set(result) - {"none"}
    assert (list(stored["tuple"]), list(stored["set"]), stored["mixed"]["2"]) == ([1, 2], ["a", "b"], {"a": 2})
    assert sorted(stored["by key"].values(), key=str) == [2, 3, "one"]
    assert stored["table"].to_numpy().tolist() == [["a", 1.0, True], ["", 2.0, False]]
    assert list(back.obs["result"].cat.categories) == [str(code) for code in range(11)]


@pytest.mark.parametrize("modality", [None, "rna"])
def test_writing_to_a_view_leaves_its_parent_alone(mdata, modality):
    parent = mdata if modality is None else mdata[modality]
    before, view = repr(parent), parent[:10]
    write_uns(view, "result", {"params": {}})
    write_embedding(view, "X_result", np.ones((10, 2)))
    assert get_embedding(view, "X_result").shape == (10, 2)
    assert "result" in view.uns
    assert repr(parent) == before


def test_dropping_a_result_takes_its_facets_and_nothing_else(mdata):
    def write(key, columns, **params):
        for column in columns:
            write_clustering(mdata, column, np.zeros(mdata.n_obs, int), np.ones(mdata.n_obs))
            write_embedding(mdata, f"X_{column}", np.ones((mdata.n_obs, 2)))
            mdata.uns[f"{column}_colors"] = ["red"]
        write_uns(mdata, key, {"params": params})

    write("run_1", ["run_1"])
    write("other", ["other_1"], use_rep="X_run_1")
    before = repr(mdata)
    write("run", ["run"])
    write("facet", ["facet_1", "facet_2"], use_rep="X_run")
    write("explanation", [], facet_key="facet")
    mdata["rna"].varm["run"] = np.ones((60, 2))
    drop_result(mdata, "run")
    assert repr(mdata) == before


def test_failed_look_ups_name_the_remedy(mdata):
    with pytest.raises(KeyError, match=r"Run mufacet.tl.scmcs first"):
        get_embedding(mdata, "X_scmcs")
    with pytest.raises(KeyError, match=r"Run mufacet.tl.alternative_clusterings first.*'cell_type'"):
        obs_column(mdata, "facet_1")
    with pytest.raises(KeyError, match=r"Run mufacet.tl.markers first"):
        get_result(mdata, "markers", "tl.markers")
    mdata.obsm["X_pca"] = np.full((mdata.n_obs, 2), np.nan)
    with pytest.raises(ValueError, match="NaN"):
        get_embedding(mdata, "X_pca")


@pytest.fixture(params=["dense", "lazy"])
def layer_type(request, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_VALUES", 700)
    if request.param == "lazy":
        monkeypatch.setattr(limits, "DENSE_LAYER_BYTES", 0)
    return request.param


def test_an_estimate_follows_the_modalitys_own_cells_and_can_be_written(mdata, tmp_path, layer_type):
    data = md.MuData({"adt": mdata["adt"], "rna": mdata["rna"][:19:-1].copy()})
    dataset = read_dataset(data)
    write_estimate(data, dataset, "rna", "imputed", doubled(dataset, "rna"))
    assert isinstance(data["rna"].layers["imputed"], np.ndarray) == (layer_type == "dense")
    data.write(tmp_path / "cells.h5mu")
    data.copy().write_zarr(tmp_path / "cells.zarr")
    for back in (md.read_h5mu(tmp_path / "cells.h5mu"), md.read_zarr(tmp_path / "cells.zarr")):
        np.testing.assert_array_equal(back["rna"].layers["imputed"], 2 * data["rna"].X.toarray())


@pytest.mark.parametrize("target", ["cells.h5mu", "other.h5mu"])
def test_an_estimate_of_a_backed_file_can_be_written(mdata, tmp_path, streaming, layer_type, target):
    mdata.write(tmp_path / "cells.h5mu")
    backed = md.read_h5mu(tmp_path / "cells.h5mu", backed="r+")
    dataset = read_dataset(backed)
    write_estimate(backed, dataset, "rna", "imputed", doubled(dataset, "rna"))
    backed.write(tmp_path / target)
    backed.file.close()
    back = md.read_h5mu(tmp_path / target)
    np.testing.assert_array_equal(back["rna"].layers["imputed"], 2 * mdata["rna"].X.toarray())


def test_the_modalities_of_one_anndata_share_their_results(mdata, layer_type):
    parts = {"Antibody Capture": mdata["adt"], "Custom": mdata["atac"], "Gene Expression": mdata["rna"]}
    adata = ad.concat(parts, axis=1, label="feature_types")
    dataset = read_dataset(adata)
    for name, names in dataset.var_names.items():
        write_estimate(adata, dataset, name, "imputed", doubled(dataset, name))
        write_varm(adata, dataset, name, "loadings", np.ones((len(names), 2)))
        write_var(adata, dataset, name, "chosen", np.ones(len(names), bool))
    modeled = (adata.var["feature_types"] != "Custom").to_numpy()
    np.testing.assert_array_equal(adata.layers["imputed"], np.where(modeled, 2 * adata.X.toarray(), np.nan))
    np.testing.assert_array_equal(adata.varm["loadings"][:, 0], modeled)
    np.testing.assert_array_equal(adata.var["chosen"], modeled)


def test_results_for_a_query_follow_its_features(mdata, layer_type):
    query = mdata["rna"][:, :4:-1].copy()
    query.var_names = ["unknown", *query.var_names[1:]]
    dataset = read_query(query, read_dataset(mdata).schema)
    write_estimate(query, dataset, "rna", "imputed", doubled(dataset, "rna"))
    write_varm(query, dataset, "rna", "loadings", np.arange(60.0)[:, None])
    np.testing.assert_array_equal(query.layers["imputed"][:, 1:], 2 * query.X[:, 1:].toarray())
    assert np.isnan(np.asarray(query.layers["imputed"][:, 0])).all()
    assert query.varm["loadings"][:, 0].tolist() == [0, *range(58, 4, -1)]
    with pytest.raises(ValueError, match="no modality 'adt' to write to"):
        write_estimate(query, dataset, "adt", "imputed", doubled(dataset, "adt"))
