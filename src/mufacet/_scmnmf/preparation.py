"""From cells to the matrix that is factorised, and to the positions among which neighbours are found."""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._data.chunk import Chunk, Kind
from mufacet._embedding.joint import JointSpace, Placement
from mufacet._fitted import Fitted
from mufacet._linalg.scaled_pattern import Normalized
from mufacet._scmnmf.coverage import Block
from mufacet._scmnmf.target import Completed, Target

DECODER_RIDGE = 1e-3


class Preparation(Fitted):
    """Normalises, weights and batch-corrects the modalities.

    Each modality is scaled so that the variance in its leading components is its share, and the shares sum to one.
    That is the unit of the objective, in which the default weights of the penalties suit all data alike.

    ``decoder`` regresses the features on the joint space, with the intercept first. It carries what is learned in
    that space over to the features: a cell's batch effect, and a guess at what it did not measure.
    """

    center: Tensor
    decoder: Tensor

    def __init__(self, kinds: dict[str, Kind]) -> None:
        super().__init__("center", "decoder")
        self.joint = JointSpace(kinds)

    @property
    def features(self) -> dict[str, Tensor]:
        """The positions of the features that are factorised, among all of each modality's."""
        return {name: pca.normalizer.features for name, pca in self.joint.pcas.items()}

    @property
    def scales(self) -> Tensor:
        """The number by which each modality's normalised values are multiplied."""
        signal = torch.stack([pca.variances.sum() for pca in self.joint.pcas.values()])
        shares = signal.new_tensor(list(self.joint.modality_weights().values()))
        level = torch.stack([pca.mean.square().sum() for pca in self.joint.pcas.values()])
        # A modality that varies by rounding alone has no scale, and is left out.
        return torch.where(signal > 1e-10 + 1e-9 * level, (shares / signal).sqrt(), 0)

    @property
    def noise(self) -> Tensor:
        """The standard deviation of the noise in each modality's part of the target."""
        return self.scales * torch.stack([pca.noise for pca in self.joint.pcas.values()]).sqrt()

    def per_feature(self, by_modality: Tensor) -> Tensor:
        """Repeat one number a modality for each of its features in the target."""
        return torch.cat([x.expand(len(kept)) for x, kept in zip(by_modality, self.features.values(), strict=True)])

    def fit_transform(
        self, cells: Chunk, seed: int, shares: dict[str, float] | None = None
    ) -> tuple[Completed, Tensor]:
        """Learn from some cells and transform them; ``shares`` overrides those found from the data."""
        values = {name: part.normalizer.fit_transform(cells.counts[name]) for name, part in self.joint.pcas.items()}
        placed = self.joint.fit_placement(self.joint.fit_scores(cells, seed, values), cells, seed, shares)
        target, points = self._uncorrected_target(cells, values), placed.corrected + placed.offsets
        self.center = placed.points.mean(0)
        basis = torch.cat([target.ones, points.T])
        ridge = DECODER_RIDGE * len(points) * basis.var(1, correction=0)
        self.decoder = target.regress(basis, ridge)
        return self._corrected(target, placed, cells)

    def transform(self, cells: Chunk) -> tuple[Completed, Tensor]:
        """Give the cells' data and their :meth:`positions`."""
        values = {name: part.normalizer.transform(cells.counts[name]) for name, part in self.joint.pcas.items()}
        placed = self.joint.place(self.joint.scores(cells, values), cells)
        return self._corrected(self._uncorrected_target(cells, values), placed, cells)

    def positions(self, cells: Chunk) -> Tensor:
        """Give the cells' unit vectors in the corrected joint space."""
        return normalize(self.joint.transform(cells) - self.center)

    def adapted(self, cells: Chunk) -> Self:
        """Give a copy that has also learned the effects of these cells' unseen batches."""
        return deepcopy(self, {id(self.joint): self.joint.adapted(cells)})

    def _uncorrected_target(self, cells: Chunk, normalized: dict[str, Normalized]) -> Target:
        blocks = []
        for (name, features), scale in zip(self.features.items(), self.scales.tolist(), strict=True):
            counts = cells.counts[name]
            panels = counts.panels[:, features.numpy(force=True)]
            blocks.append(Block(normalized[name].scaled_in_place(scale), counts.panel, panels))
        return Target(blocks)

    def _corrected(self, target: Target, placed: Placement, cells: Chunk) -> tuple[Completed, Tensor]:
        if cells.n_levels or cells.covariates.size:
            target.offsets, target.decoder = placed.offsets.T.contiguous(), self.decoder[1:]
        data = Completed(target, torch.cat([target.ones, placed.corrected.T]), self.decoder)
        return data, normalize(placed.points - self.center)
