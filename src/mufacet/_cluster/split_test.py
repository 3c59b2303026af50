"""The one test on which a split stands: whether the cells thin out between its two sides.

Along the line that best parts the sides, cells are counted in three windows of equal width: round each side's median
and halfway between. In one population the middle count is at least the harmonic mean of the outer two. That holds for
a Gaussian cloud, an even gradient, and tails as heavy as Cauchy's: for every density whose reciprocal is convex
(Koenker and Mizera, Annals of Statistics, 2010). Unlike a test for two modes, it also sees a small type on the flank of
a large one.
"""

from typing import NamedTuple

import numpy as np

from mufacet._cluster import constants


class Gap(NamedTuple):
    """The cells round the medians of two sides and halfway between them, and the sides' squared distance."""

    first: int
    second: int
    between: int
    distance: float

    @property
    def expected(self) -> float:
        """The fewest cells that one population would have halfway."""
        return 2 * self.first * self.second / (self.first + self.second)

    @property
    def density(self) -> float:
        """The cells halfway, over those expected: 0 for a clean gap, and 1 or more on a gradient or in a cloud."""
        return self.between / self.expected

    def z_score(self, allowed: float = 1.0) -> float:
        """Give the standard errors by which :attr:`density` is below ``allowed``, taking the counts as Poisson."""
        # Square roots have a variance of a quarter; that of the harmonic mean follows by the delta method.
        balance = 2 * (self.first**3 + self.second**3) / (self.first + self.second) ** 3
        return 2 * ((allowed * self.expected) ** 0.5 - self.between**0.5) / (1 + allowed * balance) ** 0.5

    def kind(self, variance: float) -> str:
        """Say whether a split is real, minor or cuts a gradient, among cells of this total ``variance``."""
        if self.z_score(min(1.0, self.distance / (constants.MARGIN * variance))) >= constants.SIGNIFICANCE:
            return "real"
        return "minor" if self.z_score() >= constants.SIGNIFICANCE else "gradient"


def measure_gap(first: np.ndarray, second: np.ndarray) -> Gap:
    """Count cells along the discriminant of two sides, each cells by dimensions."""
    distance = float(np.square(first.mean(0) - second.mean(0)).sum())
    if min(len(first), len(second)) >= constants.MIN_CELLS and distance > 0:
        position = _held_out_discriminant(first, second)
        start, end = np.median(position[: len(first)]), np.median(position[len(first) :])
        if end > start:
            position = (position - start) / (end - start)
            left, between, right = (np.count_nonzero(abs(position - at) < constants.WINDOW / 2) for at in (0, 0.5, 1))
            return Gap(max(int(left), 1), max(int(right), 1), int(between), distance)
    # Too few cells, or sides that cannot be told apart, show no valley.
    return Gap(1, 1, 1, distance)


def _held_out_discriminant(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Place each cell on a line fitted to the others: a line fitted to all would open a gap in pure noise.

    This is ridge regression on the side, left out one cell at a time (Hastie, Tibshirani and Friedman, eq. 7.51).
    """
    points = np.concatenate([first, second])
    points -= points.mean(0)
    n_cells, n_dimensions = points.shape
    side = (np.arange(n_cells) >= len(first)).astype(points.dtype) - len(second) / n_cells
    gram = (points.T @ points).astype(float)
    # The prior is a round spread as wide as that within the sides, and weighs as much as one cell a dimension.
    contrast = (side @ points).astype(float)
    within = (gram.trace() - contrast @ contrast / (side @ side)) / n_cells
    gram += (max(within, 0) + 1e-4 * gram.trace() / n_cells + 1e-30) * np.eye(n_dimensions)
    solved = points @ np.linalg.inv(gram).astype(points.dtype)
    leverage = np.einsum("ij,ij->i", solved, points) + 1 / n_cells
    return (solved @ contrast.astype(points.dtype) - leverage * side) / np.maximum(1 - leverage, 1e-6)
