"""Explaining pools of query cells as mixtures of the reference's states, seen through a gain for each feature.

Another study changes every feature alike, whether or not it marks a type. Another type changes the features that tell
types apart. The first is the drift, which is divided out; what is left of the second is the evidence of novelty.
The gains are the platform effects of RCTD (Cable et al., Nature Biotechnology 2022).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

N_ROUNDS = 4
N_EM_STEPS = 6
# A pool starts at the states that would explain this many of its molecules.
STARTING_COUNTS = 40
# Logarithms are taken of counts plus this many, plus this share of the mean profile, which ambient molecules reach.
PSEUDOCOUNT = 2.0
AMBIENT = 0.1
# Standard deviations of log gain: one that changes nothing, one that is surely another study's, and the largest seen.
SLIGHT_DRIFT, CLEAR_DRIFT, MAX_DRIFT = 0.1, 0.7, 2.5
# A gain further out than this many standard deviations is taken for biology, and stays.
MAX_GAIN = 3.0
MIN_STEADY_FEATURES = 30
# The median of the chi-squared distribution with one degree of freedom.
MEDIAN_SQUARE = 0.455
# The variance of log expression that cells of one known type may show.
SLACK = 0.1
# Cells were pooled by their own counts, so those of a pool share their noise in about this many directions.
SHARED_DIRECTIONS = 8

# The misfit of known types: within a study, and the least and most that is added for each unit of drift.
USUAL_MISFIT = 0.1
MISFIT_PER_DRIFT = (0.08, 0.4)
# A pool with this multiple of the usual misfit is as likely new as known. The odds grow with this power.
EVEN_MISFIT = 3.1
MISFIT_POWER = 5.0
# The same for the share of its markers that a pool lacks, less what drift takes from a known type.
ABSENCE_PER_DRIFT, MAX_EXCUSED = 0.25, 0.42
EVEN_ABSENCE = 0.4
ABSENCE_SCALE = 0.04
# Gains can take the markers of one type by chance, so one pool alone proves little.
MAX_LOG_RATIO = 4.0
RAREST = 0.01


@dataclass
class Side:
    """One modality of a comparison, in the features that both sides measured.

    ``observed`` is pools by features and ``shares`` states by features. ``weight`` is the modality's share of the
    signal. :func:`compare` sets ``gains`` and ``drift``, the standard deviation of their logarithms.
    """

    observed: np.ndarray
    shares: np.ndarray
    dispersion: np.ndarray
    totals: np.ndarray
    weight: float

    def __post_init__(self) -> None:
        self.shares = _rows_to_one(self.shares)
        self.depth = np.maximum(self.observed.sum(1, keepdims=True), 1e-6)
        self.gains, self.drift = np.ones(self.shares.shape[1], np.float32), 0.0


class Evidence(NamedTuple):
    """For each pool: how badly the states fit it, the share of their markers that it lacks, and its batch's drift.

    A ``misfit`` of one is as large as the usual difference between a state and the mean of all.
    """

    misfit: np.ndarray
    absence: np.ndarray
    drift: np.ndarray


def compare(sides: list[Side], state_weights: np.ndarray, sizes: np.ndarray) -> Evidence:
    """Fit the mixtures and gains of one batch's pools, of so many cells, in turn, and say what is left unexplained."""
    spreads = [_log_moments(side, state_weights) for side in sides]
    expected = _expected(sides)
    for _ in range(N_ROUNDS):
        for side, fitted, (_, variance) in zip(sides, expected, spreads, strict=True):
            _fit_gains(side, fitted, variance, state_weights)
        if all(side.drift < SLIGHT_DRIFT for side in sides):
            break
        expected = _expected(sides)
    by_side = [
        [
            _misfit(side, fitted, variance, state_weights, sizes),
            _absence(side, fitted, level),
            np.full(len(fitted), side.drift),
        ]
        for side, fitted, (level, variance) in zip(sides, expected, spreads, strict=True)
    ]
    return Evidence(*np.average(by_side, axis=0, weights=[side.weight for side in sides]))


def novelty(evidence: Evidence, sizes: np.ndarray) -> np.ndarray:
    """Give the probability that each pool, of so many cells, is of no known type."""
    bounds = (USUAL_MISFIT + growth * evidence.drift for growth in MISFIT_PER_DRIFT)
    usual = np.clip(np.median(np.repeat(evidence.misfit, sizes)), *bounds)
    # A hyperbola, so that pools which fit better than noise would have them keep their order.
    misfit = (evidence.misfit + np.hypot(evidence.misfit, 0.3 * USUAL_MISFIT)) / 2
    stands_out = expit(MISFIT_POWER * np.log(misfit / (EVEN_MISFIT * usual)))
    # Where most of a query lacks its markers it is another tissue, and the doubtful pools are too.
    log_ratio = (
        evidence.absence - np.minimum(ABSENCE_PER_DRIFT * evidence.drift, MAX_EXCUSED) - EVEN_ABSENCE
    ) / ABSENCE_SCALE
    log_ratio = np.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO)
    foreign = expit(log_ratio)
    for _ in range(20):
        foreign = expit(log_ratio + logit(np.clip(np.average(foreign, weights=sizes), RAREST, 1 - RAREST)))
    return 1 - (1 - stands_out) * (1 - foreign)


