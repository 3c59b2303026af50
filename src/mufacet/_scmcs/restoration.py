"""The loss that teaches a count encoder to give a cell's clean scores from disturbed counts."""

import numpy as np
import torch
from torch import Tensor, nn

from mufacet._data.chunk import Chunk
from mufacet._embedding.joint import JointSpace
from mufacet._linalg.kmeans import kmeans
from mufacet._runtime.devices import pick
from mufacet._scmcs.disturbance import disturb
from mufacet._scmcs.encoder import CountEncoder, columns_of
from mufacet._scmcs.module import SCMCSModule
from mufacet._scmcs.tiles import Tiles

# With so many, the encoders' step takes as long as the fusion's, which runs beside it.
COPIES_PER_STEP = 256
# The most minibatches of copies that are made, and the most non-zero counts that they are made from.
MAX_MINIBATCHES = 64
MAX_ENTRIES = 6_000_000
HELD_OUT_MINIBATCHES = 1
HELD_OUT_SHARE = 0.05
# Cells are drawn from this many groups, each by the square root of its size, so that rare types are learned too.
N_GROUPS = 30
# The weight of all other modalities' scores, beside that of the encoder's own.
OTHERS_WEIGHT = 0.5


def restorations(
    module: SCMCSModule, cells: Chunk, scores: list[Tensor], n_steps: int, seed: int
) -> dict[str, "Restoration"]:
    """Make what each of a module's count encoders needs to train for at most so many steps."""
    return {
        name: Restoration(encoder, module.joint, name, cells, torch.cat(scores, dim=1), n_steps, seed)
        for name, encoder in zip(module.joint.names, module.encoders, strict=False)
    }


class Restoration(nn.Module):
    """An encoder with the disturbed copies that it trains on. The last minibatches are of cells that it never sees.

    The copies pass once through the same normalisation and components as a query does, so a step reads only tensors.
    ``scores`` holds the cells' clean scores, cells by joint columns.
    """

    positions: Tensor
    values: Tensor
    spans: Tensor
    window: Tensor
    centers: Tensor
    panel: Tensor
    scores: Tensor
    context: Tensor
    targets: Tensor
    weights: Tensor

    def __init__(
        self, encoder: CountEncoder, joint: JointSpace, name: str, cells: Chunk, scores: Tensor, n_steps: int, seed: int
    ) -> None:
        super().__init__()
        self.encoder, rng = encoder, np.random.default_rng(seed)
        pca, counts = joint.pcas[name], cells.counts[name]
        features = pca.normalizer.features.numpy(force=True)
        entries = COPIES_PER_STEP * min(counts.matrix.nnz / counts.measured.sum(), len(features))
        self.n_minibatches = int(np.clip(MAX_ENTRIES // entries, 1, min(MAX_MINIBATCHES, n_steps)))
        rows = self._draw(scores * joint.weights, counts.measured, rng)
        copies, drift = disturb(counts, features, rows, rng)
        reading = encoder.reading(pca, copies, drift)

        weights = torch.zeros_like(scores[rows])
        for other, columns in zip(joint.names, columns_of(joint.widths), strict=True):
            share = joint.weights[columns].square() + 1e-12
            share = share / share.sum() * (1 if other == name else OTHERS_WEIGHT / (len(joint.names) - 1))
            weights[:, columns] = (
                share * scores.new_tensor(cells.counts[other].measured[rows] & copies.measured)[:, None]
            )
        minibatches = np.arange(len(rows)).reshape(-1, COPIES_PER_STEP)
        by_copy = {"panel": reading.panel, "scores": reading.scores, "context": reading.context}
        by_copy |= {"targets": scores[rows], "weights": weights / COPIES_PER_STEP}
        tensors = {key: tensor.unflatten(0, minibatches.shape) for key, tensor in by_copy.items()}
        tensors |= vars(Tiles.cut(reading.values, minibatches, np.arange(len(encoder.read))[None]))
        for key, tensor in (tensors | {"centers": reading.centers}).items():
            self.register_buffer(key, tensor, persistent=False)

    def forward(self, turn: Tensor) -> Tensor:
        """Give the error on the minibatch whose turn it is, as a share of the variance of the clean scores."""
        return self._error(turn % self.n_minibatches)

    @torch.no_grad()
    def held_out(self) -> Tensor:
        """Give the same error for cells that the encoder does not train on."""
        numbers = torch.arange(self.n_minibatches, len(self.scores), device=self.scores.device)
        return torch.stack([self._error(number) for number in numbers[:, None]]).mean()

    def _error(self, minibatch: Tensor) -> Tensor:
        tiles = Tiles(self.positions, self.values, self.spans, self.window)
        positions, values = tiles.entries(minibatch, torch.zeros_like(minibatch))
        centered = self.centers.index_select(0, pick(self.panel, minibatch)).neg_()
        centered.view(-1).scatter_add_(0, positions, values)
        product = centered @ self.encoder.from_values
        found = self.encoder(product, pick(self.scores, minibatch), pick(self.context, minibatch))
        return ((found - pick(self.targets, minibatch)).square() * pick(self.weights, minibatch)).sum()

    def _draw(self, points: Tensor, measured: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Give the cell that each copy is made from."""
        usable = rng.permutation(np.flatnonzero(measured))
        directions = nn.functional.normalize(points[usable], dim=1)
        groups = kmeans(directions, min(N_GROUPS, len(usable)), seed=0, n_iter=4)[1].numpy(force=True)
        chances = np.bincount(groups)[groups] ** -0.5
        n_held = max(1, round(HELD_OUT_SHARE * len(usable)))
        trained, held = slice(min(n_held, len(usable) - 1), None), slice(n_held)
        return np.concatenate(
            [
                rng.choice(usable[part], n * COPIES_PER_STEP, p=chances[part] / chances[part].sum())
                for n, part in ((self.n_minibatches, trained), (HELD_OUT_MINIBATCHES, held))
            ]
        )
