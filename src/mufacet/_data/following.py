"""Following a model's own object through changes made in place, without reading its values again."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .lookup import Data, modalities_of
from .study import Study


def follow(data: Data, study: Study, read_again: Callable[[], Study]) -> Study:
    """Give the study of the object that ``study`` was read from, which may since have been normalised and filtered."""
    if study.describes(data):
        return study
    if (filtered := _with_cells_filtered(data, study)) is not None:
        return filtered
    try:
        return read_again()
    except ValueError as error:
        raise ValueError(
            "This object's features or barcodes have changed since the model read it, so the model's copy of its "
            f"counts no longer fits, and it is read like new data. {error}"
        ) from error


def _with_cells_filtered(data: Data, study: Study) -> Study | None:
    """Give ``None`` unless cells were only removed from all modalities, or reordered."""
    names = data.obs_names
    if not (study.in_memory and names.is_unique and study.user_names.is_unique):
        return None
    if not (names.isin(study.user_names).all() and names.isin(study.obs_names).any()):
        return None
    holders: dict[str | None, Data] = {None: data}
    holders.update(modalities_of(data).items())
    for key, (cells, features) in study.axes.items():
        if key not in holders or not holders[key].var_names.equals(features):
            return None
        if not holders[key].obs_names.sort_values().equals(cells[cells.isin(names)].sort_values()):
            return None
    kept = study.within(data)
    assays = dict(kept.assays)
    for name, assay in assays.items():
        if assay.place is not None:
            rows = np.asarray(holders[assay.place.holder].obs_names.get_indexer(kept.obs_names))
            assays[name] = replace(assay, place=replace(assay.place, rows=rows))
    axes = {key: (holders[key].obs_names, features) for key, (_, features) in study.axes.items()}
    return replace(kept, assays=assays, axes=axes)
