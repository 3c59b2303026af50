import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import mufacet as mf
from mufacet._scmnmf import solver


def mean_correlation(a, b):
    return np.mean([np.corrcoef(x, y)[0, 1] for x, y in zip(np.asarray(a).T, np.asarray(b).T)])


def test_results_have_the_documented_form(fitted):
    mdata, model = fitted
    result, membership = mdata.uns["scmnmf"], mdata.obsm["scmnmf_membership"]
    assert ari(mdata.obs["cell_type"], mdata.obs["scmnmf"]) > 0.95
    np.testing.assert_array_equal(mdata.obs["scmnmf"].cat.codes, membership.argmax(1))
    np.testing.assert_allclose(mdata.obs["scmnmf_confidence"], membership.max(1), atol=1e-6)
    np.testing.assert_allclose(membership.sum(1), 1, atol=1e-5)
    np.testing.assert_array_equal(result["cluster_sizes"], np.sort(np.bincount(membership.argmax(1)))[::-1])
    np.testing.assert_array_equal(result["cluster_sizes"], np.bincount(membership.argmax(1)))
    loadings = np.vstack([adata.varm["scmnmf"] for adata in mdata.mod.values()])
    np.testing.assert_allclose(np.linalg.norm(loadings, axis=0), 1, rtol=1e-4)
    assert min(loadings.min(), membership.min(), mdata.obsm["X_scmnmf"].min()) == 0
    assert result["variance_explained"].sum(axis=1).is_monotonic_decreasing
    history = result["history"]
    assert (history["objective"].diff().dropna() < 0).all()
    np.testing.assert_allclose(history.drop(columns="objective").sum(axis=1), history["objective"])
    means = pd.DataFrame(mdata.obsm["X_scmnmf"]).groupby(membership.argmax(1)).mean()
    np.testing.assert_allclose(model.cluster_profiles, means, atol=0.05 * means.max(axis=None))
    assert model.factor_stability is None


def test_a_seed_repeats_exactly_and_others_agree(fitted, simulate, fit):
    mdata, state = simulate(), torch.get_rng_state()
    fit(mdata)
    np.testing.assert_array_equal(mdata.obsm["X_scmnmf"], fitted[0].obsm["X_scmnmf"])
    assert torch.equal(state, torch.get_rng_state())
    fit(mdata, random_state=1)
    assert ari(mdata.obs["scmnmf"], fitted[0].obs["scmnmf"]) > 0.98


def test_the_number_of_clusters_is_found(simulate, fit):
    mdata = simulate(n_types=3)
    assert fit(mdata, n_clusters=None).n_clusters == 3
    assert mdata.uns["scmnmf"]["tree"]["kind"].tolist()[1:4].count("real") == 2


def test_the_clusters_come_from_the_factors(simulate, fit):
    mdata, scores = simulate(n_types=8, n_genes=400, n_peaks=0, n_proteins=0, type_effect=1.5), {}
    for n_factors in (2, 10):
        fit(mdata, n_clusters=8, n_factors=n_factors)
        scores[n_factors] = ari(mdata.obs["cell_type"], mdata.obs["scmnmf"])
    assert scores[10] > 0.95 > 0.8 > scores[2]


def test_the_default_number_of_factors_suits_a_small_panel(simulate, fit):
    mdata = simulate(n_genes=0, n_peaks=0, n_proteins=9, type_effect=2)
    fit(mdata, n_factors=None)
    assert mdata.obsm["X_scmnmf"].shape[1] == mdata.uns["scmnmf"]["params"]["n_factors"] == 9


@pytest.mark.parametrize(
    ("option", "term"),
    [
        ("loading_sparsity", "loading_sparsity"),
        ("score_sparsity", "score_sparsity"),
        ("cluster_weight", "clusters"),
        ("graph_weight", "graph"),
    ],
)
def test_each_penalty_can_be_switched_off_alone(simulate, fit, option, term):
    mdata = simulate(150, type_effect=0.5)
    fit(mdata, **{option: 0})
    last = mdata.uns["scmnmf"]["history"].iloc[-1]
    assert last[term] == 0
    assert (last.drop(term) > 0).all()


