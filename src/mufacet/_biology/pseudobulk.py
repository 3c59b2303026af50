"""Counts summed over the cells of each sample and group, in one pass."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import kl_div
from scipy.stats import chi2

from mufacet._biology.moments import CHUNK_CELLS
from mufacet._data.dataset import Dataset
from mufacet._data.panels import zero_filled
from mufacet._runtime.limits import require_memory

# So many expected counts do not come out as zero by chance, and their logarithm is not biased.
_AMPLE_COUNTS = 30


@dataclass(frozen=True)
class Pseudobulk:
    """A modality's ``counts`` (groups by samples by features), and the ``n_cells`` (groups by samples) behind them."""

    counts: np.ndarray
    n_cells: np.ndarray


def sum_counts(
    dataset: Dataset, groups: np.ndarray, samples: np.ndarray, shape: tuple[int, int]
) -> dict[str, Pseudobulk]:
    """Sum each modality. The codes follow the data set's cells and are below ``shape``; -1 leaves a cell out."""
    n_blocks = shape[0] * shape[1]
    n_features = {name: len(names) for name, names in dataset.var_names.items()}
    require_memory(
        4 * n_blocks * sum(n_features.values()),
        f"Summing the counts of {shape[0]:,} groups in {shape[1]:,} samples",
        "Use fewer groups or features, or one modality at a time.",
    )
    blocks = np.where((groups >= 0) & (samples >= 0), groups.astype(np.int64) * shape[1] + samples, -1)
    sums = {name: np.zeros((n_blocks, n), np.float32) for name, n in n_features.items()}
    n_cells = {name: np.zeros(n_blocks, np.int64) for name in sums}
    # Cells in memory come as one chunk, which is not a copy.
    for chunk in dataset.chunks(dataset.n_cells if dataset.in_memory else CHUNK_CELLS):
        for name, counts in chunk.counts.items():
            cells = np.flatnonzero((blocks[chunk.index] >= 0) & counts.measured)
            members = csr_matrix(
                (np.ones(len(cells), np.float32), (blocks[chunk.index[cells]], cells)), shape=(n_blocks, len(chunk))
            )
            sizes = np.diff(members.indptr)
            n_cells[name] += sizes
            # A group at a time, so that the product needs little memory beside the sums.
            for rows in (slice(start, start + shape[1]) for start in range(0, n_blocks, shape[1])):
                if sizes[rows].any():
                    sums[name][rows] += (members[rows] @ counts.matrix).toarray()
    return {name: Pseudobulk(sums[name].reshape(*shape, -1), n_cells[name].reshape(shape)) for name in sums}


def measured_in_samples(totals: np.ndarray, kind: str) -> np.ndarray:
    """Tell, for counts of samples by features, which zeros are no measurement but were filled in by an outer join."""
    if kind == "adt":
        # An antibody in the panel always has some background.
        depth = totals.sum(axis=1, keepdims=True)
        expected = depth * (totals.sum(axis=0) / np.maximum(depth.T @ (totals > 0), 1))
        return (totals > 0) | (expected < _AMPLE_COUNTS)
    overall = totals.sum(axis=0)
    return ~np.array([zero_filled(own, overall - own, overall - own >= _AMPLE_COUNTS) for own in totals])


def size_factors(counts: np.ndarray) -> np.ndarray:
    """Give DESeq2's median of ratios for counts of samples by features, without the features that vary most.

    A response that mostly raises features would otherwise shift the median, and the rest would seem to fall.
    """
    sizes = _median_of_ratios(counts)
    expected = np.outer(sizes / sizes.sum(), counts.sum(axis=0))
    deviance = 2 * kl_div(counts, expected).sum(axis=0)
    # Dropping features that vary only by counting noise would bias the sizes of shallow samples.
    limit = max(np.quantile(deviance, 0.75), chi2.isf(0.001, len(counts) - 1))
    return _median_of_ratios(counts[:, deviance <= limit])


def _median_of_ratios(counts: np.ndarray) -> np.ndarray:
    """Pool rare features first: the ratios of small counts are biased by depth, and most peaks have a zero."""
    depth = counts.sum(axis=1) + 1
    expected = counts.sum(axis=0) * depth.min() / depth.sum()
    order = np.argsort(expected, kind="stable")
    pool = np.cumsum(np.minimum(expected[order], _AMPLE_COUNTS)) // _AMPLE_COUNTS
    starts = np.flatnonzero(np.diff(pool, prepend=-1))
    logs = np.log(np.add.reduceat(counts[:, order], starts, axis=1) + 0.5)
    return np.exp(np.median(logs - logs.mean(axis=0), axis=1))
