"""From an embedding to its facets: search on a few cells, fit on more, then place them all."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._cluster.mixture import fit_discriminant
from mufacet._facets.heads import BANK_CELLS, LOSS_NAMES, Heads, train_heads
from mufacet._facets.mixture import Mixture
from mufacet._facets.report import evidence_table
from mufacet._facets.sample import N_ITER, Sample, combined, level_means, n_levels
from mufacet._facets.search import Search
from mufacet._linalg.kmeans import kmeans
from mufacet._runtime.devices import computing, row_blocks

MAX_DIMENSIONS = 50
MAX_STRATA = 32
FIT_CELLS = 20_000


@dataclass(frozen=True)
class FacetOptions:
    """The options of ``tl.alternative_clusterings`` that the mathematics needs."""

    n_clusters: list[int] | None
    n_starts: int
    n_steps: int
    weights: tuple[float, float]
    device: torch.device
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


@torch.no_grad()
@computing()
def find_facets(points: Tensor, given: list[Tensor], batches: Tensor, depths: Tensor, options: FacetOptions) -> Facets:
    """Find the facets of cells that are in random order, on the host; only the heads run on the device.

    ``given`` holds codes, -1 where there is none. The search sees the first cells, those that ``depths`` describes.
    """
    few, many = slice(len(depths)), slice(max(len(depths), FIT_CELLS))
    points = _standardized(points, len(depths), options.seed)
    given = [_completed(points, labels) for labels in given]
    known = [combined(labels[few]) for labels in given]
    codes = combined(0 * batches[few], *known)
    cells = Sample(points[few].clone(), codes, batches[few], depths.log1p(), codes)
    choice = Search(cells, known, options.n_starts, options.seed).choose(options.n_clusters)
    modeled, n_facets = [*choice.offered, *choice.unasked, *choice.by_depth], len(choice.offered)

    # The mixture and the heads see no trace of the given labels.
    for labels in given * N_ITER:
        points -= level_means(points, labels)
    strata, sample = _largest(combined(batches, *given)), points[few]
    start = Mixture.from_labels(sample, strata[few], modeled or [0 * codes], n_levels(strata))
    mixture = start.refit(sample, strata[few])
    halves = (mixture.refit(sample[half::2], strata[few][half::2], N_ITER) for half in (0, 1))
    settled, *refits = (fit.labels(sample, strata[few])[: len(modeled)] for fit in (mixture, *halves))
    evidence = evidence_table(cells, settled, refits)
    reasons = ["not asked for"] * len(choice.unasked) + ["depth"] * len(choice.by_depth)
    set_aside = evidence.iloc[n_facets:].reset_index(drop=True).assign(reason=pd.Series(reasons, dtype=object))
    order = _order(evidence["strength"].tolist()[:n_facets], options.n_clusters)
    evidence = evidence.iloc[order].reset_index(drop=True)
    if not order:
        return Facets([], evidence, set_aside, pd.DataFrame(columns=list(LOSS_NAMES), dtype=float))

    mixture = mixture.refit(points[many], strata[many], 1)
    memberships, inputs = mixture.memberships(sample, strata[few]), points[many].to(options.device)
    heads = Heads(inputs[few], [memberships[axis].to(inputs) for axis in order])
    losses = train_heads(heads, inputs, options.n_steps, options.weights, options.seed)

    blocks: list[list[tuple[Tensor, ...]]] = [[] for _ in order]
    for rows in row_blocks(len(points), 4 * max(BANK_CELLS, math.prod(mixture.shape))):
        memberships = mixture.memberships(points[rows], strata[rows])
        subspaces = heads(points[rows].to(options.device))
        for kept, axis, subspace, assignment in zip(blocks, order, subspaces, heads.assign(subspaces), strict=True):
            # Equation 22 knows neither the clusters' sizes nor the other facets, so the mixture is its prior.
            kept.append((*normalize(memberships[axis] * assignment.cpu(), 1).max(1), subspace.cpu()))
    facets = [
        _numbered(k, *(torch.cat(parts).numpy() for parts in zip(*kept, strict=True)))
        for kept, k in zip(blocks, options.n_clusters or [1] * n_facets, strict=True)
    ]
    evidence["n_clusters"] = [int(facet.labels.max()) + 1 for facet in facets]
    return Facets(facets, evidence, set_aside, pd.DataFrame(losses.numpy(force=True), columns=list(LOSS_NAMES)))


def _standardized(points: Tensor, n_sample: int, seed: int) -> Tensor:
    """Centre, keep the leading principal axes, and scale so that the variance within fine clusters is about 1."""
    points = points - points[:n_sample].mean(0)
    points /= points[:n_sample].abs().max()
    axes = torch.linalg.svd(points[:n_sample], full_matrices=False).Vh[:MAX_DIMENSIONS].T
    sample = points[:n_sample] @ axes
    centers, labels = kmeans(sample, max(1, min(20, len(sample) // 10)), seed=seed, n_iter=N_ITER)
    # Where clusters are single points, the floor keeps the covariance within reach of float32.
    within = torch.maximum((sample - centers[labels]).square().mean(), 5e-3 * sample.square().mean())
    return points @ (axes / within.sqrt())


def _completed(points: Tensor, labels: Tensor) -> Tensor:
    """Give each unlabelled cell its likeliest level."""
    known = labels >= 0
    if known.all():
        return labels
    weights, biases = fit_discriminant(points[known], labels[known], n_levels(labels))
    return torch.where(known, labels, torch.addmm(biases, points, weights).argmax(1))


def _largest(strata: Tensor) -> Tensor:
    """Pool all but the largest strata, so that the cost does not grow with their number."""
    return strata.bincount().argsort(descending=True, stable=True).argsort().clamp_max(MAX_STRATA - 1)[strata]


def _order(strengths: list[float], n_clusters: list[int] | None) -> list[int]:
    """Order the facets by strength or, where numbers were given, as those are, the stronger of equals first."""
    by_strength = sorted(range(len(strengths)), key=lambda axis: -strengths[axis])
    if n_clusters is None:
        return by_strength
    asked = sorted(n_clusters)
    queues = {k: [axis for axis in by_strength if asked[axis] == k] for k in asked}
    return [queues[k].pop(0) for k in n_clusters]


def _numbered(n_clusters: int, confidence: np.ndarray, labels: np.ndarray, subspace: np.ndarray) -> Facet:
    """Put the clusters in order of size, after halving the largest until there are as many as were asked for."""
    n_halvings = max(0, n_clusters - int(np.count_nonzero(np.bincount(labels))))
    for _ in range(n_halvings):
        rows = np.flatnonzero(labels == np.bincount(labels).argmax())
        rows = rows[np.argsort(subspace[rows, subspace[rows].var(0).argmax()], kind="stable")]
        labels[rows[: len(rows) // 2]] = labels.max() + 1
        confidence[rows] /= 2
    rank = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
    return Facet(rank[labels], confidence, subspace, n_halvings)
