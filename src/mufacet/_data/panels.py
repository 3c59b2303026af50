"""Deciding which features each batch measured."""

import numpy as np

from mufacet._data.scan import Scan
from mufacet._data.schema import Features
from mufacet._runtime.log import listing, logger

# An antibody that is zero throughout a batch was left out of its panel if this many cells should have shown it.
_EXPECTED_CELLS = 10
# A query may be a single cell type, so there the antibody must also be one that nearly any cell shows.
_UBIQUITOUS = 0.75
# A gene or peak is a witness for a batch if this many cells show it elsewhere, and as many should here.
_WITNESS_CELLS = 30
# For a query, "elsewhere" is a sample of the reference, of which this share must show it.
_WITNESS_DETECTION = 0.05
# A batch was filled with zeros if at least this share and this number of its witnesses are zero throughout ...
_FILLED_SHARE = 0.05
_FILLED_FEATURES = 10
# ... and they are this many times those under a tenth of their expectation: biology leaves many nearly silent too.
_ZERO_TO_FAINT = 4


def measured_features(scan: Scan, batches: list[str], known: Features, *, is_query: bool) -> np.ndarray:
    """Give a mask of batches by features; ``known`` describes the training data."""
    lacking = np.zeros((len(batches), scan.n_features), dtype=bool)
    if scan.has_nan:
        lacking |= scan.all_nan(allowed=len(batches) > 1 or is_query)
    if scan.is_adt:
        detection = scan.detection() if not is_query else np.where(known.detection >= _UBIQUITOUS, known.detection, 0)
        suspect = scan.batch_sizes()[:, None] * detection >= _EXPECTED_CELLS
        for row, batch in enumerate(batches):
            if is_query:
                suspect[row, known.unmeasured.get(batch, [])] = True
        suspect[:, known.trusted] = False
        silent = suspect & (scan.detected_by_batch == 0) & scan.stored_features & ~lacking
        silent &= (scan.batch_sizes() > 0)[:, None]
        if silent.any():
            logger.warning(
                "%s: the antibodies %s are zero throughout %s. They are taken as not measured there, and estimates "
                "fill them in. If those zeros are real, name them in `keep_features=` when training.",
                scan.where,
                listing(known.names[silent.any(axis=0)]),
                f"the batches {listing(np.array(batches)[silent.any(axis=1)])}" if any(batches) else "these cells",
            )
        lacking |= silent
    elif scan.by_batch:
        total = scan.detected_by_batch.sum(axis=0)
        for row, (batch, detected) in enumerate(zip(batches, scan.detected_by_batch, strict=True)):
            if is_query and batch in known.unmeasured:
                lacking[row, known.unmeasured[batch]] |= detected[known.unmeasured[batch]] == 0
            elsewhere = total - detected if not is_query else known.detection
            common = elsewhere >= (_WITNESS_CELLS if not is_query else _WITNESS_DETECTION)
            filled = zero_filled(detected, elsewhere * (scan.stored_features & ~lacking[row]), common)
            filled[known.trusted] = False
            lacking[row] |= filled
    lacking &= scan.stored_features & (scan.batch_sizes() > 0)[:, None]
    if lacking.any():
        logger.info(
            "%s: %d features are zero or NaN throughout a batch, and are treated as not measured there.",
            scan.where,
            lacking.any(axis=0).sum(),
        )
    return ~lacking & scan.stored_features


def zero_filled(detected: np.ndarray, elsewhere: np.ndarray, common: np.ndarray) -> np.ndarray:
    """Mark the genes or peaks that an outer join filled with zeros in a batch.

    ``detected`` counts the batch's cells with each feature. ``elsewhere`` is proportional to that count in other cells,
    and is well estimated for the ``common`` features.
    """
    zero = detected == 0
    # Scaling by the features that the batch does have allows for its size and its depth.
    shared = ~zero & (elsewhere > 0)
    expected = elsewhere * (detected[shared].sum() / elsewhere[shared].sum() if shared.any() else 0)
    witnesses = common & (expected >= _WITNESS_CELLS)
    n_zero = np.count_nonzero(witnesses & zero)
    n_faint = np.count_nonzero(witnesses & ~zero & (detected < expected / 10))
    if n_zero < max(_FILLED_FEATURES, _FILLED_SHARE * witnesses.sum(), _ZERO_TO_FAINT * n_faint):
        return np.zeros_like(zero)
    # A rarer feature goes with them if filling explains its zeros better than chance does.
    share = n_zero / witnesses.sum()
    return zero & (expected > 0) & (share > (1 - share) * np.exp(-expected))


def panels_of(scan: Scan, measured: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the ``panel`` and ``panels`` of ``Counts``, merging the batches that measured the same features."""
    numbers: dict[bytes, int] = {}
    panel_of_batch = np.full(len(measured), -1)
    for batch in np.flatnonzero(scan.batch_sizes()):
        panel_of_batch[batch] = numbers.setdefault(measured[batch].tobytes(), len(numbers))
    panels = np.array([np.frombuffer(panel, dtype=bool) for panel in numbers] or [scan.stored_features])
    return np.where(scan.has_counts, panel_of_batch[scan.batch], -1), panels
