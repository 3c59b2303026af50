"""The main facet: the clusters that are left once the crossing facets are taken out."""

import torch
from torch import Tensor

from mufacet._cluster.cut import cut
from mufacet._facets.crossing import combined, compact, n_levels, remove_facets
from mufacet._facets.evidence import held_out_gaps
from mufacet._facets.mixture import fit_mixture, labels_of, on_grid, only
from mufacet._linalg.kmeans import group_means, kmeans
from mufacet._runtime.devices import row_blocks

_TRIAL_MERGES = 4
# Among more clusters than this, widths differ too much for one covariance, and the graph's cut is better alone.
_MAX_GAUSSIAN_CLUSTERS = 10
_EXCHANGES = 3
_NO_GAP = 0.1
_MIN_PEAK = 4
_CAREFUL_MERGES = 3
_MERGE_PATHS = 2


def main_facet(points: Tensor, others: list[Tensor], k: int | None, seed: int) -> Tensor:
    """Cluster the cells with the other facets held fixed; with no ``k``, the answer may be a single cluster."""
    residual = remove_facets(points, others, seed)
    strata = combined(points, others)
    labels = torch.as_tensor(cut(residual, k, seed).labels, dtype=torch.long, device=points.device)
    if k is None:
        return _merge_gapless(points, _merge_redundant(points, compact(labels), strata), strata, seed)

    if k > _MAX_GAUSSIAN_CLUSTERS:
        return compact(labels)

    starts = [labels, *(_merged_down(residual, k, k + 6 * (path + 1), seed + path) for path in range(_MERGE_PATHS))]
    starts += [kmeans(residual, k, seed=seed + path, n_iter=5)[1] for path in range(_MERGE_PATHS)]
    labels = _best_of(points, torch.stack(starts), strata, 10)
    for exchange in range(_EXCHANGES if n_levels(labels) > 1 else 0):
        previous = labels
        labels = _best_of(points, torch.cat([labels[None], _exchanges(residual, labels, seed + exchange)]), strata, 6)
        if (labels == previous).float().mean() > 0.95:
            break
    return labels


def _best_of(points: Tensor, starts: Tensor, strata: Tensor, n_iter: int) -> Tensor:
    """Give the likeliest fit among those that keep the most clusters."""
    fits, likelihoods = _refit(points, starts, strata, n_iter)
    return compact(fits[max(range(len(fits)), key=lambda start: (len(fits[start].unique()), likelihoods[start]))])


def _merged_down(points: Tensor, k: int, n_pieces: int, seed: int) -> Tensor:
    """Merge many clusters into ``k``, which neither halves large clusters nor misses small ones as k-means does."""
    pooled = torch.zeros(len(points), dtype=torch.long, device=points.device)
    labels = compact(kmeans(points, min(len(points), n_pieces), seed=seed, n_iter=5)[1])
    labels = compact(_refit(points, labels[None], pooled, 5)[0][0])
    while n_levels(labels) > k + _CAREFUL_MERGES:
        labels = _merges(points, labels, pooled, 1)[0]
    while n_levels(labels) > k:
        labels = _best_merge(points, labels, pooled)[0]
    return labels


def _exchanges(points: Tensor, labels: Tensor, seed: int) -> Tensor:
    """Give starts in which two clusters are merged and another is divided, a move that EM cannot make."""
    k = n_levels(labels)
    pieces = torch.zeros_like(labels)
    for level in range(k):
        own = kmeans(points[labels == level], 3, seed=seed, n_iter=5)[1]
        # The piece farthest from the cluster's mean is the likeliest to be another kind of cell.
        offsets = group_means(points[labels == level] - points[labels == level].mean(0), own, 3)[0]
        pieces[labels == level] = (own == offsets.norm(dim=1).argmax()).long()
    leaving = only(labels, k) & (pieces > 0)
    merged = _merges(points, labels, torch.zeros_like(labels), _TRIAL_MERGES)
    return torch.where(leaving, k - 1, merged[:, None]).flatten(0, 1)


def _refit(points: Tensor, starts: Tensor, strata: Tensor, n_iter: int) -> tuple[Tensor, list[float]]:
    """Run EM from each row of labels, and give the new labels and the log-likelihoods."""
    shape, allowed = (n_levels(starts), n_levels(strata)), only(strata, n_levels(strata))
    fits, likelihoods = [], []
    for some in row_blocks(len(starts), shape[0] * shape[1] * len(points)):
        mixture, placed = fit_mixture(points, on_grid([starts[some], strata], shape), n_iter=n_iter, allowed=allowed)
        fits.append(labels_of(placed, 0))
        likelihoods += mixture.log_likelihood(points, allowed).tolist()
    return torch.cat(fits), likelihoods


def _merges(points: Tensor, labels: Tensor, strata: Tensor, count: int) -> Tensor:
    """Give the labels after each of the merges that cost the least likelihood, by an estimate from the means."""
    k = n_levels(labels)
    mixture, _ = fit_mixture(points, on_grid([labels, strata], (k, n_levels(strata))), n_iter=1, interaction=0.0)
    centers = mixture.means[0, :, 0] @ torch.linalg.cholesky(mixture.precision[0])
    shares = group_means(points, labels, k)[1] / len(points)
    first, second = torch.triu_indices(k, k, 1, device=points.device)
    a, b = shares[first], shares[second]
    spread = a * b / (a + b) * (centers[first] - centers[second]).square().sum(1)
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
    """Join clusters while the likelihood rises, as it does when they are one type in two states of another facet."""
    likelihood = _refit(points, labels[None], strata, 2)[1][0]
    while n_levels(labels) > 1:
        merged, merged_likelihood = _best_merge(points, labels, strata)
        if merged_likelihood < likelihood:
            break
        labels, likelihood = merged, merged_likelihood
    return labels


def _merge_gapless(points: Tensor, labels: Tensor, strata: Tensor, seed: int) -> Tensor:
    """Join neighbouring clusters with no gap between them, or too few cells to show one, each at most once a round."""
    while n_levels(labels) > 1:
        grid = on_grid([labels, strata], (n_levels(labels), n_levels(strata)))
        joined: set[int] = set()
        for gap in sorted(held_out_gaps(points, grid, 0, seed), key=lambda gap: gap.depth):
            if (gap.depth < _NO_GAP or gap.peak < _MIN_PEAK) and joined.isdisjoint(gap.clusters):
                joined.update(gap.clusters)
                labels = torch.where(labels == gap.clusters[1], gap.clusters[0], labels)
        if not joined:
            break
        labels = compact(_refit(points, compact(labels)[None], strata, 3)[0][0])
    return labels
