"""Correlation of peaks with genes, judged against similar peaks elsewhere in the genome."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_matrix
from scipy.spatial import KDTree
from scipy.special import stdtr
from scipy.stats import false_discovery_control, pearson3, rankdata

from mufacet._biology.moments import fit_scalings, log_scaled, power_sums
from mufacet._data.dataset import Dataset
from mufacet._linalg.sparse import SparseMatrix, place
from mufacet._runtime.devices import computing
from mufacet._runtime.threads import parallel_each

POOL_PEAKS = 2000
MIN_BACKGROUND = 10
# Smaller than for other sums, because a chunk is copied to be transposed.
_CHUNK_CELLS = 2048
_BLOCK_GENES = 32
_BLOCK_PAIRS = 1000


@dataclass(frozen=True)
class Spread:
    """Each feature's moments, and how many cells have it: 0 if it is constant or was not measured in all."""

    mean: np.ndarray
    sd: np.ndarray
    skewness: np.ndarray
    detected: np.ndarray


class PairedCells:
    """The log-normalised genes and normalised peaks of the cells that have both, read in chunks."""

    def __init__(self, source: Dataset, rna: str, atac: str) -> None:
        self._source, self._names, self._scalings = source, (rna, atac), fit_scalings(source)
        self._always_measured: dict[str, np.ndarray] = {}
        self.n_cells = 0
        sums = [np.zeros((4, 1)), np.zeros((4, 1))]
        for expression, counts, factors in self._chunks():
            self.n_cells += len(factors)
            sums[0] = sums[0] + power_sums(expression, np.ones(len(factors)), 3)
            sums[1] = sums[1] + power_sums(counts, factors.astype(np.float64), 3)
        if self.n_cells < 3:
            raise ValueError(f"Only {self.n_cells} cells have both {rna!r} and {atac!r}, too few to correlate them.")
        self.genes, self.peaks = (self._spread(name, x) for name, x in zip(self._names, sums, strict=True))

    def _spread(self, name: str, sums: np.ndarray) -> Spread:
        mean, squares, cubes = sums[1:] / self.n_cells
        sd = np.sqrt(np.maximum(squares - mean**2, 0))
        varies = sd > 1e-5 * mean
        skewness = (cubes - 3 * mean * squares + 2 * mean**3) / np.where(varies, sd, 1) ** 3
        return Spread(mean, sd, skewness, sums[0] * (self._always_measured[name] & varies))

    def _chunks(self) -> Iterator[tuple[csr_matrix, csr_matrix, np.ndarray]]:
        """Yield the normalised genes, and the counts of peaks with the factor that would normalise each cell's."""
        for cells in self._source.chunks(_CHUNK_CELLS):
            paired = np.logical_and(*(cells.counts[name].measured for name in self._names))
            matrices = []
            for name in self._names:
                counts = cells.counts[name] if paired.all() else cells.counts[name].take(paired)
                measured = counts.panels[np.unique(counts.panel)].all(axis=0)
                self._always_measured[name] = measured & self._always_measured.get(name, True)
                matrices.append((counts.matrix, (1 / self._scalings[name][0].of(counts.matrix)).astype(np.float32)))
            yield log_scaled(*matrices[0]), *matrices[1]

    @computing()
    def correlations(self, gene: np.ndarray, peak: np.ndarray, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return Pearson's r of each pair, and of each distinct gene, in order of appearance, with each peak of a pool.

        Pairs come grouped by gene, in genome order, so that a block of genes shares most of its peaks.
        """
        gene_of, genes = pd.factorize(gene)
        starts = np.arange(0, len(genes), _BLOCK_GENES)
        bounds = np.searchsorted(gene_of, [*starts, len(genes)])
        near, far = np.zeros(len(gene)), np.zeros((len(genes), len(pool)), dtype=np.float32)
        blocks = [(slice(*pairs), *np.unique(peak[slice(*pairs)], return_inverse=True)) for pairs in pairwise(bounds)]

        def add(
            by_gene: SparseMatrix, by_peak: SparseMatrix, pooled: SparseMatrix, factors: np.ndarray, number: int
        ) -> None:
            start, (pairs, peaks, peak_of) = starts[number], blocks[number]
            block = genes[start : start + _BLOCK_GENES]
            centered = by_gene.csr[block].toarray() - self.genes.mean[block, None].astype(np.float32)
            weighted = torch.from_numpy(np.multiply(centered.T, factors[:, None], order="C"))
            near[pairs] += (by_peak.take_rows(peaks) @ weighted).numpy()[peak_of, gene_of[pairs] - start]
            far[start : start + _BLOCK_GENES] += (pooled @ weighted).numpy().T

        for expression, counts, factors in self._chunks():
            by_gene, by_peak = place(expression).T, place(counts).T
            parallel_each(partial(add, by_gene, by_peak, by_peak.take_rows(pool), factors), range(len(starts)))
        far /= self.genes.sd[genes, None] * self.n_cells
        far /= self.peaks.sd[pool]
        return near / (self.n_cells * self.genes.sd[gene] * self.peaks.sd[peak]), far


def background_peaks(
    peaks: np.ndarray, pool: np.ndarray, traits: np.ndarray, chromosome: np.ndarray, n_background: int
) -> np.ndarray:
    """Find for each peak the positions in the pool of the most similar peaks on other chromosomes."""
    n_background = min(n_background, *((chromosome[pool] != own).sum() for own in np.unique(chromosome[peaks])))
    if n_background < MIN_BACKGROUND:
        raise ValueError(
            f"Only {n_background} background peaks lie on other chromosomes, and {MIN_BACKGROUND} are needed. "
            "Keep the whole genome's peaks, and narrow the search with `genes=`."
        )
    matched = np.empty((len(peaks), n_background), dtype=np.int16)
    for own in np.unique(chromosome[peaks]):
        here, elsewhere = chromosome[peaks] == own, np.flatnonzero(chromosome[pool] != own)
        # Peaks of one width that are open in as many cells share a background.
        distinct, alike = np.unique(traits[peaks[here]], axis=0, return_inverse=True)
        nearest = KDTree(traits[pool[elsewhere]]).query(distinct, n_background)[1]
        matched[here] = elsewhere.astype(np.int16)[nearest][alike.ravel()]
    return matched


def score_links(
    cells: PairedCells,
    gene: np.ndarray,
    peak: np.ndarray,
    chromosome: np.ndarray,
    traits: np.ndarray,
    *,
    usable: np.ndarray,
    n_background: int,
    seed: int,
) -> pd.DataFrame:
    """Score pairs of a gene and a peak against the ``usable`` peaks most alike in accessibility and ``traits``."""
    pool = np.sort(np.random.default_rng(seed).permutation(usable)[:POOL_PEAKS])
    ranks = np.zeros((len(chromosome), 1 + traits.shape[1]))
    ranks[usable] = rankdata(np.column_stack([cells.peaks.detected, traits])[usable], axis=0)
    peaks, peak_of = np.unique(peak, return_inverse=True)
    matched = background_peaks(peaks, pool, ranks, chromosome, n_background)
    correlation, with_pool = cells.correlations(gene, peak, pool)

    gene_of = pd.factorize(gene)[0]
    score = np.empty(len(gene))
    # The skewness of a correlation when cells are paired at random. It is large if either feature is rare.
    skewness = cells.genes.skewness[gene] * cells.peaks.skewness[peak] / np.sqrt(cells.n_cells)
    for start in range(0, len(gene), _BLOCK_PAIRS):
        rows = slice(start, start + _BLOCK_PAIRS)
        background = with_pool.take(gene_of[rows, None] * len(pool) + matched[peak_of[rows]])
        # No correlation is known better than sampling allows, however alike the background happens to be.
        spread = np.maximum(background.std(axis=1, ddof=1), cells.n_cells**-0.5)
        center = background.mean(axis=1)
        score[rows] = (correlation[rows] - center) / spread
        deviations = background - center[:, None]
        skewness[rows] = np.maximum(skewness[rows], (deviations * deviations * deviations).mean(axis=1) / spread**3)
    # Student's tail allows for a small background, and the gamma's for skew; the larger counts.
    pvalues = np.maximum(stdtr(matched.shape[1] - 1, -score), pearson3.sf(score, skewness.clip(min=0)))
    return pd.DataFrame(
        {"correlation": correlation, "score": score, "pvalue": pvalues, "pvalue_adj": false_discovery_control(pvalues)}
    )
