"""The design matrix of categorical and continuous covariates, never made dense."""

from collections.abc import Iterator
from copy import copy
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from mufacet._runtime.devices import sum_by


class DesignMatrix:
    """One column for each continuous covariate, then one for each level of each categorical covariate.

    ``columns`` and ``values`` (cells by covariates) hold the one entry that a cell has for each covariate.
    """

    def __init__(self, groups: Tensor, n_levels: list[int], covariates: Tensor) -> None:
        n_cells, n_continuous = covariates.shape
        widths = groups.new_tensor([1] * n_continuous + n_levels)
        self.n_levels, self.n_columns = n_levels, int(widths.sum())
        self.columns = torch.cat([groups.new_zeros(n_cells, n_continuous), groups], dim=1) + widths.cumsum(0) - widths
        self.values = torch.cat([covariates, covariates.new_ones(groups.shape)], dim=1)
        sizes = torch.bincount(self.columns.flatten(), minlength=self.n_columns).tolist()
        self._entries = self.columns.flatten().argsort(stable=True).split(sizes)

    def weighted(self, weights: Tensor) -> Self:
        """Give a copy whose values are multiplied by ``weights``."""
        design = copy(self)
        design.values = self.values * weights
        return design

    def times(self, effects: Tensor) -> Tensor:
        """Multiply by a matrix that has a row for each column."""
        return embedding_bag(self.columns, effects, per_sample_weights=self.values, mode="sum")

    def transposed_times(self, points: Tensor) -> Tensor:
        """Multiply the transpose by a matrix that has a row for each cell."""
        sums = points.new_zeros(self.n_columns, points.shape[1])
        for columns, values in zip(self.columns.T, self.values.T):
            sums += sum_by(columns, points * values[:, None], self.n_columns)
        return sums

    def gram(self) -> Tensor:
        """Give the products of the columns with one another."""
        places = self.columns[:, :, None] * self.n_columns + self.columns[:, None, :]
        products = self.values[:, :, None] * self.values[:, None, :]
        return sum_by(places.flatten(), products.flatten(), self.n_columns**2).view(self.n_columns, -1)

    def occupied(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Go through the columns that are not all zero: the column's number, its cells and their values."""
        for column, entries in enumerate(self._entries):
            values = self.values.flatten()[entries, None]
            if values.any():
                yield column, entries // self.columns.shape[1], values
