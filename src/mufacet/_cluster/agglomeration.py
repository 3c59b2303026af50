"""Joining leaves two at a time, along the neighbour graph, into a tree."""

import numpy as np

from mufacet._cluster.split_test import Gap, measure_gap
from mufacet._cluster.tree import KINDS, Tree


def agglomerate(
    points: np.ndarray, plain: np.ndarray, leaves: np.ndarray, neighbors: np.ndarray
) -> tuple[Tree, np.ndarray]:
    """Build the tree of cells (by dimensions) from their leaves and their neighbours' rows.

    Groups that touch are joined, the closest first: along gradients, then across minor valleys. What is left are the
    real clusters, which are joined last. Also gives the leaves' old numbers, in the tree's order.
    ``plain`` holds the same cells as they were before a metric was learned from them.
    """
    groups = _Groups(points, plain, leaves, neighbors)
    joins = []
    for tier in ("gradient", "minor"):
        groups.lift_barriers(must_touch=True)
        while (pair := groups.closest()) is not None:
            gap = groups.gap(*pair)
            if (kind := gap.kind(groups.variance)) in (tier, "gradient"):
                joins.append((*pair, KINDS.index(kind), gap.density, gap.z_score()))
                groups.join(*pair)
            else:
                groups.keep_apart(*pair, gap)
    groups.lift_barriers(must_touch=False)
    while (pair := groups.closest()) is not None:
        joins.append((*pair, KINDS.index("real"), *groups.weakest_gap(*pair)))
        groups.join(*pair)

    root = int(groups.is_alive.argmax())
    kept, order, kinds, density, z_scores = map(np.array, zip((root, root, 0, np.nan, np.nan), *joins[::-1]))
    return Tree(np.argsort(order)[kept], np.bincount(leaves)[order], kinds, density, z_scores), order


class _Groups:
    """Groups of cells, with the affinity of each pair that may be joined and each group's best partner."""

    def __init__(self, points: np.ndarray, plain: np.ndarray, leaves: np.ndarray, neighbors: np.ndarray) -> None:
        self.points, self.plain, self.sizes = points, plain, np.bincount(leaves)
        k = len(self.sizes)
        self.members = np.split(np.argsort(leaves, kind="stable"), self.sizes.cumsum()[:-1])
        self.means = np.stack([points[rows].mean(0) for rows in self.members])
        self.variance = float(points.var(0).sum()) + 1e-12
        edges = np.bincount((leaves[:, None] * k + leaves[neighbors]).ravel(), minlength=k * k).reshape(k, k)
        self.edges = edges + edges.T
        self.is_alive = np.ones(k, dtype=bool)
        # The density and the negated z-score of the gaps that keep pairs apart.
        self.gaps = np.full((k, k, 2), np.nan, np.float32)

    def closest(self) -> tuple[int, int] | None:
        """Give the next pair to join, the larger first, if any is left."""
        best = self.table[np.arange(len(self.table)), self.partners]
        first = int(best.argmax())
        second = int(self.partners[first])
        if best[first] <= 0:
            return None
        return (first, second) if self.sizes[first] >= self.sizes[second] else (second, first)

    def gap(self, first: int, second: int) -> Gap:
        """Measure a gap with and without the metric, and give the clearer, if one standard error of it shows without.

        The metric brings out faint valleys. But it also bunches the ends of a long cloud, which feigns one, and spreads
        a type that holds most cells, which hides one.
        """
        rows, n_first = np.concatenate([self.members[first], self.members[second]]), len(self.members[first])
        gap = measure_gap(self.plain.take(rows, 0), n_first)
        if gap.z_score() > 1:
            gap = max(gap, measure_gap(self.points.take(rows, 0), n_first), key=Gap.z_score)
        return gap._replace(distance=float(np.square(self.means[first] - self.means[second]).sum()))

    def weakest_gap(self, first: int, second: int) -> tuple[float, float]:
        """Give the worst density and z-score between two groups' real clusters, or their own if none touch."""
        if np.isnan(self.gaps[first, second, 0]):
            gap = self.gap(first, second)
            return gap.density, gap.z_score()
        return self.gaps[first, second, 0], -self.gaps[first, second, 1]

    def keep_apart(self, first: int, second: int, gap: Gap) -> None:
        """Bar a pair until one of the two grows."""
        self.gaps[first, second] = self.gaps[second, first] = gap.density, -gap.z_score()
        self.table[first, second] = self.table[second, first] = 0
        self.partners[[first, second]] = self.table[[first, second]].argmax(1)

    def lift_barriers(self, *, must_touch: bool) -> None:
        """Allow all pairs again, or all that touch."""
        self.must_touch = must_touch
        self.table = np.zeros(self.edges.shape)
        for group in np.flatnonzero(self.is_alive).tolist():
            self.table[group] = self._affinities(group)
        self.partners = self.table.argmax(1)

    def join(self, kept: int, gone: int) -> None:
        self.members[kept] = np.concatenate([self.members[kept], self.members[gone]])
        self.means[kept] += self.sizes[gone] / len(self.members[kept]) * (self.means[gone] - self.means[kept])
        for total in (self.sizes, self.edges, self.edges.T):
            total[kept] += total[gone]
        self.gaps[kept] = self.gaps[:, kept] = np.fmax(self.gaps[kept], self.gaps[gone])
        self.is_alive[gone] = False
        self.table[gone] = self.table[:, gone] = 0
        self.table[kept] = self.table[:, kept] = self._affinities(kept)
        # Another row may now prefer the new group, whose own row then finds that pair.
        stale = ((self.partners == kept) | (self.partners == gone)) & self.is_alive
        stale[kept] = True
        self.partners[stale] = self.table[stale].argmax(1)

    def _affinities(self, group: int) -> np.ndarray:
        """Give the ratio cut (Hagen and Kahng, 1992) over the squared distance, or 0 where there is no pair."""
        # One more edge lets distance order the groups that do not touch.
        ratio_cut = (self.edges[group] + 1) * (1 / self.sizes[group] + 1 / self.sizes)
        row = ratio_cut / (np.square(self.means - self.means[group]).sum(1) + 1e-6 * self.variance)
        row *= self.is_alive & ((self.edges[group] > 0) | (not self.must_touch))
        row[group] = 0
        return row
