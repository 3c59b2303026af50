import anndata as ad
import mudata as md
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.metrics import homogeneity_score

import mufacet as mf


def matches(cells, *labels, key="facet"):
    """Give the lowest ARI of the facets with the planted labels, in order, after checking that there are as many."""
    names = list(cells.uns[key]["evidence"].index)
    assert len(names) == len(labels), cells.uns[key]["summary"]
    return min(ari(cells.obs[label], cells.obs[name]) for label, name in zip(labels, names, strict=True))


def test_results_follow_the_numbers_and_the_conventions(plant):
    cells = plant()
    state = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    points = cells.obsm["X_scmcs"].copy()
    mf.tl.alternative_clusterings(cells, n_clusters=[2, 4])
    assert matches(cells, "b", "a") > 0.97
    assert list(cells.obs["facet_2"].value_counts().index) == list(cells.obs["facet_2"].cat.categories) == list("0123")
    assert cells.obsm["X_facet_2"].dtype == np.float32
    assert mf.metrics.silhouette(cells.obsm["X_facet_1"], cells.obs["b"]) > 0.6
    assert abs(mf.metrics.silhouette(cells.obsm["X_facet_1"], cells.obs["a"])) < 0.1
    assert cells.uns["facet"]["params"]["use_rep"] == "X_scmcs"
    assert (cells.uns["facet"]["evidence"]["stability"] > 0.95).all()
    np.testing.assert_array_equal(cells.obsm["X_scmcs"], points)
    assert torch.equal(state[0], torch.get_rng_state())
    np.testing.assert_array_equal(state[1], np.random.get_state()[1])  # noqa: NPY002


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("levels", "distances"), [((4,), (10,)), ((4, 2), (10, 6)), ((2, 3), (14, 7)), ((4, 3, 2), (11, 9, 7))]
)
def test_the_planted_facets_come_back_in_order_of_strength(plant, levels, distances, seed):
    cells = plant(levels, distances, seed=seed)
    mf.tl.alternative_clusterings(cells, random_state=seed)
    assert matches(cells, *"abc"[: len(levels)]) > 0.95
    assert "It would miss an effect that is weak" in cells.uns["facet"]["summary"]


def test_a_continuum_is_not_a_facet_and_forcing_one_warns(plant):
    cells = plant((3,), (10,))
    cells.obsm["X_scmcs"] = np.c_[cells.obsm["X_scmcs"], np.random.default_rng(0).normal(0, 4, cells.n_obs)]
    mf.tl.alternative_clusterings(cells)
    # The tree may cut one type's gradient, at the rate of its own test, but no facet runs across the types.
    assert list(cells.uns["facet"]["evidence"].index) == ["facet_1"]
    assert homogeneity_score(cells.obs["a"], cells.obs["facet_1"]) > 0.99
    with pytest.warns(UserWarning, match="facet_2 has no clear gap"):
        mf.tl.alternative_clusterings(cells, n_clusters=[3, 2])


def test_a_response_that_is_much_larger_in_one_type_does_not_split_that_type(plant):
    cells = plant((4, 2), (9, 6))
    responders = ((cells.obs["a"] == "1") & (cells.obs["b"] == "1")).to_numpy()
    points = cells.obsm["X_scmcs"]
    points[responders] += points[cells.obs["b"] == "1"].mean(0) - points[cells.obs["b"] == "0"].mean(0)
    cells.obsm["X_scmcs"] = np.c_[points, 5 * responders + np.random.default_rng(0).normal(size=len(points))]
    mf.tl.alternative_clusterings(cells, n_clusters=[4, 2])
    assert matches(cells, "a", "b") > 0.95


def test_a_facet_that_was_not_asked_for_is_set_aside(plant):
    cells = plant((3, 2, 2), (12, 10, 7))
    mf.tl.alternative_clusterings(cells, n_clusters=[3, 2])
    assert matches(cells, "a", "b") > 0.97
    assert "more facets than were asked for" in cells.uns["facet"]["summary"]


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_scale_offset_and_redundant_dimensions_do_not_matter(plant, scale):
    cells = plant()
    points = cells.obsm["X_scmcs"]
    cells.obsm["X_other"] = scale * np.c_[np.tile(points + 30, 6), np.ones(len(points))]
    mf.tl.alternative_clusterings(cells, n_clusters=[4, 2], use_rep="X_other")
    assert matches(cells, "a", "b") > 0.97


def test_the_order_of_cells_changes_nothing_and_a_sample_serves_for_all(plant):
    cells = plant(n_cells=25_000)
    shuffled = cells[np.random.default_rng(0).permutation(cells.n_obs)].copy()
    for data in (cells, shuffled):
        mf.tl.alternative_clusterings(data, n_clusters=[4, 2], n_search_cells=500)
    assert matches(cells, "a", "b") > 0.97
    pd.testing.assert_frame_equal(shuffled[cells.obs_names].obs, cells.obs, check_exact=True)
    np.testing.assert_array_equal(shuffled[cells.obs_names].obsm["X_facet_1"], cells.obsm["X_facet_1"])


