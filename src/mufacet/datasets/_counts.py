"""Overdispersed counts, drawn in time proportional to the number of molecules."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_matrix, csr_matrix, vstack


@dataclass(frozen=True)
class CountModel:
    """How one modality's counts arise from the labels of cells.

    ``effects`` holds, for each labelling, the log fold change of every level (rows) in every feature.
    """

    log_abundance: np.ndarray
    effects: dict[str, np.ndarray]
    inverse_dispersion: float
    dropout: float

    def draw(self, labels: dict[str, np.ndarray], depth: np.ndarray, rng: np.random.Generator) -> csr_matrix:
        """Draw counts for cells with these level codes and expected totals."""
        codes = np.column_stack([labels[name] for name in self.effects])
        combinations, group = np.unique(codes, axis=0, return_inverse=True)
        blocks = []
        for number, levels in enumerate(combinations):
            profile = np.exp(self.log_abundance + sum(e[level] for e, level in zip(self.effects.values(), levels)))
            blocks.append(
                negative_binomial(depth[group == number], profile / profile.sum(), self.inverse_dispersion, rng)
            )
        counts = vstack(blocks, format="csr")[np.argsort(np.argsort(group, kind="stable"))]
        counts.data[rng.random(counts.nnz, dtype=np.float32) < self.dropout] = 0
        counts.eliminate_zeros()
        return counts


def negative_binomial(depth: np.ndarray, profile: np.ndarray, theta: float, rng: np.random.Generator) -> csr_matrix:
    """Draw a matrix with means ``outer(depth, profile)`` and variances ``mean + mean**2 / theta``."""
    shape = (len(depth), len(profile))
    if depth.mean() > len(profile):
        return csr_matrix(rng.negative_binomial(theta, theta / (theta + np.outer(depth, profile))), dtype=np.float32)

    # A negative binomial is a Poisson(theta * log(1 + mean / theta)) number of log-series bursts.
    # Propose bursts at the higher rate `mean`, which factorises over cells and features, then thin them.
    per_cell = rng.poisson(depth)
    per_feature = rng.multinomial(per_cell.sum(), profile)
    cell = rng.permutation(np.repeat(np.arange(len(depth)), per_cell))
    odds = depth.astype(np.float32)[cell] * np.repeat((profile / theta).astype(np.float32), per_feature)
    kept = rng.random(len(odds), dtype=np.float32) * odds < np.log1p(odds)
    bursts = (rng.logseries(odds / (1 + odds)) * kept).astype(np.float32)
    counts = csc_matrix((bursts, cell, np.concatenate([[0], np.cumsum(per_feature)])), shape=shape).tocsr()
    counts.sum_duplicates()
    counts.eliminate_zeros()
    return counts
