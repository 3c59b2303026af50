"""A deterministic start for the factors, found in a low-rank sketch of the data."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._linalg.svd import randomized_svd
from mufacet._scmnmf.target import Completed
from mufacet._scmnmf.updates import TINY, descend_rows

OVERSAMPLING = 7
N_POWER_STEPS = 4
N_ROTATION_STEPS = 15
N_SKETCH_SWEEPS = 30
N_SKETCH_FEATURES = 2_048
SKETCH_MOMENTUM = 0.8

# A truncated SVD, whose product ``basis.T @ weights`` approximates the data: rank by cells, and rank by features.
Sketch = tuple[Tensor, Tensor]


def start_factors(sketched: Sketch, n_factors: int, restart: int | None = None) -> tuple[Tensor, Tensor]:
    """Give non-negative scores and unit loadings near a good optimum.

    With ``restart``, a seed, the search for sparse directions begins at a random rotation, and so may reach another
    optimum. Unlike a random start of the factors themselves, it still finds the programmes of rare types.
    """
    basis, weights = (part[: n_factors + OVERSAMPLING] for part in sketched)
    directions = normalize(weights[:n_factors])
    if restart is not None:
        mixing = torch.randn(n_factors, n_factors, generator=torch.Generator().manual_seed(restart))
        directions = torch.linalg.qr(mixing).Q.to(weights) @ directions
    loadings = sparsest_rotation(directions).clamp(min=0)
    scores, loadings = _factorize_sketch(basis, weights, normalize(loadings))
    loadings += TINY
    lengths = loadings.norm(dim=1, keepdim=True)
    return scores * lengths, loadings / lengths


def sketch(data: Completed, n_factors: int) -> Sketch:
    """Approximate the data well enough to start up to ``n_factors`` factors."""
    target = data.target
    rank = min(n_factors + OVERSAMPLING, target.n_cells, target.n_features)
    start = torch.randn(rank, target.n_cells, generator=torch.Generator().manual_seed(0)).to(target.ones).T
    left, right = randomized_svd(lambda x: data.project(x.T).T, lambda x: data.collect(x.T).T, start, N_POWER_STEPS)
    return left.T.contiguous(), right.T.contiguous()


def sparsest_rotation(directions: Tensor) -> Tensor:
    """Rotate orthonormal rows to the greatest skewness, so that each is large in few entries and small elsewhere."""
    rotated = directions * directions.pow(3).sum(1, keepdim=True).sign()
    for _ in range(N_ROTATION_STEPS):
        left, _, right = torch.linalg.svd((rotated.clamp(min=0).square_() @ directions.T).cpu())
        rotated = (left @ right).to(directions) @ directions
    return rotated


def _factorize_sketch(basis: Tensor, weights: Tensor, loadings: Tensor) -> tuple[Tensor, Tensor]:
    """Do the early sweeps on the sketch's strongest features, where they cost a fifth as much."""
    strongest = weights.square().sum(0).topk(min(N_SKETCH_FEATURES, weights.shape[1])).indices
    narrow = weights[:, strongest]
    current = previous = loadings[:, strongest]
    scores = basis.new_zeros(len(loadings), basis.shape[1])
    for _ in range(N_SKETCH_SWEEPS):
        ahead = torch.lerp(previous, current, 1 + SKETCH_MOMENTUM).clamp_(min=0)
        scores = descend_rows(scores, ahead @ ahead.T, (ahead @ narrow.T) @ basis, 2)
        previous, current = current, descend_rows(ahead, scores @ scores.T, (scores @ basis.T) @ narrow, 2)
    loadings = torch.zeros_like(loadings).index_copy_(1, strongest, current)
    return scores, descend_rows(loadings, scores @ scores.T, (scores @ basis.T) @ weights, 2)