def test_confidence_is_calibrated_where_clusters_overlap(plant):
    cells = plant((3, 2), (10, 3.5), n_cells=2000)
    mf.tl.alternative_clusterings(cells, n_clusters=[3, 2])
    right = cells.obs["facet_2"] == cells.obs["b"]
    assert 0.9 < right.mean() < 0.99
    assert cells.obs["facet_2_confidence"].mean() == pytest.approx(right.mean(), abs=0.03)


@pytest.mark.parametrize("n_clusters", [None, 2])
def test_given_labels_with_gaps_give_the_other_facet(plant, n_clusters):
    cells = plant((4, 3, 2), (10, 10, 6))
    cells.obs["a"] = cells.obs["a"].where(np.arange(cells.n_obs) % 3 > 0)
    mf.tl.alternative_clusterings(cells, given=["a", "b"], n_clusters=n_clusters)
    assert matches(cells, "c") > 0.95


def test_given_the_state_the_types_are_found(plant):
    cells = plant((5, 2), (7, 12))
    mf.tl.alternative_clusterings(cells, given="b")
    assert matches(cells, "a") > 0.95


def test_a_rerun_replaces_everything_even_with_nothing(plant):
    cells = plant()
    mf.tl.alternative_clusterings(cells, n_clusters=[4, 2])
    with pytest.warns(UserWarning, match="Found no facet besides the given labels"):
        mf.tl.alternative_clusterings(cells, given=["a", "b"])
    assert list(cells.obs) == ["a", "b"]
    assert list(cells.obsm) == ["X_scmcs"]
    with pytest.raises(ValueError, match="no facets under 'facet'"):
        mf.tl.explain_facets(cells)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(5))
def test_the_numbers_asked_for_are_met_on_tiny_and_degenerate_data(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(8, [1, 2, 5, 20, 60][seed]))[np.arange(20 + 10 * seed) % 8]
    cells = ad.AnnData(obs=pd.DataFrame(index=[str(i) for i in range(len(points))]), obsm={"X_scmcs": points})
    numbers = rng.integers(2, 6, size=2).tolist()
    mf.tl.alternative_clusterings(cells, n_clusters=numbers, n_starts=8, n_steps=2)
    assert [cells.obs[name].nunique() for name in ("facet_1", "facet_2")] == numbers
    assert cells.obs["facet_1_confidence"].between(0, 1).all()
    assert np.isfinite(cells.obsm["X_facet_2"]).all()


def sequenced(cells, shallow):
    """Give the cells counts at two depths, and an embedding that follows each cell's own depth."""
    rng = np.random.default_rng(0)
    depth = np.where(shallow, 0, 2) + rng.normal(0, 0.3, cells.n_obs)
    counts = rng.poisson(np.exp(depth)[:, None], (cells.n_obs, 200)).astype(np.float32)
    points = np.c_[cells.obsm["X_scmcs"], 5 * depth + rng.normal(size=cells.n_obs)]
    return ad.AnnData(counts, obs=cells.obs, obsm={"X_scmcs": points})


def test_a_split_by_depth_is_not_offered(plant):
    cells = plant((3, 2, 2), (10, 0, 6))
    cells = sequenced(cells, cells.obs["b"] == "1")
    for numbers in (None, [3, 2]):
        mf.tl.alternative_clusterings(cells, n_clusters=numbers)
        assert matches(cells, "a", "c") > 0.95
        assert "follows sequencing depth" in cells.uns["facet"]["summary"]
        assert cells.uns["facet"]["set_aside"]["reason"].tolist() == ["depth"]


def test_a_condition_that_was_sequenced_less_deeply_is_offered(plant):
    cells = plant((3, 2), (20, 10))
    cells = sequenced(cells, cells.obs["b"] == "1")
    with pytest.warns(UserWarning, match="facet_2 goes with sequencing depth"):
        mf.tl.alternative_clusterings(cells)
    assert matches(cells, "a", "b") > 0.97


def test_a_split_of_only_some_types_is_a_branch_of_the_main_facet(plant):
    cells = plant((4, 2), (10, 0), n_cells=1200)
    divided = cells.obs["a"].isin(["0", "1"]).to_numpy()
    side = np.where(divided, cells.obs["b"].cat.codes - 0.5, 0)
    cells.obsm["X_scmcs"] = np.c_[cells.obsm["X_scmcs"], 8 * side + np.random.default_rng(0).normal(size=1200)]
    cells.obs["fine"] = cells.obs["a"].astype(str) + side.astype(str)
    mf.tl.alternative_clusterings(cells)
    assert matches(cells, "fine") > 0.97


