"""Training data on the device: all cells at once where they fit, otherwise a shard at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mufacet._data.chunk import Chunk, Counts
from mufacet._data.dataset import Dataset
from mufacet._embedding.joint import JointSpace
from mufacet._embedding.normalization import Normalizer
from mufacet._imputation.basis import design_of
from mufacet._imputation.readout import targets
from mufacet._runtime.devices import free_gpu_memory
from mufacet._scmcs.tiles import Tiles, deal_cells

# Shards are kept for later epochs while their counts, at 8 bytes each, fit in this much of the host or of a free GPU.
RESIDENT_BYTES = 6e8
RESIDENT_SHARE_OF_GPU = 0.25


def exposure(counts: Counts, normalizer: Normalizer) -> np.ndarray:
    """Give each cell's total of :func:`targets`, scaled up to all features where some were not measured."""
    depth = normalizer.depth(counts)
    if counts.kind == "atac":
        matrix = counts.on(normalizer.device)
        depth *= matrix.row_lengths() / np.maximum(matrix.row_sums(), 1e-30)
    return depth


@dataclass(frozen=True)
class Observed:
    """One modality of a shard. ``panels`` is blocks by panels by features; panel 0 is that of an unmeasured cell."""

    tiles: Tiles
    log_depth: Tensor
    panel: Tensor
    panels: Tensor

    @classmethod
    def of(cls, counts: Counts, normalizer: Normalizer, minibatches: np.ndarray, blocks: np.ndarray) -> Self:
        """Cut a modality along minibatches and blocks of features."""
        like = normalizer.scale
        panels = np.pad(counts.panels, ((1, 0), (0, 0)))[:, blocks].swapaxes(0, 1)
        return cls(
            Tiles.cut(
                targets(counts, like.device, blocks.ravel()), minibatches, np.arange(blocks.size).reshape(blocks.shape)
            ),
            like.new_tensor(np.log(np.where(counts.measured, exposure(counts, normalizer), 1))[minibatches]),
            torch.as_tensor(counts.panel[minibatches].astype(np.int64) + 1, device=like.device),
            # A complete panel needs one number a cell, not one an entry.
            like.new_tensor(panels[..., :1] if counts.panels.all() else panels),
        )


@dataclass(frozen=True, eq=False)
class Shard:
    """Cells dealt into minibatches, which every tensor has as its first axis."""

    points: Tensor
    design_columns: Tensor
    design_values: Tensor
    observed: list[Observed]

    @classmethod
    def of(
        cls, cells: Chunk, points: Tensor, joint: JointSpace, blocks: list[np.ndarray], batch_size: int, seed: int
    ) -> Self:
        """Deal the cells, whose positions in the joint space are ``points``."""
        minibatches = deal_cells(len(cells), batch_size, seed)
        design = design_of(cells, points.device)
        observed = [
            Observed.of(cells.counts[name], pca.normalizer, minibatches, features)
            for (name, pca), features in zip(joint.pcas.items(), blocks, strict=True)
        ]
        return cls(points[minibatches], design.columns[minibatches], design.values[minibatches], observed)

    def __len__(self) -> int:
        return len(self.points)


def stream(
    source: Dataset,
    joint: JointSpace,
    blocks: list[np.ndarray],
    shard_size: int,
    batch_size: int,
    epochs: range,
) -> Iterator[Shard]:
    """Give the shards of each epoch, reading the cells in a new order each time unless they all fit on the device.

    An epoch's number seeds its order.
    """
    device, room = joint.weights.device, RESIDENT_BYTES
    if device.type == "cuda":
        room = RESIDENT_SHARE_OF_GPU * free_gpu_memory(device)
    for epoch in epochs:
        kept: list[Shard] = []
        n_counts = 0
        for cells in source.chunks(shard_size, shuffle_seed=epoch, bounded=False):
            shard = Shard.of(cells, joint.transform(cells), joint, blocks, batch_size, epoch)
            n_counts += sum(observed.tiles.values.numel() for observed in shard.observed)
            kept = [*kept, shard] if 8 * n_counts <= room and epoch != epochs[-1] else []
            yield shard
        while kept:
            yield from kept
