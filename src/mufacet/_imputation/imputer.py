"""Estimates of every feature of every modality, from either model's embedding."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from mufacet._data.chunk import Chunk, Kind
from mufacet._embedding.joint import JointSpace
from mufacet._imputation.basis import Basis
from mufacet._imputation.bridge import Bridge
from mufacet._imputation.readout import LinearReadout, Readout
from mufacet._runtime.devices import row_blocks


class Imputer(nn.Module):
    """A read-out for each modality, and for antibodies a bridge from the other modalities."""

    def __init__(self, kinds: dict[str, Kind], is_counts: dict[str, bool]) -> None:
        super().__init__()
        self.names = list(kinds)
        self.basis = Basis()
        self.readouts: Any = nn.ModuleList(Readout() if is_counts[name] else LinearReadout() for name in kinds)
        antibodies = [name for name, kind in kinds.items() if kind == "adt" and is_counts[name] and len(kinds) > 1]
        self.bridges: Any = nn.ModuleList(map(Bridge, antibodies))

    def fit(self, joint: JointSpace, cells: Chunk, positions: Tensor, embedding: Tensor, seed: int) -> None:
        """Learn from cells with these positions in the joint space and this embedding."""
        terms = self.basis.fit_transform(embedding, cells, seed)
        for name, readout in zip(self.names, self.readouts, strict=True):
            readout.fit(cells.counts[name], terms, self.basis.precision, seed)
        for bridge in self.bridges:
            bridge.fit(joint, cells, positions, seed)

    def estimate(
        self,
        name: str,
        joint: JointSpace,
        cells: Chunk,
        embedding: Tensor,
        features: np.ndarray,
        library_size: float | None,
    ) -> np.ndarray:
        """Give cells by some ``features`` of one modality."""
        counts, readout = cells.counts[name], self.readouts[self.names.index(name)]
        n_features = counts.matrix.shape[1]
        columns = slice(None) if np.array_equal(features, np.arange(n_features)) else features
        terms = self.basis(embedding, cells)
        values = np.empty((len(cells), len(features)), np.float32)
        for rows in row_blocks(len(cells), 4 * n_features, terms.device):
            values[rows] = readout(counts.take(rows), terms[rows], library_size)[:, columns].numpy(force=True)
        for bridge in self.bridges:
            if bridge.name == name and not counts.measured.all():
                lacking = cells.take(~counts.measured)
                predicted = bridge(joint, lacking, joint.transform(lacking), library_size)
                values[~counts.measured] = predicted[:, columns].numpy(force=True)
        return values
