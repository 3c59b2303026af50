"""The search for the best two-way split that shifts every kind of cell the same way."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.kmeans import kmeans
from .evidence import Gap, certainty, consistency, held_out_gaps, independence, strength
from .mixture import Mixture, expected, fit_mixture, labels_of, on_grid, only
from .starts import split_starts

# A small background has no clusters to spare for the treated cells of one type, so the split must explain them.
# A large one shows whether the two sides really hold the same kinds of cell.
SMALL_BACKGROUND = 4
_LARGE_BACKGROUND = 10
_FINALISTS = 6
_MIN_CONSISTENCY = 0.6
_MIN_INDEPENDENCE = 0.75
# Consistency times independence, for the steps that would do more harm if wrong than good if right.
CLEAN = 0.75


@dataclass(frozen=True)
class Split:
    """A split's labels, its mixture (background by side) and what speaks for it."""

    labels: Tensor
    mixture: Mixture
    score: float
    is_real: bool
    is_clean: bool


def best_split(points: Tensor, n_starts: int, seed: int) -> Split:
    """Give the best split that passes every test or, where none does, the one with the best score."""
    points = points - points.mean(0)
    starts = split_starts(points, n_starts, SMALL_BACKGROUND, seed)
    # With no interaction at first, a start must find a shift that holds everywhere before it may vary it.
    _, probabilities = fit_mixture(points, starts, n_iter=6, interaction=0.0)
    coarse, probabilities = fit_mixture(points, probabilities, n_iter=14)
    scores = strength(coarse, 1) * (_crossing(coarse) * certainty(coarse, probabilities, 1)).square()
    sides = labels_of(probabilities, 1)
    finalists = _unlike(sides, scores)

    n_background = max(2, min(_LARGE_BACKGROUND, len(points) // 40))
    residuals = [points - expected(coarse.select(i).effects([1]), probabilities[i : i + 1]) for i in finalists]
    backgrounds = torch.stack([kmeans(residual, n_background, seed=seed, n_iter=5)[1] for residual in residuals])
    fine, placed = fit_mixture(
        points,
        on_grid([backgrounds, sides[finalists]], (n_background, 2)),
        n_iter=8,
        allowed=only(sides[finalists], 2)[:, None],
    )
    parallel = (consistency(coarse, 1)[finalists] + consistency(fine, 1)) / 2
    crosses = (parallel >= _MIN_CONSISTENCY) & (independence(fine, 1) >= _MIN_INDEPENDENCE)
    clean = parallel * independence(fine, 1) >= CLEAN
    scores = scores[finalists] * _crossing(fine).square()

    splits = []
    for place in scores.argsort(descending=True, stable=True).tolist():
        gap = held_out_gaps(points, placed[place : place + 1], 1, seed)[0] if crosses[place] else Gap(0, 0)
        start = finalists[place]
        splits.append(
            Split(
                sides[start],
                coarse.select(start),
                float(scores[place]),
                gap.is_real,
                gap.is_real and bool(clean[place]),
            )
        )
        if gap.is_real:
            return splits[-1]
    return splits[0]


def _crossing(mixture: Mixture) -> Tensor:
    return (independence(mixture, 1) * consistency(mixture, 1)).clamp_min(0)


def _unlike(sides: Tensor, scores: Tensor) -> list[int]:
    """Pick the best starts, passing over any that splits the cells as a better one does."""
    signs = 2.0 * sides - 1
    alike = ((signs @ signs.T).abs() > 0.9 * sides.shape[1]).tolist()
    picks: list[int] = []
    for start in scores.nan_to_num(0).argsort(descending=True, stable=True).tolist():
        if not any(alike[start][pick] for pick in picks):
            picks.append(start)
    return picks[:_FINALISTS]
