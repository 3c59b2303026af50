"""Deciding which features each batch measured."""

import numpy as np

from .log import logger
from .scan import Scan
from .schema import Features

# An antibody that is zero throughout a batch was left out of its panel if this many cells should have shown it.
_EXPECTED_CELLS = 10
# A query may be a single cell type, so there the antibody must also be one that nearly any cell shows.
_UBIQUITOUS = 0.75


def measured_features(scan: Scan, batches: list[str], known: Features | None) -> np.ndarray:
    """Give a mask of batches by features; ``known`` describes the training data if this is a query."""
    lacking = np.zeros((len(batches), scan.n_features), dtype=bool)
    if scan.has_nan:
        lacking |= scan.all_nan(allowed=len(batches) > 1 or known is not None)
    if scan.is_adt:
        detection = scan.detection() if known is None else np.where(known.detection >= _UBIQUITOUS, known.detection, 0)
        suspect = scan.batch_sizes()[:, None] * detection >= _EXPECTED_CELLS
        for row, batch in enumerate(batches):
            if known is not None:
                suspect[row, known.unmeasured.get(batch, [])] = True
        lacking |= suspect & scan.all_zero()
    lacking &= scan.stored_features & (scan.batch_sizes() > 0)[:, None]
    if lacking.any():
        logger.info(
            "%s: %d features are zero or NaN throughout a batch, and are treated as not measured there.",
            scan.where,
            lacking.any(axis=0).sum(),
        )
    return ~lacking & scan.stored_features


def panels_of(scan: Scan, measured: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the ``panel`` and ``panels`` of ``Counts``, merging the batches that measured the same features."""
    numbers: dict[bytes, int] = {}
    panel_of_batch = np.full(len(measured), -1)
    for batch in np.flatnonzero(scan.batch_sizes()):
        panel_of_batch[batch] = numbers.setdefault(measured[batch].tobytes(), len(numbers))
    panels = np.array([np.frombuffer(panel, dtype=bool) for panel in numbers] or [scan.stored_features])
    return np.where(scan.has_counts, panel_of_batch[scan.batch], -1), panels
