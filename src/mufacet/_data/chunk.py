"""Cells as the mathematics sees them: aligned arrays with no names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import torch
from scipy.sparse import csr_matrix

from mufacet._linalg.csr import entry_blocks, row_view
from mufacet._linalg.sparse import SparseMatrix, place
from mufacet._runtime.threads import Piece, parallel_map

Kind = Literal["rna", "atac", "adt", "other"]


@dataclass(frozen=True)
class Counts:
    """One modality of some cells.

    ``matrix`` is canonical float32 CSR over all the modality's features. ``panels`` (panels by features,
    boolean) lists the sets of features that were measured together, and ``panel`` gives each cell's set,
    or -1, with an empty row, where the cell lacks the modality or has no counts in it. ``preferred`` is
    the user's own choice of features, if there is one. ``normalized`` marks values that are not counts.
    ``excluded`` lists the features that must not shape an embedding.
    """

    matrix: csr_matrix
    kind: Kind
    panel: np.ndarray
    panels: np.ndarray
    preferred: np.ndarray | None = None
    normalized: bool = False
    excluded: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    _placed: dict[torch.device, SparseMatrix] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def complete(cls, matrix: csr_matrix, kind: Kind) -> Self:
        """Wrap a matrix in which every feature was measured."""
        panel = np.where(np.diff(matrix.indptr) > 0, 0, -1)
        return cls(matrix, kind, panel, np.ones((1, matrix.shape[1]), dtype=bool))

    @property
    def measured(self) -> np.ndarray:
        """Whether each cell has this modality."""
        return self.panel >= 0

    def on(self, device: torch.device) -> SparseMatrix:
        """Give the matrix on a device, to which it is copied only once."""
        if device not in self._placed:
            self._placed[device] = place(self.matrix, device)
        return self._placed[device]

    def map_blocks(self, work: Callable[[Self], Piece], device: torch.device) -> Iterator[Piece]:
        """Work on runs of cells side by side, each small enough for the cache. A GPU takes all cells at once."""
        runs = entry_blocks(self.matrix.indptr)
        if device.type != "cpu" or len(runs) == 1:
            return iter([work(self)])
        return parallel_map(
            lambda rows: work(replace(self, matrix=row_view(self.matrix, rows), panel=self.panel[rows])), runs
        )

    def take(self, rows: np.ndarray | slice) -> Self:
        """Keep some of the cells."""
        return replace(self, matrix=self.matrix[rows], panel=self.panel[rows])


@dataclass(frozen=True)
class Chunk:
    """Some cells of a data set, in memory.

    ``index`` gives their rows in the data set. ``groups`` (cells by categorical covariates, the batch first)
    holds level codes below ``n_levels``; levels that a trained model has not seen come after its own.
    ``covariates`` (cells by continuous covariates) is standardised by the training data.
    """

    index: np.ndarray
    counts: dict[str, Counts]
    groups: np.ndarray
    n_levels: tuple[int, ...]
    covariates: np.ndarray

    @classmethod
    def plain(cls, counts: dict[str, Counts]) -> Self:
        """Wrap modalities that have no batches or covariates."""
        n = next(iter(counts.values())).matrix.shape[0]
        return cls(np.arange(n), counts, np.zeros((n, 0), np.int64), (), np.zeros((n, 0), np.float32))

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: np.ndarray | slice) -> Self:
        """Keep some of the cells."""
        return replace(
            self,
            index=self.index[rows],
            counts={name: counts.take(rows) for name, counts in self.counts.items()},
            groups=self.groups[rows],
            covariates=self.covariates[rows],
        )
