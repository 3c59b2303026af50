"""Accounting for known labels, for the guided search."""

import torch
from torch import Tensor

from mufacet._facets.crossing import combined, compact, n_levels
from mufacet._facets.mixture import RIDGE
from mufacet._linalg.kmeans import group_means, kmeans, nearest_center

_SWEEPS = 5
_MAX_GROUPS = 8


def pool_given(points: Tensor, given: list[Tensor], max_groups: int, n_sample: int, seed: int) -> tuple[Tensor, Tensor]:
    """Pool cells into a few groups with like given labels (-1 is missing), and take out what differs within a group.

    The groups, learned from the first ``n_sample`` cells, let a new facet act differently in, say, monocytes and
    T cells at a cost that does not grow with the number of given levels. Gives the points and their groups.
    """
    given = [_completed(points, labels) for labels in given]
    effects = [points.new_zeros(n_levels(labels), points.shape[1]) for labels in given]
    residual = points.clone()
    for _ in range(_SWEEPS if len(given) > 1 else 1):
        for labels, effect in zip(given, effects, strict=True):
            step = group_means(residual, labels, len(effect))[0]
            effect += step
            residual -= step[labels]
    combinations = combined(points, given)
    offsets, _ = group_means(points - residual, combinations, n_levels(combinations))
    sampled = combinations[:n_sample]
    centers, _ = kmeans(offsets[sampled], min(max_groups, _MAX_GROUPS), seed=seed)
    nearest = nearest_center(offsets, centers)
    # Every group must have cells in the sample, also where rounding decides between two equal centres.
    used = nearest[sampled].unique()
    groups = nearest_center(offsets, centers[used])
    groups[sampled] = compact(nearest[sampled])
    return residual.add_(centers[used][groups[combinations]]), groups[combinations]


def _completed(points: Tensor, labels: Tensor) -> Tensor:
    """Give each unlabelled cell the nearest level, in the metric of the scatter within levels."""
    known = labels >= 0
    codes = compact(labels[known])
    if known.all():
        return codes
    means, _ = group_means(points[known], codes, n_levels(codes))
    scatter = points[known] - means[codes]
    covariance = scatter.T @ scatter / len(codes) + RIDGE * torch.eye(points.shape[1], device=points.device)
    whitening = torch.linalg.cholesky(torch.linalg.inv(covariance))
    completed = nearest_center(points @ whitening, means @ whitening)
    completed[known] = codes
    return completed
