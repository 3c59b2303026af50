"""What is inferred from the data, and what is refused."""

import logging

import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import mufacet as mf
from mufacet._data.reading import read_dataset
from mufacet._data.values import classify
from mufacet._runtime import limits

pytestmark = pytest.mark.filterwarnings("ignore")


def per_cell(x, total=1e4):
    return total * x / np.maximum(x.sum(1, keepdims=True), 1)


def uniform(x, low):
    return np.random.default_rng(0).uniform(low, 1, x.shape)


NORMALIZATIONS = {
    "total": per_cell,
    "total, then fewer features": lambda x: per_cell(x)[:, ::3],
    "log": np.log1p,
    "log2": lambda x: np.log2(1 + x),
    "log of total": lambda x: np.log1p(per_cell(x)),
    "log of median total, then fewer features": lambda x: np.log1p(per_cell(x, np.median(x.sum(1))))[:, ::3],
    "log of corrected counts": lambda x: np.log1p(per_cell(x * uniform(x, 0.7))),
    "centred log ratio": lambda x: np.log1p(x / np.exp(np.log1p(x).mean(0))),
    "tf-idf": lambda x: np.log1p(per_cell(x)) * np.log1p(len(x) / np.maximum(x.sum(0), 1)),
    "scaled": lambda x: x - x.mean(0),
}
CORRECTIONS = {
    "one factor": lambda x: 0.9 * x,
    "a factor for each cell": lambda x: x * uniform(x[:, :1], 0.8),
    "a factor for each value": lambda x: x * uniform(x, 0.6),
    "ambient profile subtracted": lambda x: np.maximum(x - 0.1 * x.sum(1, keepdims=True) * x.sum(0) / x.sum(), 0),
}


@pytest.fixture(scope="module")
def counts():
    return {name: adata.X.toarray() for name, adata in mf.datasets.simulate(250, n_peaks=600).mod.items()}


@pytest.mark.parametrize("modality", ["rna", "atac", "adt"])
def test_normalized_values_are_told_from_fractional_counts(counts, modality):
    def are_counts(change):
        return classify(sp.csr_matrix(change(counts[modality]).astype(np.float32))).are_counts

    # A few antibodies scaled by the total of all are indistinguishable from corrected counts.
    blind = {"total, then fewer features"} if modality == "adt" else set()
    assert {name for name, change in NORMALIZATIONS.items() if are_counts(change)} == blind
    assert [name for name, change in CORRECTIONS.items() if not are_counts(change)] == []


def set_value(value, modality="rna"):
    def change(mdata):
        mdata[modality].X.data[-1] = value

    return change


def normalize(mdata):
    mdata["rna"].X = np.log1p(per_cell(mdata["rna"].X.toarray()))


def two_count_layers(mdata):
    mdata["rna"].layers.update(counts=mdata["rna"].X, decontx=2 * mdata["rna"].X)
    normalize(mdata)


def suffixed_barcodes(mdata):
    mdata["adt"].obs_names += "-1"
    return md.MuData(dict(mdata.mod))


def repeated_barcodes(mdata):
    rna, adt = mdata["rna"].copy(), mdata["adt"].copy()
    rna.obs_names = adt.obs_names = [f"cell{i // 2}" for i in range(rna.n_obs)]
    return md.MuData({"rna": rna, "adt": adt[::-1].copy()})


def stale(mdata):
    mdata["adt"].obs_names = ["new", *mdata.obs_names[1:]]


def missing_batch(mdata):
    mdata.obs.loc[mdata.obs_names[3], "batch"] = np.nan


def disagreeing_batches(mdata):
    mdata["rna"].obs["lane"], mdata["adt"].obs["lane"] = "a", "b"


def numbered_cells(mdata):
    mdata.obs["depth"] = np.arange(mdata.n_obs)


def only_zeros(mdata):
    mdata["adt"].X = sp.csr_matrix(mdata["adt"].shape, dtype=np.float32)


def unchanged(mdata):
    return mdata


