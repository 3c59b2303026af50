"""The tree of clusters, and its nested cuts."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from mufacet._cluster import constants

# Splits are made in this order: those that pass the test, those with a valley too shallow for sides so close, those
# with no valley, and those that only take off a few cells.
KINDS = ("real", "minor", "gradient", "outliers")


@dataclass(frozen=True)
class Tree:
    """Leaves from the coarsest split to the finest: leaf ``j`` parts from the earlier ``parents[j]``.

    Each array has one entry a leaf: ``sizes`` counts its cells, and ``kinds`` (codes of ``KINDS``), ``density`` and
    ``z_scores`` describe the split that it starts with. Leaf 0 starts with none. A leaf whose split is not made stays
    with its parent, so any set of splits gives clusters, and a larger set gives finer ones.
    """

    parents: np.ndarray
    sizes: np.ndarray
    kinds: np.ndarray
    density: np.ndarray
    z_scores: np.ndarray

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Read what :meth:`to_frame` gave."""
        parents, sizes, density, z = (frame[name].to_numpy() for name in ("parent", "n_cells", "density", "z_score"))
        return cls(parents, sizes, pd.Categorical(frame["kind"], KINDS).codes, density, z)

    def to_frame(self) -> pd.DataFrame:
        """Give one row a leaf, in a form that files keep."""
        columns = {"parent": self.parents, "n_cells": self.sizes, "kind": pd.Categorical.from_codes(self.kinds, KINDS)}
        names = np.arange(len(self.parents)).astype(str)
        return pd.DataFrame(columns | {"density": self.density, "z_score": self.z_scores}, index=names)

    @property
    def n_leaves(self) -> int:
        """The most clusters that a cut can have."""
        return int(np.count_nonzero(self.sizes))

    @property
    def n_real(self) -> int:
        """The number of clusters that real splits give."""
        return 1 + int(np.count_nonzero(self.kinds[self.splits()] == KINDS.index("real")))

    def splits(self, among: np.ndarray | bool = True) -> np.ndarray:
        """List, in order, the splits that have cells on both sides, counting only the leaves marked in ``among``."""
        found = np.flatnonzero(self._smaller_sides(self.sizes * among))
        return found[np.argsort(self.kinds[found], kind="stable")]

    def with_outliers(self) -> Self:
        """Mark the splits that take off too few cells, so that they are made last."""
        is_few = self._smaller_sides(self.sizes) < constants.MIN_CELLS
        return replace(self, kinds=np.where(is_few, KINDS.index("outliers"), self.kinds))

    def heads(self, splits: np.ndarray) -> np.ndarray:
        """Give, for each leaf, the leaf that stands for its cluster once these splits are made."""
        heads, is_made = np.zeros_like(self.parents), np.isin(np.arange(len(self.parents)), splits)
        for leaf in range(1, len(heads)):
            heads[leaf] = leaf if is_made[leaf] else heads[self.parents[leaf]]
        return heads

    def cut(self, n_clusters: int, among: np.ndarray | bool = True) -> np.ndarray:
        """Give each leaf's cluster, 0 the largest. With ``among``, only the marked leaves are divided and counted."""
        return by_size(self.heads(self.splits(among)[: n_clusters - 1]), self.sizes * among)

    def _smaller_sides(self, sizes: np.ndarray) -> np.ndarray:
        held, smaller = sizes.copy(), np.zeros_like(sizes)
        for leaf in range(len(sizes) - 1, 0, -1):
            smaller[leaf] = min(held[leaf], held[self.parents[leaf]])
            held[self.parents[leaf]] += held[leaf]
        return smaller


def by_size(clusters: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Renumber the leaves' clusters from the largest down; of two equal ones, that with the earlier leaf is first."""
    _, first, codes = np.unique(clusters, return_index=True, return_inverse=True)
    return np.argsort(np.lexsort((first, -np.bincount(codes, sizes))))[codes]