def test_sparsity_zeroes_the_entries_that_it_names(fitted, simulate, fit):
    mdata, usual = simulate(), fitted[0]

    def gain(name):
        return (mdata[name].varm["scmnmf"] == 0).mean() - (usual[name].varm["scmnmf"] == 0).mean()

    fit(mdata, loading_sparsity={"rna": 0.1, "ATAC": 3, "adt": 0.1})
    assert gain("atac") > max(0.3, 2 * gain("rna"))
    fit(mdata, score_sparsity=2)
    assert (mdata.obsm["X_scmnmf"] == 0).mean() > (usual.obsm["X_scmnmf"] == 0).mean() + 0.1


def test_a_modality_of_noise_is_weighted_down_unless_the_user_insists(simulate, fit):
    mdata = simulate(noise_modalities=["atac"], n_proteins=0)
    assert fit(mdata).modality_weights["atac"] < 0.2
    assert ari(mdata.obs["cell_type"], mdata.obs["scmnmf"]) > 0.9
    assert fit(mdata, modality_weights={"rna": 0, "atac": 5}).modality_weights == pytest.approx({"rna": 0, "atac": 1})
    assert ari(mdata.obs["cell_type"], mdata.obs["scmnmf"]) < 0.1
    assert not mdata["rna"].varm["scmnmf"].any()


def test_four_modalities_of_normalized_values(fit):
    rng = np.random.default_rng(0)
    labels = np.arange(160) % 4
    # Each modality marks one type, so all are needed.
    blocks = {f"omic.{i}": rng.gamma(2, 0.1, (160, 30)) + np.outer(labels == i, rng.random(30)) for i in range(4)}
    mdata = md.MuData(
        {name: ad.AnnData(x, var=pd.DataFrame(index=[f"{name}_{j}" for j in range(30)])) for name, x in blocks.items()}
    )
    model = fit(mdata)
    assert ari(labels, mdata.obs["scmnmf"]) == 1
    assert model.get_imputed("omic.2").to_numpy().mean() == pytest.approx(blocks["omic.2"].mean(), rel=0.01)


def test_constant_features_empty_cells_and_a_constant_modality_give_no_nan(simulate, fit):
    mdata = simulate(120)
    for adata in mdata.mod.values():
        adata.X = adata.X.toarray()
        adata.X[:, 0], adata.X[:, 1] = 0, 3
    mdata["adt"].X[:] = 5
    for adata in mdata.mod.values():
        adata.X[:3] = 0
    model = fit(mdata)
    arrays = [mdata.obsm["X_scmnmf"], mdata.obsm["scmnmf_membership"], model.variance_explained]
    arrays += [x for name in mdata.mod for x in (mdata[name].varm["scmnmf"], model.get_imputed(name))]
    assert all(np.isfinite(np.asarray(x)).all() for x in arrays)
    assert ari(mdata.obs["cell_type"][3:], mdata.obs["scmnmf"][3:]) > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_factors": 61}, "above the rank"),
        ({"n_factors": 13, "modalities": ["adt"]}, "n_factors=12 or fewer"),
        ({"n_factors": 2.5}, "n_factors must be an integer"),
        ({"n_clusters": 61}, "n_clusters=61"),
        ({"n_restarts": 10**9}, "at most 1,000"),
        ({"graph_weight": -1}, "graph_weight must be"),
        ({"score_sparsity": float("nan")}, "score_sparsity must be"),
        ({"modality_weights": {"rna": 1}}, "no value for 'atac', 'adt'"),
        ({"modality_weights": {"rna": 0, "atac": 0, "adt": 0}}, "all zero"),
        ({"loading_sparsity": {"spliced": 1}}, "Unknown modality"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"sample_size": 5}, "above the rank"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(simulate, fit, options, message):
    mdata = simulate(60)
    with pytest.raises(ValueError, match=message):
        fit(mdata, **options)
    assert "scmnmf" not in mdata.uns