@pytest.mark.parametrize("seed", range(2))
def test_a_strong_shift_that_differs_between_types_is_found(plant, seed):
    cells = plant((4, 2), (12, 9), n_dimensions=20, seed=seed)
    own = np.eye(4)[cells.obs["a"].cat.codes] * (cells.obs["b"].cat.codes.to_numpy()[:, None] - 0.5)
    cells.obsm["X_scmcs"] = np.c_[cells.obsm["X_scmcs"], 9 * own + np.random.default_rng(seed).normal(size=(700, 4))]
    mf.tl.alternative_clusterings(cells, random_state=seed)
    assert matches(cells, "a", "b") > 0.97


def test_a_facet_of_many_levels_is_one_facet(plant):
    cells = plant((6, 7), (11, 8), n_cells=2500, n_dimensions=16)
    mf.tl.alternative_clusterings(cells)
    assert matches(cells, "a", "b") > 0.97


def test_a_response_that_two_donors_show_clearly_is_carried_to_the_others(plant):
    cells = plant((3, 2, 5), (10, 2.5, 0), n_cells=2000)
    clear = cells.obs["c"].isin(["3", "4"]).to_numpy()
    treated = cells.obs["b"].cat.codes.to_numpy()[:, None] - 0.5
    own = np.eye(5)[cells.obs["c"].cat.codes][:, 3:] * treated
    cells.obsm["X_scmcs"] = np.c_[cells.obsm["X_scmcs"], 5 * own + np.random.default_rng(0).normal(size=(2000, 2))]
    cells.uns["scmcs"] = {"params": {"batch_key": "c"}}
    mf.tl.alternative_clusterings(cells)
    assert matches(cells[clear], "a", "b") > 0.9
    assert matches(cells[~clear], "a", "b") > 0.45


def test_barcodes_that_are_no_cell_get_no_label(plant):
    cells = plant()
    empty = np.arange(cells.n_obs) % 5 == 0
    cells.obsm["X_scmcs"][empty] = 0
    mf.tl.alternative_clusterings(cells)
    np.testing.assert_array_equal(cells.obs["facet_2"].isna(), empty)
    assert not cells.obsm["X_facet_2"][empty].any()
    assert matches(cells[~empty], "a", "b") > 0.97


def test_from_counts_a_state_in_atac_alone_is_found_and_saved(tmp_path):
    mdata = mf.datasets.simulate(1000, n_genes=200, n_proteins=0, n_types=3, state_modalities=["atac"])
    mf.tl.scmcs(mdata, n_clusters=3)
    mf.tl.alternative_clusterings(mdata)
    mdata.write(tmp_path / "facets.h5mu")
    assert matches(md.read_h5mu(tmp_path / "facets.h5mu"), "cell_type", "state") > 0.85


def test_interferon_response_in_real_cells(shared_data):
    mdata = md.read_h5mu(shared_data / "kang_muscat.h5mu")
    mf.tl.scmcs(mdata, n_clusters=5)
    mf.tl.alternative_clusterings(mdata, n_clusters=[5, 2])
    assert ari(mdata.obs["condition"], mdata.obs["facet_2"]) > 0.85
    markers = mf.tl.explain_facets(mdata)["markers"].query("facet == 'facet_2'")
    assert {"ISG15", "ISG20", "IFI6"} <= set(markers.nlargest(10, "score")["feature"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"use_rep": "X_pca"}, KeyError, "X_pca.*'X_scmcs'"),
        ({"given": "type"}, KeyError, "'type'.*'a', 'b'"),
        ({"given": "empty"}, ValueError, "only missing values"),
        ({"given": "score"}, ValueError, "Bin a continuous column"),
        ({"given": "facet_1"}, ValueError, "another key_added"),
        ({"n_clusters": []}, ValueError, "one whole number"),
        ({"n_clusters": [4, 1]}, ValueError, "one whole number"),
        ({"n_clusters": [2.5]}, ValueError, "one whole number"),
        ({"n_clusters": [800]}, ValueError, "more clusters than 700 cells"),
        ({"n_clusters": [20, 20, 20]}, ValueError, "past the limit"),
        ({"use_rep": "X_flat"}, ValueError, "fewer distinct points"),
        ({"n_starts": 0}, ValueError, "n_starts=0"),
        ({"clustering_weight": -1}, ValueError, "not negative"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(plant, options, error, message):
    cells = plant()
    cells.obs = cells.obs.assign(
        empty=np.nan, score=np.linspace(0, 1, cells.n_obs), facet_1=cells.obs["a"], facet_1_confidence=1.0
    )
    cells.obsm["X_flat"] = np.ones((cells.n_obs, 3))
    before = cells.obs.copy()
    with pytest.raises(error, match=message):
        mf.tl.alternative_clusterings(cells, **options)
    pd.testing.assert_frame_equal(cells.obs, before)
    assert not cells.uns


def test_a_missing_embedding_names_the_call_to_run():
    with pytest.raises(KeyError, match=r"tl\.scmcs"):
        mf.tl.alternative_clusterings(mf.datasets.simulate(30))