def _expected(sides: list[Side]) -> list[np.ndarray]:
    """Give each modality's expected counts, pools by features, under one mixture of the states for each pool (EM)."""
    seen = [_rows_to_one(side.shares * side.gains) for side in sides]
    shares = [side.observed * (side.weight / side.depth) for side in sides]
    fit = sum(own @ np.log(profiles).T for own, profiles in zip(shares, seen, strict=True))
    # The floor keeps clear of subnormal numbers.
    mixture = np.maximum(softmax(STARTING_COUNTS * fit / sum(side.weight for side in sides), axis=1), 1e-12)
    for _ in range(N_EM_STEPS):
        pull = sum((own / (mixture @ profiles)) @ profiles.T for own, profiles in zip(shares, seen, strict=True))
        mixture = _rows_to_one(np.maximum(mixture * pull, 1e-12))
    return [(side.depth * mixture) @ profiles for side, profiles in zip(sides, seen, strict=True)]


def _floor(side: Side, state_weights: np.ndarray) -> np.ndarray:
    """Give the share of each feature below which a typical pool cannot tell it from none."""
    return AMBIENT * (state_weights @ side.shares) + PSEUDOCOUNT / np.median(side.depth)


def _log_moments(side: Side, state_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each feature's geometric mean share over the states, and the variance of its log as a pool can show it."""
    logs = np.log(side.shares + _floor(side, state_weights))
    mean = state_weights @ logs
    return np.exp(mean), state_weights @ (logs - mean) ** 2


def _fit_gains(side: Side, expected: np.ndarray, variance: np.ndarray, state_weights: np.ndarray) -> None:
    """Set the gains to their posterior means, under a normal prior whose width is the drift."""
    found, plain = side.observed.sum(0), expected.sum(0) / side.gains
    plain *= found.sum() / plain.sum()
    ratio = np.log((found + PSEUDOCOUNT) / (plain + PSEUDOCOUNT))
    noise = side.dispersion * (1 / ((found + plain) / 2 + PSEUDOCOUNT) + 1 / (side.totals + PSEUDOCOUNT))
    abundant = np.argsort(-plain)[: max(len(plain) // 2, 2 * MIN_STEADY_FEATURES)]
    most = abundant[: max(len(abundant) // 2, 2 * MIN_STEADY_FEATURES)]
    steady = most[np.argsort(variance[most])[: max(len(most) // 3, MIN_STEADY_FEATURES)]]
    of_all, of_steady = (_robust_deviation(ratio[kept], noise[kept]) for kept in (abundant, steady))
    # In a query of one type, a new type and another study both change the markers. So a change counts as drift only
    # as far as the query holds several types, or the features that mark none have changed too.
    logs = np.log(_rows_to_one(expected / side.gains)[:, abundant] + _floor(side, state_weights)[abundant])
    diversity = 2 * logs.var(0).sum() / (variance[abundant].sum() + 1e-12)
    trust = min(max(diversity, (of_steady / CLEAR_DRIFT) ** 2), 1)
    side.drift = float(min(trust * of_all, MAX_DRIFT))
    ratio -= np.median(ratio[abundant])
    prior, limit = side.drift**2, MAX_GAIN * side.drift
    side.gains = np.exp(np.clip(ratio * prior / (prior + noise), -limit, limit))


def _robust_deviation(values: np.ndarray, noise: np.ndarray) -> float:
    return max(float(np.median((values - np.median(values)) ** 2) / MEDIAN_SQUARE - np.median(noise)), 0) ** 0.5


def _misfit(
    side: Side, expected: np.ndarray, variance: np.ndarray, state_weights: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """Regress each pool's squared log residuals, less their noise, on the features' variances between states."""
    seen = _rows_to_one(side.shares * side.gains)
    floor = PSEUDOCOUNT + AMBIENT * side.depth * (state_weights @ seen)
    # As in a negative binomial, the variance beyond Poisson's is that of the states in which a feature is high.
    high = (state_weights @ seen**2) / (state_weights @ seen)
    dispersion = 1 + (side.dispersion - 1) * np.minimum(expected / side.depth / high, 1)
    residual, level = np.log((side.observed + floor) / (expected + floor)), (side.observed + expected) / 2
    # A mixture's profile is a sample too, of about two states' counts.
    sampled = 1 + side.depth * len(state_weights) / (2 * side.totals.sum() + 1)
    chosen = (SHARED_DIRECTIONS * (sizes[:, None] - 1) / len(variance)).astype(np.float32)
    noise = (sampled + chosen) * dispersion * level / (level + floor) ** 2
    weights = variance / (noise + SLACK + variance)
    return (weights * (residual**2 - noise)).sum(1) / (weights @ variance + 1)


def _absence(side: Side, expected: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Regress each pool's log residuals before gains on the markers of its mixture, allowing for abundance.

    Gains take no notice of what a feature marks, so they leave this slope near zero. It is one where a pool is no more
    like its mixture than like any state.
    """
    plain, typical = side.depth * _rows_to_one(expected / side.gains), side.depth * level
    floor = PSEUDOCOUNT + AMBIENT * typical
    log_plain, log_typical = np.log(plain + floor), np.log(typical)
    terms = np.stack([log_typical - log_plain, np.ones_like(plain), log_typical], axis=1)
    weighted = terms * (1 - PSEUDOCOUNT / np.maximum(typical, PSEUDOCOUNT))[:, None]
    residual = np.log(side.observed + floor) - log_plain
    gram = (weighted @ terms.transpose(0, 2, 1)).astype(float) + np.eye(3)
    return np.linalg.solve(gram, weighted @ residual[:, :, None])[:, 0, 0]


def _rows_to_one(values: np.ndarray) -> np.ndarray:
    return values / values.sum(1, keepdims=True)
