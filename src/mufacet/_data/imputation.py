"""A model's estimates of a modality, as a table."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from .._core.devices import row_blocks
from .._data import limits
from .log import listing
from .lookup import as_list
from .study import Study


def check_library_size(library_size: float | None, study: Study, modalities: list[str]) -> None:
    """Refuse a total that the cells of some modalities cannot be scaled to."""
    if library_size is None:
        return
    if not 0 < library_size < math.inf:
        raise ValueError(f"library_size must be a positive number, not {library_size!r}.")
    if normalised := [name for name in modalities if not study.is_counts[name]]:
        raise ValueError(
            f"library_size scales counts, but the model was trained on normalised values of {listing(normalised)}, "
            "and estimates them on that scale. Leave out library_size, or ask only for modalities of counts."
        )
    if all(study.kinds[name] == "atac" for name in modalities):
        raise ValueError("library_size scales RNA and protein counts; ATAC is given as probabilities. Leave it out.")


def table_columns(study: Study, modality: str, features: str | Sequence[str] | None) -> np.ndarray:
    """Give the positions of some features, or of all, if a table of them fits in memory."""
    names, wanted = study.var_names[modality], as_list(features)
    if unknown := [feature for feature in wanted if feature not in names]:
        raise KeyError(f"The model's {modality!r} has no features {listing(unknown)}. It has {listing(names)}.")
    columns = np.arange(len(names)) if features is None else names.get_indexer_for(wanted)
    limits.require_memory(
        4 * len(study.user_names) * len(columns),
        f"A table of {len(study.user_names):,} cells by {len(columns):,} features",
        "Choose some with `features=`, or use tl.impute, whose layer is computed on demand.",
    )
    return columns


def estimate_table(study: Study, names: pd.Index, compute_rows: Callable[[np.ndarray], np.ndarray]) -> pd.DataFrame:
    """Tabulate the user's cells by the features ``names``, given a function of rows of the study."""
    table, order = np.zeros((len(study.user_names), len(names)), np.float32), study.storage_order
    # A narrow table still reads all the features of its cells.
    for block in row_blocks(study.n_cells, max(len(names), 1024)):
        table[study.user_rows[order[block]]] = compute_rows(order[block])
    return pd.DataFrame(table, index=study.user_names, columns=names, copy=False)
