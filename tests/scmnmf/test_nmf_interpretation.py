import anndata as ad
import matplotlib.pyplot as plt
import mudata as md
import numpy as np
import pandas as pd
import pytest

import mufacet as mf
from mufacet._scmnmf.informative import cluster_scores, factor_scores
from mufacet._scmnmf.rank import _choice


@pytest.fixture(autouse=True)
def figures():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


def ticks(ax):
    return [text.get_text() for text in ax.get_yticklabels()]


def test_informative_features_are_the_planted_markers(fitted):
    mdata = fitted[0]
    table = mf.tl.informative_features(mdata, n_top=3, key_added=None)
    types = mdata.obs["cell_type"].cat.codes.to_numpy()
    scores = pd.DataFrame(mdata.obsm["X_scmnmf"]).groupby(types).mean()
    type_of = {f"factor_{j + 1}": scores[j].idxmax() for j in range(4)}
    type_of |= pd.Series(types).groupby(mdata.obs["scmnmf"].to_numpy()).agg(lambda x: x.mode()[0]).to_dict()
    for name in ("rna", "atac"):
        effects = pd.DataFrame(np.asarray(mdata[name].varm["cell_type_effect"]), index=mdata[name].var_names)
        for by in ("factor", "cluster"):
            rows = table[(table["modality"] == name) & (table["by"] == by) & table["group"].isin(type_of)]
            assert len(rows) == 12
            assert np.mean([effects.loc[f, type_of[g]] > 0 for f, g in zip(rows["feature"], rows["group"])]) > 0.9
    assert set(table["modality"]) == {"rna", "atac", "adt"}


def test_a_feature_that_is_abundant_everywhere_is_not_informative():
    loadings, profiles, sizes = np.array([[9.0, 9], [1, 0], [0, 1]]), np.eye(2), np.array([3, 1])
    np.testing.assert_allclose(
        factor_scores(loadings, profiles, sizes), [[0, 0], [np.log(4 / 3), 0], [0, np.log(4)]], atol=1e-12
    )
    np.testing.assert_allclose(cluster_scores(loadings, profiles, sizes), [[0, 0], [1, -1], [-1, 1]])


@pytest.mark.parametrize(
    ("n_types", "ranks", "tried"), [(3, None, [1, 2, 3, 4, 5, 6]), (5, [7, 4, 5, 6], [4, 5, 6, 7])]
)
def test_the_planted_rank_comes_back(simulate, n_types, ranks, tried):
    mdata = simulate(400, n_types=n_types, n_peaks=0)
    table = mf.tl.select_rank(mdata, ranks=ranks, progress_bar=False).set_index("n_factors")
    assert list(table.index) == tried
    assert mdata.uns["rank_selection"]["n_factors"] == n_types
    assert table["training_error"].is_monotonic_decreasing
    assert table["stability"][n_types] > max(0.95, table["stability"].iloc[-1])
    error, stability = mf.pl.rank_selection(mdata, show=False)
    np.testing.assert_allclose(error.lines[0].get_ydata().astype(float), table["held_out_error"])
    assert stability.lines[-1].get_xdata()[0] == n_types


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 5}, "must list"),
        ({"ranks": [0]}, "at least 1"),
        ({"ranks": [61]}, "above the rank"),
        ({"n_restarts": 1}, "at least 2"),
        ({"n_restarts": 10**9}, "at most 1,000"),
    ],
)
def test_select_rank_refuses_bad_options(simulate, options, message):
    with pytest.raises(ValueError, match=message):
        mf.tl.select_rank(simulate(60), **options)