def test_one_cell_is_refused(simulate, fit):
    with pytest.raises(ValueError, match="at least 2 cells"):
        fit(simulate(60)[:1].copy(), n_factors=1, n_clusters=None)


@pytest.mark.parametrize("unit", [1e-8, 1e4])
def test_the_unit_of_normalized_values_does_not_matter(fit, unit):
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    adata = ad.AnnData(unit * (rng.random((90, 40)) + 3 * rng.random((3, 40))[labels]))
    fit(adata, n_factors=3, n_clusters=3, random_state=np.int64(1))
    assert ari(labels, adata.obsm["X_scmnmf"].argmax(1)) == 1


def test_negative_values_are_refused(simulate, fit):
    adata = simulate(60)["rna"].copy()
    adata.X = adata.X.toarray() - 0.5
    with pytest.raises(ValueError, match="negative"):
        fit(adata)


def test_stopping_at_max_iter_warns(simulate, fit):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        model = fit(simulate(100), max_iter=2)
    assert len(model.history["objective"]) == 2


def test_restarts_tell_real_factors_from_spare_ones(simulate, fit):
    mdata = simulate()
    stability = fit(mdata, n_factors=8, n_restarts=4).factor_stability
    assert stability.iloc[:4].mean() > 0.85
    assert stability.argmin() >= 4
    assert stability.iloc[4:].mean() < stability.iloc[:4].mean()
    assert ari(mdata.obs["cell_type"], mdata.obs["scmnmf"]) > 0.95


def test_batches_leave_the_scores_and_an_unseen_one_is_mapped(simulate, fit):
    mdata = simulate(600, n_batches=3, batch_effect=2)
    types, batches = mdata.obs["cell_type"], mdata.obs["batch"]
    fit(mdata, n_factors=8)
    assert mf.metrics.batch_mixing(mdata.obsm["X_scmnmf"], batches, types) < 0.4
    is_query = (batches == batches.cat.categories[-1]).to_numpy()
    model = fit(mdata[~is_query].copy(), n_factors=8, batch_key="batch")
    fit(mdata, model=model, n_factors=8)
    assert mf.metrics.batch_mixing(mdata.obsm["X_scmnmf"], batches, types) > 0.7
    assert ari(types, mdata.obs["scmnmf"]) > 0.9


def test_cells_without_antibodies_lie_among_their_kind_and_get_them_predicted(simulate, fit):
    whole = simulate(600, n_peaks=0, n_states=2)
    has, types = np.arange(600) % 2 == 0, whole.obs["cell_type"]
    mdata = md.MuData({"rna": whole["rna"].copy(), "adt": whole["adt"][has].copy()})
    model = fit(mdata, n_factors=8)
    scores = mdata.obsm["X_scmnmf"]
    assert KNeighborsClassifier().fit(scores[has], types[has]).score(scores[~has], types[~has]) > 0.95
    assert mf.metrics.batch_mixing(scores, has, types) > 0.6
    truth, rna = whole["adt"].X.log1p().toarray(), whole["rna"].X.log1p().toarray()
    baseline = KNeighborsRegressor(30).fit(rna[has], truth[has]).predict(rna[~has])
    predicted = np.log1p(model.get_imputed("adt")[~has])
    assert mean_correlation(predicted, truth[~has]) > mean_correlation(baseline, truth[~has])


def test_an_antibody_outside_one_batchs_panel_is_not_taken_for_zero(simulate, fit):
    mdata = simulate(400, n_peaks=0, n_batches=2, batch_effect=0)
    truth, lacks = mdata["adt"].X.toarray(), (mdata.obs["batch"].cat.codes == 0).to_numpy()
    mdata["adt"].X = np.where(lacks[:, None] & (np.arange(12) < 4), 0, truth)
    predicted = fit(mdata, batch_key="batch").get_imputed("adt").to_numpy()[lacks, :4]
    np.testing.assert_allclose(predicted.mean(0), truth[lacks, :4].mean(0), rtol=0.25)


