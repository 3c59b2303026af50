"""From cells to the matrix that is factorised, and to the positions among which neighbours are found."""

from copy import deepcopy
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._core.cells import Cells, Kind
from mufacet._core.fitted import Fitted
from mufacet._core.joint import JointReduction
from mufacet._scmnmf.target import Target

DECODER_RIDGE = 1e-3


class Preparation(Fitted):
    """Normalises, weights and batch-corrects the modalities.

    Each modality is scaled so that the variance in its leading components is its share, and the shares sum to one.
    That is the unit of the objective, in which the default weights of the penalties suit all data alike.
    """

    shares: Tensor
    stretch: Tensor
    centre: Tensor
    decoder: Tensor

    def __init__(self, kinds: dict[str, Kind]) -> None:
        super().__init__("shares", "stretch", "centre", "decoder")
        self.joint = JointReduction(kinds)

    @property
    def features(self) -> dict[str, Tensor]:
        """The positions of the features that are factorised, among all of each modality's."""
        return {name: reduction.normalizer.features for name, reduction in self.joint.reductions.items()}

    @property
    def scales(self) -> Tensor:
        """The number by which each modality's normalised values are multiplied."""
        signal = torch.stack([reduction.variances.sum() for reduction in self.joint.reductions.values()])
        return (self.shares / signal).sqrt()

    @property
    def noise(self) -> Tensor:
        """The standard deviation of the noise in each modality's part of the target."""
        return self.scales * torch.stack([reduction.noise for reduction in self.joint.reductions.values()]).sqrt()

    def per_feature(self, by_modality: Tensor) -> Tensor:
        """Repeat one number a modality for each of its features in the target."""
        return torch.cat(
            [value.expand(len(kept)) for value, kept in zip(by_modality, self.features.values(), strict=True)]
        )

    def fit_transform(self, cells: Cells, seed: int, shares: list[float] | None = None) -> tuple[Target, Tensor]:
        """Learn from some cells and transform them; ``shares`` overrides those found from the data."""
        points = self.joint.fit_uncorrected(cells, seed)
        found = points.new_tensor(list(self.joint.modality_weights().values()))
        self.shares = found if shares is None else points.new_tensor(shares) / sum(shares)
        self.stretch = (
            (self.shares / found.clamp(min=1e-12))
            .sqrt()
            .repeat_interleave(torch.tensor(self.joint.widths, device=points.device))
        )
        target, offsets = self._uncorrected_target(cells), self.joint.offsets(points, cells)
        self.centre = (points - offsets).mean(0)
        if cells.n_levels or cells.covariates.size:
            # Batch effects are found in the joint space; this regression says what a move there does to each feature.
            self.decoder = target.regress(torch.cat([target.ones, points.T]), DECODER_RIDGE)[1:]
        return self._corrected(target, points, offsets)

    def transform(self, cells: Cells) -> tuple[Target, Tensor]:
        """Give the cells' target, and their unit vectors in the corrected joint space."""
        points = self.joint.uncorrected(cells)
        return self._corrected(self._uncorrected_target(cells), points, self.joint.offsets(points, cells))

    def adapted(self, cells: Cells) -> Self:
        """Give a copy that has also learned the effects of these cells' unseen batches."""
        return deepcopy(self, {id(self.joint): self.joint.adapted(cells)})

    def _uncorrected_target(self, cells: Cells) -> Target:
        blocks = []
        for (name, reduction), scale in zip(self.joint.reductions.items(), self.scales.tolist(), strict=True):
            counts, normalizer = cells.counts[name], reduction.normalizer
            panels = counts.panels[:, normalizer.features.numpy(force=True)]
            blocks.append(replace(counts, matrix=normalizer.transform(counts) * scale, panels=panels, preferred=None))
        return Target(blocks, self.shares.device)

    def _corrected(self, target: Target, points: Tensor, offsets: Tensor) -> tuple[Target, Tensor]:
        if len(self.decoder):
            target.offsets, target.decoder = offsets.T.contiguous(), self.decoder
        return target, normalize((points - offsets - self.centre) * self.stretch)