def test_plots_draw_the_stored_numbers_after_a_round_trip(fitted, tmp_path):
    fitted[0].copy().write(tmp_path / "cells.h5mu")
    mdata = md.read_h5mu(tmp_path / "cells.h5mu")
    usage, variance = mf.pl.factors(mdata, factors=[2, "factor_1"], show=False)
    means = pd.DataFrame(mdata.obsm["X_scmnmf"][:, [1, 0]]).groupby(mdata.obs["scmnmf"].cat.codes.to_numpy()).mean()
    np.testing.assert_allclose(usage.images[0].get_array(), (means / means.max()).T, rtol=1e-5)
    explained = fitted[1].variance_explained.iloc[[1, 0]]
    np.testing.assert_allclose([bar.get_width() for bar in variance.patches], explained.T.to_numpy().ravel())

    ax = mf.pl.loadings(mdata, factors=3, modalities="RNA", n_top=4, order="loading", show=False)
    largest = fitted[1].get_loadings("rna")["factor_3"].nlargest(4)
    assert ticks(ax) == list(largest.index)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], largest)
    table = mf.tl.informative_features(mdata, by="factor", modalities="rna", n_top=4)
    ax = mf.pl.loadings(mdata, factors=3, modalities="rna", n_top=4, show=False)
    assert ticks(ax) == list(table["feature"][table["group"] == "factor_3"])


def test_one_anndata_with_feature_types_and_awkward_names(simulate, fit):
    mdata = simulate(120, n_peaks=0)
    parts = {"Gene Expression": mdata["rna"], "Antibody Capture": mdata["adt"]}
    adata = ad.concat(
        {name: ad.AnnData(part.X) for name, part in parts.items()}, axis=1, label="feature_types", index_unique="-"
    )
    adata.var_names = [f"${i}^$" for i in range(adata.n_vars)]
    fit(adata)
    table = mf.tl.informative_features(adata)
    assert set(table["feature"][table["modality"] == "prot"]) <= set(adata.var_names[200:])
    axes = mf.pl.loadings(adata, factors=1, show=False)
    axes[0].figure.canvas.draw()
    assert all(text.startswith(r"\$") for ax in axes for text in ticks(ax))


@pytest.mark.parametrize("function", ["tl.informative_features", "pl.factors", "pl.loadings", "pl.rank_selection"])
def test_a_missing_result_names_the_call_to_run(simulate, function):
    package, name = function.split(".")
    with pytest.raises(KeyError, match=r"Run mufacet\.tl\.(scmnmf|select_rank)"):
        getattr(getattr(mf, package), name)(simulate(60))


def test_unknown_factors_and_modalities_are_refused(fitted):
    with pytest.raises(ValueError, match="numbered 1 to 6"):
        mf.pl.loadings(fitted[0], factors=0)
    with pytest.raises(KeyError, match="'spliced'"):
        mf.tl.informative_features(fitted[0], modalities="spliced")


def test_new_factors_remove_the_ranking_of_the_old(simulate, fit):
    mdata = simulate(60)
    for key in ("scmnmf", "other"):
        fit(mdata, key_added=key)
        mf.tl.informative_features(mdata, key=key, key_added=f"{key} features")
    fit(mdata, n_factors=4)
    assert "scmnmf features" not in mdata.uns
    assert "other features" in mdata.uns


@pytest.mark.parametrize(("loss", "chosen"), [(0.01, 1), (0.2, 0)])
def test_a_rank_is_raised_for_one_cluster_unless_the_others_lose_as_much(loss, chosen):
    clusters = np.repeat([0, 1, 2], [20, 500, 500])
    by_cell = np.array([0 * clusters, np.where(clusters == 0, -0.3, loss)])
    errors = np.repeat(0.5 + by_cell.mean(1), 6).reshape(2, 3, 2)
    assert _choice(errors, by_cell, clusters)["chosen"].argmax() == chosen


def test_the_rank_is_chosen_without_the_excluded_features():
    mdata = mf.datasets.simulate(300, n_genes=200, n_peaks=0, n_proteins=0, n_types=3, n_states=1)
    genes, options = mdata["rna"].var_names, {"ranks": [2, 3], "key_added": None, "progress_bar": False}
    excluded = mf.tl.select_rank(mdata, exclude_features=list(genes[:50]), **options)
    removed = mf.tl.select_rank(mdata["rna"][:, 50:].copy(), **options)
    np.testing.assert_allclose(excluded["held_out_error"], removed["held_out_error"], rtol=1e-3)
