"""The contingency table of two labellings, from which every score of their agreement follows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from mufacet.metrics._inputs import label_codes

# Overlaps so far from their mean that, together, they have a chance below exp(-_TAIL) are not summed over.
_TAIL = 40


@dataclass(frozen=True)
class Overlap:
    """The number of cells in each ``label`` and ``cluster`` that share any, and the sizes of all."""

    label: np.ndarray
    cluster: np.ndarray
    shared: np.ndarray
    label_sizes: np.ndarray
    cluster_sizes: np.ndarray

    @classmethod
    def of(cls, labels: ArrayLike, clusters: ArrayLike) -> Self:
        """Count the cells that have both labellings."""
        first, second = label_codes(labels, clusters)
        n_labels, n_clusters = first.max() + 1, second.max() + 1
        pairs = first * n_clusters + second
        if n_labels * n_clusters <= len(pairs):
            table = np.bincount(pairs)
            found = np.flatnonzero(table)
            shared = table[found]
        else:
            found, shared = np.unique(pairs, return_counts=True)
        label, cluster = np.divmod(found, n_clusters)
        return cls(label, cluster, shared, *(np.bincount(x, shared).astype(np.int64) for x in (label, cluster)))

    @property
    def n_cells(self) -> int:
        """The number of cells."""
        return int(self.label_sizes.sum())

    @property
    def is_one_to_one(self) -> bool:
        """Whether the two are the same partition."""
        return len(self.shared) == len(self.label_sizes) == len(self.cluster_sizes)

    def pairs_together(self) -> list[int]:
        """Count the pairs of cells that both put together, that the labels do, and that the clusters do."""
        return [int(sizes @ (sizes - 1)) // 2 for sizes in (self.shared, self.label_sizes, self.cluster_sizes)]

    def mean_entropy(self) -> float:
        """Average the two labellings' entropies."""
        shares = np.concatenate([self.label_sizes, self.cluster_sizes]) / self.n_cells
        return float(-shares @ np.log(shares) / 2)

    def mutual_information(self) -> float:
        """Give the mutual information."""
        by_chance = self.label_sizes[self.label] * self.cluster_sizes[self.cluster] / self.n_cells
        return max(float(self.shared @ np.log(self.shared / by_chance) / self.n_cells), 0.0)

    def expected_information(self) -> float:
        """Give the mean mutual information of random labellings with these sizes, whose overlaps are hypergeometric."""
        n = self.n_cells
        distinct = (np.unique(sizes, return_counts=True) for sizes in (self.label_sizes, self.cluster_sizes))
        fewer, (sizes, repeats) = sorted(distinct, key=lambda found: len(found[0]))
        b, total = sizes[:, None].astype(np.float64), 0.0
        for a, times in zip(*fewer, strict=True):
            mean = a * b / n
            reach = _TAIL / 3 + np.sqrt(_TAIL**2 / 9 + 2 * _TAIL * mean)  # Bernstein's inequality.
            least = np.maximum(np.floor(mean - reach), np.maximum(a + b - n, 0))
            most = np.minimum(mean + reach, np.minimum(a, b))
            k = least + np.arange(int((most - least).max()) + 1)
            # Each chance follows from the one before, and is 0 from the first impossible overlap on.
            ratios = (a + 1 - k) * (b + 1 - k) / np.maximum(k * (n - a - b + k), 1)
            ratios[:, 0] = 1
            with np.errstate(divide="ignore"):
                logs = np.log(np.maximum(ratios, 0)).cumsum(axis=1)
            chances = np.exp(logs - logs.max(axis=1, keepdims=True))
            total += times * repeats @ (np.vecdot(chances, k * np.log(np.maximum(k, 1) / mean)) / chances.sum(axis=1))
        return float(total / n)
