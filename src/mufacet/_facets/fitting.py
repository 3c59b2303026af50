"""From an embedding to its facets: search on a few cells, fit on more, then place them all."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mufacet._facets.choice import MAX_COMBINATIONS, choose_counted, choose_freely
from mufacet._facets.crossing import DEPENDENCE, CrossingSearch, fit_jointly
from mufacet._facets.given import pool_given
from mufacet._facets.heads import BANK_CELLS, LOSS_NAMES, Heads, train_heads
from mufacet._facets.mixture import Mixture, fit_mixture, marginal, only
from mufacet._facets.report import evidence_table
from mufacet._facets.shapes import Shapes
from mufacet._facets.starts import principal_axes
from mufacet._linalg.kmeans import group_means, kmeans
from mufacet._runtime.devices import matmul_precision, row_blocks

_MAX_DIMENSIONS = 50
_FIT_CELLS = 20_000


@dataclass(frozen=True)
class FacetOptions:
    """The options of ``tl.alternative_clusterings`` that the mathematics needs."""

    n_clusters: list[int] | None
    n_starts: int
    n_search_cells: int
    n_steps: int
    redundancy_weight: float
    clustering_weight: float
    seed: int


@dataclass(frozen=True)
class Facet:
    """One clustering, with 0 its largest cluster; ``n_halvings`` of its clusters were made only to meet a number."""

    labels: np.ndarray
    confidence: np.ndarray
    subspace: np.ndarray
    n_halvings: int


@dataclass(frozen=True)
class Facets:
    """The facets in order, a row of ``evidence`` for each, and one of ``set_aside`` for each that is not returned."""

    facets: list[Facet]
    evidence: pd.DataFrame
    set_aside: pd.DataFrame
    history: pd.DataFrame


@dataclass(frozen=True)
class _Fit:
    mixture: Mixture
    axes: list[int]
    stratum_centers: Tensor
    heads: Heads
    shapes: list[Shapes]


@torch.no_grad()
@matmul_precision("highest")
def find_facets(points: Tensor, given: list[Tensor], depths: Tensor, settings: FacetOptions) -> Facets:
    """Find the facets of cells that are in random order; ``depths`` describes the first ``n_search_cells`` of them."""
    few, seed = settings.n_search_cells, settings.seed
    points = _standardized(points, few, seed)
    total_variance = float(points[:few].var(0).sum())
    strata = torch.zeros(len(points), dtype=torch.long, device=points.device)
    if given:
        n_groups = MAX_COMBINATIONS // math.prod(settings.n_clusters or [1])
        points, strata = pool_given(points, given, n_groups, few, seed)

    search = CrossingSearch(points[:few], [strata[:few]] if given else [], settings.n_starts, seed)
    if settings.n_clusters is None:
        choice = choose_freely(search, depths)
    else:
        choice = choose_counted(search, settings.n_clusters, depths)
    start, probabilities = fit_jointly(search.points, [*choice.offered, *choice.hidden], search.known, 10)
    evidence = evidence_table(search.points, start, probabilities, strata[:few], depths, seed)
    evidence["strength"] /= total_variance
    order = _order(evidence["strength"].tolist()[: len(choice.offered)], settings.n_clusters)
    set_aside = evidence.iloc[len(order) :].reset_index(drop=True)
    if not order:
        return Facets([], evidence.iloc[:0], set_aside, pd.DataFrame(columns=list(LOSS_NAMES), dtype=float))

    many = max(few, _FIT_CELLS)
    allowed = only(strata[:many], start.shape[-1])
    mixture, probabilities = fit_mixture(
        points[:many], start.posterior(points[:many], allowed)[0], n_iter=5, dependence=DEPENDENCE, allowed=allowed
    )
    memberships = [marginal(probabilities, axis)[0].T for axis in order]
    # The heads see no trace of the given labels.
    centers = group_means(points[:many], strata[:many], start.shape[-1])[0]
    inputs = points[:many] - centers[strata[:many]]
    heads = Heads(inputs[:few], [membership[:few] for membership in memberships])
    weights = (settings.redundancy_weight, settings.clustering_weight)
    history = train_heads(heads, inputs, settings.n_steps, weights, seed)
    shapes = [Shapes.fit(*pair) for pair in zip(heads(inputs), memberships, strict=True)]
    placed = _place_all(points, strata, _Fit(mixture, order, centers, heads, shapes))
    facets = [
        _numbered(labels, confidence, subspace, k)
        for (labels, confidence, subspace), k in zip(placed, settings.n_clusters or [1] * len(order), strict=True)
    ]
    evidence = evidence.iloc[order].reset_index(drop=True)
    evidence["n_clusters"] = [int(facet.labels.max()) + 1 for facet in facets]
    return Facets(facets, evidence, set_aside, pd.DataFrame(history.numpy(force=True), columns=list(LOSS_NAMES)))


def _standardized(points: Tensor, n_sample: int, seed: int) -> Tensor:
    """Centre, keep the leading principal axes, and scale so that the variance within fine clusters is about 1."""
    points = points - points[:n_sample].mean(0)
    points /= points[:n_sample].abs().max()
    sample = points[:n_sample]
    axes = principal_axes(sample)[1][:, :_MAX_DIMENSIONS]
    centers, labels = kmeans(sample @ axes, max(1, min(20, len(sample) // 10)), seed=seed)
    within = (sample @ axes - centers[labels]).square().mean()
    # Where clusters are single points, the floor keeps the covariance within reach of float32.
    return points @ (axes / torch.maximum(within, 5e-3 * (sample @ axes).square().mean()).sqrt())


def _order(strengths: list[float], n_clusters: list[int] | None) -> list[int]:
    """Order the facets by strength or, where numbers were given, as those are, the stronger of equals first."""
    by_strength = sorted(range(len(strengths)), key=lambda axis: -strengths[axis])
    if n_clusters is None:
        return by_strength
    asked = sorted(n_clusters)
    queues = {k: [axis for axis in by_strength if asked[axis] == k] for k in asked}
    return [queues[k].pop(0) for k in n_clusters]


def _place_all(points: Tensor, strata: Tensor, fit: _Fit) -> list[list[np.ndarray]]:
    """Give each facet's labels, confidence and subspace for every cell, a block at a time."""
    blocks: list[list[tuple[Tensor, Tensor, Tensor]]] = [[] for _ in fit.axes]
    for rows in row_blocks(len(points), 4 * max(BANK_CELLS, math.prod(fit.mixture.shape))):
        on_grid, _ = fit.mixture.posterior(points[rows], only(strata[rows], fit.mixture.shape[-1]))
        subspaces = fit.heads(points[rows] - fit.stratum_centers[strata[rows]])
        for kept, axis, shapes, subspace in zip(blocks, fit.axes, fit.shapes, subspaces, strict=True):
            best = shapes.probabilities(subspace, marginal(on_grid, axis)[0].T).max(1)
            kept.append((best.indices, best.values, subspace))
    return [[torch.cat(parts).numpy(force=True) for parts in zip(*kept, strict=True)] for kept in blocks]


def _numbered(labels: np.ndarray, confidence: np.ndarray, subspace: np.ndarray, n_clusters: int) -> Facet:
    """Put the clusters in order of size, after halving the largest until there are as many as were asked for."""
    n_halvings = max(0, n_clusters - int(np.count_nonzero(np.bincount(labels))))
    for _ in range(n_halvings):
        rows = np.flatnonzero(labels == np.bincount(labels).argmax())
        rows = rows[np.argsort(subspace[rows, subspace[rows].var(0).argmax()], kind="stable")]
        labels[rows[: len(rows) // 2]] = labels.max() + 1
        confidence[rows] /= 2
    rank = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
    return Facet(rank[labels], confidence, subspace, n_halvings)
