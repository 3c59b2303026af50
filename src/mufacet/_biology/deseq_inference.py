"""PyDESeq2's fits, for many features at once. Its own loop over features takes minutes for a study's cell types.

Arrays are samples by features, as in PyDESeq2.

References
----------
Love, Huber and Anders (2014). Moderated estimation of fold change and dispersion for RNA-seq data with DESeq2.
Genome Biology 15, 550.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydeseq2.default_inference import DefaultInference
from scipy.special import digamma

_BLOCK_VALUES = 2**16
_MAX_STEPS = 100
_TOLERANCE = 1e-4
# Halving the range of log dispersions this often leaves an error of 0.3%.
_HALVINGS = 12


class WeightedFit:
    """Weighted least squares of one design (samples by terms), with other weights for each feature.

    The leading columns must be indicators that divide the samples, such as an intercept or the donors. They are
    removed by centring (Frisch, Waugh and Lovell), so the cost does not grow with the cube of the number of donors.
    """

    def __init__(self, design: np.ndarray, weights: np.ndarray) -> None:
        n_blocks = int(np.argmax(design.cumsum(axis=1).min(axis=0) >= 1)) + 1
        self._blocks, self._weights = design[:, :n_blocks], weights
        self._block = self._blocks.argmax(axis=1)
        self._totals = self._blocks.T @ weights
        terms = design[:, n_blocks:].T[:, :, None]
        self._means = self._blocks.T @ (terms * weights) / self._totals
        self._centered = terms - self._means[:, self._block]
        products = np.einsum("asf,bsf->fab", self._centered * weights, self._centered)
        # LAPACK is slow to invert many single numbers.
        inverse = 1 / products if len(terms) == 1 else np.linalg.inv(products)
        self._spread = np.einsum("fab,bsf->asf", inverse, self._centered)

    def influence(self) -> np.ndarray:
        """Give the change of the last coefficient with each sample's value."""
        return self._spread[-1] * self._weights

    def coefficients(self, values: np.ndarray) -> np.ndarray:
        """Give the fit to some values, as terms by features."""
        weighted = values * self._weights
        slopes = np.einsum("asf,sf->af", self._spread, weighted)
        levels = self._blocks.T @ weighted / self._totals - np.einsum("af,abf->bf", slopes, self._means)
        return np.vstack([levels, slopes])

    def leverage(self) -> np.ndarray:
        """Give the diagonal of the hat matrix."""
        return self._weights * (1 / self._totals[self._block] + np.einsum("asf,asf->sf", self._spread, self._centered))


class BatchedInference(DefaultInference):
    """The estimates of PyDESeq2's default inference, for the designs that :class:`WeightedFit` takes."""

    def lin_reg_mu(
        self, counts: np.ndarray, size_factors: np.ndarray, design_matrix: np.ndarray, min_mu: float
    ) -> np.ndarray:
        """Give the means of an ordinary regression of normalised counts."""
        fitted = design_matrix @ (np.linalg.pinv(design_matrix) @ (counts / size_factors[:, None]))
        return np.maximum(size_factors[:, None] * fitted, min_mu)

    def irls(  # type: ignore[override]
        self,
        counts: np.ndarray,
        size_factors: np.ndarray,
        design_matrix: np.ndarray,
        disp: np.ndarray,
        min_mu: float,
        **_: Any,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Fit negative binomial regressions; give coefficients (features by terms), means, leverages, convergence."""
        sizes = size_factors[:, None]
        beta = np.linalg.pinv(design_matrix) @ np.log(counts / sizes + 0.1)
        leverage, converged = np.empty(counts.shape), np.ones(counts.shape[1], dtype=bool)
        for active in feature_blocks(counts):
            for _step in range(_MAX_STEPS):
                mean = np.maximum(sizes * np.exp(design_matrix @ beta[:, active]), min_mu)
                fit = WeightedFit(design_matrix, mean / (1 + mean * disp[active]))
                step = fit.coefficients(np.log(mean / sizes) + counts[:, active] / mean - 1) - beta[:, active]
                length = np.abs(step).max(axis=0)
                # A full step towards one huge count would overshoot.
                beta[:, active] += step / np.maximum(length, 1)
                leverage[:, active] = fit.leverage()
                active = active[length > _TOLERANCE]
                if not len(active):
                    break
            converged[active] = False
        return beta.T, sizes * np.exp(design_matrix @ beta), leverage, converged

    def alpha_mle(  # type: ignore[override]
        self,
        counts: np.ndarray,
        design_matrix: np.ndarray,
        mu: np.ndarray,
        alpha_hat: np.ndarray,
        min_disp: float,
        max_disp: float,
        prior_disp_var: float = np.inf,
        **_: Any,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Maximise the Cox-Reid likelihood of each dispersion, times a log-normal prior about ``alpha_hat``."""
        found = np.full(counts.shape[1], np.log(min_disp * max_disp) / 2)
        for block in feature_blocks(counts):
            observed, mean, center = counts[:, block], np.maximum(mu[:, block], min_disp), np.log(alpha_hat[block])
            for halving in range(_HALVINGS):
                slope = _likelihood_slope(observed, mean, np.exp(found[block]), design_matrix)
                slope -= (found[block] - center) / prior_disp_var
                found[block] += np.sign(slope) * np.log(max_disp / min_disp) / 2 ** (halving + 2)
        return np.exp(found), np.ones(len(found), dtype=bool)


def _likelihood_slope(counts: np.ndarray, mean: np.ndarray, dispersion: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Differentiate the Cox-Reid adjusted log-likelihood by the logarithm of each feature's dispersion."""
    size, weights = 1 / dispersion, mean / (1 + mean * dispersion)
    terms = digamma(size) - digamma(counts + size) + np.log1p(mean * dispersion) + (counts - mean) / (mean + size)
    return size * terms.sum(axis=0) + dispersion * (WeightedFit(design, weights).leverage() * weights).sum(axis=0) / 2


def feature_blocks(counts: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the features, as many at a time as stay in the processor's cache."""
    yield from np.array_split(np.arange(counts.shape[1]), -(-counts.size // _BLOCK_VALUES))
