"""Setting aside the barcodes that are no cells and the features that are no biology."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mufacet._data.controls import with_controls_aside
from mufacet._data.dataset import Dataset
from mufacet._data.droplets import find_empty, mean_counts
from mufacet._data.modality import Modality
from mufacet._data.schema import Features
from mufacet._runtime.log import listing, logger

_SAMPLE_SIZE = 2_000
# The soup's antibody profile is taken from at least this many empty droplets.
_MIN_DROPLETS = 100


def usable_cells(
    modalities: dict[str, Modality], features: dict[str, Features], batch: pd.Categorical, n_obs: int, drop_empty: bool
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Give the rows that are cells, and the mean antibody counts of the empty droplets."""
    has_counts = np.any([modality.panel >= 0 for modality in modalities.values()], axis=0)
    if not has_counts.any():
        raise ValueError(f"No cell has any counts in the features of {listing(modalities)}. Pass raw counts.")
    empty = np.zeros_like(has_counts)
    if drop_empty and all(own.is_counts for own in features.values()):
        empty = find_empty(list(modalities.values()), batch.codes) & has_counts
    kept = np.flatnonzero(has_counts & ~empty)
    if len(kept) < n_obs:
        reasons = [f"{n_obs - has_counts.sum():,} have no counts in any modality"] * bool(has_counts.sum() < n_obs)
        reasons += [f"{empty.sum():,} look like empty droplets (`drop_empty=False` keeps those)"] * bool(empty.any())
        logger.warning("Of %s barcodes, %s. They are left out.", f"{n_obs:,}", " and ".join(reasons))
    droplets = {name: np.flatnonzero(empty & (modalities[name].panel >= 0)) for name in features}
    antibodies = [name for name, own in features.items() if own.kind == "adt" and len(droplets[name]) >= _MIN_DROPLETS]
    return kept, {name: mean_counts(modalities[name], droplets[name], 10 * _SAMPLE_SIZE) for name in antibodies}


def with_features_aside(
    dataset: Dataset, excluded: dict[str, list[int]], find_controls: bool, recount: bool
) -> Dataset:
    """Mark the ``excluded`` features and any controls. ``recount`` takes the detection rates anew, from cells alone."""
    screened = [name for name, kind in dataset.kinds.items() if find_controls and kind == "adt"]
    cells = dataset.sample(_SAMPLE_SIZE, seed=0) if screened or recount else None
    features = {}
    for name, own in dataset.schema.features.items():
        own = with_controls_aside(name, own, excluded[name], cells if name in screened else None)
        if recount and cells is not None:
            counts = cells.counts[name]
            n_measured = np.bincount(counts.panel[counts.measured], minlength=len(counts.panels)) @ counts.panels
            own = replace(own, detection=(counts.matrix.getnnz(axis=0) / np.maximum(n_measured, 1)).round(6))
        if np.delete(own.detection, own.excluded).any() or not len(own.excluded):
            features[name] = own
        else:
            logger.warning("Leaving out the modality %r, all of whose features are set aside.", name)
    if not features:
        raise ValueError("Every feature is excluded or a control. Name those to use in `keep_features=`.")
    modalities = {name: dataset.modalities[name] for name in features}
    dataset = replace(dataset, schema=replace(dataset.schema, features=features), modalities=modalities)
    return dataset.subset(np.flatnonzero(np.any([part.panel >= 0 for part in modalities.values()], axis=0)))
