"""From a MuData or AnnData, as training data or as a query, to a data set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mufacet._data.barcodes import pair_cells
from mufacet._data.counts import Found, Layer, Wanted, check_same_scale, find_counts, slot_of, slots_named
from mufacet._data.covariates import Covariates, CovariateSchema
from mufacet._data.dataset import Dataset
from mufacet._data.lookup import Data, as_list
from mufacet._data.matching import match_modalities
from mufacet._data.modality import Modality, Place, scan_values, streamed_modalities
from mufacet._data.panels import measured_features, panels_of
from mufacet._data.scan import Scan
from mufacet._data.schema import Features, Schema, feature_ids
from mufacet._data.sources import Modalities, Source, choose_sources
from mufacet._runtime.log import listing, logger


@dataclass(frozen=True)
class _Input:
    """A modality's matrix, with the position in it of each of the model's features."""

    source: Source
    found: Found
    columns: np.ndarray
    known: Features | None = None


def read_dataset(
    data: Data,
    *,
    modalities: Modalities = None,
    layer: Layer = None,
    batch_key: str | None = None,
    categorical_covariate_keys: str | Sequence[str] | None = None,
    continuous_covariate_keys: str | Sequence[str] | None = None,
    require_counts: bool = True,
    copy: bool = True,
) -> Dataset:
    """Check and align training data, leaving the object as it is.

    Without ``require_counts``, normalised values serve where there are no counts, and modalities may be of any kind.
    Without ``copy``, a large matrix in memory is read where it is: the data set must not outlive the user's call.
    """
    if batch_key is not None and not isinstance(batch_key, str):
        raise TypeError("batch_key is the name of one column. Pass further ones in categorical_covariate_keys.")
    sources = choose_sources(data, modalities, any_kind=not require_counts)
    slots = slots_named(sources, layer)
    wanted: Wanted = "counts" if require_counts else "either"
    inputs = {s.name: _Input(s, find_counts(s, slots[s.name], wanted), np.arange(len(s.columns))) for s in sources}
    cells, rows = _cells_in_order(data, inputs)
    categorical = [*as_list(batch_key), *as_list(categorical_covariate_keys)]
    columns = Covariates.read(data, cells, categorical, as_list(continuous_covariate_keys))
    preferred = {source.name: _preferred(source) for source in sources}
    batch = _batch(columns, batch_key, len(cells))

    assays, features = {}, {}
    for name, (assay, scan, measured) in _read_assays(inputs, rows, batch, copy).items():
        source, found = inputs[name].source, inputs[name].found
        if not scan.has_counts.any():
            raise ValueError(f"Modality {name!r} has only zeros. Pass its counts, or leave it out with `modalities=`.")
        lacking = zip(batch.categories, ~measured, strict=True)
        assays[name] = assay
        features[name] = Features(
            kind=source.kind,
            names=source.var.index.copy(deep=True),
            ids=feature_ids(source.var),
            slot=slots[name],
            is_counts=found.values.are_counts,
            preferred=preferred[name],
            detection=scan.detection().round(6),
            unmeasured={level: np.flatnonzero(lacks).tolist() for level, lacks in lacking if lacks.any()},
            logged=None if found.values.are_counts else found.logged,
        )
    kept = _cells_with_counts(assays)
    schema = Schema(features, CovariateSchema.fit(columns.take(kept)), batch_key)
    return _assemble(data, schema, inputs, assays, columns, cells, kept)


def read_query(
    data: Data,
    schema: Schema,
    *,
    modalities: Modalities = None,
    layer: Layer = None,
    batch_key: str | None = None,
    copy: bool = True,
) -> Dataset:
    """Check other data and align it to the modalities, features and covariates of the training data."""
    if batch_key is not None and schema.batch_key is None:
        raise ValueError(
            f"batch_key={batch_key!r} cannot be used, because the model was trained without batches. "
            "Leave it out, or train a model with batch_key."
        )
    matches = match_modalities(data, schema, modalities)
    slots = slots_named([source for source, _ in matches.values()], layer)
    inputs = {}
    for name, (source, positions) in matches.items():
        known = schema.features[name]
        slot = slots[source.name]
        if slot is None and known.slot is not None and slot_of(source.adata, known.slot) == known.slot:
            slot = known.slot
        found = find_counts(source, slot, "counts" if known.is_counts else "normalised")
        check_same_scale(source, found, known.logged)
        inputs[name] = _Input(source, found, positions, known)
    cells, rows = _cells_in_order(data, inputs)
    renamed = {} if batch_key is None or schema.batch_key is None else {schema.batch_key: batch_key}
    columns = schema.design.read_query(data, cells, renamed)

    read = _read_assays(inputs, rows, _batch(columns, schema.batch_key, len(cells)), copy)
    assays = {
        name: read[name][0] if name in read else Modality.absent(len(cells), len(features.names))
        for name, features in schema.features.items()
    }
    return _assemble(data, schema, inputs, assays, columns, cells, _cells_with_counts(assays))


def _cells_in_order(data: Data, inputs: dict[str, _Input]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Sort by barcode the cells that any chosen modality lists, and give their rows in each."""
    paired = pair_cells(data.obs_names, [entry.source for entry in inputs.values()])
    cells = data.obs_names.argsort(kind="stable")
    cells = cells[np.any([rows[cells] >= 0 for rows in paired.values()], axis=0)]
    return cells, {name: paired[entry.source.name][cells] for name, entry in inputs.items()}


