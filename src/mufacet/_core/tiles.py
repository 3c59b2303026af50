"""Sparse counts cut into equal tiles, so that a training step has fixed shapes and needs nothing from the host."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.sparse import coo_matrix, csr_matrix
from torch import Tensor

from .sparse import per_entry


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


def pick(table: Tensor, index: Tensor) -> Tensor:
    """Give ``table[index]`` for a one-element index, without reading the index on the host."""
    return table.index_select(0, index).squeeze(0)


@dataclass(frozen=True)
class Tiles:
    """The non-zeros of each minibatch in each block of features, padded with zeros to one length."""

    positions: Tensor
    values: Tensor
    n_blocks: int

    @classmethod
    def cut(cls, matrix: csr_matrix, minibatches: np.ndarray, blocks: np.ndarray, device: torch.device) -> Self:
        """Cut ``matrix`` along the rows listed in ``minibatches`` and the columns listed in ``blocks``."""
        (n_batches, height), (n_blocks, width) = minibatches.shape, blocks.shape
        dealt = matrix[minibatches.ravel()][:, blocks.ravel()]
        batch, row = np.divmod(np.arange(n_batches * height, dtype=np.int32), np.int32(height))
        block, column = np.divmod(dealt.indices, np.int32(width))
        tile, position = per_entry(dealt, batch * n_blocks) + block, per_entry(dealt, row * width) + column
        entries = coo_matrix((dealt.data, (tile, position)), shape=(n_batches * n_blocks, height * width))
        entries.has_canonical_format = True  # No entry repeats, and the order in a tile is free: spare the sort.
        by_tile = entries.tocsr()
        lengths = np.diff(by_tile.indptr)
        filled = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        positions, values = np.zeros(filled.shape, np.int32), np.zeros(filled.shape, np.float32)
        positions[filled], values[filled] = by_tile.indices, by_tile.data
        return cls(torch.as_tensor(positions, device=device), torch.as_tensor(values, device=device), n_blocks)

    def entries(self, minibatch: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        """Give one tile's flat positions and values."""
        tile = minibatch * self.n_blocks + block
        return pick(self.positions, tile).long(), pick(self.values, tile)
