"""What speaks for a facet: its strength, its consistency across the others, and the gaps between its clusters."""

from dataclasses import dataclass

import torch
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.stats import binom
from torch import Tensor

from mufacet._facets.mixture import Mixture, fit_mixture, labels_of, marginal

_MIN_DEPTH = 0.4
MAX_PVALUE = 1e-4
_DEPTH_BINS = 8
_WINDOW = 0.15
_VALLEYS = (0.35, 0.5, 0.65)


def shared_shifts(mixture: Mixture, axis: int) -> Tensor:
    """Give, for each start and level of ``axis``, the shift averaged over the clusters of the other axes."""
    counts, means = mixture.table(axis)
    return (counts[..., None] * _within_rows(counts, means)).sum(1) / counts.sum(1)[..., None]


def strength(mixture: Mixture, axis: int) -> Tensor:
    """Give each start's variance that is explained by the shared shifts of ``axis``."""
    levels = mixture.table(axis)[0].sum(1)
    return (levels * shared_shifts(mixture, axis).square().sum(-1)).sum(1) / levels.sum(1)


def independence(mixture: Mixture, axis: int) -> Tensor:
    """Give the share of a facet's entropy that is left once the other axes are known."""
    counts, _ = mixture.table(axis)
    return _entropy(counts.flatten(1)).sub(_entropy(counts.sum(2))) / _entropy(counts.sum(1)).clamp_min(1e-6)


def consistency(mixture: Mixture, axis: int) -> Tensor:
    """Measure, from about 0 to 1, how far the means form a grid of parallel shifts.

    It is the lower of two cosines: between a facet's shift in one cluster of the other axes and its shift in the
    rest, and between the layout of those clusters at one level of the facet and their layout at the rest.
    """
    counts, means = mixture.table(axis, observed=True)
    return torch.minimum(_agreement(counts, means), _agreement(counts.mT, means.transpose(1, 2)))


def crossing_score(mixture: Mixture, axis: int) -> Tensor:
    """Give consistency times independence: 1 for a facet that splits every other cluster alike."""
    return (independence(mixture, axis) * consistency(mixture, axis)).clamp_min(0)


def certainty(mixture: Mixture, probabilities: Tensor, axis: int) -> Tensor:
    """Give the share of a facet's entropy that is removed by seeing the cell."""
    levels = marginal(probabilities, axis)
    return 1 - _entropy(levels.mT).mean(1) / _entropy(mixture.table(axis)[0].sum(1)).clamp_min(1e-6)


def depth_share(labels: Tensor, strata: Tensor, depths: Tensor) -> float:
    """Give the share of a facet's entropy, within ``strata``, that the most telling column of ``depths`` removes."""
    quantiles = torch.linspace(0, 1, _DEPTH_BINS + 1, device=depths.device)[1:-1]
    k = int(labels.max()) + 1

    def entropy_within(groups: Tensor) -> float:
        counts = torch.bincount(groups * k + labels, minlength=(int(groups.max()) + 1) * k).view(-1, k) + 1e-6
        # Miller and Madow's correction, or many small groups would seem to tell a great deal.
        bias = ((counts > 0.5).sum(1) - 1).clamp_min(0).sum() / 2
        return float(counts.sum(1) @ _entropy(counts) + bias) + 1

    bins = [torch.bucketize(depth, depth.quantile(quantiles)) for depth in depths.T.contiguous()]
    total = entropy_within(strata)
    return 1 - min([total, *(entropy_within(strata * _DEPTH_BINS + codes) for codes in bins)]) / total


@dataclass(frozen=True)
class Gap:
    """Held-out cells counted midway between two clusters, and in an equal window at the thinner of the two."""

    between: float
    peak: float
    clusters: tuple[int, int] = (0, 1)

    @property
    def depth(self) -> float:
        """1 where nothing lies between the clusters; at most 0, but for chance, where they are one hump."""
        return 1 - (self.between + 1) / (self.peak + 1)

    @property
    def pvalue(self) -> float:
        """The chance of so deep a gap in any distribution with one peak."""
        return min(1.0, len(_VALLEYS) * float(binom.cdf(round(self.between), round(self.between + self.peak), 0.5)))

    @property
    def is_real(self) -> bool:
        """Whether the gap is both deep and beyond chance."""
        return self.depth >= _MIN_DEPTH and self.pvalue <= MAX_PVALUE


