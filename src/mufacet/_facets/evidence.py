"""The one test for a real facet: two levels have a gap between them, and hold the same kinds of cell.

References
----------
Buneman (1974), A note on the metric properties of trees: the four-point condition.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from scipy.stats import binom
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._facets.sample import FEW_CELLS, Sample, level_means, n_levels
from mufacet._facets.splits import Discriminant
from mufacet._linalg.kmeans import group_means

# Gaussians that are four standard deviations apart have a gap of 0.65; at three it is 0.35.
MIN_GAP = 0.4
MAX_PVALUE = 1e-4
N_FOLDS = 4
# Cells are counted in windows of this half-width: at the means of the sides, 0 and 1, and at three places between.
WINDOW = 0.15
# Single samples of blood reach 0.24, and a study of cells joined to one of nuclei has 0.31.
MIN_CONSISTENCY = 0.28
# Consistency is that of this share of the cells, the worst, so that a split of only some types fails.
WORST_SHARE = 0.2
# A type may be this many times rarer on one side. Beyond that, a few doublets could stand in for it.
MAX_IMBALANCE = 4


class Gap(NamedTuple):
    """Held-out cells counted between two sides, and in an equal window at the thinner of the two."""

    between: int
    peak: int

    @property
    def depth(self) -> float:
        """1 where nothing lies between the sides; at most 0, but for chance, where they are one hump."""
        return 1 - (self.between + 1) / (self.peak + 1)

    @property
    def pvalue(self) -> float:
        """The chance of so deep a gap, at the best of three places, in any distribution with one peak."""
        return min(1.0, 3 * float(binom.cdf(self.between, self.between + self.peak, 0.5)))

    @property
    def is_real(self) -> bool:
        """Whether the gap is both deep and beyond chance."""
        return self.depth >= MIN_GAP and self.pvalue <= MAX_PVALUE


def held_out_positions(cells: Sample, splits: Tensor) -> Tensor:
    """Place every cell on a line that was learned without it, with the sides' means at 0 and 1; splits by cells."""
    model = Discriminant(cells.points, cells.batches)
    folds = (torch.arange(len(cells)) % N_FOLDS != torch.arange(N_FOLDS)[:, None]).float()
    learns, sides = folds.repeat(len(splits), 1), (2.0 * splits - 1).repeat_interleave(N_FOLDS, 0)
    # The split has seen every cell, and a few steps without some let it forget them.
    for _ in range(N_FOLDS):
        odds = model.log_odds(sides, learns)
        sides = odds.tanh()
    positions, split = torch.empty_like(odds), splits.repeat_interleave(N_FOLDS, 0)
    # Each fold has a scale of its own, and so has each donor, whose sides are farther apart if they respond more.
    for rows in [torch.arange(len(cells)), *(rows for rows, _ in model.batches)]:
        own, upper = odds[:, rows], split[:, rows]
        low, high = ((own * side).sum(1, keepdim=True) / side.sum(1, keepdim=True) for side in (1 - upper, upper))
        positions[:, rows] = ((own - low) / (high - low)).where(high > low, upper)
    return (positions * (1 - learns)).view(len(splits), N_FOLDS, len(cells)).sum(1)


def count_gaps(positions: Tensor, groups: Tensor) -> list[Gap]:
    """Count the gap in each group of cells."""
    inside = (positions[:, None] - torch.tensor([0, 1, 0.5 - WINDOW, 0.5, 0.5 + WINDOW])).abs() < WINDOW
    counts = torch.zeros(n_levels(groups), 5, dtype=torch.long).index_add_(0, groups, inside.long())
    return [Gap(min(row[2:]), min(row[:2])) for row in counts.tolist()]