BAD = {
    "nan": (set_value(np.nan), {}, "'rna' has 1 NaN"),
    "nan within a batch": (set_value(np.nan, "adt"), {"batch_key": "batch"}, "'adt' has 1 NaN"),
    "infinite": (set_value(np.inf, "atac"), {}, "'atac' has infinite"),
    "negative": (set_value(-1), {}, "'rna'.* negative"),
    "only zeros": (only_zeros, {}, "'adt' has only zeros"),
    "two count layers": (two_count_layers, {}, "'rna' could be the counts: 'counts', 'decontx'.*layer="),
    "no such layer": (unchanged, {"layer": "umi"}, "no layer 'umi'"),
    "layer of no modality": (unchanged, {"layer": {"hto": "X"}}, "'hto', which is not among"),
    "no such modality": (unchanged, {"modalities": ["rna", "lipids"]}, "Unknown modality 'lipids'"),
    "no such kind": (unchanged, {"modalities": {"rna": "lipids"}}, "unknown kind 'lipids'"),
    "no modalities": (unchanged, {"modalities": []}, "is empty"),
    "two of a kind": (lambda m: md.MuData({"rna": m["rna"], "gex": m["rna"].copy()}), {}, "all hold RNA"),
    "no barcode in common": (suffixed_barcodes, {}, "'rna' and 'adt' have no barcode in common"),
    "repeated barcodes": (repeated_barcodes, {}, "are repeated.*Make the barcodes unique"),
    "stale mudata": (stale, {}, r"mdata.update\(\)"),
    "missing batch value": (missing_batch, {"batch_key": "batch"}, r"obs\['batch'\] is missing.* in 1 of"),
    "no such batch column": (unchanged, {"batch_key": "donor"}, "no column 'donor'.*'batch'"),
    "batches disagree": (disagreeing_batches, {"batch_key": "lane"}, "disagree.*'rna:lane'"),
    "a batch for each cell": (numbered_cells, {"batch_key": "depth"}, "continuous_covariate_keys"),
    "text as a quantity": (unchanged, {"continuous_covariate_keys": ["batch"]}, "categorical_covariate_keys"),
    "covariate twice": (unchanged, {"batch_key": "batch", "categorical_covariate_keys": ["batch"]}, "twice"),
    "key that cannot be saved": (unchanged, {"key_added": "a/b"}, "no '/'"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_refused_and_left_unchanged(mdata, fit, name):
    change, options, message = BAD[name]
    data = changed if (changed := change(mdata)) is not None else mdata

    def state():
        holders = [data, *data.mod.values()]
        values = [sp.csr_matrix(adata.X).data.tobytes() for adata in data.mod.values()]
        return repr(data), values, [(holder.obs.to_csv(), list(holder.uns)) for holder in holders]

    before = state()
    with pytest.raises((ValueError, KeyError), match=message):
        fit(data, **options)
    assert state() == before


def test_normalized_values_serve_only_where_counts_are_not_required(mdata, dense):
    counts = mdata["rna"].X.toarray()
    normalize(mdata)
    with pytest.raises(
        ValueError, match=r"no raw counts in modality 'rna': X holds log-normalised.*layers\['counts'\]"
    ):
        read_dataset(mdata)
    with pytest.raises(ValueError, match="X of modality 'rna' holds log-normalised"):
        read_dataset(mdata, layer="X")
    dataset = read_dataset(mdata, require_counts=False)
    assert dataset.is_counts == {"rna": False, "atac": True, "adt": True}
    np.testing.assert_allclose(dense(dataset, "rna"), mdata["rna"].X)
    mdata["rna"].layers["counts"] = counts
    np.testing.assert_array_equal(dense(read_dataset(mdata, require_counts=False), "rna"), counts)


def test_a_product_of_factors_is_not_taken_for_corrected_counts():
    rng = np.random.default_rng(0)
    adata = ad.AnnData(rng.gamma(1, 5, (50, 3)) @ rng.gamma(1, 5, (3, 40)))
    assert read_dataset(adata, require_counts=False).sample(50, 0).counts["rna"].normalized


def test_a_named_layer_settles_the_choice_and_other_modalities_keep_their_counts(mdata, dense):
    two_count_layers(mdata)
    for layer in ("decontx", {"gex": "decontx"}):
        dataset = read_dataset(mdata, layer=layer)
        np.testing.assert_array_equal(dense(dataset, "rna"), mdata["rna"].layers["decontx"].toarray())
        np.testing.assert_array_equal(dense(dataset, "adt"), mdata["adt"].X.toarray())


def test_kinds_are_inferred_or_given(mdata, caplog):
    mdata["atac"].var_names = [f"chr1-{i}00-{i}50" for i in range(1, 81)]
    mdata["rna"].var["feature_types"] = "Gene Expression"
    data = md.MuData({"c": mdata["adt"], "b": mdata["atac"], "a": mdata["rna"], "hto": mdata["adt"].copy()})
    with caplog.at_level(logging.INFO, "mufacet"):
        assert read_dataset(data).kinds == {"a": "rna", "b": "atac"}
    assert "'c' alone" in caplog.text
    assert "'hto' alone" in caplog.text
    assert read_dataset(data, modalities={"c": "prot"}).kinds == {"c": "adt"}
    assert read_dataset(data, modalities=["c", "rna"], require_counts=False).kinds == {"a": "rna", "c": "other"}
    with pytest.raises(ValueError, match="Unknown modality: cannot tell which of 'c'"):
        read_dataset(data, modalities=["c", "a"])
    assert read_dataset(mdata["atac"]).kinds == {"atac": "atac"}
    assert read_dataset(mdata["adt"], modalities=["adt"]).kinds == {"adt": "adt"}


def test_repeated_barcodes_in_one_order_are_paired_by_position(mdata, dense):
    for adata in mdata.mod.values():
        adata.obs_names = [f"cell{i % 60}" for i in range(mdata.n_obs)]
    dataset = read_dataset(md.MuData(dict(mdata.mod)))
    np.testing.assert_array_equal(dense(dataset, "adt"), mdata["adt"].X.toarray())


def test_modalities_may_be_linked_through_a_third(mdata, dense):
    data = md.MuData({"adt": mdata["adt"][:50].copy(), "atac": mdata["atac"][70:].copy(), "rna": mdata["rna"]})
    dataset = read_dataset(data)
    measured = dataset.sample(1000, 0).counts["adt"].measured
    assert set(dataset.obs_names[measured]) == set(mdata.obs_names[:50])
    rows = data.obs_names.get_indexer(mdata.obs_names)
    np.testing.assert_array_equal(dense(dataset, "atac")[rows[70:]], mdata["atac"].X[70:].toarray())
    assert not dense(dataset, "atac")[rows[:70]].any()


def test_covariates_are_the_same_wherever_and_however_they_are_stored(mdata):
    lane = np.arange(mdata.n_obs) % 3
    mdata.obs["lane"] = pd.Categorical(lane.astype(str), categories=["9", "2", "1", "0"])
    mdata.obs["age"] = 7.0 * lane
    options = {"batch_key": "lane", "continuous_covariate_keys": ["age"]}
    clean = read_dataset(mdata, **options)
    assert clean.n_levels == (3,)
    np.testing.assert_array_equal(clean.to_user_order(clean.groups)[:, 0], lane)
    np.testing.assert_allclose(clean.to_user_order(clean.covariates)[:, 0], (lane - 1) / lane.std(), atol=1e-6)

    for adata in mdata.mod.values():
        adata.obs["lane"], adata.obs["age"] = lane, 7 * lane
    mosaic = md.MuData({"rna": mdata["rna"][:80].copy(), "adt": mdata["adt"][:39:-1].copy()})
    dataset = read_dataset(mosaic, **options)
    np.testing.assert_array_equal(dataset.groups, clean.groups)
    np.testing.assert_array_equal(dataset.covariates, clean.covariates)
    np.testing.assert_array_equal(read_dataset(mdata, batch_key="adt:lane").groups, clean.groups)


@pytest.mark.parametrize("blank", [0, np.nan])
@pytest.mark.parametrize("on_disk", [False, True])
def test_antibody_panels_may_differ_between_batches(mdata, tmp_path, streaming, dense, blank, on_disk):
    mdata.obs["batch"] = batch = np.repeat(["a", "b", "c", "one cell"], [50, 40, 29, 1])
    values = mdata["adt"].X.toarray()
    values[batch == "b", :3], values[batch == "c"], values[-1, 5] = blank, blank, 0
    mdata["adt"].X = values
    if on_disk:
        mdata.write(tmp_path / "cells.h5mu")
        mdata = md.read_h5mu(tmp_path / "cells.h5mu", backed=True)
    dataset = read_dataset(mdata, batch_key="batch")
    counts = dataset.sample(1000, 0).counts["adt"]
    expected = np.ones(values.shape, bool)
    expected[batch == "b", :3] = expected[batch == "c"] = False
    np.testing.assert_array_equal(
        dataset.to_user_order(counts.panels[counts.panel] & counts.measured[:, None]), expected
    )
    np.testing.assert_array_equal(dense(dataset, "adt"), np.nan_to_num(values))


@pytest.mark.parametrize("flags", [[True, False], ["True", "False"], [True, None], [1, 0]])
def test_highly_variable_features_are_passed_on(mdata, flags):
    mdata["rna"].var["highly_variable"] = flags * 30
    counts = read_dataset(mdata).sample(10, 0).counts
    assert counts["rna"].preferred.tolist() == [True, False] * 30
    assert counts["adt"].preferred is None


@pytest.mark.parametrize("convert", [sp.csr_matrix, lambda x: x.toarray().astype(np.float16)])
def test_a_study_shares_nothing_with_the_users_object(mdata, dense, convert):
    adata = ad.AnnData(convert(mdata["atac"].X))
    adata.obs_names = [f"{i:03}" for i in range(adata.n_obs)]
    dataset = read_dataset(adata)
    (adata.X.data if sp.issparse(adata.X) else adata.X)[:] = 0.5
    assert np.isin(dense(dataset, "rna"), np.arange(100)).all()


def test_work_that_cannot_fit_is_refused_with_its_need(mdata, tmp_path, streaming, monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 1000)
    with pytest.raises(MemoryError, match=r"working copy of the counts needs about .* GB.*read_backed"):
        read_dataset(mdata)
    mdata["rna"].X = mdata["rna"].X.tocsc()
    mdata.write(tmp_path / "cells.h5mu")
    backed = md.read_h5mu(tmp_path / "cells.h5mu", backed=True)
    with pytest.raises(MemoryError, match=r"'rna' is stored by column.*as CSR"):
        read_dataset(backed)
    dataset = read_dataset(backed, modalities=["atac"])
    with pytest.raises(MemoryError, match="Working on 100 cells at once"):
        dataset.sample(100, 0)
