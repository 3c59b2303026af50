"""The matrix that is factorised: sparse, with unmeasured blocks, less a low-rank batch term."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.sparse import hstack
from torch import Tensor

from mufacet._core.cells import Counts
from mufacet._core.features import cells_per_feature
from mufacet._core.sparse import SparseMatrix, column_sums
from mufacet._scmnmf.coverage import Coverage


def inner(a: Tensor, b: Tensor) -> float:
    """Take the inner product of two matrices, adding up the rows in float64 (on the host, as MPS has none)."""
    return float((a * b).sum(1).cpu().double().sum())


class Target:
    """The measured entries of ``X - offsets.T @ decoder``, known only through products.

    X is ``blocks``, the modalities, side by side. Dense factors have one factor a row throughout, the layout in
    which coordinate descent reads memory in order.
    """

    def __init__(
        self,
        blocks: Sequence[Counts],
        device: torch.device | str = "cpu",
        offsets: Tensor | None = None,
        decoder: Tensor | None = None,
    ) -> None:
        self.blocks = list(blocks)
        self.widths = [block.matrix.shape[1] for block in blocks]
        self.sparse = SparseMatrix(hstack([block.matrix for block in blocks], format="csr"), device)
        self.n_cells, self.n_features = self.sparse.shape
        self.coverage = Coverage.of(blocks, self.sparse.values)
        self.ones = self.sparse.values.new_ones(1, self.n_cells)
        self.offsets = self.ones[:0] if offsets is None else offsets
        self.decoder = self.ones.new_zeros(0, self.n_features) if decoder is None else decoder

    def project(self, loadings: Tensor) -> Tensor:
        """Multiply each cell by each row of ``loadings``: factors by cells."""
        product = (self.sparse @ loadings.T).T.contiguous()
        if len(self.offsets):
            product -= self.coverage.project(loadings, self.offsets, self.decoder)
        return product

    def collect(self, scores: Tensor) -> Tensor:
        """Multiply each feature by each row of ``scores``: factors by features."""
        product = (self.sparse.T @ scores.T).T.contiguous()
        if len(self.offsets):
            product -= self.coverage.collect(scores, self.offsets, self.decoder)
        return product

    def regress(self, basis: Tensor, ridge: float = 0) -> Tensor:
        """Regress each feature on the rows of ``basis``, over the cells that measured it.

        ``ridge`` is relative to each row's own sum of squares.
        """
        coefficients = self.collect(basis)
        for features, gram in zip(self.coverage.features, self.coverage.cell_products(basis, basis), strict=True):
            damping = ridge * gram.diagonal() + torch.finfo(gram.dtype).eps
            coefficients[:, features] = torch.linalg.solve(gram + damping.diag(), coefficients[:, features])
        return coefficients

    @cached_property
    def n_measured(self) -> Tensor:
        """The number of cells that measured each feature."""
        return torch.as_tensor(np.concatenate([cells_per_feature(block) for block in self.blocks])).to(self.ones)

    @cached_property
    def squares(self) -> Tensor:
        """Each feature's sum of squares, in float64 on the host."""
        parts = [column_sums(block.matrix, np.square(block.matrix.data, dtype=np.float64)) for block in self.blocks]
        squares = torch.as_tensor(np.concatenate(parts), dtype=torch.float64)
        if len(self.offsets):
            overlap = 2 * self.collect(self.offsets) + self.coverage.collect(self.offsets, self.offsets, self.decoder)
            squares -= (overlap * self.decoder).sum(0).cpu()
        return squares

    def residual_squares(self, scores: Tensor, loadings: Tensor) -> Tensor:
        """Give each feature's sum of squared residuals from ``scores.T @ loadings``."""
        change = self.coverage.collect(scores, scores, loadings) - 2 * self.collect(scores)
        return (self.squares + (change * loadings).sum(0).cpu()).clamp(min=0)


class Completed:
    """A target whose unmeasured entries are taken from ``basis.T @ coefficients``."""

    def __init__(self, target: Target, basis: Tensor, coefficients: Tensor) -> None:
        self.target, self.guess = target, (basis, coefficients)
        measured = target.coverage.measured
        self.gaps = None if measured.all() else replace(target.coverage, measured=1 - measured)
        self.coverage = Coverage([slice(None)], [slice(None)], measured.new_ones(1, 1))

    @classmethod
    def with_means(cls, target: Target) -> Self:
        """Put each feature's mean where it was not measured."""
        return cls(target, target.ones, target.regress(target.ones))

    def project(self, loadings: Tensor) -> Tensor:
        """Multiply each cell by each row of ``loadings``."""
        product = self.target.project(loadings)
        return product if self.gaps is None else product + self.gaps.project(loadings, *self.guess)

    def collect(self, scores: Tensor) -> Tensor:
        """Multiply each feature by each row of ``scores``."""
        product = self.target.collect(scores)
        return product if self.gaps is None else product + self.gaps.collect(scores, *self.guess)