def pooled_gap(positions: Tensor, batches: Tensor) -> tuple[Gap, Tensor]:
    """Give the gap and the cells that show it: all of them, or else those of two or more donors who each do."""
    rows = torch.ones(len(positions), dtype=torch.bool)
    (gap,) = count_gaps(positions, 0 * batches)
    clear = torch.tensor([own.is_real for own in count_gaps(positions, batches)])
    if not gap.is_real and clear.sum() > 1:
        rows = clear[batches]
        (gap,) = count_gaps(positions[rows], 0 * batches[rows])
    return gap, rows


def split_gap(cells: Sample, split: Tensor) -> Gap:
    """Give the held-out gap of one split."""
    return pooled_gap(held_out_positions(cells, split[None])[0], cells.batches)[0]


def at_equal_depth(cells: Sample, split: Tensor) -> Sample:
    """Take out what depth does to cells of one kind and side, which leaves a condition and removes a mere depth."""
    depths = cells.depths - cells.depths.mean(0)
    # The effect is curved: the shallowest cells move most.
    depths = torch.cat([depths, depths.square() - depths.square().mean(0)], 1)
    within = depths - level_means(depths, 2 * cells.clusters + split)
    # The penalty keeps a measure that hardly varies within the sides from explaining the distance between them.
    gram = within.T @ within / len(cells) + 1e-2 * torch.eye(within.shape[1])
    slopes = torch.linalg.solve(gram, within.T @ cells.points / len(cells))
    return replace(cells, points=cells.points - depths @ slopes)


def consistency(cells: Sample, split: Tensor) -> float:
    """Measure how well the clusters on the two sides of a split form parallelograms: 0 in a tree, 1 in a grid.

    Each cluster is paired with the most similar one across the split. Two pairs form a parallelogram if the shifts
    across point the same way and the offsets along the sides agree. In a tree of types, whose branches are unrelated,
    one of the two always fails.
    """
    means, sizes = group_means(cells.points, 2 * cells.clusters + split, 2 * n_levels(cells.clusters))
    sizes = sizes.view(-1, 2)
    present = (2 * sizes >= FEW_CELLS) & (FEW_CELLS * sizes >= sizes.sum(1, keepdim=True))
    if present.sum(0).min() < 2:
        return 0.0
    first, second = (means[side::2][present[:, side]] for side in (0, 1))
    p, q = (normalize(sizes[present[:, side], side].float(), 1, 0) for side in (0, 1))
    similarity = normalize(first - p @ first) @ normalize(second - q @ second).T
    i = torch.cat([torch.arange(len(p)), (similarity * _credit(q, p[:, None])).argmax(0)])
    j = torch.cat([(similarity * _credit(p[:, None], q)).argmax(1), torch.arange(len(q))])
    shares, partners = torch.cat([p, q]), torch.cat([len(p) + j[: len(p)], i[len(p) :]])
    credit = _credit(partners.bincount(shares, len(shares)), shares)[partners]

    shifts = second[j] - first[i]
    near, far, skew = (torch.cdist(corners, corners).square() for corners in (first[i], second[j], shifts))
    # A shift may be of any size in each type, but two types must be about as far apart on both sides.
    across, along = normalize(shifts) @ normalize(shifts).T, 1 - (skew + 1e-9) / (near + far + 1e-9)
    agreement = 2 / (1 / across.clamp_min(1e-9) + 1 / along.clamp_min(1e-9)) * torch.minimum(credit[:, None], credit)
    # Neighbouring clusters agree whatever the split, so a parallelogram counts by its length.
    weights = shares[:, None] * shares * torch.maximum(near, far) + 1e-12
    scores, order = ((agreement * weights).sum(1) / weights.sum(1)).sort()
    counted = (weights.sum(1)[order].cumsum(0) / weights.sum() / WORST_SHARE).clamp_max(1)
    return float(scores @ counted.diff(prepend=torch.zeros(1)))


def _credit(own: Tensor, partner: Tensor) -> Tensor:
    """Give the part of some clusters that their partner is common enough to stand for; both are shares."""
    return (MAX_IMBALANCE * partner / own).clamp_max(1)
