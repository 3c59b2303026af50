"""The search for the best two-way split that shifts every kind of cell the same way."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mufacet._facets.evidence import certainty, consistency, crossing_score, held_out_gaps, independence, strength
from mufacet._facets.mixture import Mixture, expected, fit_mixture, labels_of, on_grid, only
from mufacet._facets.starts import split_starts
from mufacet._linalg.kmeans import kmeans

# A small background has no clusters to spare for the treated cells of one type, so the split must explain them.
# A large one shows whether the two sides really hold the same kinds of cell.
SMALL_BACKGROUND = 4
_LARGE_BACKGROUND = 10
_FIRST_CELLS = 1500
_FINALISTS = 5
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
    crossing: float
    is_real: bool

    @property
    def is_clean(self) -> bool:
        """Whether it is real beyond doubt."""
        return self.is_real and self.crossing >= CLEAN


def best_split(points: Tensor, n_starts: int, seed: int) -> Split:
    """Give the best split that passes every test or, where none does, the one with the best score."""
    points = points - points.mean(0)
    first = points[:_FIRST_CELLS]
    # With no interaction at first, a start must find a shift that holds everywhere before it may vary it.
    _, probabilities = fit_mixture(
        first, split_starts(first, n_starts, SMALL_BACKGROUND, seed), n_iter=6, interaction=0.0
    )
    coarse, probabilities = fit_mixture(first, probabilities, n_iter=10)
    finalists = _unlike(labels_of(probabilities, 1), _score(coarse, probabilities))
    coarse, probabilities = fit_mixture(points, coarse.select(finalists).posterior(points)[0], n_iter=5)
    sides = labels_of(probabilities, 1)

    n_background = max(2, min(_LARGE_BACKGROUND, len(points) // 40))
    residuals = [points - expected(coarse.select([i]).effects([1]), probabilities[[i]]) for i in range(len(sides))]
    backgrounds = torch.stack([kmeans(residual, n_background, seed=seed, n_iter=4)[1] for residual in residuals])
    grid = on_grid([backgrounds, sides], (n_background, 2))
    fine, placed = fit_mixture(points, grid, n_iter=6, allowed=only(sides, 2)[:, None])
    parallel, independent = (consistency(coarse, 1) + consistency(fine, 1)) / 2, independence(fine, 1)
    crosses = (parallel >= _MIN_CONSISTENCY) & (independent >= _MIN_INDEPENDENCE)
    scores = _score(coarse, probabilities) * crossing_score(fine, 1).square()

    order = scores.argsort(descending=True, stable=True).tolist()
    real = (i for i in order if crosses[i] and held_out_gaps(points, placed[[i]], 1, seed)[0].is_real)
    found = next(real, None)
    best = order[0] if found is None else found
    crossing = float(parallel[best] * independent[best])
    return Split(sides[best], coarse.select([best]), float(scores[best]), crossing, found is not None)


def _score(mixture: Mixture, probabilities: Tensor) -> Tensor:
    return strength(mixture, 1) * (crossing_score(mixture, 1) * certainty(mixture, probabilities, 1)).square()


def _unlike(sides: Tensor, scores: Tensor) -> list[int]:
    """Pick the best starts, passing over any that splits the cells as a better one does."""
    signs = 2.0 * sides - 1
    alike = ((signs @ signs.T).abs() > 0.9 * sides.shape[1]).tolist()
    picks: list[int] = []
    for start in scores.nan_to_num(0).argsort(descending=True, stable=True).tolist():
        if not any(alike[start][pick] for pick in picks):
            picks.append(start)
    return picks[:_FINALISTS]
