"""Which entries of the data were measured, and products over those entries alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mufacet._linalg.scaled_pattern import Normalized

Index = slice | Tensor


@dataclass(frozen=True)
class Block:
    """One modality's part of the data, with ``panel`` and ``panels`` as in :class:`~mufacet._data.chunk.Counts`."""

    matrix: Normalized
    panel: np.ndarray
    panels: np.ndarray

    @classmethod
    def complete(cls, matrix: Normalized) -> Self:
        """Wrap a matrix in which every entry was measured."""
        return cls(matrix, np.zeros(matrix.shape[0], np.int64), np.ones((1, matrix.shape[1]), dtype=bool))


@dataclass(frozen=True)
class Coverage:
    """The block of ``cells[i]`` and ``features[j]`` was measured where ``measured[i, j]`` is 1.

    The groups of features depend only on the modalities' panels, so all chunks of a data set share them.
    """

    cells: list[Index]
    features: list[Index]
    measured: Tensor

    @classmethod
    def of(cls, blocks: Sequence[Block], like: Tensor) -> Self:
        """Group the cells by their panels, and each modality's features by the panels that hold them."""
        cell_group, one_cell = _distinct(np.column_stack([block.panel for block in blocks]))
        features, measured, start = [], [], 0
        for block in blocks:
            feature_group, one_feature = _distinct(block.panels.T)
            features += _members(feature_group, start, like.device)
            panel = block.panel[one_cell]
            measured.append(block.panels[:, one_feature][panel] & (panel >= 0)[:, None])
            start += block.matrix.shape[1]
        return cls(_members(cell_group, 0, like.device), features, torch.as_tensor(np.hstack(measured)).to(like))

    def cell_products(self, a: Tensor, b: Tensor) -> Tensor:
        """Give ``a @ b.T`` over the cells that measured each group of features."""
        products = torch.stack([a[:, cells] @ b[:, cells].T for cells in self.cells])
        return torch.tensordot(self.measured.T, products, dims=1)

    def feature_products(self, a: Tensor, b: Tensor) -> Tensor:
        """Give ``a @ b.T`` over the features that each group of cells measured."""
        products = torch.stack([a[:, features] @ b[:, features].T for features in self.features])
        return torch.tensordot(self.measured, products, dims=1)

    def project(self, rows: Tensor, scores: Tensor, loadings: Tensor) -> Tensor:
        """Multiply each cell of the measured part of ``scores.T @ loadings`` by each of ``rows``."""
        product = rows.new_empty(len(rows), scores.shape[1])
        for cells, overlap in zip(self.cells, self.feature_products(rows, loadings), strict=True):
            product[:, cells] = overlap @ scores[:, cells]
        return product

    def collect(self, rows: Tensor, scores: Tensor, loadings: Tensor) -> Tensor:
        """Multiply each feature of the measured part of ``scores.T @ loadings`` by each of ``rows``."""
        product = rows.new_empty(len(rows), loadings.shape[1])
        for features, overlap in zip(self.features, self.cell_products(rows, scores), strict=True):
            product[:, features] = overlap @ loadings[:, features]
        return product


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each row's group of equals, and one row of each. Sorting rows as bytes is far faster than ``axis=0``."""
    rows = np.ascontiguousarray(rows)
    keys = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return group, first


def _members(group: np.ndarray, start: int, device: torch.device) -> list[Index]:
    """List each group's positions, as a slice where they are consecutive, so that indexing copies nothing."""
    positions = np.split(start + np.argsort(group, kind="stable"), np.bincount(group).cumsum()[:-1])
    return [
        slice(int(p[0]), int(p[-1]) + 1) if p[-1] - p[0] + 1 == len(p) else torch.as_tensor(p, device=device)
        for p in positions
    ]
