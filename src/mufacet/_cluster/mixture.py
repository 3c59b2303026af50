"""Gaussian clusters that share one covariance."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mufacet._cluster import constants
from mufacet._linalg.functional import floored_softmax
from mufacet._linalg.kmeans import group_means

# The bias of a class that no cell is to get.
CLOSED = -1e9


def fit_discriminant(points: Tensor, labels: Tensor, k: int, n_iter: int = 1) -> tuple[Tensor, Tensor]:
    """Run EM from labels below ``k``, and give the weights and biases whose softmax is each one's probability."""
    posterior = one_hot(labels, k).to(points)
    scatter = points.T @ points / len(points)
    identity = torch.eye(points.shape[1], device=points.device)
    for step in range(1, n_iter + 1):
        shares = posterior.mean(0) + 1e-10
        means = posterior.T @ points / (len(points) * shares[:, None])
        covariance = scatter - (means.T * shares) @ means
        # The prior is a round spread, and weighs as much as one cell a dimension.
        ridge = covariance.diagonal().sum().abs() / max(len(points) - k, 1) + 1e-4 * scatter.diagonal().mean() + 1e-12
        weights = torch.linalg.solve(covariance + ridge * identity, means.T)
        biases = shares.log() - 0.5 * (means.T * weights).sum(0)
        if step < n_iter:
            posterior = floored_softmax(torch.addmm(biases, points, weights))
    return weights, biases.masked_fill(shares <= 1e-10, CLOSED)


def discriminant_axes(points: Tensor, labels: Tensor) -> Tensor:
    """Give the linear map of centred points that evens out the spread within groups and favours what parts them."""
    means = group_means(points, labels, int(labels.max()) + 1)[0][labels]
    within, between = ((part.T @ part / len(points)).cpu().double() for part in (points - means, means))
    spread, axes = torch.linalg.eigh(within)
    # Shrinking towards the typical spread keeps faint directions faint.
    whitening = (
        axes
        / (
            spread
            + constants.SHRINKAGE * (spread @ spread) / spread.sum().clamp_min(1e-30)
            + 1e-6 * between.trace()
            + 1e-30
        ).sqrt()
    )
    separation, rotation = torch.linalg.eigh(whitening.T @ between @ whitening)
    mapping = whitening @ rotation
    share = separation.clamp_min(0) / (mapping * ((within + between) @ mapping)).sum(0).clamp_min(1e-12)
    # Fewer groups than dimensions cannot differ in all of them, whatever the cells are like.
    emphasis = constants.EMPHASIS * min(1, int(labels.max()) / points.shape[1])
    return (mapping * share.clamp(1e-2, 1) ** emphasis).to(points)
