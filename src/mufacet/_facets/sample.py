"""The cells that are searched, and arithmetic on their labels."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.special import entr

from mufacet._linalg.kmeans import group_means

# The fewest cells that can stand for a cluster, and the weight, in cells, of every prior.
FEW_CELLS = 10
# The steps of every iteration: k-means, projection pursuit and backfitting.
N_ITER = 10
# One thing restates another if that explains this share of it.
MAX_EXPLAINED = 0.5


@dataclass(frozen=True)
class Sample:
    """Cells with what is known of them; every field has a row for each cell."""

    points: Tensor  # the embedding, less the facets that are found so far
    known: Tensor  # codes of the combinations of the given labels and those facets
    batches: Tensor  # codes of the donors or batches, each of which may respond in its own way
    depths: Tensor  # logarithms of the modalities' totals and numbers of features
    clusters: Tensor  # the kinds of cell that a facet has to cross

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, **{name: values[rows] for name, values in vars(self).items()})

    def __len__(self) -> int:
        return len(self.points)


def n_levels(labels: Tensor) -> int:
    """Count the levels of labels that are numbered from 0."""
    return int(labels.max()) + 1


def combined(*labellings: Tensor) -> Tensor:
    """Give a code, from 0, to each combination of levels that occurs."""
    codes = torch.zeros_like(labellings[0], dtype=torch.long)
    for labels in labellings:
        codes = (codes * n_levels(labels) + labels).unique(return_inverse=True)[1]
    return codes


def level_means(values: Tensor, labels: Tensor) -> Tensor:
    """Give each cell the mean of its level."""
    return group_means(values, labels, n_levels(labels))[0][labels]


def explained(labels: Tensor, groups: Tensor) -> float:
    """Give the share of the labels' entropy that is gone once the groups are known."""
    together, own, theirs = (
        entr(codes.bincount() / len(codes)).sum() for codes in (groups * n_levels(labels) + labels, labels, groups)
    )
    return float((own + theirs - together) / own.clamp_min(1e-9))


def strength(points: Tensor, labels: Tensor) -> float:
    """Give the variance that lies between the levels."""
    return float(level_means(points, labels).var(0, correction=0).sum())
