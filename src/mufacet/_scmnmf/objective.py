"""The variables, the weights and the terms of the objective.

    |X - W H|^2 + sum_f lambda_f |H_f|_1 + mu |W|_1 + beta |W - B F|^2 + alpha tr(B' L B)

All are non-negative, the rows of H have unit length, and the rows of B sum to one.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mufacet._scmnmf.coverage import Index
from mufacet._scmnmf.target import Target, inner


@dataclass(frozen=True)
class Factors:
    """W transposed (``scores``), H (``loadings``), B (``membership``) and F (``profiles``)."""

    scores: Tensor
    loadings: Tensor
    membership: Tensor
    profiles: Tensor

    @classmethod
    def unclustered(cls, scores: Tensor, loadings: Tensor) -> Self:
        """Wrap a plain factorisation, as one cluster whose profile is the mean cell."""
        return cls(scores, loadings, scores.new_ones(scores.shape[1], 1), scores.mean(1)[None])


@dataclass(frozen=True)
class Penalties:
    """The weights lambda, mu, beta and alpha, which stay fixed while solving.

    ``loadings`` (one number, or one a feature) counts once for each cell that measured the feature, so that every
    term grows in proportion to the number of cells.
    """

    loadings: Tensor | float = 0.0
    scores: float = 0.0
    clusters: float = 0.0
    graph: float = 0.0


@dataclass(frozen=True)
class Sums:
    """All that H, F and the objective need to know of some cells. Sums over disjoint sets of cells add up."""

    data_scores: Tensor
    score_grams: Tensor
    membership_scores: Tensor
    membership_gram: Tensor
    n_measured: Tensor
    score_squares: Tensor
    score_total: Tensor
    data_squares: Tensor
    roughness: Tensor

    @classmethod
    def of(cls, target: Target, scores: Tensor, membership: Tensor, roughness: float) -> Self:
        """Summarise the cells of a target, whose part of ``tr(B' L B)`` is ``roughness``."""
        return cls(
            data_scores=target.collect(scores),
            score_grams=target.coverage.cell_products(scores, scores),
            membership_scores=(scores @ membership).T,
            membership_gram=membership.T @ membership,
            n_measured=target.n_measured,
            score_squares=scores.square().sum(1),
            score_total=scores.sum(1),
            data_squares=target.squares.sum(),
            roughness=torch.tensor(roughness, dtype=torch.float64),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})


def objective_terms(
    sums: Sums, loadings: Tensor, profiles: Tensor, groups: list[Index], penalties: Penalties
) -> dict[str, float]:
    """Evaluate each weighted term, and their total as ``objective``, without touching the data."""
    fitted = sum(
        inner(gram, loadings[:, features] @ loadings[:, features].T)
        for gram, features in zip(sums.score_grams, groups, strict=True)
    )
    gap = float(sums.score_squares.sum()) + inner(
        profiles, sums.membership_gram @ profiles - 2 * sums.membership_scores
    )
    terms = {
        "reconstruction": max(float(sums.data_squares) - 2 * inner(sums.data_scores, loadings) + fitted, 0.0),
        "loading_sparsity": float(loadings.sum(0) @ (penalties.loadings * sums.n_measured)),
        "score_sparsity": penalties.scores * float(sums.score_total.sum()),
        "clusters": penalties.clusters * max(gap, 0.0),
        "graph": penalties.graph * float(sums.roughness),
    }
    return {"objective": sum(terms.values()), **terms}
