from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn import metrics as sk

import mufacet as mf


@pytest.fixture(params=range(4))
def case(request):
    rng = np.random.default_rng(request.param)
    labels = rng.integers(3 + request.param % 2 * 2, size=90)
    clusters = np.where(rng.random(90) < 0.6, labels % 4, rng.integers(4, size=90))
    return rng.normal(size=(90, 3)) + 2 * clusters[:, None], labels, clusters


def test_accuracy_is_the_best_of_all_matchings(case):
    _, labels, clusters = case
    best = max(np.mean(np.array(match)[clusters] == labels) for match in permutations(range(5)))
    assert mf.metrics.accuracy(labels, clusters) == pytest.approx(best)


def test_accuracy_of_very_many_clusters_needs_no_dense_table():
    labels = np.arange(30_000)
    assert mf.metrics.accuracy(labels, labels // 2) == 0.5


def test_jaccard_counts_pairs(case):
    _, labels, clusters = case
    together = [{(i, j) for i, j in combinations(range(90), 2) if x[i] == x[j]} for x in (labels, clusters)]
    assert mf.metrics.jaccard(labels, clusters) == len(together[0] & together[1]) / len(together[0] | together[1])


@pytest.mark.parametrize(
    ("name", "reference"),
    [("ari", sk.adjusted_rand_score), ("nmi", sk.normalized_mutual_info_score), ("ami", sk.adjusted_mutual_info_score)],
)
def test_series_are_paired_by_cell_and_missing_labels_left_out(case, name, reference):
    _, labels, clusters = case
    names = pd.Series(labels).astype(str).astype("category").mask(np.arange(90) < 10)
    score = getattr(mf.metrics, name)(names, pd.Series(clusters).iloc[::-1])
    assert score == pytest.approx(reference(labels[10:], clusters[10:]))


def labellings():
    rng = np.random.default_rng(0)
    cells = np.arange(60)
    yield from [([0], [0]), ([0, 0], [0, 1]), (cells * 0, cells * 0), (cells * 0, cells % 3), (cells, cells)]
    yield from [(cells, cells // 2), (cells % 2, cells // 30), (cells == 0, cells == 1), (cells % 5, 9 - cells % 5)]
    for n_cells, n_labels, n_clusters in [(7, 3, 2), (300, 40, 90), (5000, 3, 12), (200_000, 2, 5)]:
        for evenness in (0.2, 20):
            labels, noise = (rng.choice(k, n_cells, p=rng.dirichlet([evenness] * k)) for k in (n_labels, n_clusters))
            yield labels, np.where(rng.random(n_cells) < 0.3, labels, noise)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("labels", "clusters"), list(labellings()))
def test_label_scores_are_those_of_scikit_learn(labels, clusters):
    references = {"ari": sk.adjusted_rand_score, "nmi": sk.normalized_mutual_info_score}
    for name, reference in (references | {"ami": sk.adjusted_mutual_info_score}).items():
        expected = pytest.approx(reference(labels, clusters), abs=1e-10)
        assert getattr(mf.metrics, name)(labels, clusters) == expected
        assert getattr(mf.metrics, name)(pd.Categorical(clusters), labels) == expected


@pytest.mark.parametrize("n_clusters", [2, 7, 250])
def test_silhouette_is_that_of_scikit_learn_with_lone_and_repeated_points(n_clusters, monkeypatch):
    monkeypatch.setattr("mufacet.metrics._distances._BLOCK_ENTRIES", 500)
    rng = np.random.default_rng(n_clusters)
    clusters = rng.integers(n_clusters, size=400)
    points = rng.normal(size=(400, 5)) + clusters[:, None] % 3
    points[:20] = points[20:40]
    assert mf.metrics.silhouette(points, clusters) == pytest.approx(sk.silhouette_score(points, clusters), abs=1e-7)


def test_points_that_coincide():
    assert mf.metrics.silhouette(np.ones((4, 2)), [0, 0, 1, 1]) == mf.metrics.dunn(np.ones((4, 2)), [0, 0, 1, 1]) == 0
    assert mf.metrics.dunn([[0], [0], [2], [2]], [0, 0, 1, 1]) == np.inf


def test_dunn_and_silhouette_follow_their_definitions(case, monkeypatch):
    monkeypatch.setattr("mufacet.metrics._distances._BLOCK_ENTRIES", 500)
    points, _, clusters = case
    distances, same = cdist(points, points), clusters[:, None] == clusters
    assert mf.metrics.dunn(points, clusters) == pytest.approx(distances[~same].min() / distances[same].max())
    own = (distances * same).sum(1) / (same.sum(1) - 1)
    other = np.min([np.where(clusters == c, np.inf, distances[:, clusters == c].mean(1)) for c in set(clusters)], 0)
    assert mf.metrics.silhouette(points, clusters) == pytest.approx(np.mean((other - own) / np.maximum(own, other)))


def test_batch_mixing_follows_its_definition(case):
    points, batches, types = case
    nearest = np.argsort(cdist(points, points), axis=1)[:, 1:8]
    expected = np.mean([np.mean(batches[types == t] != b) for b, t in zip(batches, types, strict=True)])
    reference = np.mean(batches[nearest] != batches[:, None]) / expected
    assert mf.metrics.batch_mixing(points, batches, types, n_neighbors=7) == pytest.approx(reference)


def test_samples_estimate_the_whole():
    rng = np.random.default_rng(0)
    types, batches = rng.integers(3, size=(2, 3000))
    points = rng.normal(size=(3000, 4)) + 4 * types[:, None]
    assert mf.metrics.batch_mixing(points, batches, types, max_cells=500) == pytest.approx(1, abs=0.03)
    whole = mf.metrics.silhouette(points, types)
    assert mf.metrics.silhouette(points, types, max_cells=500) == pytest.approx(whole, abs=0.03)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("ari", ([0, 1], [0, 1, 1]), "lengths"),
        ("ari", ([None, "a"], ["a", np.nan]), "No cell has a label"),
        ("ari", (pd.Series([0, 1], ["a", "b"]), pd.Series([0, 1], ["a", "c"])), "different cells"),
        ("dunn", (np.eye(3), [0, 0, 0]), "at least 2 clusters"),
        ("silhouette", (np.full((3, 2), np.nan), [0, 0, 1]), "NaN"),
        ("batch_mixing", (np.eye(40), [0, 1] * 20, [0, 1] * 20), "more than one batch"),
    ],
)
def test_undefined_scores_are_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(mf.metrics, name)(*arguments)