def refit_on_halves(
    points: Tensor, probabilities: Tensor, n_splits: int, seed: int, allowed: Tensor | None = None
) -> tuple[Mixture, Tensor, Tensor]:
    """Refit on disjoint halves of the cells; starts ``2i`` and ``2i + 1`` share none. Also give who was included."""
    draws = torch.rand(n_splits, len(points), generator=torch.Generator().manual_seed(seed)).to(points.device) < 0.5
    included = torch.stack([draws, ~draws], 1).flatten(0, 1)
    starts = probabilities.expand(2 * n_splits, *probabilities.shape[1:])
    return *fit_mixture(points, starts, n_iter=15, included=included, allowed=allowed), included


def gaps(points: Tensor, mixture: Mixture, probabilities: Tensor, counted: Tensor, axis: int) -> list[Gap]:
    """Count the gaps along the shortest tree that joins the clusters; ``counted`` marks each start's cells."""
    counts, means = mixture.table(axis)
    shifts = shared_shifts(mixture, axis)
    white = shifts[0] @ torch.linalg.cholesky(mixture.precision[0])
    tree = minimum_spanning_tree(torch.cdist(white, white).add(1).triu(1).numpy(force=True))
    pairs = list(zip(*(ends.tolist() for ends in tree.nonzero()), strict=True))
    windows = points.new_tensor([0, 1, *_VALLEYS])
    found = points.new_zeros(len(pairs), len(windows))
    levels = labels_of(probabilities, axis)
    for start, cells in enumerate(counted):
        for number, (first, second) in enumerate(pairs):
            position = _positions(
                points[cells & ((levels[start] == first) | (levels[start] == second))],
                counts[start][:, [first, second]],
                means[start][:, [first, second]],
                shifts[start, second] - shifts[start, first],
                mixture.precision[start],
            )
            found[number] += ((position[:, None] - windows).abs() < _WINDOW).sum(0)
    return [Gap(min(row[2:]), min(row[:2]), pair) for row, pair in zip(found.tolist(), pairs, strict=True)]


def held_out_gaps(points: Tensor, probabilities: Tensor, axis: int, seed: int) -> list[Gap]:
    """Count gaps with every cell placed by a mixture that was refitted without it."""
    halves, placed, included = refit_on_halves(points, probabilities, 1, seed)
    return gaps(points, halves, placed, ~included, axis)


def _positions(points: Tensor, counts: Tensor, means: Tensor, shift: Tensor, precision: Tensor) -> Tensor:
    """Place cells along a shift, with 0 and 1 at the two means of their own row of a table."""
    distance = (shift @ precision @ shift).sqrt().clamp_min(1e-6)
    direction = precision @ shift / distance
    along, ends = points @ direction, means @ direction
    # The row is chosen blind to this direction. Otherwise rows that slice a continuum would put every cell at an end.
    slopes = means @ precision - ends[..., None] * direction
    logits = slopes @ points.T + (counts.log() - (slopes * means).sum(-1) / 2)[..., None]
    row = logits.amax(1).max(0).indices
    # Each row has its own scale, as a response is larger in some cell types than in others.
    lengths = torch.maximum(ends[:, 1] - ends[:, 0], distance / 2)
    return (along - ends.mean(1)[row]) / lengths[row] + 0.5


def _entropy(counts: Tensor) -> Tensor:
    return torch.special.entr(counts / counts.sum(-1, keepdim=True)).sum(-1)


def _within_rows(counts: Tensor, means: Tensor) -> Tensor:
    weights = (counts / counts.sum(2, keepdim=True))[..., None]
    return means - (weights * means).sum(2, keepdim=True)


def _agreement(counts: Tensor, means: Tensor) -> Tensor:
    """Average over rows the cosine between a row's pattern of means and the pooled pattern of the other rows."""
    weights = counts[..., None]
    own = _within_rows(counts, means)
    others = ((weights * own).sum(1, keepdim=True) - weights * own) / (weights.sum(1, keepdim=True) - weights + 1)
    others = _within_rows(counts, others)
    norms = ((weights * own.square()).sum((2, 3)) * (weights * others.square()).sum((2, 3))).sqrt()
    cosines = (weights * own * others).sum((2, 3)) / norms.clamp_min(1e-6)
    return (cosines * counts.sum(2)).sum(1) / counts.sum((1, 2))
