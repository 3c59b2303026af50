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
HALF_DEPTH = 0.2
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
        # A state of poorly measured cells becomes unlikely, but stays: it may be a type that has few counts by nature.
        self.sizes = members.T @ _quality(self._relative_depth(evidence, cells), cells) + 1e-3
        self.usual_open = ((self._left_open(evidence).log() * measured).sum(0) / measured.sum(0).clamp_min(1)).exp()

    def transform(self, points: Tensor, shares: Tensor, cells: Measurement) -> tuple[Tensor, Tensor, Tensor]:
        """Give the weighted points, the weights (cells by modalities) and the points expected of each cell's state."""
        measured = cells.measured.float()
        evidence = self._evidence(points, measured)
        depth, telling = self._relative_depth(evidence, cells), self._left_open(evidence) / self.usual_open
        quality = _quality(depth, cells)
        well = _kept(quality, shares, measured)
        scores = (evidence * well.T[:, :, None]).sum(0) + self.sizes.amin(1).log()
        expected = floored_softmax(scores) @ self.states

        # A poor measurement fades towards the average cell, so that part of its scatter goes.
        scatter, signal = points - expected, expected - self.sizes[:, 0] @ self.states / self.sizes[:, 0].sum()
        fading = ((scatter * signal) @ self.blocks) / (signal.square() @ self.blocks + self.noise)
        scatter -= ((1 - well) * fading) @ self.blocks.T * signal
        # Noise grows as depth falls. The part of the rest that it explains goes too, down to the usual size.
        within_noise = (self.noise / (scatter.square() @ self.blocks).clamp_min(1e-30)).sqrt().clamp_max(1)
        kept = torch.lerp((1 - within_noise.square() / depth).maximum(within_noise), torch.ones_like(well), well)
        # Where a modality tells less than usual, its scatter shrinks further. Neither step moves a cell further than
        # noise would, so a type that has no state of its own stays apart.
        kept *= 1 - within_noise * (1 - _kept(telling, shares, measured).sqrt())
        weights = as_weights(shares * quality * telling, measured)
        return expected + kept @ self.blocks.T * scatter, weights, expected

    def _evidence(self, points: Tensor, measured: Tensor) -> Tensor:
        """Give each modality's log likelihood of the states, as modalities by cells by states."""
        widths = self.blocks.sum(0).long().tolist()
        parts = zip((points / self.scale).split(widths, 1), (self.states / self.scale).split(widths, 1), strict=True)
        return torch.stack([closeness(x, has[:, None].expand_as(x), own) for has, (x, own) in zip(measured.T, parts)])

    def _by_others(self, evidence: Tensor) -> Tensor:
        """Give the states' probabilities without each modality in turn, as modalities by cells by states."""
        return floored_softmax(evidence.sum(0) - evidence + self.sizes.T[:, None].log())

    def _relative_depth(self, evidence: Tensor, cells: Measurement) -> Tensor:
        """Give each modality's depth over that of the cells that are alike in the other modalities."""
        return (cells.log_depth - (self._by_others(evidence) @ self.depths.T[:, :, None])[..., 0].T).exp()

    def _left_open(self, evidence: Tensor) -> Tensor:
        """Give, as cells by modalities, the share of a modality's variance that the others leave open."""
        probabilities, widths = self._by_others(evidence), self.blocks.sum(0).long().tolist()
        states = self.states - self.states.mean(0)
        means = torch.cat([p @ part for p, part in zip(probabilities, states.split(widths, 1), strict=True)], dim=1)
        squares = states.square() @ self.blocks
        variances = (probabilities @ squares.T[:, :, None])[..., 0].T - means.square() @ self.blocks
        shares = self.sizes / self.sizes.sum(0)
        totals = (shares * squares).sum(0) - ((shares @ self.blocks.T) * states).sum(0).square() @ self.blocks
        left_open = variances.clamp_min(0) / totals.clamp_min(1e-3 * self.noise)
        return left_open + ALWAYS_OPEN


def as_weights(scores: Tensor, measured: Tensor) -> Tensor:
    """Scale scores (cells by modalities) to sum to one over the modalities that each cell has."""
    scores = (scores + 1e-12) * measured
    return scores / scores.sum(1, keepdim=True).clamp_min(1e-30)


def _quality(relative_depth: Tensor, cells: Measurement) -> Tensor:
    """Give, from 0 to 1, how well each modality was measured in each cell."""
    return (cells.trust / (1 + (HALF_DEPTH / relative_depth) ** 3)).clamp_min(MIN_QUALITY) * cells.measured


def _kept(factors: Tensor, shares: Tensor, measured: Tensor) -> Tensor:
    """Give the part of its usual weight that a modality keeps when the weights are multiplied by ``factors``."""
    average = (as_weights(shares, measured) * factors).sum(1, keepdim=True)
    return torch.where(measured > 0, (factors / average.clamp_min(1e-30)).clamp_max(1), 1)
