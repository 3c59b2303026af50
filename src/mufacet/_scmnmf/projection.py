"""Scores and memberships of cells under fixed loadings and profiles."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from mufacet._linalg.neighbors import NeighborIndex
from mufacet._scmnmf.blocks import MembershipBlock, ScoreBlock
from mufacet._scmnmf.objective import Factors, Penalties
from mufacet._scmnmf.target import Completed, Target

# A fixed count, not a stopping rule, so that a cell's result does not depend on the cells that come with it.
N_ROUNDS = 15
N_PASSES = 3
# Unit vectors closer than this differ by rounding alone.
SAME_CELL = 1e-4


@dataclass(frozen=True)
class Prior:
    """What the graph says of some cells: their neighbours' mean membership, which is final for the ``known``."""

    membership: Tensor
    known: Tensor

    @classmethod
    def from_reference(cls, points: Tensor, search: NeighborIndex, membership: Tensor, n_neighbors: int) -> Self:
        """Join cells to their nearest reference cells. A cell that is itself in the reference keeps its membership."""
        neighbors, _ = search.neighbors(points, n_neighbors)
        nearest = neighbors[:, 0]
        known = (points - search.reference[nearest]).norm(dim=1) < SAME_CELL
        return cls(torch.where(known[:, None], membership[nearest], embedding_bag(neighbors, membership)), known)

    @classmethod
    def certain(cls, membership: Tensor) -> Self:
        """Hold every cell at a given membership."""
        return cls(membership, membership.new_ones(len(membership), dtype=torch.bool))


def project(
    target: Target | Completed, loadings: Tensor, profiles: Tensor, prior: Prior, penalties: Penalties
) -> Factors:
    """Minimise over W and B, with ``|B - prior|^2`` as the graph term. The problem is convex, and each cell's own."""
    score_block, membership_block = ScoreBlock(target, loadings, penalties), MembershipBlock(profiles, 1, penalties)
    free = (~prior.known).nonzero().ravel()
    membership, expected = prior.membership.clone(), prior.membership[free]
    scores, moving = profiles.T @ membership.T, expected
    for _ in range(N_ROUNDS):
        scores = score_block.update(scores, membership, profiles, N_PASSES)
        membership[free] = moving = membership_block.update(moving, scores[:, free], moving - expected)
    return Factors(score_block.update(scores, membership, profiles, N_PASSES), loadings, membership, profiles)
