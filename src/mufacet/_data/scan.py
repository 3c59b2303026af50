"""One bounded pass over a modality: checking its values, and finding what was measured in which cells."""

from dataclasses import dataclass
from threading import Lock

import numpy as np
from scipy.sparse import csr_matrix

from mufacet._io.matrices import entry_rows
from mufacet._linalg.csr import count_by_group

# Roughly this many cells estimate how often each gene or peak is detected.
_DETECTION_CELLS = 2_000


@dataclass
class Scan:
    """Running tallies of a modality.

    ``where`` names it in messages, ``batch`` is each cell's batch code, and ``stored_features`` is false for the
    features of a model that a query lacks. With ``by_batch``, ``detected_by_batch`` counts the cells of each batch
    that have each feature.
    """

    where: str
    is_adt: bool
    batch: np.ndarray
    stored_features: np.ndarray
    by_batch: bool

    def __post_init__(self) -> None:
        self.n_features = len(self.stored_features)
        self.n_batches = int(self.batch.max()) + 1
        self.has_counts = np.zeros(len(self.batch), dtype=bool)
        self.has_nan = False
        self.checksums = np.zeros(len(self.batch), np.float32)
        self.depths = np.zeros(len(self.batch), np.float32)
        self._checksum_weights = 1 + np.random.default_rng(0).random(self.n_features, np.float32)
        self._with_values = np.zeros(len(self.batch), dtype=bool)
        self._detected = np.zeros(self.n_features, np.int32)
        self.detected_by_batch = np.zeros((self.n_batches if self.by_batch else 0, self.n_features), np.int32)
        self._nan_by_batch = csr_matrix((self.n_batches, self.n_features))
        self._lock = Lock()

    def add(self, cells: np.ndarray, block: csr_matrix) -> None:
        """Check and tally the rows of some cells, leaving out NaN. Several threads may do so at once."""
        self._with_values[cells] = np.diff(block.indptr) > 0
        if block.nnz and np.isnan(block.data.max()):
            with self._lock:
                self._add_nan(cells, block := block.copy())
        if block.nnz and block.data.min() < 0:
            raise ValueError(f"{self.where} has negative values. Pass raw counts, or name their matrix with `layer=`.")
        if block.nnz and np.isinf(block.data.max()):
            raise ValueError(f"{self.where} has infinite values. Pass raw counts, or name their matrix with `layer=`.")
        self.has_counts[cells] = np.diff(block.indptr) > 0
        self.checksums[cells] = block @ self._checksum_weights
        self.depths[cells] = block @ np.ones(self.n_features, np.float32)
        with self._lock:
            if self.by_batch:
                count_by_group(block.indices, block.indptr, self.batch[cells], self.detected_by_batch)
            if not self.is_adt:
                is_drawn = cells % max(1, len(self.batch) // _DETECTION_CELLS) == 0
                count_by_group(block.indices, block.indptr, np.where(is_drawn, 0, -1), self._detected[None])

    def detection(self) -> np.ndarray:
        """Give the share of cells in which each feature is detected; for antibodies, in the batches that have it."""
        if not self.is_adt:
            return self._detected / max(1, self.has_counts[:: max(1, len(self.batch) // _DETECTION_CELLS)].sum())
        detected = self.detected_by_batch
        return detected.sum(axis=0) / np.maximum(1, self.batch_sizes() @ (detected > 0))

    def batch_sizes(self) -> np.ndarray:
        """Count the cells with counts in each batch."""
        return np.bincount(self.batch[self.has_counts], minlength=self.n_batches)

    def all_nan(self, *, allowed: bool) -> np.ndarray:
        """Tell, for each batch, the features that are NaN throughout. Any other NaN is an error."""
        sizes = np.bincount(self.batch[self._with_values], minlength=self.n_batches)
        n_nan = self._nan_by_batch.toarray()
        unexplained = n_nan[(n_nan < sizes[:, None]) | (not allowed)].sum()
        if unexplained:
            raise ValueError(
                f"{self.where} has {int(unexplained):,} NaN values. NaN can only mark a feature that a whole batch "
                "lacks, with `batch_key` given. Otherwise replace them by 0, or remove those cells or features."
            )
        return n_nan > 0

    def _add_nan(self, cells: np.ndarray, block: csr_matrix) -> None:
        self.has_nan = True
        nan = np.isnan(block.data)
        rows, features = entry_rows(block)[nan], block.indices[nan]
        if self.is_adt:
            # Joining stained and unstained samples leaves whole rows of NaN: such cells lack the modality.
            unstained = np.bincount(rows, minlength=len(cells)) == np.count_nonzero(self.stored_features)
            self._with_values[cells[unstained]] = False
            rows, features = rows[~unstained[rows]], features[~unstained[rows]]
        entries = np.ones(len(rows)), (self.batch[cells[rows]], features)
        self._nan_by_batch = self._nan_by_batch + csr_matrix(entries, self._nan_by_batch.shape)
        drop_nan(block)


def drop_nan(block: csr_matrix) -> None:
    """Remove NaN entries in place."""
    block.data[np.isnan(block.data)] = 0
    block.eliminate_zeros()
