"""The one test on which a split stands: whether the cells thin out between its two sides.

Along the line that best parts the sides, cells are counted in three windows of equal width: round each side's median
and halfway between. In one population the middle count is at least the harmonic mean of the outer two. That holds for
a Gaussian cloud, an even gradient, and tails as heavy as Cauchy's: for every density whose reciprocal is convex
(Koenker and Mizera, Annals of Statistics, 2010). Unlike a test for two modes, it also sees a small type on the flank of
a large one.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from mufacet._cluster import constants

# The windows: at the first side, halfway, and at the second.
_PLACES = np.array([[0], [0.5], [1]], np.float32)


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


def measure_gap(points: np.ndarray, n_first: int) -> Gap:
    """Count cells (by dimensions) along the discriminant between the first so many and the others.

    A tree takes hundreds of these on a few dozen cells each, so the steps are those with the least overhead.
    """
    n_cells = len(points)
    side = (np.arange(n_cells) >= n_first).astype(points.dtype) - (n_cells - n_first) / n_cells
    points = points - np.full(n_cells, 1 / n_cells, points.dtype) @ points
    contrast = side @ points
    distance = float(contrast @ contrast / (side @ side) ** 2)
    if min(n_first, n_cells - n_first) >= constants.MIN_CELLS and distance > 0:
        position = _held_out_discriminant(points, side, contrast)
        start, end = _median(position[:n_first]), _median(position[n_first:])
        if end > start:
            is_near = abs((position - start) / (end - start) - _PLACES) < constants.WINDOW / 2
            left, between, right = is_near.sum(1).tolist()
            return Gap(max(left, 1), max(right, 1), between, distance)
    # Too few cells, or sides that cannot be told apart, show no valley.
    return Gap(1, 1, 1, distance)


def _held_out_discriminant(centered: np.ndarray, side: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Place each cell on a line fitted to the others: a line fitted to all would open a gap in pure noise.

    This is ridge regression on the side, left out one cell at a time (Hastie, Tibshirani and Friedman, eq. 7.51).
    """
    n_cells, n_dimensions = centered.shape
    gram = (centered.T @ centered).astype(float)
    # The prior is a round spread as wide as that within the sides, and weighs as much as one cell a dimension.
    total = gram.trace()
    within = max(total - float(contrast @ contrast / (side @ side)), 0)
    gram.flat[:: n_dimensions + 1] += (within + 1e-4 * total) / n_cells + 1e-30
    whitening = dtrtri(dpotrf(gram)[0])[0].astype(centered.dtype)
    white = centered @ whitening
    leverage = np.einsum("ij,ij->i", white, white) + 1 / n_cells
    return (white @ (contrast @ whitening) - leverage * side) / np.maximum(1 - leverage, 1e-6)


def _median(values: np.ndarray) -> float:
    ascending = np.sort(values)
    return (ascending[(len(values) - 1) // 2] + ascending[len(values) // 2]) / 2
