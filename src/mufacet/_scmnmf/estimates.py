"""Estimating one modality in any cell."""

import torch
from torch import Tensor, nn

from mufacet._core.cells import Cells, Kind
from mufacet._scmnmf.preparation import Preparation
from mufacet._scmnmf.readout import AntibodyReadout, Bridge, RateReadout


class Estimator(nn.Module):
    """The readouts of one modality, from a ``basis`` that stacks W and B with one cell a column."""

    def __init__(self, name: str, kind: Kind, is_counts: bool, is_alone: bool) -> None:
        super().__init__()
        self.name = name
        is_antibodies = is_counts and kind == "adt"
        self.readout = AntibodyReadout() if is_antibodies else RateReadout(is_counts, kind == "atac")
        self.bridge = Bridge() if is_antibodies and not is_alone else None

    def fit(self, preparation: Preparation, cells: Cells, points: Tensor, basis: Tensor, seed: int) -> None:
        """Learn from cells at these ``points`` of the joint space."""
        counts, depth = cells.counts[self.name], preparation.depth(self.name, cells)
        self.readout.fit(counts, depth, basis)
        if self.bridge is not None:
            self.bridge.fit(counts, depth, preparation.without(self.name, points), seed)

    def forward(
        self, preparation: Preparation, cells: Cells, basis: Tensor, features: Tensor, library_size: float | None
    ) -> Tensor:
        """Give cells by ``features``, at each cell's own depth or at ``library_size``."""
        depth = preparation.depth(self.name, cells)
        if library_size is not None:
            depth = torch.full_like(depth, library_size)
        values = self.readout(basis, depth, features)
        if self.bridge is not None and (lacking := ~cells.counts[self.name].measured).any():
            others = preparation.without(self.name, preparation.positions(cells.take(lacking)))
            values[lacking] = self.bridge(others, depth[lacking], features)
        return values

    def reorder_last(self, order: Tensor) -> None:
        """Follow a reordering of the last rows of the basis."""
        last = self.readout.coefficients[-len(order) :]
        last.copy_(last[order])
