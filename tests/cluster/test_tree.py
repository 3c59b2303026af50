import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score as ari

from mufacet._cluster import clustering
from mufacet._cluster.clustering import Clustering
from mufacet._cluster.tree import KINDS, Tree


def blobs(sizes, seed=0, n_dimensions=12):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    points = 9 * np.eye(n_dimensions)[labels] + rng.normal(size=(len(labels), n_dimensions))
    return torch.tensor(points, dtype=torch.float32), labels


def clusters_of(points, n_clusters=None, seed=0):
    points = torch.as_tensor(points, dtype=torch.float32)
    return Clustering().fit(points, n_clusters, seed).assign(points)[1]


@pytest.mark.parametrize("n_clusters", [4, None])
def test_a_large_type_stays_whole_and_one_of_half_a_percent_is_kept(n_clusters):
    points, labels = blobs([1400, 400, 190, 10])
    found = clusters_of(points, n_clusters)
    assert (found == labels).mean() > 0.995
    assert (found[labels == 3] == 3).all()
    assert found.max() == 3


def test_one_cloud_is_one_cluster_whatever_its_shape():
    n_split = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        spread = [np.ones(20), np.r_[8, np.ones(19)], np.arange(1, 41) ** -0.3, np.ones(2)][seed % 4]
        n_split += clusters_of(rng.normal(size=(400, len(spread))) * spread, seed=seed).max() > 0
    assert n_split <= 1


def test_there_are_as_many_clusters_as_types_also_beyond_the_first_leaves():
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(120), 15)
    found = clusters_of(4 * rng.normal(size=(120, 20))[labels] + rng.normal(size=(1800, 20)))
    assert ari(labels, found) > 0.99


def test_a_gradient_is_one_cluster_and_its_cuts_are_marked():
    fits = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        along = rng.uniform(0, 15, 600)
        points = torch.tensor(np.column_stack([along, rng.normal(size=(600, 8))]), dtype=torch.float32)
        if (rule := Clustering().fit(points)).n_clusters == 1:
            fits.append((rule, points, along))
    assert len(fits) >= 4
    rule, points, along = fits[0]
    assert KINDS[rule.tree.kinds[rule.tree.splits()[0]]] == "gradient"
    first, second = (along[rule.tree.cut(2)[rule.assign(points)[0]] == side] for side in (0, 1))
    assert abs(first.mean() - second.mean()) > 6


@pytest.mark.parametrize(("n_cells", "n_clusters"), [(10, 10), (10, 1), (50, 20), (300, 100), (600, 41)])
def test_the_number_asked_for_is_given_largest_first(n_cells, n_clusters):
    sizes = np.bincount(clusters_of(blobs([n_cells // 2] * 2)[0], n_clusters))
    assert len(sizes) == n_clusters
    assert sizes.min() > 0
    assert (np.diff(sizes) <= 0).all()


@pytest.mark.parametrize("seed", range(5))
def test_cuts_of_any_tree_are_nested_and_take_off_outliers_last(seed):
    rng = np.random.default_rng(seed)
    parents, sizes = (rng.random(40) * np.arange(40)).astype(int), rng.choice([0, 1, 30], 40)
    tree = Tree(parents, sizes, rng.integers(0, 3, 40), np.ones(40), np.ones(40)).with_outliers()
    n_sound = 1 + np.sum(tree.kinds[tree.splits()] != KINDS.index("outliers"))
    for k in range(2, tree.n_leaves + 1):
        coarse, fine = tree.cut(k - 1), tree.cut(k)
        assert len(set(zip(coarse, fine))) == len(set(fine[sizes > 0])) == k
        assert k > n_sound or np.bincount(fine, sizes).min() >= 5


@pytest.mark.parametrize("n_clusters", [2, 3, 6])
def test_each_cell_is_placed_alone_and_doubted_between_clusters(n_clusters):
    points = blobs([200, 150, 100])[0]
    rule = Clustering().fit(points, n_clusters)
    leaves, found, _ = rule.assign(points)
    np.testing.assert_array_equal(rule.assign(points[5:90])[0], leaves[5:90])
    np.testing.assert_array_equal(rule.tree.cut(n_clusters)[leaves], found)
    ends = points[found == 0].mean(0), points[found == 1].mean(0)
    confidence = rule.assign(torch.lerp(*ends, torch.linspace(0, 1, 20_001)[:, None]))[2]
    assert confidence.min() < 0.6
    assert min(confidence[0], confidence[-1]) > (0.99 if n_clusters <= 3 else 0.5)


def test_scale_and_shift_change_nothing_and_a_sample_keeps_a_rare_type(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_CELLS", 1000)
    points, labels = blobs([12_000, 8_000, 10])
    np.testing.assert_array_equal(clusters_of(1e-3 * points + 5)[labels == 2], 2)


def test_identical_points_are_one_cluster_and_more_are_not_promised(caplog):
    rule = Clustering().fit(torch.ones(40, 5), 3)
    _, found, confidence = rule.assign(torch.ones(40, 5))
    assert not found.any()
    assert np.isfinite(confidence).all()
    assert "Only 1 clusters" in caplog.text
