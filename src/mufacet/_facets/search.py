"""The search for facets: those that cross the cell types, one split at a time, and then the types themselves."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from mufacet._facets import evidence
from mufacet._facets.evidence import MIN_CONSISTENCY, MIN_GAP, at_equal_depth, consistency
from mufacet._facets.main_facet import merged, tree_clusters, without
from mufacet._facets.sample import (
    FEW_CELLS,
    MAX_EXPLAINED,
    N_ITER,
    Sample,
    combined,
    explained,
    level_means,
    n_levels,
    strength,
)
from mufacet._facets.splits import N_NEIGHBORS, propose_splits, whitening
from mufacet._linalg.kmeans import kmeans

MAX_COMBINATIONS = 1024


@dataclass(frozen=True)
class Choice:
    """The facets to return, and those that are modelled only so that they do not distort them."""

    offered: list[Tensor]
    unasked: list[Tensor]
    by_depth: list[Tensor]


@dataclass(frozen=True)
class Search:
    """The search among some cells, for facets other than the ``given`` ones; a facet is a tensor of labels."""

    cells: Sample
    given: list[Tensor]
    n_starts: int
    seed: int

    def choose(self, numbers: list[int] | None) -> Choice:
        """Find the real facets or, with ``numbers``, one with each number of clusters, in ascending order."""
        found, by_depth = self._discover(regrow=numbers is None)
        found.sort(key=lambda labels: -strength(self.cells.points, labels))
        if numbers is None:
            return Choice(found, [], by_depth)

        *fewer, most = sorted(numbers)
        offered: list[Tensor] = []
        for k in fewer:
            # A lone facet is kept for the largest number, unless it has just this one.
            fitting = found if len(found) > 1 else [labels for labels in found if n_levels(labels) == k != most]
            start = min(fitting, key=lambda labels: abs(math.log(n_levels(labels) / k)), default=None)
            found = [labels for labels in found if labels is not start]
            offered.append(self._resized(start, k, [*offered, *by_depth]))
        # The strongest facet that is left becomes the last, unless another has just the number that was asked for.
        found.sort(key=lambda labels: n_levels(labels) != most)
        unasked = found[1:]
        while math.prod([*numbers, *map(n_levels, [*unasked, *by_depth])]) > MAX_COMBINATIONS:
            (unasked or by_depth).pop()
        others = [*offered, *unasked, *by_depth]
        if found and n_levels(found[0]) == most:
            last = found[0]
        elif found or not self.given:
            points = without(self.cells.points, [*self.given, *others], self.seed)
            last = merged(points, tree_clusters(points, self.seed, most + 1), most, combined(self.cells.known, *others))
        else:
            last = self._resized(None, most, others)
        return Choice([*offered, last], unasked, by_depth)

    def _discover(self, *, regrow: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Give the real facets, with the clusters that are left as the last, and the splits that are only depth."""
        crossing: list[Tensor] = []
        by_depth: list[Tensor] = []
        cells, main = self._left_by([])
        while 2 * math.prod(map(n_levels, [*crossing, *by_depth, main])) <= MAX_COMBINATIONS:
            if (best := next(self._real_splits(cells, MIN_GAP), None)) is None:
                break
            split, score, gap, is_depth = best
            labels = split if is_depth else self._with_further_levels(cells, split, gap)
            left = self._left_by([*crossing, *by_depth, labels])
            # A split that the types still tell once it is taken out, more than it crosses them, is a branch of theirs.
            if explained(labels, left[1]) > score:
                break
            (by_depth if is_depth else crossing).append(labels)
            cells, main = left
        if self.given or regrow:
            main = tree_clusters(without(cells.points, self.given, self.seed), self.seed)
        if self.given:
            # What is left may be no more than finer types within a given one.
            cells = replace(cells, clusters=self.cells.known)
            if max(consistency(cells, inside) for inside in one_hot(main).T) < MIN_CONSISTENCY:
                return crossing, by_depth
        return [*crossing, main] if n_levels(main) > 1 or not crossing else crossing, by_depth

    def _left_by(self, facets: list[Tensor]) -> tuple[Sample, Tensor]:
        """Give the cells with some facets taken out, and the clusters of one tree, which are enough for a test."""
        points = without(self.cells.points, facets, self.seed)
        main = tree_clusters(points, self.seed, n_trees=1)
        known = combined(self.cells.known, *facets)
        return replace(self.cells, points=points, known=known, clusters=combined(main, *self.given)), main

    def _proposals(self, cells: Sample) -> Tensor:
        """Give the splits that do not restate what is known."""
        splits = propose_splits(cells.points, cells.batches, self.n_starts, self.seed)
        return splits[[number for number, split in enumerate(splits) if explained(split, cells.known) < MAX_EXPLAINED]]

    def _real_splits(self, cells: Sample, min_gap: float) -> Iterator[tuple[Tensor, float, float, bool]]:
        """Give the splits that pass the test, best first, with consistency, gap and whether that is only depth."""
        if len(cells) < 4 * FEW_CELLS or len(cells.clusters.unique()) < 2:
            return
        splits, scored = self._proposals(cells), []
        for split, positions in zip(splits, evidence.held_out_positions(cells, splits), strict=True):
            gap, rows = evidence.pooled_gap(positions, cells.batches)
            if gap.is_real and gap.depth >= min_gap:
                equal = at_equal_depth(cells, split)
                scored.append((consistency(equal[rows], split[rows]), gap.depth, split, equal))
        scored.sort(key=lambda row: -row[0] * row[1])
        for score, depth, split, equal in scored:
            if score >= MIN_CONSISTENCY:
                yield split, score, depth, not evidence.split_gap(equal, split).is_real

    def _with_further_levels(self, cells: Sample, split: Tensor, gap: float) -> Tensor:
        """Divide the levels of a facet for as long as one has a real split that the other levels lack."""
        labels, level = split.clone(), 0
        while level < n_levels(labels):
            inside = labels == level
            centered = cells.points - level_means(cells.points, labels)
            # A facet's levels are peers. A much fainter split, as of donors within a protocol, is not one of them.
            for split, _, _, is_depth in self._real_splits(cells[inside], (gap + MIN_GAP) / 2):
                if not is_depth and _is_absent(split, centered[inside], centered[~inside]):
                    labels[inside] = torch.where(split > 0, n_levels(labels), level)
                    break
            else:
                level += 1
        return labels

    def _resized(self, start: Tensor | None, k: int, others: list[Tensor]) -> Tensor:
        """Make the best facet of ``k`` clusters, real or not, by joining or dividing those of ``start``."""
        labels = torch.zeros_like(self.cells.known) if start is None else start.clone()
        if n_levels(labels) >= k:
            return merged(self.cells.points, labels, k, combined(self.cells.known, *others))
        cells, _ = self._left_by(others)
        guesses: dict[int, tuple[float, Tensor]] = {}
        for new_level in range(n_levels(labels), k):
            guesses |= {at: self._guess(cells[labels == at]) for at in range(new_level) if at not in guesses}
            level = max(guesses, key=lambda at: guesses[at][0])
            merit, split = guesses.pop(level)
            if merit < 0:
                break
            labels[labels == level] = torch.where(split > 0, new_level, level)
        return labels

    def _guess(self, cells: Sample) -> tuple[float, Tensor]:
        """Give the strongest split that crosses the clusters, gap or no gap, after its merit, which is -1 for none."""
        splits = list(self._proposals(cells)) if len(cells) > FEW_CELLS else []
        equal = [at_equal_depth(cells, split) for split in splits]
        scores = list(map(consistency, equal, splits))
        if max(scores, default=0) < MIN_CONSISTENCY and len(cells.clusters.unique()) < 3:
            # In one cloud there are no clusters to cross, and slices of it stand in.
            for number, (own, split) in enumerate(zip(equal, splits, strict=True)):
                slices = kmeans(own.points - level_means(own.points, split), N_NEIGHBORS, seed=self.seed, n_iter=N_ITER)
                scores[number] = consistency(replace(own, clusters=slices[1]), split)
        merits = [
            (len(cells) * strength(own.points, split) * score * (score >= min(MIN_CONSISTENCY, max(scores))), split)
            for own, split, score in zip(equal, splits, scores, strict=True)
        ]
        return max(merits, key=lambda pair: pair[0], default=(-1.0, cells.clusters))


def _is_absent(split: Tensor, own: Tensor, others: Tensor) -> bool:
    """Tell whether, along a split, other cells spread more like one of its sides than like both; all are centred."""
    to_white = whitening(own)
    direction = to_white @ normalize(split.float() @ own @ to_white, dim=0)
    # Both sides together have a variance of one, so this compares with the geometric mean.
    return bool((others @ direction).var() ** 2 < 1 - strength(own @ direction[:, None], split))
