"""The decoders: from either model's embedding to an estimate of every feature of every modality."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from mufacet._data.chunk import Chunk, Kind
from mufacet._embedding.joint import JointSpace
from mufacet._fitted import Fitted
from mufacet._imputation.background import Background
from mufacet._imputation.basis import Basis
from mufacet._imputation.bridge import Bridge
from mufacet._imputation.hidden import hidden_units
from mufacet._imputation.readout import LinearReadout, Readout

# Hidden units are scaled to about the spread of the other terms, so that one ridge serves all.
HIDDEN_SCALE = 0.15


class Imputer(Fitted):
    """A decoder for each modality, and for antibodies their background and a bridge from the other modalities.

    ``hidden`` (modalities by dimensions and a bias by units) holds the hidden layers that training gave, if any. The
    output layers are solved for when they are first needed, from the training cells at ``pending_rows``.
    """

    hidden: Tensor
    hidden_means: Tensor
    pending_rows: Tensor
    pending_positions: Tensor
    pending_embedding: Tensor

    def __init__(self, kinds: dict[str, Kind], is_counts: dict[str, bool]) -> None:
        super().__init__("hidden", "hidden_means", "pending_rows", "pending_positions", "pending_embedding")
        self.names = list(kinds)
        self.antibodies = [name for name, kind in kinds.items() if kind == "adt" and is_counts[name]]
        self.basis = Basis()
        self.readouts: Any = nn.ModuleList(Readout() if is_counts[name] else LinearReadout() for name in kinds)
        self.bridges: Any = nn.ModuleList(map(Bridge, self.antibodies if len(kinds) > 1 else []))
        self.backgrounds: Any = nn.ModuleList(Background() for _ in self.antibodies)

    def defer(self, rows: np.ndarray, positions: Tensor, embedding: Tensor, hidden: Sequence[Tensor] = ()) -> None:
        """Note some training cells' rows, joint positions and embedding, and the decoders' ``hidden`` layers."""
        self.pending_rows = torch.as_tensor(rows, device=positions.device)
        self.pending_positions, self.pending_embedding = positions.contiguous(), embedding.contiguous()
        self.hidden = torch.stack(list(hidden)).detach() if hidden else positions.new_empty(0)

    def fit(self, joint: JointSpace, cells: Chunk, seed: int) -> None:
        """Solve for the output layers, given the counts of the pending cells."""
        embedding = self.pending_embedding
        terms = self.basis.fit_transform(embedding, cells, seed)
        if len(self.hidden):
            self.hidden_means = torch.stack([hidden_units(embedding, layer).mean(0) for layer in self.hidden])
        for name, readout in zip(self.names, self.readouts, strict=True):
            own = self._with_hidden(name, terms, embedding)
            precision = pad(self.basis.precision, (0, own.shape[1] - terms.shape[1]), value=1.0)
            readout.fit(cells.counts[name], own, precision, seed)
        for bridge in self.bridges:
            bridge.fit(joint, cells, self.pending_positions, seed)

    def forget_pending(self) -> None:
        """Mark the fit as complete."""
        self.pending_rows, self.pending_positions, self.pending_embedding = (self.hidden.new_empty(0) for _ in range(3))

    def estimate(
        self, name: str, joint: JointSpace, cells: Chunk, embedding: Tensor, batches: Sequence[int] = ()
    ) -> Tensor:
        """Give cells by features at the cells' own depth: as they are, or as the mean over some ``batches``."""
        counts, readout = cells.counts[name], self.readouts[self.names.index(name)]
        terms, *elsewhere = (
            self._with_hidden(name, self.basis(embedding, each), embedding)
            for each in (cells, *(_moved_to(cells, batch) for batch in batches))
        )
        values = readout(counts, terms, elsewhere)
        for bridge in self.bridges:
            if bridge.name == name and not counts.measured.all():
                lacking = cells.take(~counts.measured)
                predicted = bridge(joint, lacking, joint.transform(lacking))
                if batches:
                    # The bridge knows no batches, so its prediction is moved by the decoder's effect of them.
                    average = self._with_hidden(name, self.basis(embedding, _moved_to(cells, None)), embedding)
                    effect = (values / readout.rates(average))[~counts.measured]
                    predicted = normalize(predicted * effect, p=1) * predicted.sum(1, keepdim=True)
                values[~counts.measured] = predicted
        return values

    def _with_hidden(self, name: str, terms: Tensor, embedding: Tensor) -> Tensor:
        if not len(self.hidden):
            return terms
        number = self.names.index(name)
        units = hidden_units(embedding, self.hidden[number]) - self.hidden_means[number]
        return torch.cat([terms, HIDDEN_SCALE * units], dim=1)


def _moved_to(cells: Chunk, batch: int | None) -> Chunk:
    """Put all cells in one batch or, for ``None``, in an unseen one, which is estimated as the average."""
    groups = cells.groups.copy()
    groups[:, 0] = cells.n_levels[0] if batch is None else batch
    return replace(cells, groups=groups)
