"""The losses that shape individuality and commonality (equations 4 and 6)."""

from itertools import combinations

import torch
from torch import Tensor

ENTROPY_WEIGHT = 9.0


def discriminator_loss(logits: Tensor, measured: Tensor) -> Tensor:
    """Give the cross-entropy of naming each embedding's modality.

    ``logits`` is modalities by cells by modalities, and ``measured`` modalities by cells.
    """
    own = logits.log_softmax(2).diagonal(dim1=0, dim2=2).T
    return -(own * measured).sum() / measured.sum().clamp_min(1)


def contrastive_loss(shared: Tensor, measured: Tensor) -> Tensor:
    """Give minus the mutual information and weighted entropies, as a mean over pairs of modalities.

    ``shared`` is modalities by cells by dimensions, each row a distribution. A pair uses the cells that have both.
    """
    losses = []
    for first, second in combinations(range(len(shared)), 2):
        both = measured[first] * measured[second]
        joint = (shared[first] * both[:, None]).T @ shared[second] / both.sum().clamp_min(1)
        joint = ((joint + joint.T) / 2).clamp_min(1e-12)
        log_marginal = joint.sum(1).log()
        losses.append(-(joint * (joint.log() - (ENTROPY_WEIGHT + 1) * (log_marginal[:, None] + log_marginal))).sum())
    return torch.stack(losses).mean()
