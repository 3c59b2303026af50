"""Building the facets that run across the main clusters, one two-way split at a time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mufacet._facets.evidence import gaps
from mufacet._facets.mixture import Mixture, expected, fit_mixture, labels_of, on_grid, only
from mufacet._facets.splits import SMALL_BACKGROUND, Split, best_split
from mufacet._linalg.kmeans import group_means, kmeans

_MAX_FACETS = 4
_MAX_COMBINATIONS = 48
_MIN_CELLS = 60
# Real facets are only roughly independent: a treatment changes the proportions of cell types too.
DEPENDENCE = 0.5
_VISIBLE_GAP = 0.2


def n_levels(labels: Tensor) -> int:
    """Count the levels of labels that are numbered from 0."""
    return int(labels.max()) + 1


def compact(labels: Tensor) -> Tensor:
    """Renumber labels so that no level is empty."""
    return labels.unique(return_inverse=True)[1]


def combined(points: Tensor, facets: list[Tensor]) -> Tensor:
    """Give a code to each combination of levels that occurs; with no facets, all cells share one."""
    codes = torch.zeros(len(points), dtype=torch.long, device=points.device)
    for labels in facets:
        codes = compact(codes * n_levels(labels) + labels)
    return codes


def remove_facets(points: Tensor, facets: list[Tensor], seed: int) -> Tensor:
    """Subtract the shifts of some facets, each as large as it is in that kind of cell."""
    if not facets:
        return points
    codes = combined(points, facets)
    k = n_levels(codes)
    background = kmeans(points - group_means(points, codes, k)[0][codes], SMALL_BACKGROUND, seed=seed, n_iter=5)[1]
    mixture, probabilities = fit_mixture(
        points,
        on_grid([background, codes], (SMALL_BACKGROUND, k)),
        n_iter=8,
        interaction=1.0,
        allowed=only(codes, k),
    )
    return points - expected(mixture.effects([1]), probabilities)


def fit_jointly(points: Tensor, facets: list[Tensor], known: list[Tensor], n_iter: int) -> tuple[Mixture, Tensor]:
    """Fit one mixture with an axis for each facet, and a last one for the ``known`` labels, which stay as they are."""
    strata = combined(points, known)
    grid = on_grid([*facets, strata], (*map(n_levels, facets), n_levels(strata)))
    return fit_mixture(points, grid, n_iter=n_iter, dependence=DEPENDENCE, allowed=only(strata, n_levels(strata)))


@dataclass(frozen=True)
class CrossingSearch:
    """The search for facets among some centred cells, other than the ``known`` ones; a facet is a tensor of labels."""

    points: Tensor
    known: list[Tensor]
    n_starts: int
    seed: int

    def discover(self, *, divide_all: bool, max_facets: int = _MAX_FACETS) -> list[Tensor]:
        """Find every facet that passes the tests.

        Further clusters are sought in all of them or, to save time, only in those that may be half of something else.
        """
        facets: list[Tensor] = []
        divisible: list[int] = []
        newest: list[int] = []
        while len(self.points) >= _MIN_CELLS and math.prod(map(n_levels, facets)) <= _MAX_COMBINATIONS // 2:
            residual = self.residual(facets)
            # The newest facet is completed first, or its remaining clusters would pass for another facet.
            extended = self._divide(residual, facets, newest)
            if extended is None and len(facets) < max_facets and (split := self._next_split(residual, facets)):
                divisible += newest
                newest = [len(facets)] if divide_all or not split.is_clean else []
                extended = [*facets, split.labels]
            extended = extended or self._divide(residual, facets, divisible)
            if extended is None:
                break
            facets = self.polish(extended)[0]
        return facets

    def split(self, others: list[Tensor]) -> Split:
        """Give the best split, real or not, of what some facets leave."""
        return best_split(self.residual(others), self.n_starts, self.seed)

    def force(self, k: int, others: list[Tensor], start: Tensor) -> Tensor:
        """Make the best facet of ``k`` clusters, real or not, by dividing or joining the clusters of ``start``."""
        labels = compact(start)
        if n_levels(labels) == k:
            return labels
        residual = self.residual(others)
        if n_levels(labels) > k:
            centers = group_means(residual, labels, n_levels(labels))[0]
            labels = compact(kmeans(centers[labels], k, seed=self.seed)[1])
        for new_level in range(n_levels(labels), k):
            levels = [level for level in range(new_level) if (labels == level).sum() >= 2 * SMALL_BACKGROUND]
            splits = {level: best_split(residual[labels == level], self.n_starts // 2, self.seed) for level in levels}
            if not splits:
                break
            level = max(splits, key=lambda at: (splits[at].is_real, splits[at].score * len(splits[at].labels)))
            labels = _divided(labels, level, splits[level].labels)
        return compact(labels)

    def polish(self, facets: list[Tensor]) -> tuple[list[Tensor], Mixture]:
        """Let the facets settle together, so that one's errors do not pass for structure in the next search."""
        background = compact(kmeans(self.residual(facets), SMALL_BACKGROUND, seed=self.seed)[1])
        mixture, probabilities = fit_jointly(self.points, [*facets, background], self.known, 5)
        settled = [compact(labels_of(probabilities, axis)[0]) for axis in range(len(facets))]
        pairs = zip(settled, facets, strict=True)
        return [new if n_levels(new) == n_levels(old) else old for new, old in pairs], mixture

    def residual(self, facets: list[Tensor]) -> Tensor:
        """Give the cells with these facets and the known ones taken out."""
        residual = remove_facets(self.points, [*self.known, *facets], self.seed)
        return residual - residual.mean(0)

    def _next_split(self, residual: Tensor, facets: list[Tensor]) -> Split | None:
        """Give a real split that shows in every cluster of every facet so far."""
        split = best_split(residual, self.n_starts, self.seed)
        clusters = (labels == level for labels in facets for level in range(n_levels(labels)))
        if split.is_real and all(_gap_among(residual, split, cells) >= _VISIBLE_GAP for cells in clusters):
            return split
        return None

    def _divide(self, residual: Tensor, facets: list[Tensor], numbers: list[int]) -> list[Tensor] | None:
        """Look in these facets for a cluster with a split of its own, one that the other clusters do not have."""
        for number in numbers:
            labels = facets[number]
            for level in range(n_levels(labels)):
                inside = labels == level
                if inside.sum() < _MIN_CELLS:
                    continue
                split = best_split(residual[inside], self.n_starts // 2, self.seed)
                if split.is_clean and _gap_among(residual - residual[inside].mean(0), split, ~inside) < _VISIBLE_GAP:
                    return [*facets[:number], _divided(labels, level, split.labels), *facets[number + 1 :]]
        return None


def _gap_among(points: Tensor, split: Split, cells: Tensor) -> float:
    return gaps(points, split.mixture, split.mixture.posterior(points)[0], cells[None], 1)[0].depth


def _divided(labels: Tensor, level: int, sides: Tensor) -> Tensor:
    divided = labels.clone()
    divided[labels == level] = torch.where(sides > 0, n_levels(labels), level)
    return divided
