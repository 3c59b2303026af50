"""A model's estimates of a modality, as a table."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from mufacet._data.dataset import Dataset
from mufacet._data.lookup import as_list
from mufacet._runtime import limits
from mufacet._runtime.devices import row_blocks
from mufacet._runtime.log import listing


def check_library_size(library_size: float | None, dataset: Dataset, modalities: list[str]) -> None:
    """Refuse a total that the cells of some modalities cannot be scaled to."""
    if library_size is None:
        return
    if not 0 < library_size < math.inf:
        raise ValueError(f"library_size must be a positive number, not {library_size!r}.")
    if normalized := [name for name in modalities if not dataset.is_counts[name]]:
        raise ValueError(
            f"library_size scales counts, but the model was trained on normalised values of {listing(normalized)}, "
            "and estimates them on that scale. Leave out library_size, or ask only for modalities of counts."
        )
    if all(dataset.kinds[name] == "atac" for name in modalities):
        raise ValueError("library_size scales RNA and protein counts; ATAC is given as probabilities. Leave it out.")


def table_columns(dataset: Dataset, modality: str, features: str | Sequence[str] | None) -> np.ndarray:
    """Give the positions of some features, or of all, if a table of them fits in memory."""
    names, wanted = dataset.var_names[modality], as_list(features)
    if unknown := [feature for feature in wanted if feature not in names]:
        raise KeyError(f"The model's {modality!r} has no features {listing(unknown)}. It has {listing(names)}.")
    columns = np.arange(len(names)) if features is None else names.get_indexer_for(wanted)
    limits.require_memory(
        4 * len(dataset.user_names) * len(columns),
        f"A table of {len(dataset.user_names):,} cells by {len(columns):,} features",
        "Choose some with `features=`, or use tl.impute, whose layer is computed on demand.",
    )
    return columns


def estimate_table(dataset: Dataset, names: pd.Index, compute_rows: Callable[[np.ndarray], np.ndarray]) -> pd.DataFrame:
    """Tabulate the user's cells by the features ``names``, given a function of rows of the data set."""
    table, order = np.zeros((len(dataset.user_names), len(names)), np.float32), dataset.storage_order
    # A narrow table still reads all the features of its cells.
    for block in row_blocks(dataset.n_cells, max(len(names), 1024)):
        table[dataset.user_rows[order[block]]] = compute_rows(order[block])
    return pd.DataFrame(table, index=dataset.user_names, columns=names, copy=False)
