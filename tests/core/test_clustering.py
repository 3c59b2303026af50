import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from mufacet._cluster import cut as clustering
from mufacet._cluster.cut import cut
from mufacet._cluster.merging import modularity
from mufacet._linalg.neighbors import NeighborIndex, nearest_neighbors, neighbor_graph, neighbor_vote


def blobs(sizes, seed=0, n_dimensions=12):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    points = 9 * np.eye(n_dimensions)[labels] + rng.normal(size=(len(labels), n_dimensions))
    return torch.tensor(points, dtype=torch.float32), labels


@pytest.mark.parametrize("n_clusters", [4, None])
@pytest.mark.parametrize("seed", range(2))
def test_a_large_type_stays_whole_and_one_of_half_a_percent_is_kept(n_clusters, seed):
    points, labels = blobs([1400, 400, 190, 10], seed)
    result = cut(points, n_clusters, seed)
    assert (result.labels == labels).mean() > 0.995
    assert (result.labels[labels == 3] == 3).all()
    assert result.labels.max() == 3


def test_one_cloud_is_one_cluster_and_the_evidence_shows_why():
    result = cut(blobs([800])[0], None, 0)
    assert result.labels.max() == 0
    assert (result.evidence["n_unstable"] / result.evidence["n_clusters"])[3:].min() > 0.5


@pytest.mark.parametrize(("n_cells", "n_clusters"), [(10, 10), (10, 1), (50, 20), (300, 40), (300, 2)])
def test_the_number_asked_for_is_given_largest_first(n_cells, n_clusters):
    sizes = np.bincount(cut(blobs([n_cells])[0], n_clusters, 0).labels)
    assert len(sizes) == n_clusters
    assert sizes.min() > 0
    assert (np.diff(sizes) <= 0).all()


def test_the_rule_repeats_the_labels_and_doubts_cells_between_clusters():
    points, labels = blobs([200, 150, 100])
    result = cut(points, 3, 0)
    np.testing.assert_array_equal(result.rule.assign(points[5:90])[0], result.labels[5:90])
    line = torch.lerp(points[labels == 0].mean(0), points[labels == 1].mean(0), torch.linspace(0, 1, 20_001)[:, None])
    confidence = result.rule.assign(line)[1]
    assert confidence.min() < 0.6
    assert min(confidence[0], confidence[-1]) > 0.99


def test_scale_and_shift_change_nothing_and_a_sample_serves_many_cells(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_CELLS", 300)
    points, labels = blobs([900, 600, 300])
    assert adjusted_rand_score(labels, cut(1e-3 * points + 5, 3, 0).labels) > 0.99


def test_identical_points_are_one_cluster():
    result = cut(torch.ones(40, 5), None, 0)
    assert not result.labels.any()
    assert np.isfinite(result.confidence).all()


def test_modularity_of_two_cliques_with_a_bridge():
    assert modularity(np.array([[6.0, 1], [1, 6]]), np.array([0, 1])) == pytest.approx(12 / 14 - 0.5)


def test_exact_neighbors_match_scipy_far_from_the_origin():
    points = blobs([100, 100])[0] + 1000
    indices, distances = nearest_neighbors(points[:30], points[30:], 5)
    expected = cdist(points[:30], points[30:], "sqeuclidean")
    np.testing.assert_array_equal(indices, expected.argsort(1)[:, :5])
    np.testing.assert_allclose(distances, np.sort(expected, 1)[:, :5], rtol=1e-3)


def test_approximate_graph_finds_most_neighbors_and_never_the_cell_itself():
    points = blobs([2500, 2500, 1000])[0]
    points[1:30] = points[0]
    indices, _ = neighbor_graph(points, 10)
    exact = cdist(points[100::20], points).argsort(1)[:, 1:11]
    assert np.mean([np.isin(row, truth).mean() for row, truth in zip(indices[100::20], exact)]) > 0.9
    assert (indices != torch.arange(len(points))[:, None]).all()


def test_votes_sum_to_one_and_follow_the_neighbors():
    points, labels = blobs([60, 60])
    votes = neighbor_vote(points[::2], NeighborIndex(points[1::2]), torch.tensor(labels[1::2]))
    torch.testing.assert_close(votes.sum(1), torch.ones(60))
    np.testing.assert_array_equal(votes.argmax(1), labels[::2])
