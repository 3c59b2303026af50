"""Following a model's own object through changes made in place, without reading its values again."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mufacet._data.dataset import Dataset
from mufacet._data.lookup import Data, modalities_of


def follow(data: Data, dataset: Dataset, read_again: Callable[[], Dataset]) -> Dataset:
    """Follow."""
    if dataset.describes(data):
        return dataset
    if (filtered := _with_cells_filtered(data, dataset)) is not None:
        return filtered
    try:
        return read_again()
    except ValueError as error:
        raise ValueError(
            "This object's features or barcodes have changed since the model read it, so the model's copy of its "
            f"counts no longer fits, and it is read like new data. {error}"
        ) from error


def _with_cells_filtered(data: Data, dataset: Dataset) -> Dataset | None:
    """Give ``None`` unless cells were only removed from all modalities, or reordered."""
    names = data.obs_names
    if not (dataset.in_memory and names.is_unique and dataset.user_names.is_unique):
        return None
    if not (names.isin(dataset.user_names).all() and names.isin(dataset.obs_names).any()):
        return None
    holders: dict[str | None, Data] = {None: data}
    holders.update(modalities_of(data).items())
    for key, (cells, features) in dataset.axes.items():
        if key not in holders or not holders[key].var_names.equals(features):
            return None
        if not holders[key].obs_names.sort_values().equals(cells[cells.isin(names)].sort_values()):
            return None
    kept = dataset.within(data)
    assays = dict(kept.assays)
    for name, assay in assays.items():
        if assay.place is not None:
            rows = np.asarray(holders[assay.place.holder].obs_names.get_indexer(kept.obs_names))
            assays[name] = replace(assay, place=replace(assay.place, rows=rows))
    axes = {key: (holders[key].obs_names, features) for key, (_, features) in dataset.axes.items()}
    return replace(kept, assays=assays, axes=axes)
