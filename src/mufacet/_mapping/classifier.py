"""The probability of each label, from the modalities that a cell has and from the query's own structure."""

import warnings
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit, logit, softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

MAX_EXAMPLES = 5_000
MIN_PER_LABEL = 30
# The prior variance of a coefficient.
PRIOR_VARIANCE = 0.3
# A ridge penalty acts as noise in the examples (Bishop, 1995). For a query that has drifted or lacks features it is
# at least this much for each example of a label, however many there are.
FOREIGN_RIDGE = 0.014
# The features are scaled to this total variance.
TOTAL_VARIANCE = 40.0
MAX_ITERATIONS = 60
N_REFINEMENTS = 6
# The query's own components repeat much of what the reference's have said, so they count for this much.
OWN_WEIGHT = 0.5
SHRINKAGE = 0.04
# Each mean is drawn to the centre by this many cells, or a label that the query lacks would close in on one cell.
PRIOR_CELLS = 2.0
MIN_PROBABILITY = 1e-4
# Both models take cells for independent and their types for Gaussian, and neither knows that two studies draw a border
# in different places. Between studies their log odds are right when scaled by this (Guo et al., 2017).
TEMPERATURE = 0.17


def combined(encodings: np.ndarray, widths: list[int], usable: np.ndarray | bool = True) -> np.ndarray:
    """Give cells by joint columns: a modality's own scores, or else the mean of what the others predict of them.

    ``encodings`` is cells by modalities by joint columns, and NaN for a modality that a cell lacks. Only the
    ``usable`` modalities are read.
    """
    has = ~np.isnan(encodings[:, :, 0]) & usable
    known = np.where(has[:, :, None], encodings, 0)
    owner = np.repeat(np.arange(len(widths)), widths)
    predicted = known.sum(1) / np.maximum(has.sum(1, keepdims=True), 1).astype(np.float32)
    return np.where(has[:, owner], known[:, owner, np.arange(len(owner))], predicted)


def example_rows(codes: np.ndarray) -> np.ndarray:
    """Draw ascending rows, each label's in proportion to the square root of its size, as far as they reach."""
    sizes = np.bincount(codes)
    wanted = np.maximum(MAX_EXAMPLES * np.sqrt(sizes) / np.sqrt(sizes).sum(), MIN_PER_LABEL)
    if len(codes) <= MAX_EXAMPLES:
        wanted = sizes
    order = np.lexsort((np.random.default_rng(0).random(len(codes)), codes))
    ranks = np.arange(len(codes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.sort(order[ranks < wanted[codes[order]]])


@dataclass(frozen=True)
class Examples:
    """Labelled cells as the encoders give them, and the number of reference cells that each label has."""

    encodings: np.ndarray
    codes: np.ndarray
    sizes: np.ndarray
    _fitted: dict = field(default_factory=dict, init=False, repr=False, compare=False)

    def probabilities(self, points: np.ndarray, widths: list[int], usable: np.ndarray, foreign: bool) -> np.ndarray:
        """Give cells by labels, from a logistic regression on examples seen through the ``usable`` modalities alone."""
        key = usable.tobytes(), foreign
        if key not in self._fitted:
            self._fitted[key] = self._fit(widths, usable, foreign)
        weights, biases = self._fitted[key]
        return softmax(points @ weights + biases, axis=1)

    def seen_through(self, usable: np.ndarray, widths: list[int]) -> np.ndarray:
        """Give examples by joint columns. One that has no ``usable`` modality is seen through those that it has."""
        has = (~np.isnan(self.encodings[:, :, 0]) & usable).any(1)
        return combined(self.encodings, widths, usable | ~has[:, None])

    def _fit(self, widths: list[int], usable: np.ndarray, foreign: bool) -> tuple[np.ndarray, np.ndarray]:
        points = self.seen_through(usable, widths)
        present, n_labels = np.unique(self.codes), len(self.sizes)
        weights, biases = np.zeros((points.shape[1], n_labels), np.float32), np.full(n_labels, -np.inf, np.float32)
        if len(present) == 1:
            biases[present] = 0
            return weights, biases
        center = points.mean(0)
        scale = np.sqrt(TOTAL_VARIANCE / max(points.var(0).sum(), 1e-30))
        # A query's mix of types is not the reference's, so the prior lies halfway to equal shares.
        importance = (np.sqrt(self.sizes) / np.maximum(np.bincount(self.codes, minlength=n_labels), 1))[self.codes]
        penalty = max(1 / PRIOR_VARIANCE, foreign * FOREIGN_RIDGE * len(points) / len(present))
        regression = LogisticRegression(C=1 / penalty, max_iter=MAX_ITERATIONS, tol=3e-4)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            regression.fit((points - center) * scale, self.codes, importance / importance.mean())
        biases[present] = 0
        # Two labels get one set of coefficients, for the second.
        fitted = present[-len(regression.coef_) :]
        weights[:, fitted] = scale * regression.coef_.T
        biases[fitted] = regression.intercept_ - center @ weights[:, fitted]
        return weights, biases


def refined(probabilities: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Move the borders between labels to where the query's own cells part.

    ``probabilities`` (cells by labels) is each cell's prior. EM fits Gaussians with one covariance to ``points``
    (cells by dimensions), and this gives the posterior.
    """
    prior = np.log(np.maximum(probabilities, MIN_PROBABILITY))
    scatter = points.T @ points / len(points)
    ridge = SHRINKAGE * np.trace(scatter) / len(scatter) * np.eye(len(scatter)) + 1e-12
    posterior = probabilities
    for _ in range(N_REFINEMENTS):
        sizes = posterior.sum(0) + 1e-6
        means = posterior.T @ points / (sizes[:, None] + PRIOR_CELLS)
        within = scatter - (means.T * sizes) @ means / len(points)
        weights = np.linalg.solve(within + ridge, means.T).astype(np.float32)
        own = points @ weights - 0.5 * (means.T * weights).sum(0) + np.log(sizes)
        posterior = softmax(OWN_WEIGHT * own + prior, axis=1)
    return posterior


def calibrated(prior: np.ndarray, posterior: np.ndarray) -> np.ndarray:
    """Give the probability that a label is right in another study, from those before and after :func:`refined`."""
    log_odds = logit(np.clip([prior, posterior], 1e-5, 1 - 1e-5)).sum(0)
    return np.minimum(expit(TEMPERATURE * log_odds), (prior + posterior) / 2)
