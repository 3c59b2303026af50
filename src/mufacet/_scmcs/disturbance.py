"""Counts as another study might have measured them, from which the encoders learn."""

from dataclasses import replace

import numpy as np
from scipy.sparse import coo_matrix, csr_matrix

from mufacet._data.chunk import Counts

# The largest standard deviation of a feature's log gain. Whole cells and nuclei differ by about this much.
MAX_DRIFT = 2.0
# How far the gain may follow a feature's log abundance, for each unit of drift, as when ribosomal genes are lost.
TREND = 0.25
# The most ambient molecules, for each of the cell's own. Another stain also brings another background.
MAX_AMBIENT = {"rna": 0.15, "atac": 0.15, "adt": 0.5}
AMBIENT_ENTRIES = 64
DEPTHS = (0.4, 1.5)
N_PANELS = 32
MIN_SHARE_MEASURED = 0.08
MIN_FEATURES = 4
# The share of copies with no drift, and also of those with all features, so that clean counts stay where they are.
SPARED = 0.2


def disturb(
    counts: Counts, features: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> tuple[Counts, np.ndarray]:
    """Give a disturbed copy of each of the cells at ``rows``, and the standard deviation of its log gains.

    A copy has ambient molecules, a gain for each feature, another depth, and only some of the ``features``.
    """
    n_copies, n_features = len(rows), counts.matrix.shape[1]
    drift = MAX_DRIFT * rng.random(n_copies) * (rng.random(n_copies) > SPARED)
    panel, panels = _panels(counts, features, rows, rng)
    cells, copy_of = np.unique(rows, return_inverse=True)
    source = counts.matrix[cells][:, features]
    own = source[copy_of]
    ambient = MAX_AMBIENT[counts.kind] * rng.random(n_copies) * (drift > 0)
    mixed = own + _ambient(source, np.diff(own.indptr), ambient, rng)
    mixed.data *= panels[np.repeat(panel, np.diff(mixed.indptr)), mixed.indices]
    mixed.eliminate_zeros()

    lengths = np.diff(mixed.indptr)
    abundance = np.log(np.asarray(source.mean(axis=0)).ravel() + 0.02)
    abundance = (abundance - abundance.mean()).astype(np.float32)
    log_gain = rng.standard_normal(mixed.nnz, np.float32)
    log_gain += np.repeat(TREND * rng.standard_normal(n_copies, np.float32), lengths) * abundance[mixed.indices]
    rates = mixed.copy()
    rates.data *= np.exp(log_gain * np.repeat(drift.astype(np.float32), lengths))
    depth = (
        np.exp(rng.uniform(np.log(DEPTHS[0]), np.log(DEPTHS[1]), n_copies))
        * _totals(mixed)
        / np.maximum(_totals(rates), 1e-30)
    )
    # Rounding at random thins the counts, and leaves alone those that nothing has changed.
    values = np.floor(rates.data * np.repeat(depth.astype(np.float32), lengths) + rng.random(mixed.nnz, np.float32))
    matrix = csr_matrix((values, features[mixed.indices], mixed.indptr), shape=(n_copies, n_features))
    matrix.eliminate_zeros()
    measured = np.zeros((len(panels), n_features), bool)
    measured[:, features] = panels
    panel = np.where(np.diff(matrix.indptr) > 0, panel, -1)
    return replace(counts, matrix=matrix, panel=panel, panels=measured), drift.astype(np.float32)


def _panels(
    counts: Counts, features: np.ndarray, rows: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Give each copy's panel, and the panels by ``features``: random parts of what its cell measured."""
    used, own = np.unique(counts.panel[rows], return_inverse=True)
    n_each = max(2, N_PANELS // len(used))
    whole = np.repeat(counts.panels[used][:, features], n_each, axis=0)
    shares = MIN_SHARE_MEASURED ** (rng.permutation(len(whole)) / len(whole))
    shares[::n_each] = 1
    kept = rng.random(whole.shape) < np.maximum(shares, MIN_FEATURES / np.maximum(whole.sum(1), 1))[:, None]
    part = rng.integers(1, n_each, len(rows)) * (rng.random(len(rows)) > SPARED)
    return own * n_each + part, whole & kept


def _ambient(source: csr_matrix, lengths: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> csr_matrix:
    """Draw entries from all cells, scaled to about a share of what a cell with so many entries holds."""
    n_entries = min(AMBIENT_ENTRIES, source.shape[1])
    rows = np.repeat(np.arange(len(lengths)), n_entries)
    drawn = rng.integers(0, source.nnz, len(rows))
    values = source.data[drawn] * (shares * lengths / n_entries).astype(np.float32)[rows]
    return coo_matrix((values, (rows, source.indices[drawn])), shape=(len(lengths), source.shape[1])).tocsr()


def _totals(matrix: csr_matrix) -> np.ndarray:
    return matrix @ np.ones(matrix.shape[1], np.float32)