def test_estimates_are_on_the_scale_of_the_counts(fitted):
    mdata, model = fitted
    for name in ("rna", "adt"):
        counts, expected = mdata[name].X.toarray(), model.get_imputed(name).to_numpy()
        np.testing.assert_allclose(expected.sum(1), counts.sum(1), rtol=1e-3)
        np.testing.assert_allclose(expected.sum(0), counts.sum(0), rtol=0.25)
        np.testing.assert_allclose(model.get_imputed(name, library_size=100).sum(axis=1), 100, rtol=1e-3)
    probability = model.get_imputed("atac").to_numpy()
    assert 0 <= probability.min() < probability.max() <= 1
    assert probability.mean() == pytest.approx((mdata["atac"].X > 0).mean(), rel=0.05)


def test_projection_reproduces_training_and_ignores_company(simulate, fit):
    mdata = simulate(400)
    reference, query = mdata[:300].copy(), mdata[300:].copy()
    model = fit(reference)
    together = model.get_latent_representation(mdata)
    np.testing.assert_allclose(together[:300], reference.obsm["X_scmnmf"], atol=1e-5)
    np.testing.assert_allclose(model.get_latent_representation(mdata[350:351].copy()), together[350:351], atol=1e-4)
    fit(query, model=model)
    assert ari(query.obs["cell_type"], query.obs["scmnmf"]) > 0.9
    np.testing.assert_array_equal(query["rna"].varm["scmnmf"], reference["rna"].varm["scmnmf"])
    genes = np.random.default_rng(0).permutation(200)[:170]
    fewer = model.predict(query["rna"][:, genes].copy())["scmnmf"]
    assert (fewer == query.obs["scmnmf"]).mean() > 0.85
    with pytest.raises(ValueError, match="has 4 clusters"):
        fit(query, model=model, n_clusters=5)


def test_a_saved_model_says_the_same(fitted, tmp_path):
    mdata, model = fitted
    model.save(tmp_path)
    copy = mf.SCMNMF.load(tmp_path, mdata)
    np.testing.assert_allclose(copy.get_latent_representation(), mdata.obsm["X_scmnmf"], atol=1e-5)
    pd.testing.assert_frame_equal(copy.get_membership(), model.get_membership())
    pd.testing.assert_frame_equal(copy.variance_explained, model.variance_explained)
    query = mdata["rna"][:20].copy()
    pd.testing.assert_frame_equal(
        copy.get_imputed("adt", mdata=query), model.get_imputed("adt", mdata=query), rtol=1e-3
    )


@pytest.mark.parametrize("sample_size", [1_000, 200])
def test_an_interrupt_leaves_a_usable_model(simulate, fit, monkeypatch, sample_size):
    real, remaining = solver.sweep, [3, 0, 3]

    def sweep(*arguments):
        remaining[0] -= 1
        if remaining[0] < 0:
            del remaining[0]
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(solver, "sweep", sweep)
    mdata = simulate()
    with pytest.raises(KeyboardInterrupt):
        fit(mdata, sample_size=sample_size)
    assert "scmnmf" not in mdata.obs
    model = mf.SCMNMF(mdata, n_clusters=4, n_factors=6)
    with pytest.raises(KeyboardInterrupt):
        model.train(sample_size=sample_size)
    model.train(sample_size=sample_size)
    assert 1 <= len(model.history["objective"]) <= 3
    assert ari(mdata.obs["cell_type"], model.predict()["scmnmf"]) > 0.9


@pytest.mark.parametrize(("name", "least"), [("sim1_scmnmf", 1.0), ("pbmc_10x10k", 0.9)])
def test_accuracy_on_the_papers_data(shared_data, fit, name, least):
    mdata = md.read_h5mu(shared_data / f"{name}.h5mu")
    fit(mdata, n_clusters=mdata.obs["cell_type"].nunique(), n_factors=25)
    assert ari(mdata.obs["cell_type"], mdata.obs["scmnmf"]) >= least
