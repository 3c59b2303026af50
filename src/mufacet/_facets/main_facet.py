"""The main facet: the clusters that are left once the crossing facets are taken out."""

import torch
from torch import Tensor

from .._core.clustering import cut
from .._core.kmeans import group_means, kmeans
from .crossing import combined, compact, n_levels, remove_facets
from .mixture import fit_mixture, labels_of, on_grid, only

_TRIAL_MERGES = 4
_CAREFUL_MERGES = 4
_MERGE_PATHS = 3


def main_facet(points: Tensor, others: list[Tensor], k: int | None, seed: int) -> Tensor:
    """Cluster the cells with the other facets held fixed; with no ``k``, the answer may be a single cluster."""
    residual = remove_facets(points, others, seed)
    strata = combined(points, others)
    labels = torch.as_tensor(cut(residual, k, seed).labels, dtype=torch.long, device=points.device)
    if k is None:
        return _merge_redundant(points, compact(labels), strata)

    # k-means halves large clusters and misses small ones; merging from many clusters does neither.
    starts, pooled = [labels], torch.zeros_like(strata)
    for path in range(_MERGE_PATHS):
        labels = kmeans(residual, min(len(points), k + 6 * (path + 1)), seed=seed + path, n_iter=5)[1]
        labels = compact(_refit(residual, compact(labels)[None], pooled, 5)[0][0])
        while n_levels(labels) > k:
            labels = (
                compact(_merges(residual, labels, pooled, 1)[0])
                if n_levels(labels) > k + _CAREFUL_MERGES
                else _best_merge(residual, labels, pooled)[0]
            )
        starts.append(labels)
    starts += [kmeans(residual, k, seed=seed + path, n_iter=5)[1] for path in range(_MERGE_PATHS)]
    fits, likelihoods = _refit(points, torch.stack(starts), strata, 15)
    best = max(range(len(fits)), key=lambda start: (len(fits[start].unique()), likelihoods[start]))
    return compact(fits[best])


def _refit(points: Tensor, starts: Tensor, strata: Tensor, n_iter: int) -> tuple[Tensor, list[float]]:
    """Run EM from each row of labels, and give the new labels and the log-likelihoods."""
    allowed = only(strata, n_levels(strata))
    grid = on_grid([starts, strata], (n_levels(starts), n_levels(strata)))
    mixture, probabilities = fit_mixture(points, grid, n_iter=n_iter, allowed=allowed)
    return labels_of(probabilities, 0), mixture.log_likelihood(points, allowed).tolist()


def _merges(points: Tensor, labels: Tensor, strata: Tensor, count: int) -> Tensor:
    """Give the labels after each of the merges that cost the least likelihood, by an estimate from the means."""
    k = n_levels(labels)
    mixture, _ = fit_mixture(points, on_grid([labels, strata], (k, n_levels(strata))), n_iter=1, interaction=0.0)
    centres = mixture.means[0, :, 0] @ torch.linalg.cholesky(mixture.precision[0])
    shares = group_means(points, labels, k)[1] / len(points)
    first, second = torch.triu_indices(k, k, 1, device=points.device)
    a, b = shares[first], shares[second]
    spread = a * b / (a + b) * (centres[first] - centres[second]).square().sum(1)
    entropy = torch.special.entr(a) + torch.special.entr(b) - torch.special.entr(a + b)
    pairs = (spread.log1p() / 2 - entropy).argsort(stable=True)[:count]
    merged = torch.where(labels == second[pairs, None], first[pairs, None], labels)
    return merged - (merged > second[pairs, None]).long()


def _best_merge(points: Tensor, labels: Tensor, strata: Tensor) -> tuple[Tensor, float]:
    """Try the most promising merges in full, and give the best with its log-likelihood."""
    fits, likelihoods = _refit(points, _merges(points, labels, strata, _TRIAL_MERGES), strata, 2)
    best = likelihoods.index(max(likelihoods))
    return compact(fits[best]), likelihoods[best]


def _merge_redundant(points: Tensor, labels: Tensor, strata: Tensor) -> Tensor:
    """Join clusters while the likelihood rises, as it does when they are one type in two of another facet's states."""
    likelihood = _refit(points, labels[None], strata, 2)[1][0]
    while n_levels(labels) > 1:
        merged, merged_likelihood = _best_merge(points, labels, strata)
        if merged_likelihood < likelihood:
            break
        labels, likelihood = merged, merged_likelihood
    return labels
