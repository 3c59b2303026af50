"""From counts to sparse values with comparable noise."""

from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch import Tensor

from .cells import Counts
from .features import cells_per_feature, select_features
from .fitted import Fitted
from .sparse import column_sums, per_entry, row_sums, with_values

# Each feature is divided by its standard deviation to this power.
SCALING_POWER = {"rna": 0.6, "atac": 1.0, "adt": 0.25, "other": 0.5}


def panel_share(counts: Counts, weights: np.ndarray, features: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Give the share of the features' ``weights`` that was measured in each cell."""
    share = counts.panels[:, features] @ weights / max(weights.sum(), 1e-30)
    return np.where(share > 0, share, 1)[counts.panel]


def feature_moments(counts: Counts, values: csr_matrix, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the mean and mean square of each column of ``values`` over the cells in which it was measured."""
    n_cells = np.maximum(cells_per_feature(counts)[features], 1)
    return column_sums(values) / n_cells, column_sums(values, values.data**2) / n_cells


class Normalizer(Fitted):
    """Selects one modality's features, removes depth and evens out the noise, keeping zeros at zero."""

    features: Tensor
    abundance: Tensor
    log_abundance: Tensor
    scale: Tensor
    energy: Tensor

    def __init__(self) -> None:
        super().__init__("features", "abundance", "log_abundance", "scale", "energy")

    def fit(self, counts: Counts) -> Self:
        """Learn the features and their scales."""
        self.fit_transform(counts)
        return self

    def fit_transform(self, counts: Counts) -> csr_matrix:
        """Learn the features and their scales, and give the normalised values."""
        matrix, features = counts.matrix, select_features(counts)
        n_cells = np.maximum(cells_per_feature(counts), 1)
        self.features = self._stored(features)
        self.abundance = self._stored(column_sums(matrix) / n_cells)
        if counts.kind == "adt":
            self.log_abundance = self._stored(column_sums(matrix, np.log1p(matrix.data)) / n_cells)
        values = self._stabilized(counts)
        mean, square = feature_moments(counts, values, features)
        variance = np.maximum(square - mean**2, 0)
        # The floor keeps a feature seen in a few cells from outweighing the rest.
        variance += 0.1 * np.median(variance) + 1e-12
        scale = variance ** (-SCALING_POWER[counts.kind] / 2)
        self.scale, self.energy = self._stored(scale), self._stored(square * scale**2)
        return self._scaled(counts, values)

    def transform(self, counts: Counts) -> csr_matrix:
        """Give the normalised values of the selected features."""
        return self._scaled(counts, self._stabilized(counts))

    def depth(self, counts: Counts) -> np.ndarray:
        """Give each cell's total count, scaled up to all features where some were not measured."""
        return row_sums(counts.matrix) / panel_share(counts, self.abundance.numpy(force=True))

    def _stored(self, array: np.ndarray) -> Tensor:
        dtype = torch.float32 if array.dtype.kind == "f" else torch.long
        return torch.as_tensor(array, dtype=dtype, device=self.scale.device)

    def _stabilized(self, counts: Counts) -> csr_matrix:
        matrix = counts.matrix
        kept = matrix if len(self.features) == matrix.shape[1] else matrix[:, self.features.numpy(force=True)]
        if counts.normalized:
            return kept
        if counts.kind == "atac":
            return with_values(kept, per_entry(kept, np.maximum(np.diff(matrix.indptr), 1) ** -0.5))
        if counts.kind == "adt":
            # The centred log ratio, moved to the level that the cell would have on the whole panel.
            typical = self.log_abundance.numpy(force=True)
            n_measured = np.maximum(counts.panels.sum(1), 1)
            shift = (typical.mean() - counts.panels @ typical / n_measured)[counts.panel]
            size = np.exp(row_sums(with_values(matrix, np.log1p(matrix.data))) / n_measured[counts.panel] + shift)
        else:
            size = self.depth(counts) / float(self.abundance.sum())
        return with_values(kept, np.log1p(kept.data / per_entry(kept, size.astype(np.float32))))

    def _scaled(self, counts: Counts, stabilized: csr_matrix) -> csr_matrix:
        values = stabilized.data * self.scale.numpy(force=True)[stabilized.indices]
        if counts.kind in ("rna", "atac"):
            # Rows of equal length have equal noise, so that no component is spent on a few shallow cells.
            energy = self.energy.numpy(force=True)
            wanted = energy.sum() * panel_share(counts, energy, self.features.numpy(force=True))
            actual = np.maximum(row_sums(with_values(stabilized, values**2)), 1e-30)
            values *= per_entry(stabilized, np.sqrt(wanted / actual).astype(np.float32))
        return with_values(stabilized, values)
