"""Sparse counts cut into tiles, so that a training step has fixed shapes and needs nothing from the host."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mufacet._linalg.sparse import SparseMatrix
from mufacet._runtime.devices import pick


def deal_features(features: np.ndarray, detected: np.ndarray, max_width: int) -> np.ndarray:
    """Deal features into blocks with about equally many non-zeros; the few rarest that are left over sit out."""
    n_blocks = -(-len(features) // max_width)
    width = len(features) // n_blocks
    return features[np.argsort(-detected, kind="stable")][: n_blocks * width].reshape(width, n_blocks).T.copy()


def deal_cells(n_cells: int, batch_size: int, seed: int) -> np.ndarray:
    """Shuffle cells into minibatches of one size; a few cells appear twice, so that no minibatch is short."""
    n_batches = -(-n_cells // batch_size)
    order = np.random.default_rng(seed).permutation(n_cells)
    return np.resize(order, (n_batches, -(-n_cells // n_batches)))


@dataclass(frozen=True)
class Tiles:
    """The non-zeros of each minibatch in each block of features, one tile after another.

    ``spans`` holds each tile's start and length, and ``window`` counts up to the greatest length.
    """

    positions: Tensor
    values: Tensor
    spans: Tensor
    window: Tensor

    @classmethod
    def cut(cls, matrix: SparseMatrix, minibatches: np.ndarray, blocks: np.ndarray) -> Self:
        """Cut ``matrix`` along the rows listed in ``minibatches`` and the columns listed in ``blocks``."""
        (n_batches, height), (n_blocks, width) = minibatches.shape, blocks.shape
        is_in_order = np.array_equal(blocks.ravel(), np.arange(matrix.shape[1]))
        dealt = (matrix if is_in_order else matrix.take_columns(blocks.ravel())).take_rows(minibatches.ravel())
        batch, row = np.divmod(np.arange(n_batches * height, dtype=np.int32), np.int32(height))
        tile, position = dealt.columns // width, dealt.of_rows(row * width)
        position += dealt.columns
        position -= tile * width
        tile += dealt.of_rows(batch * n_blocks)
        offsets, positions, values = dealt.moved(tile, position, (n_batches * n_blocks, height * width)).tensors
        spans = torch.stack([offsets[:-1], offsets.diff()], dim=1).long().unflatten(0, (n_batches, n_blocks))
        return cls(positions, values, spans, torch.arange(int(spans[..., 1].max()), device=spans.device))

    def entries(self, minibatch: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        """Give one tile's flat positions and values, padded to one length with zeros at arbitrary positions."""
        start, length = pick(pick(self.spans, minibatch), block)
        entries = (start + self.window).clamp_max(len(self.values) - 1)
        values = self.values.index_select(0, entries) * (self.window < length)
        return self.positions.index_select(0, entries).long(), values
