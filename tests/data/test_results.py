"""Storing results: what survives a file, what a rerun removes, and layers of any size."""

from pathlib import Path

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest

from mufacet._data.lookup import get_embedding, obs_column
from mufacet._data.reading import read_dataset, read_query
from mufacet._results.features import write_by_feature, write_estimate
from mufacet._results.stored import get_result
from mufacet._results.writer import Writer
from mufacet._runtime import limits

pytestmark = pytest.mark.filterwarnings("ignore")


def write_doubled(data, dataset, *modalities):
    with Writer(data, "tl.test", "imputed") as writer:
        writer.result({})
        for name in modalities:
            write_estimate(
                writer, dataset, name, lambda rows, n=name: 2 * dataset.read(rows).counts[n].matrix.toarray()
            )


def write_values(data, dataset, key, by_modality):
    with Writer(data, "tl.test", key) as writer:
        writer.result({})
        for name, values in by_modality.items():
            write_by_feature(writer, dataset, name, values)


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
    with Writer(mdata, "tl.test", "result") as writer:
        writer.result({}, **result)
        writer.labels("result", np.arange(mdata.n_obs) % 11, np.ones(mdata.n_obs))
    write, read = (mdata.write, md.read_h5mu) if suffix == "h5mu" else (mdata.write_zarr, md.read_zarr)
    write(tmp_path / f"cells.{suffix}")
    back = read(tmp_path / f"cells.{suffix}")
    stored = back.uns["result"]
    assert set(stored) == {*result, "params", "record"} - {"none"}
    assert (list(stored["tuple"]), list(stored["set"]), stored["mixed"]["2"]) == ([1, 2], ["a", "b"], {"a": 2})
    assert sorted(stored["by key"].values(), key=str) == [2, 3, "one"]
    assert stored["table"].to_numpy().tolist() == [["a", 1.0, True], ["", 2.0, False]]
    assert list(back.obs["result"].cat.categories) == [str(code) for code in range(11)]


@pytest.mark.parametrize("modality", [None, "rna"])
def test_writing_to_a_view_leaves_its_parent_alone(mdata, modality):
    parent = mdata if modality is None else mdata[modality]
    before, view = repr(parent), parent[:10]
    with Writer(view, "tl.test", "result") as writer:
        writer.result({})
        writer.embedding("X_result", np.ones((10, 2)))
    assert get_embedding(view, "X_result").shape == (10, 2)
    assert "result" in view.uns
    assert repr(parent) == before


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
    write_doubled(data, dataset, "rna")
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
    write_doubled(backed, dataset, "rna")
    backed.write(tmp_path / target)
    backed.file.close()
    back = md.read_h5mu(tmp_path / target)
    np.testing.assert_array_equal(back["rna"].layers["imputed"], 2 * mdata["rna"].X.toarray())


def test_the_modalities_of_one_anndata_share_their_results(mdata, layer_type):
    parts = {"Antibody Capture": mdata["adt"], "Custom": mdata["atac"], "Gene Expression": mdata["rna"]}
    adata = ad.concat(parts, axis=1, label="feature_types")
    dataset = read_dataset(adata)
    write_doubled(adata, dataset, *dataset.present)
    write_values(adata, dataset, "loadings", {name: np.ones((len(x), 2)) for name, x in dataset.var_names.items()})
    write_values(adata, dataset, "chosen", {name: np.ones(len(x), bool) for name, x in dataset.var_names.items()})
    modeled = (adata.var["feature_types"] != "Custom").to_numpy()
    np.testing.assert_array_equal(adata.layers["imputed"], np.where(modeled, 2 * adata.X.toarray(), np.nan))
    np.testing.assert_array_equal(adata.varm["loadings"][:, 0], modeled)
    np.testing.assert_array_equal(adata.var["chosen"], modeled)


def test_results_for_a_query_follow_its_features(mdata, layer_type):
    query = mdata["rna"][:, :4:-1].copy()
    query.var_names = ["unknown", *query.var_names[1:]]
    dataset = read_query(query, read_dataset(mdata).schema)
    write_doubled(query, dataset, "rna")
    write_values(query, dataset, "loadings", {"rna": np.arange(60.0)[:, None]})
    np.testing.assert_array_equal(query.layers["imputed"][:, 1:], 2 * query.X[:, 1:].toarray())
    assert np.isnan(np.asarray(query.layers["imputed"][:, 0])).all()
    assert query.varm["loadings"][:, 0].tolist() == [0, *range(58, 4, -1)]
    with pytest.raises(ValueError, match="no modality 'adt' to write to"):
        write_doubled(query, dataset, "adt")
