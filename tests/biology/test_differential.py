import sys

import mudata as md
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from anndata import AnnData
from scipy.sparse import csr_matrix

import mufacet as mf

pytest.importorskip("pydeseq2")

from pydeseq2.default_inference import DefaultInference

from mufacet._biology.deseq_inference import BatchedInference, WeightedFit
from mufacet._biology.pseudobulk import size_factors

KEYS = {"sample_key": "donor", "groupby": "type"}
CHANGED = [f"g{i}" for i in range(20)]


def study(n_pairs=0, n_ill=0, n_well=0, *, change=0.0, seed=0, n_genes=200, donor_sd=0.3):
    """Two types. Donors and samples vary with heavy tails, and the first 20 genes change in type A alone."""
    rng = np.random.default_rng(seed)
    conditions = [["ill", "healthy"]] * n_pairs + [["ill"]] * n_ill + [["healthy"]] * n_well
    base, spread = rng.lognormal(-0.5, 1, n_genes), rng.lognormal(0, 0.4, n_genes)
    base[:20] = 1
    rows, counts = [], []
    for donor, own in enumerate(conditions):
        trait = donor_sd * spread * rng.standard_t(6, n_genes)
        for condition, kind in ((condition, kind) for condition in own for kind in "AB"):
            effect = np.log(2) * change * (np.arange(n_genes) < 20) * (condition == "ill" and kind == "A")
            rates = base * np.exp(trait + effect + 0.1 * spread * rng.standard_t(6, n_genes)) * rng.lognormal(0, 0.4)
            counts.append(rng.poisson(rates, (rng.integers(12, 40), n_genes)))
            rows += [(f"d{donor}", condition, kind)] * len(counts[-1])
    obs = pd.DataFrame(rows, [f"cell{i}" for i in range(len(rows))], ["donor", "condition", "type"])
    var = pd.DataFrame(index=[f"g{i}" for i in range(n_genes)])
    return AnnData(csr_matrix(np.vstack(counts), dtype=np.float32), obs, var)


def expression(data, **options):
    return mf.tl.differential_expression(data, "condition", **KEYS | options)


def hits(table):
    return table[table["pvalue_adj"] < 0.05]