def _batch(columns: Covariates, batch_key: str | None, n_cells: int) -> pd.Categorical:
    return (
        pd.Categorical.from_codes(np.zeros(n_cells, int), [""]) if batch_key is None else columns.categorical[batch_key]
    )


def _read_assays(
    inputs: dict[str, _Input], rows: dict[str, np.ndarray], batch: pd.Categorical, copy: bool
) -> dict[str, tuple[Modality, Scan, np.ndarray]]:
    """Give each modality with its tallies and the features that each batch measured."""
    readers = {name: entry.found.reader.select(entry.columns) for name, entry in inputs.items()}
    streamed = streamed_modalities(readers, rows, copy)
    read = {}
    for name, entry in inputs.items():
        source, stored = entry.source, entry.columns >= 0
        where = f"{entry.found.place} of modality {source.name!r}"
        is_adt, compared = (entry.known or source).kind == "adt", len(batch.categories) > 1 or entry.known is not None
        scan = Scan(where, is_adt, batch.codes.astype(np.int64), stored, by_batch=is_adt or compared)
        values = scan_values(readers[name], rows[name], scan, stream=name in streamed)
        measured = measured_features(scan, list(batch.categories), entry.known)
        columns = np.where(stored, source.columns[entry.columns], -1)
        place = Place(source.holder, entry.found.slot, rows[name], columns, source.columns)
        read[name] = Modality(values, place, *panels_of(scan, measured), scan.has_nan), scan, measured
    return read


def _cells_with_counts(assays: dict[str, Modality]) -> np.ndarray:
    kept = np.flatnonzero(np.any([assay.panel >= 0 for assay in assays.values()], axis=0))
    if not len(kept):
        raise ValueError(f"No cell has any counts in the features of {listing(assays)}. Pass raw counts.")
    return kept


def _assemble(
    data: Data,
    schema: Schema,
    inputs: dict[str, _Input],
    assays: dict[str, Modality],
    columns: Covariates,
    cells: np.ndarray,
    kept: np.ndarray,
) -> Dataset:
    if len(kept) < len(cells):
        assays = {name: assay.take(kept) for name, assay in assays.items()}
    if len(kept) < data.n_obs:
        logger.warning(
            "%d of %d cells have no counts in any modality and are left out. A model gives such cells an "
            "embedding of zeros and cluster '0' with a confidence of 0.",
            data.n_obs - len(kept),
            data.n_obs,
        )
    sources = [entry.source for entry in inputs.values()]
    axes = {s.holder: (s.adata.obs_names.copy(deep=True), s.adata.var_names.copy(deep=True)) for s in sources}
    encoded = schema.design.encode(columns.take(kept), len(kept))
    return Dataset(schema, assays, *encoded, data.obs_names.copy(deep=True), cells[kept], axes)


def _preferred(source: Source) -> np.ndarray | None:
    if "highly_variable" not in source.var.columns:
        return None
    flags = source.var["highly_variable"]
    # Joining or saving tables can turn booleans into objects, text or NaN.
    chosen = flags.to_numpy() if flags.dtype == bool else flags.astype(str).str.lower().isin(["true", "1", "1.0"])
    if not chosen.any():
        logger.info("Modality %r: var['highly_variable'] marks no feature and is ignored.", source.name)
        return None
    return np.array(chosen)
