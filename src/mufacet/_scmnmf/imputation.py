"""Estimates of a modality as a table."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mufacet._core.devices import row_blocks
from mufacet._data import limits
from mufacet._data.counts import Layer
from mufacet._data.kinds import resolve_name
from mufacet._data.log import listing
from mufacet._data.lookup import Data, as_list
from mufacet._data.schema import Schema
from mufacet._data.sources import Modalities


def model_modality(schema: Schema, modality: str) -> str:
    """Give the model's name for a modality, which may be asked for by any usual name of its kind."""
    name = resolve_name(modality, schema.kinds)
    if name is None:
        raise ValueError(f"Unknown modality {modality!r}. The model has {listing(schema.kinds)}.")
    return name


def get_imputed(
    self: Any,
    modality: str,
    *,
    mdata: Data | None = None,
    features: str | Sequence[str] | None = None,
    library_size: float | None = None,
    modalities: Modalities = None,
    layer: Layer = None,
    batch_key: str | None = None,
) -> pd.DataFrame:
    """Estimate a modality in every cell, whether or not it was measured there.

    Parameters
    ----------
    modality
        One of the model's modalities.
    mdata
        New cells, as for :meth:`get_latent_representation`.
    features
        The names of the features to give. By default all, also those left out of training.
    library_size
        The total count to scale each cell to. By default its own, or a typical one where it lacks the modality.
    modalities, layer, batch_key
        Which modalities of ``mdata`` to use, and where its counts and batches are, if that is not evident.

    Returns
    -------
    Cells by features: expected counts for RNA and ADT, and the probability of a fragment for ATAC.
    """
    self._require_trained()
    if library_size is not None and not 0 < library_size < math.inf:
        raise ValueError(f"library_size must be a positive number, not {library_size!r}.")
    study = self._study_of(mdata, modalities=modalities, layer=layer, batch_key=batch_key)
    name = study.resolve(modality)
    names = study.var_names[name]
    if unknown := [feature for feature in as_list(features) if feature not in names]:
        raise KeyError(f"The model's {name!r} has no features {listing(unknown)}. It has {listing(names)}.")
    columns = np.arange(len(names)) if features is None else names.get_indexer_for(as_list(features))
    shape = len(study.user_names), len(columns)
    limits.require_memory(
        4 * math.prod(shape),
        f"A table of {shape[0]:,} cells by {shape[1]:,} features",
        "Choose some with `features=`, or use tl.impute, whose layer is computed on demand.",
    )
    estimate, table = self._estimator(study, name, columns, library_size), np.zeros(shape, np.float32)
    for rows in row_blocks(study.n_cells, max(len(columns), 256)):
        table[study.user_rows[rows]] = estimate(np.arange(rows.start, rows.stop))
    return pd.DataFrame(table, index=study.user_names, columns=names[columns], copy=False)