@pytest.fixture(params=["paired", "unpaired"])
def regression(request):
    rng = np.random.default_rng(0)
    blocks = np.eye(6)[np.arange(12) // 2] if request.param == "paired" else np.ones((12, 1))
    design, sizes = np.column_stack([blocks, rng.normal(size=12), np.arange(12) % 2]), rng.lognormal(0, 0.5, 12)
    means = 100 * sizes[:, None] * np.exp(design @ rng.normal(0, 0.4, (design.shape[1], 15)))
    return rng.poisson(means * rng.gamma(3, 1 / 3, means.shape)), sizes, design


def test_weighted_fits_equal_statsmodels(regression):
    values, _, design = regression
    weights = np.random.default_rng(1).lognormal(size=values.shape)
    fit = WeightedFit(design, weights)
    expected = sm.WLS(values[:, 3], design, weights[:, 3]).fit()
    np.testing.assert_allclose(fit.coefficients(values)[:, 3], expected.params)
    squares = (fit.influence()[:, 3] * expected.resid) ** 2
    assert (squares / (1 - fit.leverage()[:, 3])).sum() == pytest.approx(expected.HC2_se[-1] ** 2)


def test_batched_fits_equal_pydeseq2s_own(regression):
    counts, sizes, design = regression
    ours, theirs, start = BatchedInference(n_cpus=1), DefaultInference(n_cpus=1), np.full(15, 0.2)
    found, expected = (x.irls(counts, sizes, design, start, min_mu=0.5, beta_tol=1e-12) for x in (ours, theirs))
    for part in range(3):
        np.testing.assert_allclose(found[part], expected[part], rtol=2e-3, atol=1e-3)
    np.testing.assert_allclose(*(x.lin_reg_mu(counts, sizes, design, 0.5) for x in (ours, theirs)))
    for prior in ({}, {"prior_disp_var": 0.3, "prior_reg": True}):
        both = (x.alpha_mle(counts, design, found[1], start, 1e-8, 12, **prior)[0] for x in (ours, theirs))
        np.testing.assert_allclose(*both, rtol=0.01)


def test_size_factors_hold_for_sparse_counts_and_a_strong_response():
    rng = np.random.default_rng(0)
    sizes, rates = np.array([1, 1, 10, 10]), np.tile(rng.lognormal(-1.5, 1, 5000), (4, 1))
    rates[[1, 3], :5] = 500
    found = size_factors(rng.poisson(sizes[:, None] * rates).astype(float))
    np.testing.assert_allclose(found / found[0], sizes, rtol=0.12)


@pytest.mark.parametrize(
    ("donors", "design", "n_donors"),
    [
        ((5, 0, 0), "paired", [5, 5]),
        ((0, 9, 6), "unpaired", [9, 6]),
        ((3, 4, 3), "partly paired", [7, 6]),
        ((1, 6, 5), "unpaired", [7, 6]),
        ((4, 1, 0), "paired", [4, 4]),
    ],
)
def test_planted_changes_are_found_in_each_design(donors, design, n_donors):
    data = study(*donors, change=3)
    found = hits(expression(data))
    true = found[(found["group"] == "A") & found["feature"].isin(CHANGED)]
    assert len(true) >= 17 and len(found) - len(true) <= 2
    assert true["log2_fold_change"].median() == pytest.approx(3, abs=0.25)
    comparison = data.uns["differential_expression"]["comparisons"].iloc[0]
    assert comparison[["design", "n_condition", "n_reference"]].tolist() == [design, *n_donors]


def test_pairing_sees_through_differences_between_donors():
    data = study(4, 2, 2, change=1.7, donor_sd=1)
    assert len(hits(expression(data))) >= 15
    data.obs["library"] = data.obs["donor"] + data.obs["condition"]
    assert len(hits(expression(data, sample_key="library"))) <= 3


@pytest.mark.parametrize("donors", [(0, 3, 3), (0, 3, 12), (2, 0, 0), (3, 3, 2)])
def test_the_false_discovery_rate_holds_with_no_change(donors):
    tables = [expression(study(*donors, seed=seed), key_added=None) for seed in range(6)]
    assert sum(len(hits(table)) > 0 for table in tables) <= 1
    assert 0 < (pd.concat(tables)["pvalue"] < 0.05).mean() < 0.065


def test_a_covariate_takes_up_its_effect():
    data = study(0, 8, 8)
    data.obs["batch"] = data.obs["donor"].isin([f"d{i}" for i in (0, 1, 2, 3, 4, 5, 6, 8)]).astype(str)
    data.X = csr_matrix(data.X.toarray() * np.where(np.outer(data.obs["batch"] == "True", np.arange(200) < 20), 30, 1))
    assert len(hits(expression(data))) >= 20
    assert len(hits(expression(data, covariates="batch"))) <= 1


def test_each_condition_is_compared_with_the_control():
    data = study(0, 8, 4, change=2)
    data.obs["condition"] = data.obs["condition"].where(~data.obs["donor"].isin(["d0", "d1", "d2", "d3"]), "acute")
    table = expression(data).query("group == 'A' and feature in @CHANGED")
    assert table.groupby("condition")["log2_fold_change"].median().round().to_dict() == {"acute": 2, "ill": 2}
    table = expression(data, reference="ill").query("group == 'A' and feature in @CHANGED")
    assert table.groupby("condition")["log2_fold_change"].median().round().to_dict() == {"acute": 0, "healthy": -2}


def test_backing_order_and_unassigned_cells_change_nothing(tmp_path, monkeypatch):
    rna = study(3, change=2, n_genes=60)
    rna.obs.loc[rna.obs_names[::9], "donor"] = None
    adt = AnnData(rna.X[::-1, :4] * 20, rna.obs[[]][::-1], pd.DataFrame(index=list("wxyz")))
    mdata = md.MuData({"rna": rna, "adt": adt})
    expected = expression(mdata[rna.obs["donor"].notna().to_numpy()].copy())
    assert set(expected["modality"]) == {"rna", "adt"}
    mdata.write(tmp_path / "study.h5mu")
    monkeypatch.setattr("mufacet._biology.pseudobulk.CHUNK_CELLS", 70)
    monkeypatch.setattr("mufacet._runtime.limits.RESIDENT_VALUES", 10)
    pd.testing.assert_frame_equal(expression(md.read_h5mu(tmp_path / "study.h5mu", backed=True)), expected)


@pytest.mark.parametrize("kind", ["rna", "adt"])
def test_features_that_an_outer_join_filled_with_zeros_do_not_differ(kind, caplog):
    data = study(0, 4, 4)
    counts = data.X.toarray() * 3
    counts[(data.obs["condition"] == "ill").to_numpy(), :20] = 0
    data.X = csr_matrix(counts)
    table = expression(data, modalities={kind: kind})
    assert hits(table).empty and not table["feature"].isin(CHANGED).any()
    assert "outer join" in caplog.text


def test_significant_genes_feed_the_enrichment_among_those_tested():
    data = study(5, change=3)
    counts = data.X.toarray()
    counts[(data.obs["type"] == "A").to_numpy(), 150:] = 0
    data.X = csr_matrix(counts)
    table, sets = expression(data), {"response": CHANGED, "other": data.var_names[100:]}
    found = mf.tl.enrichment(data, sets, genes="differential_expression").iloc[0]
    assert found[["group", "term", "overlap"]].tolist() == ["A", "response", 20]
    assert found["fold_enrichment"] == pytest.approx(150 / found["n_genes"]) and found["n_genes"] <= 22
    assert mf.tl.enrichment(data, sets, genes=hits(table)).iloc[0].equals(found)
    expression(data, reference="ill")
    assert mf.tl.enrichment(data, sets, genes="differential_expression", direction="down").iloc[0].equals(found)


@pytest.mark.parametrize(
    ("donors", "options", "message"),
    [
        ((0, 1, 4), {}, "Too few replicates.*'healthy' has 4, 'ill' has 1"),
        ((1, 0, 0), {}, "Too few replicates"),
        ((0, 3, 3), {"sample_key": "condition"}, "Too few replicates"),
        ((0, 3, 3), {"min_cells": 50}, "Too few replicates.*min_cells"),
        ((0, 3, 0), {}, "nothing to compare"),
        ((0, 3, 3), {"reference": "sham"}, "'healthy', 'ill'"),
        ((0, 3, 3), {"covariates": "condition"}, "cannot be told from"),
        ((0, 3, 3), {"covariates": "type"}, "one value for each donor"),
        ((0, 3, 3), {"layer": "imputed"}, "Imputed values"),
    ],
)
def test_studies_that_cannot_be_tested_are_refused(donors, options, message):
    data = study(*donors, n_genes=20)
    with pytest.raises(ValueError, match=message):
        expression(data, **options)
    assert not data.uns


def test_doubtful_designs_are_named(caplog):
    data = study(0, 3, 3, n_genes=30)
    data.obs.loc[data.obs_names[:5], "type"] = "rare"
    data.obs["library"] = data.obs["donor"] + np.resize(["x", "y"], data.n_obs)
    assert "rare" not in set(expression(data)["group"])
    assert "Not testing 'rare'" in caplog.text and "With 3 donors against 3" in caplog.text
    expression(data, sample_key="library", groupby=None)
    assert "Pass sample_key='donor'" in caplog.text


def test_the_missing_extra_names_the_install_step(monkeypatch):
    monkeypatch.delitem(sys.modules, "mufacet._biology.deseq", raising=False)
    monkeypatch.setitem(sys.modules, "pydeseq2.dds", None)
    with pytest.raises(ImportError, match="pip install 'pydeseq2"):
        expression(study(2, n_genes=20))


def mixture(seed, change=0.0, paired=False):
    """Twelve samples of six types, whose shares vary by donor. The first type changes."""
    rng = np.random.default_rng(seed)
    traits, rows = rng.normal(0, 0.6 if paired else 0.3, (12, 6)), []
    for sample in range(12):
        donor, ill = sample // 2 if paired else sample, sample % 2
        shares = np.array([2 ** (change * ill), 2, 3, 5, 10, 20]) * np.exp(traits[donor] + rng.normal(0, 0.1, 6))
        types = rng.choice(list("ABCDEF"), rng.integers(300, 1500), p=shares / shares.sum())
        rows += [(f"d{donor}", ["ctrl", "aged"][ill], kind) for kind in types]
    return AnnData(obs=pd.DataFrame(rows, map(str, range(len(rows))), ["donor", "condition", "type"]))


@pytest.mark.parametrize("paired", [False, True])
def test_a_type_that_expands_is_found(paired):
    best = mf.tl.differential_abundance(mixture(0, 2, paired), "condition", **KEYS).iloc[0]
    assert best["group"] == "A" and best["pvalue_adj"] < 0.01
    assert best["log2_fold_change"] == pytest.approx(1.9, abs=0.4)
    assert best["share_condition"] > 2.5 * best["share_reference"]


def test_shares_that_vary_only_by_donor_hold_the_false_discovery_rate():
    tables = [mf.tl.differential_abundance(mixture(seed, 0, seed % 2), "condition", **KEYS) for seed in range(30)]
    assert sum(len(hits(table)) > 0 for table in tables) <= 3
    assert 0.01 < (pd.concat(tables)["pvalue"] < 0.05).mean() < 0.08


def test_plots_show_a_saved_result(tmp_path):
    data = study(4, change=2, n_genes=80)
    data.var["feature_name"] = "$" + data.var_names + r"\nope$"
    table = expression(data)
    shares = mf.tl.differential_abundance(data, "condition", **KEYS).set_index("group")
    mdata = md.MuData({"rna": data})
    mdata.uns = data.uns
    mdata.write(tmp_path / "study.h5mu")
    saved = md.read_h5mu(tmp_path / "study.h5mu")

    volcano, own = mf.pl.differential_expression(saved, groups="A", show=False), hits(table).query("group == 'A'")
    volcano.figure.draw_without_rendering()
    rises = own[own["log2_fold_change"] > 0]
    np.testing.assert_allclose(volcano.collections[2].get_offsets()[:, 0], rises["log2_fold_change"])
    assert rises["feature_name"].iloc[0].replace("$", r"\$") in [text.get_text() for text in volcano.texts]
    dots = mf.pl.differential_abundance(saved, groups="B", show=False).collections[1].get_offsets()
    assert len(dots) == 4 and (dots[:, 0] ** 2).mean() == pytest.approx(shares.at["B", "share_reference"])
