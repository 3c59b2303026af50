"""Aligning new cells to the features and batches of the training data."""

import mudata as md
import numpy as np
import pytest

from mufacet._data.reading import read_dataset, read_query

pytestmark = pytest.mark.filterwarnings("ignore")


def measured(dataset, modality):
    counts = dataset.sample(1000, 0).counts[modality]
    return dataset.to_user_order(counts.panels[counts.panel] & counts.measured[:, None])


def test_features_are_found_in_any_order_and_missing_ones_are_unmeasured(mdata, dense, caplog):
    schema = read_dataset(mdata).schema
    kept = np.random.default_rng(0).permutation(60)[:45]
    dataset = read_query(md.MuData({"prot": mdata["adt"], "GEX": mdata["rna"][:, kept].copy()}), schema)
    found = np.isin(np.arange(60), kept)
    np.testing.assert_array_equal(dense(dataset, "rna"), mdata["rna"].X.toarray() * found)
    assert (measured(dataset, "rna") == found).all()
    assert not measured(dataset, "atac").any()
    assert dataset.coverage == {"rna": 0.75, "atac": 0, "adt": 1}
    assert "45 of the model's 60 features" in caplog.text


def test_a_subset_of_mosaic_data_may_have_no_cell_of_a_modality(mdata):
    mosaic = md.MuData({"rna": mdata["rna"], "adt": mdata["adt"][60:].copy()})
    schema, unstained = read_dataset(mosaic).schema, mosaic[mdata.obs_names[:60]]
    assert read_query(unstained, schema).present == read_dataset(unstained).present == ["rna"]
    with pytest.raises(ValueError, match="no cells"):
        read_query(mosaic[:0], schema)


def test_too_few_features_are_refused_with_a_way_out(mdata):
    schema = read_dataset(mdata).schema
    query = md.MuData({"rna": mdata["rna"], "atac": mdata["atac"][:, :8].copy()})
    with pytest.raises(ValueError, match=r"'atac' has 8 of the model's 80 features.*`modalities=`"):
        read_query(query, schema)
    assert read_query(query, schema, modalities=["rna"]).present == ["rna"]
    with pytest.raises(ValueError, match="trained on 'adt', and none of those matches"):
        read_query(query, read_dataset(mdata, modalities=["adt"]).schema)


def test_unnamed_modalities_are_known_by_their_features(mdata, dense):
    schema = read_dataset(mdata).schema
    for query in (mdata["adt"], md.MuData({"assay": mdata["adt"]})):
        dataset = read_query(query, schema)
        assert dataset.present == ["adt"]
        np.testing.assert_array_equal(dense(dataset, "adt"), mdata["adt"].X.toarray())


def test_identifiers_and_peak_separators_may_differ(mdata, dense):
    mdata["rna"].var["gene_ids"] = [f"ENSG{i}" for i in range(60)]
    mdata["atac"].var_names = [f"chr1:{i}00-{i}50" for i in range(1, 81)]
    rna, atac = mdata["rna"][:, ::-1].copy(), mdata["atac"][:, ::-1].copy()
    rna.var_names, atac.var_names = list(rna.var.pop("gene_ids")), atac.var_names.str.replace(":", "-")
    dataset = read_query(md.MuData({"rna": rna, "atac": atac}), read_dataset(mdata).schema)
    for name in ("rna", "atac"):
        np.testing.assert_array_equal(dense(dataset, name), mdata[name].X.toarray())


def test_repeated_names_are_matched_only_where_that_is_certain(mdata, dense):
    rna = mdata["rna"]
    rna.var_names = ["twin", "twin", *rna.var_names[2:]]
    schema = read_dataset(rna).schema
    assert measured(read_query(rna[:, :-1], schema), "rna")[:, :2].all()
    assert not measured(read_query(rna[:, ::-1], schema), "rna")[:, :2].any()
    assert not measured(read_query(rna[:, 1:], schema), "rna")[:, :2].any()
    rna.var["gene_ids"] = [f"ENSG{i}" for i in range(60)]
    np.testing.assert_array_equal(dense(read_query(rna[:, ::-1], read_dataset(rna).schema), "rna"), rna.X.toarray())


def test_unseen_batches_come_after_the_known_ones(mdata):
    mdata.obs["batch"], mdata.obs["age"] = np.tile(["b", "c"], 60), np.tile([10, 30], 60)
    schema = read_dataset(mdata, batch_key="batch", continuous_covariate_keys=["age"]).schema
    query = md.MuData({"rna": mdata["rna"][:4].copy()})
    query["rna"].obs = query.obs = query.obs[[]]
    dataset = read_query(query, schema)
    assert (dataset.n_levels, dataset.groups.tolist(), dataset.covariates.tolist()) == ((3,), [[2]] * 4, [[0]] * 4)

    query.obs["lane"], query.obs["age"] = ["c", "a", "c", "z"], 40
    dataset = read_query(query, schema, batch_key="lane")
    assert (dataset.n_levels, dataset.to_user_order(dataset.groups)[:, 0].tolist()) == ((4,), [1, 2, 1, 3])
    assert (dataset.covariates == 2).all()
    dataset = read_query(query, read_dataset(mdata).schema, batch_key="lane")
    assert (dataset.n_levels, dataset.to_user_order(dataset.query_batches).tolist()) == ((), [1, 0, 1, 2])


def test_a_batch_keeps_its_antibody_panel_however_few_cells_are_mapped(mdata):
    mdata.obs["batch"] = np.repeat(["a", "b"], 60)
    values = mdata["adt"].X.toarray() + 1
    values[60:, 0] = 0
    mdata["adt"].X = values
    schema = read_dataset(mdata, batch_key="batch").schema
    assert measured(read_query(mdata[59:61], schema), "adt")[:, 0].tolist() == [True, False]
    mdata.obs["batch"] = np.repeat(["a", "unseen"], 60)
    assert measured(read_query(mdata, schema), "adt")[:, 0].tolist() == [True] * 60 + [False] * 60


def test_counts_and_normalized_values_are_not_mixed_up(mdata):
    counts, logged = mdata["rna"], mdata["rna"].copy()
    logged.X = logged.X.log1p()
    with pytest.raises(ValueError, match="no raw counts"):
        read_query(logged, read_dataset(counts, require_counts=False).schema)
    with pytest.raises(ValueError, match="trained on normalised values"):
        read_query(counts, read_dataset(logged, require_counts=False).schema)
