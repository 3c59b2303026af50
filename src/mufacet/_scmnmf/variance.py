"""How much of each modality each factor explains."""

import torch
from torch import Tensor

from mufacet._scmnmf.target import Target
from mufacet._scmnmf.updates import TINY


def variance_explained(target: Target, scores: Tensor, loadings: Tensor) -> Tensor:
    """Give factors by modalities: shares of variance about the feature means, whose columns sum to the R squared.

    The factors overlap, so a modality's R squared is shared out in proportion to the variance of each one's own part.
    """
    ones, n_measured = target.ones, target.n_measured.clamp(min=1)
    sums, products = target.collect(torch.cat([ones, scores])).split([1, len(scores)])
    bias = target.by_modality((sums - target.coverage.collect(ones, scores, loadings))[0].square() / n_measured)
    total = (target.squares - target.by_modality(sums[0].square() / n_measured)).clamp(min=0)
    residual = target.residual_squares(scores, loadings, products)
    explained = (total - residual + bias).clamp(min=0) / total.clamp(min=TINY)
    lengths = torch.stack([part.square().sum(1) for part in loadings.split(target.widths, dim=1)], dim=1)
    own = scores.var(1, correction=0, keepdim=True) * lengths
    return own / own.sum(0).clamp(min=TINY) * explained.clamp(max=1).to(own)
