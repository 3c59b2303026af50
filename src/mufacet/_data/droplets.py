"""Telling cells from barcodes that hold only the ambient soup.

Depth alone cannot tell them: real cells may be shallow. Empty droplets are also the majority, and all alike.

References
----------
Lun et al. (2019), EmptyDrops, Genome Biology 20: testing each barcode against the profile of the soup.
"""

import numpy as np
import torch
from scipy.special import expit

from mufacet._data.modality import Modality
from mufacet._linalg.svd import randomized_svd

# No type can be told from fewer molecules.
MIN_COUNTS = 10
# The soup is looked for among barcodes this many times shallower than a typical cell ...
SHALLOW = 3
# ... and cells of one sample differ less than this, so beyond it no further evidence is needed.
FAR_SHALLOWER = 30
# A cell's droplet holds soup too, so at most this share of the soup may exceed what cells have. No cell looks like it.
TOLERANCE = 0.03
# Empty droplets vary a little, by this share of the cells' variance.
SOUP_VARIANCE = 0.05
# The most that a molecule tells of a cell on average, in nats.
MAX_EVIDENCE = 0.5
_N_SAMPLED = 2_000
_N_AXES = 10
_QUARTILES = np.array([0.25, 0.5, 0.75])
_CHUNK_CELLS = 20_000


def find_empty(modalities: list[Modality], batch: np.ndarray) -> np.ndarray:
    """Mark the barcodes that are no usable cell, within each batch, by the first of its modalities of counts."""
    depths = np.column_stack([modality.depths for modality in modalities])
    empty = np.zeros(len(batch), dtype=bool)
    for rows in np.split(np.argsort(batch, kind="stable"), np.flatnonzero(np.diff(np.sort(batch))) + 1):
        present = np.flatnonzero(depths[rows].any(axis=0))
        if not len(present):
            continue
        totals = depths[rows].sum(axis=1)
        empty[rows] = totals < min(MIN_COUNTS, _typical(totals) / MIN_COUNTS)
        soup = _soup(modalities[present[0]], rows)
        for other in depths[np.ix_(rows, present[1:])].T if soup.any() else ():
            # A barcode that is a cell in another modality stays, and so do all if that is true of most.
            is_cell = other >= max(np.median(other[~soup]) / 2, MIN_COUNTS)
            soup &= ~is_cell & (is_cell[soup].sum() <= soup.sum() / 2)
        empty[rows] |= soup
    return empty


def mean_counts(modality: Modality, rows: np.ndarray, size: int = _N_SAMPLED) -> np.ndarray:
    """Give each feature's mean in an even sample of some rows."""
    return np.asarray(modality.read(_sampled(rows, size)).mean(axis=0), dtype=np.float64).ravel()


def _typical(depths: np.ndarray) -> float:
    """Give the depth above which a third of the molecules lie, which empty droplets hardly move."""
    ordered = np.sort(depths).astype(np.float64)
    return float(ordered[np.searchsorted(ordered.cumsum(), ordered.sum() * 2 / 3)])


