"""A weight for each cell and modality, after weighted nearest neighbours (Hao et al. 2021).

A modality counts for more in a cell where the others leave more of it open, and for less where it is poorly measured.
Coordinates are not multiplied by the weights, which would part cells by their weights. A modality that counts for less
is drawn towards what is expected of it. docs/joint-space.md describes the method.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mufacet._embedding.modes import closeness, hard_centers, soft_kmeans, some_rows
from mufacet._fitted import Fitted
from mufacet._linalg.functional import floored_softmax

N_STATES = 48
N_SOFT_STEPS = 3
# In multiples of the variance of the noise: wide enough that the states within one type blend.
TEMPERATURE = 6.0
# The share of a modality's variance that the others are always taken to leave open.
ALWAYS_OPEN = 0.05
# A modality counts half in a cell that has this share of the counts of like cells.
HALF_DEPTH = 0.15
# Without a floor, a modality that holds all the signal would give way to one that holds none.
MIN_QUALITY = 0.02


class Measurement(NamedTuple):
    """Cells by modalities: whether a modality was measured, its log depth within the batch, and the batch's trust."""

    measured: Tensor
    log_depth: Tensor
    trust: Tensor

    def take(self, rows: Tensor) -> "Measurement":
        """Keep some of the cells."""
        return Measurement(*(part[rows] for part in self))


class CellWeights(Fitted):
    """A mixture of states in the joint space, by which each modality is predicted from the others."""

    blocks: Tensor  # dimensions x modalities
    scale: Tensor  # divides each column, so that a state's weight is exp(-distance^2)
    noise: Tensor  # each modality's variance round the states
    states: Tensor  # states x dimensions
    sizes: Tensor  # states x modalities: the cells in which the modality is well measured
    depths: Tensor  # states x modalities
    usual_open: Tensor

    def __init__(self) -> None:
        super().__init__("blocks", "scale", "noise", "states", "sizes", "depths", "usual_open")

    def fit(self, points: Tensor, blocks: Tensor, cells: Measurement, seed: int) -> None:
        """Learn the states from complete points (cells by dimensions)."""
        rows = some_rows(points, seed)
        points, cells = points[rows], cells.take(rows)
        self.blocks, measured = blocks, cells.measured.float()
        known = measured @ blocks.T
        start, residuals = hard_centers(points, N_STATES, seed)
        variances = (residuals.square() * known).sum(0) / known.sum(0).clamp_min(1)
        variances += 1e-6 * points.square().mean(0) + 1e-16
        self.noise = variances @ blocks
        self.scale = blocks @ (TEMPERATURE * (variances.square() @ blocks) / self.noise).sqrt()
        states = soft_kmeans(points / self.scale, torch.ones_like(points), start / self.scale, 1, N_SOFT_STEPS).centers
        self.states = states * self.scale

        evidence = self._evidence(points, measured)
        members = floored_softmax(evidence.sum(0))
        self.sizes = members.T @ measured + 1e-3
        self.depths = members.T @ (cells.log_depth * measured) / self.sizes
        self.sizes = members.T @ self._quality(evidence, cells) + 1e-3
        log_open = self._predict(evidence)[1].log()
        self.usual_open = ((log_open * measured).sum(0) / measured.sum(0).clamp_min(1)).exp()

    def transform(self, points: Tensor, shares: Tensor, cells: Measurement) -> tuple[Tensor, Tensor, Tensor]:
        """Give the weighted points, the weights (cells by modalities) and the points expected of each cell's state."""
        measured = cells.measured.float()
        evidence = self._evidence(points, measured)
        quality = self._quality(evidence, cells)
        predicted, left_open = self._predict(evidence)
        telling = left_open / self.usual_open

        # A poor measurement gives way to what the other modalities predict.
        points = torch.lerp(predicted, points, _kept(quality, shares, measured) @ self.blocks.T)
        # Where a modality tells less than usual, its scatter round the cell's state shrinks. No cell moves further
        # than noise would move it, so a type that is too rare for a state of its own stays apart.
        scores = self._evidence(points, measured).sum(0) + self.sizes.amin(1).log()
        expected = floored_softmax(scores) @ self.states
        scatter = points - expected
        bound = (self.noise / (scatter.square() @ self.blocks).clamp_min(1e-30)).sqrt().clamp_max(1)
        points = points - (bound * (1 - _kept(telling, shares, measured).sqrt())) @ self.blocks.T * scatter
        return points, as_weights(shares * quality * telling, measured), expected

    def _evidence(self, points: Tensor, measured: Tensor) -> Tensor:
        """Give each modality's log likelihood of the states, as modalities by cells by states."""
        widths = self.blocks.sum(0).long().tolist()
        parts = zip((points / self.scale).split(widths, 1), (self.states / self.scale).split(widths, 1), strict=True)
        return torch.stack([closeness(x, has[:, None].expand_as(x), own) for has, (x, own) in zip(measured.T, parts)])

    def _by_others(self, evidence: Tensor) -> Tensor:
        """Give the states' probabilities without each modality in turn, as modalities by cells by states."""
        return floored_softmax(evidence.sum(0) - evidence + self.sizes.T[:, None].log())

    def _quality(self, evidence: Tensor, cells: Measurement) -> Tensor:
        """Give, from 0 to 1, how well each modality was measured beside cells that are alike in the others."""
        usual = (self._by_others(evidence) @ self.depths.T[:, :, None])[..., 0].T
        deep = (3 * (cells.log_depth - usual - usual.new_tensor(HALF_DEPTH).log())).sigmoid()
        return (deep * cells.trust).clamp_min(MIN_QUALITY) * cells.measured

    def _predict(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        """Give each modality as the others predict it, and the share of its variance that they leave open."""
        probabilities, widths = self._by_others(evidence), self.blocks.sum(0).long().tolist()
        states = self.states - self.states.mean(0)
        means = torch.cat([p @ part for p, part in zip(probabilities, states.split(widths, 1), strict=True)], dim=1)
        squares = states.square() @ self.blocks
        variances = (probabilities @ squares.T[:, :, None])[..., 0].T - means.square() @ self.blocks
        shares = self.sizes / self.sizes.sum(0)
        totals = (shares * squares).sum(0) - ((shares @ self.blocks.T) * states).sum(0).square() @ self.blocks
        left_open = variances.clamp_min(0) / totals.clamp_min(1e-3 * self.noise)
        return means + self.states.mean(0), left_open + ALWAYS_OPEN


def as_weights(scores: Tensor, measured: Tensor) -> Tensor:
    """Scale scores (cells by modalities) to sum to one over the modalities that each cell has."""
    scores = (scores + 1e-12) * measured
    return scores / scores.sum(1, keepdim=True).clamp_min(1e-30)


def _kept(factors: Tensor, shares: Tensor, measured: Tensor) -> Tensor:
    """Give the part of its usual weight that a modality keeps when the weights are multiplied by ``factors``."""
    average = (as_weights(shares, measured) * factors).sum(1, keepdim=True)
    return torch.where(measured > 0, (factors / average.clamp_min(1e-30)).clamp_max(1), 1)
