"""Count likelihoods, split into a cheap term for zeros and a full term for the few other entries.

Every parameter is unconstrained: a logarithm or a logit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus


def _nb_zero(log_mean: Tensor, log_theta: Tensor) -> Tensor:
    return -log_theta.exp() * softplus(log_mean - log_theta)


def _nb_positive(x: Tensor, log_mean: Tensor, log_theta: Tensor) -> Tensor:
    theta = log_theta.exp()
    coefficient = torch.lgamma(x + theta) - torch.lgamma(theta) - torch.lgamma(x + 1)
    return coefficient + _nb_zero(log_mean, log_theta) - x * softplus(log_theta - log_mean)


def _zinb_zero(log_mean: Tensor, log_theta: Tensor, dropout_logit: Tensor) -> Tensor:
    return softplus(_nb_zero(log_mean, log_theta) - dropout_logit) - softplus(-dropout_logit)


def _zinb_positive(x: Tensor, log_mean: Tensor, log_theta: Tensor, dropout_logit: Tensor) -> Tensor:
    return _nb_positive(x, log_mean, log_theta) - softplus(dropout_logit)


@dataclass(frozen=True)
class Likelihood:
    """The log probability of a zero and of a positive value, and where the parameters after the first start."""

    zero: Callable[..., Tensor]
    positive: Callable[..., Tensor]
    starts: tuple[float, ...] = ()

    def log_likelihood(self, parameters: Sequence[Tensor], positions: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Sum the log likelihood over a block of cells by features, where ``mask`` is 1.

        The block's non-zero ``values`` lie at the flat ``positions``; zeros among them are padding.
        """
        zero = self.zero(*parameters)
        at_entries = [parameter.reshape(-1).index_select(0, positions) for parameter in parameters]
        correction = self.positive(values, *at_entries) - zero.reshape(-1).index_select(0, positions)
        return (zero * mask).sum() + (correction * (values > 0)).sum()


ZINB = Likelihood(_zinb_zero, _zinb_positive, starts=(1.0, -3.0))
NEGATIVE_BINOMIAL = Likelihood(_nb_zero, _nb_positive, starts=(1.0,))
BERNOULLI = Likelihood(lambda logit: -softplus(logit), lambda _, logit: -softplus(-logit))
# Least squares between log1p of the count and of its mean, for training without count likelihoods.
SQUARED_ERROR = Likelihood(
    lambda log_mean: -softplus(log_mean).square(), lambda x, log_mean: -(softplus(log_mean) - x.log1p()).square()
)