def _sampled(rows: np.ndarray, size: int = _N_SAMPLED) -> np.ndarray:
    return rows[:: -(-len(rows) // size)]


def _soup(modality: Modality, rows: np.ndarray) -> np.ndarray:
    """Mark the empty droplets among some rows: none, unless they are most of those that have counts."""
    depths, nothing = modality.depths[rows], np.zeros(len(rows), dtype=bool)
    typical = _typical(depths)
    shallow, deep = (depths > 0) & (depths < typical / SHALLOW), depths >= typical
    if shallow.sum() <= np.count_nonzero(depths) / 2 or deep.sum() <= _N_AXES:
        return nothing
    soup, cells = mean_counts(modality, rows[shallow], _CHUNK_CELLS), mean_counts(modality, rows[deep])
    test = _SoupTest(modality, _sampled(rows[deep]), soup, cells)
    is_far = np.median(depths[shallow]) < typical / FAR_SHALLOWER
    is_contained = np.maximum(soup - cells, 0).sum() < TOLERANCE * soup.sum()
    if not is_far and not (is_contained and np.mean(test(_sampled(rows[deep])) > 0) < TOLERANCE):
        return nothing
    empty, evidence = depths == 0, np.full(len(rows), -np.inf)
    doubtful = np.flatnonzero(~empty & ~deep)
    for part in np.array_split(doubtful, len(doubtful) // _CHUNK_CELLS + 1):
        evidence[part] = test(rows[part])
    empty[depths > 0] = _posterior(evidence[~empty], np.log(depths[~empty]), shallow[~empty]) > 0.5
    return empty if np.count_nonzero(empty[doubtful]) > np.count_nonzero(depths) / 2 else nothing


class _SoupTest:
    """The log odds that a barcode is soup, from its Pearson residuals along the axes on which cells differ.

    With n counts, these have the variance 1 + n v on an axis where the cells' profiles have the variance v.
    """

    def __init__(self, modality: Modality, cells: np.ndarray, soup: np.ndarray, mean_cell: np.ndarray) -> None:
        self.modality, soup = modality, soup / soup.sum()
        # Half of the cells' profile keeps a feature that the soup happens to lack from deciding alone.
        scale = (soup / 2 + mean_cell / mean_cell.sum() / 2 + 1e-12) ** -0.5
        depths = modality.depths[cells]
        profiles = modality.read(cells).multiply(scale).multiply(1 / depths[:, None]).tocsr()
        center = np.asarray(profiles.mean(axis=0)).ravel()
        width = min(_N_AXES, *profiles.shape)
        _, right = randomized_svd(
            lambda x: torch.from_numpy(profiles @ x.numpy() - center @ x.numpy()),
            lambda x: torch.from_numpy(profiles.T @ x.numpy() - np.outer(center, x.sum(0).numpy())),
            torch.randn(len(cells), width, dtype=torch.float64, generator=torch.Generator().manual_seed(0)),
            n_iter=3,
        )
        self.axes = scale[:, None] * torch.nn.functional.normalize(right, dim=0).numpy()
        self.expected = soup @ self.axes
        self.noise = np.maximum(soup @ self.axes**2 - self.expected**2, 1e-6)
        self.variances = right.square().sum(0).numpy() / len(cells)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        depths = self.modality.depths[rows, None]
        squares = (self.modality.read(rows) @ self.axes - depths * self.expected) ** 2 / depths
        as_soup, as_cell = (self.noise + share * depths * self.variances for share in (SOUP_VARIANCE, 1))
        odds = (np.log(as_cell / as_soup) + squares / as_cell - squares / as_soup).sum(axis=1) / 2
        # Residuals of a few counts are far from Gaussian: one molecule of a rare gene would pass for a cell.
        return np.maximum(odds, -MAX_EVIDENCE * depths[:, 0])


def _posterior(evidence: np.ndarray, log_depths: np.ndarray, is_shallow: np.ndarray) -> np.ndarray:
    """Give the chance of being soup, by EM on a mixture in which soup and cells each have their own depths."""
    order = np.argsort(log_depths)

    def fitted(weights: np.ndarray) -> tuple[float, np.ndarray]:
        # By quartiles, or the few barcodes that are first put on the wrong side would draw ever more after them.
        low, middle, high = log_depths[order[np.searchsorted(weights[order].cumsum(), weights.sum() * _QUARTILES)]]
        variance = ((high - low) / 1.35) ** 2 + 0.1
        return np.log(weights.sum()) - np.log(variance) / 2, (log_depths - middle) ** 2 / variance

    posterior = is_shallow.astype(np.float64)
    for _ in range(20):
        (soup, from_soup), (cell, from_cell) = fitted(posterior + 1e-9), fitted(1 - posterior + 1e-9)
        # Cells follow Student's t with four degrees of freedom, so that a few may be as shallow as the soup. The soup
        # is Gaussian: with a long tail it would claim deep cells of the commonest type, which it resembles.
        posterior = expit(evidence + soup - from_soup / 2 - cell + 2.5 * np.log1p(from_cell / 4))
    return posterior
