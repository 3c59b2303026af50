"""The tree of clusters, and its nested cuts."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

# What lies between the sides of a split: a valley that passes the test, one too shallow for sides so close, or none.
KINDS = ("real", "minor", "gradient")


@dataclass(frozen=True)
class Tree:
    """Leaves in the order in which they split off: leaf ``j`` parts from the cluster of the earlier ``parents[j]``.

    So the first ``k`` leaves stand for the ``k`` clusters of a level. Each array has one entry a leaf: ``sizes`` counts
    its cells, and ``kinds`` (codes of ``KINDS``), ``density`` and ``z_scores`` describe the split that it starts with.
    Leaf 0 starts with none. Real splits come first.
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
        held, found = ((self.sizes > 0) & among).tolist(), []
        for leaf, parent in reversed(list(enumerate(self.parents.tolist()))[1:]):
            if held[leaf] and held[parent]:
                found.append(leaf)
            held[parent] |= held[leaf]
        return np.array(found[::-1], dtype=np.int64)

    def heads(self, splits: np.ndarray) -> np.ndarray:
        """Give, for each leaf, the leaf that stands for its cluster once these splits are made."""
        heads, is_made = np.zeros_like(self.parents), np.isin(np.arange(len(self.parents)), splits)
        for leaf in range(1, len(heads)):
            heads[leaf] = leaf if is_made[leaf] else heads[self.parents[leaf]]
        return heads

    def cut(self, n_clusters: int, among: np.ndarray | bool = True) -> np.ndarray:
        """Give each leaf's cluster, 0 the largest. With ``among``, only the marked leaves are divided and counted."""
        return by_size(self.heads(self.splits(among)[: n_clusters - 1]), self.sizes * among)


def by_size(clusters: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Renumber the leaves' clusters from the largest down; of two equal ones, that with the earlier leaf is first."""
    _, first, codes = np.unique(clusters, return_index=True, return_inverse=True)
    return np.argsort(np.lexsort((first, -np.bincount(codes, sizes))))[codes]
