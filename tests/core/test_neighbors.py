import numpy as np
import torch
from scipy.spatial.distance import cdist

from mufacet._linalg.neighbors import NeighborIndex, nearest_neighbors, neighbor_graph, neighbor_vote


def blobs(sizes, seed=0, n_dimensions=12):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    points = 9 * np.eye(n_dimensions)[labels] + rng.normal(size=(len(labels), n_dimensions))
    return torch.tensor(points, dtype=torch.float32), labels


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
