"""Lowering the objective over one block of variables while the others stay fixed. No step here can raise it."""

import torch
from torch import Tensor

from mufacet._scmnmf.coverage import Index
from mufacet._scmnmf.objective import Penalties, Sums
from mufacet._scmnmf.target import Completed, Target
from mufacet._scmnmf.updates import TINY, descend_rows, descend_unit_rows, onto_simplex


class ScoreBlock:
    """The problem in W for fixed loadings. Setting it up takes the one sparse product that it needs."""

    def __init__(self, target: Target | Completed, loadings: Tensor, penalties: Penalties) -> None:
        self.cells, self.weight = target.coverage.cells, penalties.clusters
        identity = torch.eye(len(loadings)).to(loadings)
        self.grams = target.coverage.feature_products(loadings, loadings) + self.weight * identity
        self.linear = target.project(loadings).sub_(penalties.scores / 2)

    def update(self, scores: Tensor, membership: Tensor, profiles: Tensor, n_passes: int) -> Tensor:
        """Descend on W, each group of cells with the Gram matrix of the features that it measured."""
        linear = torch.addmm(self.linear, profiles.T, membership.T, alpha=self.weight)
        updated = torch.empty_like(linear)
        for cells, gram in zip(self.cells, self.grams, strict=True):
            updated[:, cells] = descend_rows(scores[:, cells], gram, linear[:, cells], n_passes)
        return updated


class MembershipBlock:
    """The problem in some rows of B for fixed profiles. ``stiffness`` bounds the curvature of ``tr(B' L B)``."""

    def __init__(self, profiles: Tensor, stiffness: Tensor | float, penalties: Penalties) -> None:
        self.profiles, self.penalties = profiles, penalties
        # Moves within the simplex do not feel what the profiles have in common.
        self.contrasts = profiles - profiles.mean(0)
        curvature = float(torch.linalg.eigvalsh((self.contrasts @ self.contrasts.T).cpu())[-1])
        self.bound = penalties.clusters * curvature + penalties.graph * stiffness + TINY

    def update(self, membership: Tensor, scores: Tensor, drift: Tensor) -> Tensor:
        """Take one projected gradient step; ``drift`` is these rows of ``L B``."""
        gap = torch.addmm(scores.T, membership, self.profiles, beta=-1)
        gradient = torch.addmm(drift, gap, self.contrasts.T, beta=self.penalties.graph, alpha=self.penalties.clusters)
        return onto_simplex(membership - gradient / self.bound)


def update_shared(
    sums: Sums, loadings: Tensor, profiles: Tensor, groups: list[Index], penalties: Penalties, n_passes: int
) -> tuple[Tensor, Tensor]:
    """Descend on H and F, the variables that all cells share."""
    linear = sums.data_scores - penalties.loadings * sums.n_measured / 2
    return (
        descend_unit_rows(loadings, sums.score_grams, linear, groups, n_passes),
        descend_rows(profiles, sums.membership_gram, sums.membership_scores, n_passes),
    )
