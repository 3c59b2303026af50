"""Block coordinate descent on the whole objective, with momentum on H wherever it helps."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._scmnmf.blocks import MembershipBlock, ScoreBlock, update_shared
from mufacet._scmnmf.graph import Graph
from mufacet._scmnmf.objective import Factors, Penalties, Sums, objective_terms
from mufacet._scmnmf.target import Target

# The Gram matrices are cached, so extra passes over a block cost far less than the sparse product that sets it up.
N_SCORE_PASSES = 3
N_LOADING_PASSES = 2
N_MEMBERSHIP_STEPS = 2
FIRST_MOMENTUM = 0.7
# The stopping rule averages over up to this many sweeps, because momentum makes single ones uneven.
WINDOW = 5

Step = tuple[Factors, dict[str, float]]


def sweep(target: Target, factors: Factors, penalties: Penalties, graph: Graph | None = None) -> Step:
    """Update W, then B, then H and F, with two sparse products, and evaluate the objective there."""
    membership, profiles, groups = factors.membership, factors.profiles, target.coverage.features
    scores = ScoreBlock(target, factors.loadings, penalties).update(
        factors.scores, membership, profiles, N_SCORE_PASSES
    )
    roughness = 0.0
    if graph is not None:
        block = MembershipBlock(profiles, graph.stiffness, penalties)
        membership, free_scores = membership.clone(), scores[:, graph.free]
        for _ in range(N_MEMBERSHIP_STEPS):
            membership[graph.free] = block.update(membership[graph.free], free_scores, graph.free_rows @ membership)
        roughness = graph.roughness(membership)
    sums = Sums.of(target, scores, membership, roughness)
    loadings, profiles = update_shared(sums, factors.loadings, profiles, groups, penalties, N_LOADING_PASSES)
    return Factors(scores, loadings, membership, profiles), objective_terms(sums, loadings, profiles, groups, penalties)


def descend(
    target: Target, factors: Factors, penalties: Penalties, graph: Graph | None = None, *, tol: float
) -> Iterator[Step]:
    """Yield ever better factors, until the objective falls by less than ``tol`` of itself a sweep.

    A sweep starts from loadings carried on in the direction of their last move.
    One that ends no lower is thrown away and repeated without momentum, so the objective never rises.
    """
    previous, momentum = factors.loadings, FIRST_MOMENTUM
    values = [float("inf")]
    while not _has_settled(values, tol):
        plain = previous is factors.loadings
        ahead = previous if plain else normalize(torch.lerp(previous, factors.loadings, 1 + momentum).clamp_(min=0))
        candidate, terms = sweep(target, replace(factors, loadings=ahead), penalties, graph)
        previous = factors.loadings
        if terms["objective"] < values[-1]:
            factors, momentum = candidate, min(1.05 * momentum, 1)
            values.append(terms["objective"])
            yield factors, terms
        elif plain:
            # Only rounding can undo a plain sweep, so nothing more is to be had.
            return
        else:
            momentum /= 1.5


def _has_settled(values: list[float], tol: float) -> bool:
    """Judge by the later half of the sweeps, so that a start that is as good as the end costs few."""
    window = min(WINDOW, (len(values) - 1) // 2)
    return window > 0 and values[-1 - window] - values[-1] <= window * tol * values[-1]


def factorize(
    target: Target, start: tuple[Tensor, Tensor], penalties: Penalties, *, tol: float, max_iter: int
) -> Factors:
    """Factorise the target alone, with no clusters, from some scores and loadings."""
    factors = Factors.unclustered(*start)
    for factors, _ in islice(descend(target, factors, penalties, tol=tol), max_iter):  # noqa: B007, B020
        pass
    return factors
