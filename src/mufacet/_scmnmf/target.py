"""The matrix that is factorised: sparse, with unmeasured blocks, less a low-rank batch term."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from mufacet._imputation.readout import solve_ridge
from mufacet._scmnmf.coverage import Block, Coverage


def inner(a: Tensor, b: Tensor) -> float:
    """Take the inner product of two matrices, adding up the rows in float64 (on the host, as MPS has none)."""
    return float((a * b).sum(1).cpu().double().sum())


class Target:
    """The measured entries of ``X - offsets.T @ decoder``, known only through products.

    X is ``blocks``, the modalities, side by side. Dense factors have one factor a row throughout, the layout in
    which coordinate descent reads memory in order.
    """

    def __init__(self, blocks: Sequence[Block], offsets: Tensor | None = None, decoder: Tensor | None = None) -> None:
        self.blocks = list(blocks)
        self.widths = [block.matrix.shape[1] for block in blocks]
        self.matrices = [block.matrix for block in blocks]
        self.n_cells, self.n_features = blocks[0].matrix.shape[0], sum(self.widths)
        self.ones = torch.ones(1, self.n_cells, dtype=self.matrices[0].dtype, device=self.matrices[0].device)
        self.coverage = Coverage.of(blocks, self.ones)
        self.offsets = self.ones[:0] if offsets is None else offsets
        self.decoder = self.ones.new_zeros(0, self.n_features) if decoder is None else decoder

    def project(self, loadings: Tensor) -> Tensor:
        """Multiply each cell by each row of ``loadings``: factors by cells."""
        product = loadings.new_zeros(len(loadings), self.n_cells)
        for matrix, part in zip(self.matrices, loadings.split(self.widths, dim=1), strict=True):
            product += (matrix @ part.T).T
        if len(self.offsets):
            product -= self.coverage.project(loadings, self.offsets, self.decoder)
        return product

    def collect(self, scores: Tensor) -> Tensor:
        """Multiply each feature by each row of ``scores``: factors by features."""
        by_cell = scores.T.contiguous()
        product = torch.cat([(matrix.T @ by_cell).T for matrix in self.matrices], dim=1).contiguous()
        if len(self.offsets):
            product -= self.coverage.collect(scores, self.offsets, self.decoder)
        return product

    def regress(self, basis: Tensor, ridge: Tensor | float = 0) -> Tensor:
        """Regress each feature on the rows of ``basis``, over the cells that measured it."""
        coefficients = self.collect(basis)
        for features, gram in zip(self.coverage.features, self.coverage.cell_products(basis, basis), strict=True):
            coefficients[:, features] = solve_ridge(gram, coefficients[:, features], ridge)
        return coefficients

    @cached_property
    def n_measured(self) -> Tensor:
        """The number of cells that measured each feature."""
        return self.coverage.collect(self.ones, self.ones, self.ones.new_ones(1, self.n_features))[0]

    def by_modality(self, values: Tensor) -> Tensor:
        """Add up one value a feature within each modality, in float64 on the host."""
        return torch.stack([part.sum() for part in values.cpu().double().split(self.widths)])

    @cached_property
    def squares(self) -> Tensor:
        """Each modality's sum of squares."""
        squares = torch.tensor([matrix.sum_of_squares() for matrix in self.matrices], dtype=torch.float64)
        if len(self.offsets):
            overlap = 2 * self.collect(self.offsets) + self.coverage.collect(self.offsets, self.offsets, self.decoder)
            squares -= self.by_modality((overlap * self.decoder).sum(0))
        return squares

    def residual_squares(self, scores: Tensor, loadings: Tensor, collected: Tensor | None = None) -> Tensor:
        """Give each modality's sum of squared residuals from ``scores.T @ loadings``, given any ``collect(scores)``."""
        collected = self.collect(scores) if collected is None else collected
        change = self.coverage.collect(scores, scores, loadings) - 2 * collected
        return (self.squares + self.by_modality((change * loadings).sum(0))).clamp(min=0)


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
