import dask.array as da
import mudata as md
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mufacet as mf

EVERYTHING = {"max_pvalue_adj": 1, "min_log2_fold_change": None}


def dense_test(values, factors, own):
    """Give the scores and degrees of freedom of the manual's formula."""
    n_in, n_out = own.sum(), (~own).sum()
    difference = values[own].mean(0) - values[~own].mean(0)
    student, welch = (difference / stats.ttest_ind(values[own], values[~own], equal_var=e)[0] for e in (True, False))
    student *= np.sqrt(max(1, (factors[own].mean() * n_out + factors[~own].mean() * n_in) / factors.sum()))
    unit = sum(values[side].var(0) * side.sum() / factors[side].mean() for side in (own, ~own)) / (len(own) - 2)
    student = np.maximum(student, np.sqrt(unit * (factors[own].mean() / n_in + factors[~own].mean() / n_out)))
    error = np.maximum(student, (2 * student + welch) / 3)
    return difference / error, np.minimum((n_in - 1) * (3 * error / np.maximum(welch, student)) ** 2, len(own) - 2)


@pytest.mark.parametrize("modality", ["rna", "atac", "adt"])
def test_statistics_match_a_dense_float64_computation(cells, modality):
    counts = cells[modality].X.toarray().astype(np.float64)
    group = cells.obs["cell_type"].cat.categories[-1]
    own = (cells.obs["cell_type"] == group).to_numpy()
    if modality == "adt":
        geometric = np.exp(np.log1p(counts).mean(1))
        scaled = counts * (np.median(geometric) / geometric)[:, None]
        sizes = counts @ (scaled.mean(0) / (scaled.var(0) + 10 * scaled.mean(0)))
        factors = np.median(sizes) / sizes
        ways = (counts * factors[:, None], factors), (np.log1p(counts), np.ones(len(own)))
        scores, freedoms = zip(*(dense_test(*way, own) for way in ways))
        score = np.where(scores[0] * scores[1] > 0, np.sign(scores[0]) * np.abs(scores).min(0), 0)
        freedom = np.min(freedoms, axis=0)
    else:
        factors = np.median(counts.sum(1)) / counts.sum(1)
        score, freedom = dense_test(counts * factors[:, None], factors, own)
    pvalues = 2 * stats.t.sf(np.abs(score), freedom)

    table = mf.tl.markers(cells, "cell_type", modalities=[modality], **EVERYTHING)
    found = table[table["group"] == group].set_index("feature").loc[cells[modality].var_names]
    np.testing.assert_allclose(found["score"], score, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(found["pvalue"], pvalues, rtol=1e-3)
    np.testing.assert_allclose(found["pvalue_adj"], stats.false_discovery_control(pvalues), rtol=1e-3)
    np.testing.assert_allclose(found["fraction_in"], (counts[own] > 0).mean(0))


def test_the_default_table_is_the_significant_part_of_the_full_one(cells):
    full = mf.tl.markers(cells, "cell_type", **EVERYTHING)
    kept = full.query("pvalue_adj <= 0.05 and score > 0 and log2_fold_change >= 0.25").reset_index(drop=True)
    pd.testing.assert_frame_equal(mf.tl.markers(cells, "cell_type").drop(columns="rank"), kept.drop(columns="rank"))


def test_planted_markers_come_first(cells):
    table = mf.tl.markers(cells, "cell_type", n_top=1)
    assert table["modality"].nunique() == 3
    for row in table.itertuples():
        effects = np.asarray(cells[row.modality].varm["cell_type_effect"])
        position = cells[row.modality].var_names.get_loc(row.feature)
        assert effects[position, cells.obs["cell_type"].cat.categories.get_loc(row.group)] > 0


def test_depth_alone_makes_no_markers(make_mudata):
    rng = np.random.default_rng(0)
    shallow = np.arange(3000) < 300
    counts = rng.poisson(np.where(shallow, 0.25, 1)[:, None] * rng.lognormal(-1.5, 1, 400))
    mdata = make_mudata(rna=(counts, [f"g{i}" for i in range(400)]))
    mdata.obs["shallow"] = shallow
    assert 0.02 < (mf.tl.markers(mdata, "shallow", **EVERYTHING)["pvalue"] < 0.05).mean() < 0.08
    # At a false discovery rate of 5%, one of 400 may pass.
    assert len(mf.tl.markers(mdata, "shallow")) <= 1


@pytest.mark.parametrize("binary", [False, True])
def test_a_shallow_half_has_no_peaks_of_its_own(make_mudata, binary):
    rng = np.random.default_rng(0)
    shallow = np.arange(1200) < 600
    counts = rng.poisson(np.where(shallow, 0.25, 1)[:, None] * rng.lognormal(-1.5 if binary else -3.5, 1.2, 2000))
    mdata = make_mudata(atac=(counts > 0 if binary else counts, [f"chr1:{i}000-{i}500" for i in range(1, 2001)]))
    mdata.obs["shallow"] = shallow
    assert mf.tl.markers(mdata, "shallow")["feature"].nunique() <= 1


@pytest.mark.parametrize(("background", "n"), [(0.5, 50), (100, 10)])
def test_background_antibodies_mark_nothing(make_mudata, background, n):
    """Type 0 carries one marker and type 1 three. Type 2 is type 0, sequenced a quarter as deeply."""
    rng = np.random.default_rng(0)
    types = np.arange(1500) % 3
    rates = np.full((3, n), float(background))
    rates[[0, 2], 0], rates[1, 1:4] = 2000, 2000
    rates[2] /= 4
    # The last antibody is ambient: the same in every droplet of a run.
    counts = rng.poisson(rates[types] * np.where(np.arange(n) < n - 1, rng.lognormal(0, 0.3, (1500, 1)), 1))
    mdata = make_mudata(adt=(counts, [f"p{i}" for i in range(n)]))
    mdata.obs["type"], mdata.obs["run"] = np.where(types < 2, types, np.nan), np.where(types != 1, types, np.nan)
    found = mf.tl.markers(mdata, "type").groupby("group")["feature"].agg(set)
    assert found.tolist() == [{"p0"}, {"p1", "p2", "p3"}]
    assert mf.tl.markers(mdata, "run").empty


def test_strata_remove_what_a_confounded_facet_explains(cells):
    first = cells.obs["cell_type"] == cells.obs["cell_type"].cat.categories[0]
    cells.obs["side"] = np.random.default_rng(0).random(cells.n_obs) < np.where(first, 0.85, 0.15)
    assert len(mf.tl.markers(cells, "side")) > 20
    assert len(mf.tl.markers(cells, "side", within="cell_type")) <= 1


def test_chunks_order_and_backing_change_nothing(cells, tmp_path, monkeypatch):
    expected = mf.tl.markers(cells, "cell_type", within="state")
    shuffled = md.MuData({"rna": cells["rna"][::-1].copy(), "atac": cells["atac"].copy(), "adt": cells["adt"].copy()})
    shuffled.obs = cells.obs.loc[shuffled.obs_names]
    shuffled.write(tmp_path / "cells.h5mu")
    monkeypatch.setattr("mufacet._biology.moments.CHUNK_CELLS", 70)
    monkeypatch.setattr("mufacet._biology.moments._PIECE_VALUES", 1)
    monkeypatch.setattr("mufacet._runtime.limits.RESIDENT_VALUES", 10)
    backed = md.read_h5mu(tmp_path / "cells.h5mu", backed=True)
    pd.testing.assert_frame_equal(mf.tl.markers(backed, "cell_type", within="state"), expected)


def test_cells_that_lack_a_modality_are_not_zeros(cells):
    mosaic = md.MuData({"rna": cells["rna"].copy(), "adt": cells["adt"][:200].copy()})
    mosaic.obs = cells.obs.copy()
    found = mf.tl.markers(mosaic, "cell_type").query("modality == 'adt'").reset_index(drop=True)
    pd.testing.assert_frame_equal(found, mf.tl.markers(cells[:200].copy(), "cell_type", modalities="adt"))


@pytest.mark.parametrize("wrap", [np.asarray, lambda values: da.from_array(values, chunks=(150, -1))])
def test_estimates_give_fold_changes_but_enter_no_test(cells, wrap):
    expected = mf.tl.markers(cells, "cell_type", modalities=["rna", "adt"])
    for name in ("rna", "adt"):
        cells[name].layers["imputed"] = wrap(cells[name].X.toarray())
    table = mf.tl.markers(cells, "cell_type", modalities=["rna", "adt"], effect_layer="imputed")
    pd.testing.assert_frame_equal(table[expected.columns], expected)
    np.testing.assert_allclose(table["log2_fold_change_imputed"], table["log2_fold_change"], atol=0.05)


@pytest.mark.parametrize(
    ("groupby", "options", "message"),
    [
        ("cell_type", {"layer": "imputed"}, "effect_layer"),
        ("cell_type", {"effect_layer": "imputed"}, "tl.impute"),
        ("cell_type", {"within": "cell_type"}, "only one group within"),
        ("batch", {}, "only one group"),
        ("scmcs", {}, "tl.scmcs"),
        ("cell_type", {"key_added": "scmcs"}, "did not write"),
    ],
)
def test_bad_requests_are_refused(cells, groupby, options, message):
    cells.uns["scmcs"] = {"params": {}}
    with pytest.raises((ValueError, KeyError), match=message):
        mf.tl.markers(cells, groupby, **options)
    assert "markers" not in cells.uns


TEXTBOOK = {
    "pbmc_10x10k_4000g": {
        "B cells": "CD79A MS4A1 adt:CD19",
        "CD14+ monocytes": "LYZ CD14 S100A9 adt:CD14",
        "CD16+ monocytes": "FCGR3A MS4A7 adt:CD16",
        "CD4+ T cells": "IL7R CD3D adt:CD4 adt:CD3",
        "CD8+ T cells": "CD8A CD8B adt:CD8a",
        "Dendritic cells": "FCER1A CD1C",
        "NK cells": "GNLY NKG7 adt:CD56",
    },
    "snare_adbrain": {
        "Ast": "Slc1a2 Slc1a3",
        "E3Rorb": "Rorb",
        "E6Tle4": "Foxp2",
        "InN": "Gad1",
        "InP": "Erbb4 Kcnc1",
        "InS": "Sst",
        "InV": "Vip",
        "Mic": "Csf1r Hexb",
        "OPC": "Vcan Ptprz1",
        "OliM": "Plp1 Mbp Mog",
    },
}


@pytest.mark.parametrize("name", TEXTBOOK)
def test_textbook_markers_lead_on_real_data(shared_data, name):
    table = mf.tl.markers(md.read_h5mu(shared_data / f"{name}.h5mu"), "cell_type", n_top=15)
    table = table[(table["modality"] == "rna") | (table["rank"] <= 2)]
    names = (table["modality"] + ":" + table["feature"]).str.removeprefix("rna:")
    for group, expected in TEXTBOOK[name].items():
        assert set(expected.split()) <= set(names[table["group"] == group]), group


def test_groups_that_cannot_be_tested_are_named(cells, caplog):
    first = cells.obs["cell_type"].cat.categories[0]
    cells.obs["partial"] = cells.obs["state"].where(cells.obs["cell_type"] != first)
    mf.tl.markers(cells, "cell_type", within="state")
    assert "Not testing" not in caplog.text
    assert first not in set(mf.tl.markers(cells, "cell_type", within="partial")["group"])
    assert f"Not testing the groups {first!r} of" in caplog.text
