"""From counts to sparse values with comparable noise."""

import numpy as np
import torch
from torch import Tensor

from mufacet._data.chunk import Counts
from mufacet._embedding.features import cells_per_feature, max_share, select_features, tally, usable_counts
from mufacet._fitted import Fitted
from mufacet._linalg.scaled_pattern import Normalized, ScaledPattern
from mufacet._linalg.sparse import Entries, SparseMatrix, stack

# Each feature is divided by its standard deviation to this power.
SCALING_POWER = {"rna": 0.6, "atac": 1.0, "adt": 0.25, "other": 0.5}


def panel_shares(counts: Counts, weights: np.ndarray, features: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Give the share of the features' ``weights`` that each panel measures."""
    share = counts.panels[:, features] @ weights / max(weights.sum(), 1e-30)
    return np.where(share > 0, share, 1)


def feature_moments(counts: Counts, values: Normalized, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the mean and mean square of each column of ``values`` over the cells in which it was measured."""
    n_cells = np.maximum(cells_per_feature(counts)[features], 1)
    return values.column_sums() / n_cells, values.column_squares() / n_cells


class Normalizer(Fitted):
    """Selects one modality's features, removes depth and evens out the noise, keeping zeros at zero."""

    features: Tensor
    abundance: Tensor
    log_abundance: Tensor
    scale: Tensor
    energy: Tensor
    max_share: Tensor

    def __init__(self) -> None:
        super().__init__("features", "abundance", "log_abundance", "scale", "energy", "max_share")

    @property
    def device(self) -> torch.device:
        """Where the work is done."""
        return self.scale.device

    def fit_transform(self, counts: Counts) -> Normalized:
        """Learn the features and their scales, and give the normalised values."""
        self.max_share = self._stored(np.array(max_share(counts)))
        sums, n_cells = tally(counts, float(self.max_share), self.device), np.maximum(cells_per_feature(counts), 1)
        features = select_features(counts, sums)
        self.features, self.abundance = self._stored(features), self._stored(sums.totals / n_cells)
        if counts.kind == "adt":
            self.log_abundance = self._stored(sums.logs / n_cells)
        values = self._stabilized(counts)
        mean, square = feature_moments(counts, values, features)
        variance = np.maximum(square - mean**2, 0)
        # The floor keeps a feature seen in a few cells from outweighing the rest.
        variance += 0.1 * np.median(variance) + 1e-12
        scale = variance ** (-SCALING_POWER[counts.kind] / 2)
        self.scale, self.energy = self._stored(scale), self._stored(square * scale**2)
        return self._scaled(values, counts)

    def transform(self, counts: Counts) -> Normalized:
        """Give the normalised values of the selected features."""
        return self._scaled(self._stabilized(counts), counts)

    def usable(self, counts: Counts) -> SparseMatrix:
        """Give the counts of all features, less those that are excluded and with dominant genes capped."""
        return usable_counts(counts, float(self.max_share), self.device)

    def depth(self, counts: Counts) -> np.ndarray:
        """Give each cell's total :meth:`usable` count, scaled up to all features where some were not measured."""
        totals = np.concatenate(list(counts.map_blocks(lambda block: self.usable(block).row_sums(), self.device)))
        return totals / panel_shares(counts, self.abundance.numpy(force=True))[counts.panel]

    def _stored(self, array: np.ndarray) -> Tensor:
        dtype = torch.float32 if array.dtype.kind == "f" else torch.long
        return torch.as_tensor(array, dtype=dtype, device=self.device)

    def _stabilized(self, counts: Counts) -> Normalized:
        """Select the features and remove depth, into new values."""
        features, abundance = self.features.numpy(force=True), self.abundance.numpy(force=True)
        if counts.kind == "atac" and not counts.normalized:
            return self._open_peaks(counts, features)
        typical_totals = panel_shares(counts, abundance) * float(self.abundance.sum())
        if counts.kind == "adt":
            # The centred log ratio is moved to the level that the cell would have on the whole panel.
            typical = np.delete(self.log_abundance.numpy(force=True), counts.excluded)
            panels = np.delete(counts.panels, counts.excluded, axis=1)
            n_measured = np.maximum(panels.sum(1), 1)
            shifts = typical.mean() - panels @ typical / n_measured

        def stabilized(block: Counts) -> SparseMatrix:
            matrix = self.usable(block)
            kept = matrix if len(features) == matrix.shape[1] else matrix.take_columns(features)
            if counts.normalized:
                return kept.with_values(kept.values * 1)
            if counts.kind == "adt":
                size = np.exp(matrix.log1p().row_sums() / n_measured[block.panel] + shifts[block.panel])
            else:
                size = matrix.row_sums() / typical_totals[block.panel]
            return kept.with_values(kept.values / kept.of_rows(size.astype(np.float32))).log1p()

        return stack(counts.map_blocks(stabilized, self.device), counts.matrix.nnz)

    def _open_peaks(self, counts: Counts, features: np.ndarray) -> ScaledPattern:
        """Give each open peak of a cell the same value, such that all its usable peaks have a length of one."""
        device = self.device
        n_open = np.concatenate(list(counts.map_blocks(lambda block: self.usable(block).row_lengths(), device)))
        blocks = counts.map_blocks(lambda block: block.on(device).pattern().take_columns(features), device)
        return ScaledPattern.of(stack(blocks, counts.matrix.nnz), np.maximum(n_open, 1) ** -0.5, np.ones(len(features)))

    def _scaled(self, stabilized: Normalized, counts: Counts) -> Normalized:
        """Scale stabilised values, in place."""
        scale, energy = self.scale.numpy(force=True), self.energy.numpy(force=True)
        wanted = (energy.sum() * panel_shares(counts, energy, self.features.numpy(force=True)))[counts.panel]

        def to_equal_length(squares: np.ndarray, rows: slice) -> np.ndarray:
            # Rows of equal length have equal noise, so that no component is spent on a few shallow cells.
            return np.sqrt(wanted[rows] / np.where(squares > 0, squares, np.inf)).astype(np.float32)

        def scaled(block: SparseMatrix, rows: slice) -> Entries:
            values = block.values * block.of_columns(scale)
            if counts.kind in ("rna", "atac"):
                values *= block.of_rows(to_equal_length(block.with_values(values**2).row_sums(), rows))
            return values

        if isinstance(stabilized, ScaledPattern):
            squares = ScaledPattern.of(stabilized.pattern, np.ones(len(wanted)), scale).row_squares()
            return ScaledPattern.of(stabilized.pattern, to_equal_length(squares, slice(None)), scale)
        stabilized.update(scaled)
        return stabilized
