"""Two-dimensional views of an embedding.

UMAP is run here on whole arrays, because umap-learn compiles for longer than a plot should take.
"""

from functools import lru_cache

import numpy as np
import torch
from scipy.sparse import coo_matrix

from mufacet._linalg.neighbors import NeighborIndex, neighbor_graph

MAX_CELLS = 15_000
_N_NEIGHBORS = 14
_N_GUIDES = 7
_N_EPOCHS = 200
_N_NEGATIVES = 5
# The curve 1 / (1 + a d^2b) that scanpy's default min_dist of 0.5 gives.
_A, _B = 0.583, 1.334


def layout(points: np.ndarray, seed: int = 0) -> np.ndarray:
    """Place points in the plane: by UMAP (McInnes et al. 2018), or as they are if they have at most two dimensions."""
    points = np.ascontiguousarray(points, np.float32)
    return _layout(points.tobytes(), points.shape[1], seed).copy()


# A notebook draws one embedding again and again, by gene after gene. The key is the content, so it cannot go stale.
@lru_cache(maxsize=4)
def _layout(content: bytes, n_dimensions: int, seed: int) -> np.ndarray:
    points, rng = np.frombuffer(content, np.float32).reshape(-1, n_dimensions), np.random.default_rng(seed)
    if n_dimensions == 1:
        return np.column_stack([points, rng.normal(size=len(points))])
    if n_dimensions == 2 or len(points) < 3:
        return points[:, :2]
    centered = points - points.mean(axis=0)
    start = centered @ np.linalg.eigh(centered.T @ centered)[1][:, :-3:-1]
    start = 10 * start / max(np.abs(start).max(), 1e-12) + rng.normal(scale=1e-3, size=start.shape)
    # As complex numbers, both coordinates move in one operation.
    position = (start[:, 0] + 1j * start[:, 1]).astype(np.complex64)
    _optimize(position, _fuzzy_graph(points, seed), rng)
    return np.column_stack([position.real, position.imag])


def extend(anchors: np.ndarray, places: np.ndarray, points: np.ndarray, seed: int = 0) -> np.ndarray:
    """Place more points among the anchors that are nearest to them, given the anchors' places in the plane."""
    if not len(points):
        return places[:0]
    rng = np.random.default_rng(seed)
    near = places[NeighborIndex(torch.tensor(anchors), seed).neighbors(torch.tensor(points), _N_GUIDES)[0].numpy()]
    # The mean of anchors on two islands would lie in the sea, so only the half round their medoid count.
    between = np.linalg.norm(near[:, None] - near[:, :, None], axis=3)
    distances = between[np.arange(len(near)), between.sum(axis=2).argmin(axis=1)]
    weights = rng.exponential(size=distances.shape) * (distances <= np.median(distances, axis=1, keepdims=True))
    return np.einsum("ck,ckd->cd", weights / weights.sum(axis=1, keepdims=True), near)


def _fuzzy_graph(points: np.ndarray, seed: int) -> coo_matrix:
    """Weight each cell's neighbours to sum to log2 of their number, then take the fuzzy union of both directions."""
    k = min(_N_NEIGHBORS, len(points) - 1)
    neighbors, squared = (x.numpy() for x in neighbor_graph(torch.tensor(points), k, seed))
    excess = np.sqrt(squared) - np.sqrt(squared.min(axis=1, keepdims=True))
    excess /= np.maximum(excess.mean(axis=1, keepdims=True), 1e-12)
    log_rate = np.zeros((len(points), 1))
    for step in 4 * 0.5 ** np.arange(12):
        weights = np.exp(-excess * np.exp(log_rate))
        log_rate += step * np.sign(weights.sum(axis=1, keepdims=True) - np.log2(k + 1))
    rows = np.repeat(np.arange(len(points)), k)
    graph = coo_matrix((weights.ravel(), (rows, neighbors.ravel())), shape=(len(points),) * 2).tocsr()
    return (graph + graph.T - graph.multiply(graph.T)).tocoo()


def _optimize(position: np.ndarray, graph: coo_matrix, rng: np.random.Generator) -> None:
    n_points = len(position)
    for epoch in range(_N_EPOCHS):
        drawn = rng.random(graph.nnz, dtype=np.float32) < graph.data
        head, tail = graph.row[drawn], graph.col[drawn]
        own = position[head]
        gap = own - position[tail]
        squared = gap.real**2 + gap.imag**2
        power = squared ** (_B - 1)
        # Twice, since the graph is symmetric and only heads move.
        move = -4 * _A * _B * power / (1 + _A * power * squared) * gap
        strangers = position[rng.integers(n_points, size=len(head) + _N_NEGATIVES)]
        for shift in range(_N_NEGATIVES):
            gap = own - strangers[shift : shift + len(head)]
            squared = gap.real**2 + gap.imag**2
            # The offset caps a push at about 4, as umap-learn's clipping does.
            move += 2 * _B / ((0.1 + squared) * (1 + _A * squared**_B)) * gap
        total = np.bincount(head, move.real, n_points) + 1j * np.bincount(head, move.imag, n_points)
        position += 0.5 * (1 - epoch / _N_EPOCHS) * total
