"""How much of each modality each factor explains."""

import torch
from torch import Tensor

from mufacet._scmnmf.target import Target
from mufacet._scmnmf.updates import TINY


def variance_explained(target: Target, scores: Tensor, loadings: Tensor) -> Tensor:
    """Give factors by modalities: shares of variance about the feature means, whose columns sum to the R squared.

    The factors overlap, so a modality's R squared is shared out in proportion to the variance of each one's own part.
    """
    residual_mean = (target.collect(target.ones) - target.coverage.collect(target.ones, scores, loadings))[0]
    residual = (
        target.residual_squares(scores, loadings) - (residual_mean.square() / target.n_measured.clamp(min=1)).cpu()
    )
    total = target.residual_squares(target.ones, target.regress(target.ones))
    own = (scores.var(1, correction=0, keepdim=True) * loadings.square()).cpu()
    columns = []
    for part, left, whole in zip(*(x.split(target.widths, dim=-1) for x in (own, residual, total)), strict=True):
        explained = float((whole.sum() - left.sum()).clamp(min=0) / whole.sum().clamp(min=TINY))
        columns.append(explained * part.sum(1) / part.sum().clamp(min=TINY))
    return torch.stack(columns, dim=1).to(scores)
