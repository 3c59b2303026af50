"""Ridge Poisson regressions of many features on one basis, solved together."""

import torch
from torch import Tensor

N_ITERATIONS = 15
MAX_LOG_STEP = 3.0
# The multiples of the ridge penalty among which each feature chooses.
STRENGTHS = (2, 4, 8, 16)


def poisson_regression(
    basis: Tensor, exposure: Tensor, moments: Tensor, precision: Tensor, strengths: tuple[float, ...] = STRENGTHS
) -> tuple[Tensor, Tensor]:
    """Fit ``counts ~ exposure * exp(basis @ coefficients)``, and give the coefficients and the fitted counts.

    ``basis`` is groups by terms, the first a constant; ``exposure`` is groups by one; ``moments`` is
    ``basis.T @ counts``, all that is needed of the counts; ``precision`` is each term's ridge penalty, of which
    each feature takes a multiple within ``strengths``. Conjugate gradients are preconditioned by the curvature that
    a feature would have if its rate were the same in all groups.
    """
    totals = moments[:1].clamp_min(1e-3)
    shares = exposure / exposure.sum()
    # Axes on which both that curvature and the penalty are diagonal.
    root = (precision + 1e-2).rsqrt()
    curvature, axes = torch.linalg.eigh(((basis * root).T @ (basis * root * shares)).cpu().double())
    axes = root[:, None] * axes.to(basis)
    information = curvature.to(basis).clamp_min(0)[:, None] * totals
    strength = _ridge_strength(axes.T @ (moments - (basis.T @ shares) * totals), information, strengths)
    damping, penalty = 1 / (information + strength), precision[:, None] * strength

    coefficients = torch.zeros_like(moments)
    coefficients[:1] = (totals / exposure.sum().clamp_min(1e-3)).log()
    fitted = exposure * coefficients[:1].exp()
    direction, previous, previous_slope = torch.zeros_like(moments), torch.zeros_like(moments), torch.ones_like(totals)
    for _ in range(N_ITERATIONS):
        gradient = moments - basis.T @ fitted - penalty * coefficients
        scaled = axes @ (damping * (axes.T @ gradient))
        momentum = ((scaled * (gradient - previous)).sum(0, keepdim=True) / previous_slope).clamp(0, 2)
        previous, previous_slope = gradient, (scaled * gradient).sum(0, keepdim=True).clamp_min(1e-20)
        direction = scaled + momentum * direction
        change = basis @ direction
        bend = (fitted * change * change).sum(0) + (penalty * direction.square()).sum(0)
        length = (gradient * direction).sum(0) / bend.clamp_min(1e-20)
        # Newton's step overshoots an exponential, so it is damped by the largest rise that it would cause.
        rise = (change.mul_(length).amax(0) / MAX_LOG_STEP).clamp_min(1e-3)
        shrink = (2 * rise).log1p() / (2 * rise)
        coefficients += direction * (length * shrink)
        fitted *= change.mul_(shrink).clamp_min_(-MAX_LOG_STEP * 5).exp_()
    return coefficients, fitted


def _ridge_strength(scores: Tensor, information: Tensor, strengths: tuple[float, ...]) -> Tensor:
    """Weigh each feature's ridge by its evidence, so that one which varies by noise alone stays flat.

    ``scores`` and ``information`` are axes by features: the gradient and curvature at one rate for all groups.

    References
    ----------
    MacKay (1992), Bayesian interpolation, Neural Computation 4: the evidence for a prior's precision.
    """
    evidence = [(scores.square() / (information + a) - (information / a).log1p()).sum(0) / 2 for a in strengths]
    return (scores.new_tensor(strengths).log() @ torch.stack(evidence).softmax(0)).exp()
