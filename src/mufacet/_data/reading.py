"""The one way in: from a MuData or AnnData, as training data or as a query, to a data set."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mufacet._data.barcodes import pair_cells
from mufacet._data.controls import select
from mufacet._data.counts import Layer, check_same_scale, find_counts, slot_of, slots_named
from mufacet._data.covariates import Covariates, CovariateSchema
from mufacet._data.dataset import Dataset
from mufacet._data.lookup import Data, as_list
from mufacet._data.matching import match_modalities, pooling_of
from mufacet._data.modality import Modality, scan_values, streamed_modalities
from mufacet._data.names import ID_COLUMNS, SYMBOL_COLUMNS, names_in
from mufacet._data.panels import measured_features, panels_of
from mufacet._data.peaks import merge_targets
from mufacet._data.scan import Scan
from mufacet._data.schema import Features, Schema
from mufacet._data.screening import usable_cells, with_features_aside
from mufacet._data.sources import Modalities, Source, choose_sources
from mufacet._runtime.log import logger

Keys = str | Sequence[str] | None


def locate(
    data: Data,
    *,
    modalities: Modalities = None,
    layer: Layer = None,
    require_counts: bool = True,
) -> dict[str, Source]:
    """Find each modality's matrix, reading only a few cells.

    Without ``require_counts``, normalised values serve where there are no counts, and modalities may be of any kind.
    """
    sources = choose_sources(data, modalities, any_kind=not require_counts)
    slots = slots_named(sources, layer)
    return {s.name: find_counts(s, slots[s.name], "counts" if require_counts else "either") for s in sources}


def read_dataset(
    data: Data,
    *,
    modalities: Modalities = None,
    layer: Layer = None,
    batch_key: str | None = None,
    categorical_covariate_keys: Keys = None,
    continuous_covariate_keys: Keys = None,
    exclude_features: Keys = None,
    keep_features: Keys = None,
    drop_empty: bool = False,
    find_controls: bool = False,
    require_counts: bool = True,
    copy: bool = True,
) -> Dataset:
    """Check and align training data, leaving the object as it is.

    Models ask to ``drop_empty`` droplets and to ``find_controls`` among antibodies; tools that test groups do not.
    Without ``copy``, a large matrix in memory is read where it is: the data set must not outlive the user's call.
    """
    if batch_key is not None and not isinstance(batch_key, str):
        raise TypeError("batch_key is the name of one column. Pass further ones in categorical_covariate_keys.")
    sources = locate(data, modalities=modalities, layer=layer, require_counts=require_counts)
    cells, rows = _cells_in_order(data, sources)
    categorical = [*as_list(batch_key), *as_list(categorical_covariate_keys)]
    covariates = Covariates.read(data, cells, categorical, as_list(continuous_covariate_keys))
    batch = _batch(covariates, batch_key, len(cells))
    named = slots_named(list(sources.values()), layer)
    features = {name: _features_of(source, named[name]) for name, source in sources.items()}
    trusted = select(features, as_list(keep_features), "keep_features")
    excluded = select(features, as_list(exclude_features), "exclude_features")
    features = {name: replace(own, trusted=trusted[name]) for name, own in features.items()}
    positions = {name: np.arange(len(own.names)) for name, own in features.items()}

    read = {}
    for name, (modality, scan, measured) in _read(sources, rows, positions, batch, features, copy, False).items():
        if not scan.has_counts.any():
            raise ValueError(f"Modality {name!r} has only zeros. Pass its counts, or leave it out with `modalities=`.")
        lacking = zip(batch.categories, ~measured, strict=True)
        unmeasured = {level: np.flatnonzero(lacks).tolist() for level, lacks in lacking if lacks.any()}
        read[name] = modality
        features[name] = replace(features[name], detection=scan.detection().round(6), unmeasured=unmeasured)
    kept, ambient = usable_cells(read, features, batch, data.n_obs, drop_empty)
    schema = Schema(features, CovariateSchema.fit(covariates.take(kept)), batch_key, drop_empty)
    dataset = _assemble(data, schema, read, covariates, cells, kept, ambient=ambient)
    return with_features_aside(dataset, excluded, find_controls, recount=len(kept) < len(cells))


def read_query(
    data: Data,
    schema: Schema,
    *,
    modalities: Modalities = None,
    layer: Layer = None,
    batch_key: str | None = None,
    copy: bool = True,
    earlier: Dataset | None = None,
) -> Dataset:
    """Check other data and align it to the modalities, features and covariates of the training data.

    ``earlier`` is what was read from this very object before. It supplies the values of a modality that no longer
    holds them, because it has been normalised in place.
    """
    matches = match_modalities(data, schema, modalities)
    sources = {name: source for name, (source, _) in matches.items()}
    positions = {name: found for name, (_, found) in matches.items()}
    slots = slots_named(list(sources.values()), layer)
    cells, rows = _cells_in_order(data, sources)
    found = {}
    for name, source in sources.items():
        try:
            found[name] = _query_counts(source, slots[source.name], schema.features[name])
        except ValueError:
            if earlier is None or name not in earlier.present or not earlier.covers(data.obs_names):
                raise
    read = {name: Modality.absent(len(cells), len(features.names)) for name, features in schema.features.items()}
    if earlier is not None and len(found) < len(sources):
        at = earlier.rows_of(data.obs_names)[cells]
        cells, rows = cells[at >= 0], {name: own[at >= 0] for name, own in rows.items()}
        read = {name: modality.take(np.arange(len(cells))) for name, modality in read.items()}
        for name in sources.keys() - found.keys():
            place = _place(sources[name], rows[name], positions[name])
            read[name] = replace(earlier.modalities[name].take(at[at >= 0]), **place)

    renamed = {} if batch_key is None or schema.batch_key is None else {schema.batch_key: batch_key}
    covariates = schema.design.read_query(data, cells, renamed)
    batch = _batch(covariates, schema.batch_key, len(cells))
    own_batches = None
    if batch_key is not None and schema.batch_key is None:
        batch = Covariates.read(data, cells, [batch_key], []).categorical[batch_key]
        own_batches = batch.codes.astype(np.int64)
    for name, (modality, *_) in _read(found, rows, positions, batch, schema.features, copy, True).items():
        read[name] = modality
    # The model's copy holds no empty droplets, and too little to judge them by.
    kept, _ = usable_cells(read, schema.features, batch, data.n_obs, schema.drop_empty and len(found) == len(sources))
    return _assemble(
        data, schema, read, covariates, cells, kept, query_batches=None if own_batches is None else own_batches[kept]
    )


def _features_of(source: Source, slot: str | None) -> Features:
    """Describe a modality's features, but for what only its values can tell."""
    return Features(
        kind=source.kind,
        names=source.var.index.copy(deep=True),
        ids=names_in(source.var, ID_COLUMNS),
        symbols=names_in(source.var, SYMBOL_COLUMNS),
        slot=slot,
        is_counts=source.values.are_counts,
        logged=None if source.values.are_counts else source.logged,
        preferred=_preferred(source),
        merged_into=merge_targets(source.var.index) if source.kind == "atac" and source.values.are_counts else None,
        detection=np.zeros(len(source.var)),
        unmeasured={},
    )


def _query_counts(source: Source, slot: str | None, known: Features) -> Source:
    if slot is None and known.slot is not None and slot_of(source.adata, known.slot) == known.slot:
        slot = known.slot
    source = find_counts(source, slot, "counts" if known.is_counts else "normalised")
    check_same_scale(source, known.logged)
    return source


def _cells_in_order(data: Data, sources: dict[str, Source]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Sort by barcode the cells that any chosen modality lists, and give their rows in each."""
    paired = pair_cells(data.obs_names, list(sources.values()))
    cells = data.obs_names.argsort(kind="stable")
    cells = cells[np.any([rows[cells] >= 0 for rows in paired.values()], axis=0)]
    return cells, {name: paired[source.name][cells] for name, source in sources.items()}


def _batch(covariates: Covariates, batch_key: str | None, n_cells: int) -> pd.Categorical:
    if batch_key is None:
        return pd.Categorical.from_codes(np.zeros(n_cells, int), [""])
    return covariates.categorical[batch_key]


def _read(
    sources: dict[str, Source],
    rows: dict[str, np.ndarray],
    positions: dict[str, np.ndarray],
    batch: pd.Categorical,
    features: dict[str, Features],
    copy: bool,
    is_query: bool,
) -> dict[str, tuple[Modality, Scan, np.ndarray]]:
    """Give each modality with its tallies and the features that each batch measured.

    ``positions`` places the model's ``features`` in each source.
    """
    readers, stored = {}, {}
    for name, source in sources.items():
        if (pooling := pooling_of(features[name], source.var, positions[name])) is None:
            readers[name], stored[name] = source.reader.select(positions[name]), positions[name] >= 0
        else:
            readers[name] = replace(source.reader, pooling=pooling)
            stored[name] = (pooling.getnnz(axis=0) > 0)[features[name].holders_of(np.arange(pooling.shape[1]))]
        readers[name] = readers[name].take(rows[name])
    streamed = streamed_modalities(readers, copy)
    read = {}
    for name, source in sources.items():
        where, is_adt = f"{source.place} of modality {source.name!r}", features[name].kind == "adt"
        by_batch = is_adt or is_query or len(batch.categories) > 1
        scan = Scan(where, is_adt, batch.codes.astype(np.int64), stored[name], by_batch)
        values = scan_values(readers[name], scan, stream=name in streamed)
        measured = measured_features(scan, list(batch.categories), features[name], is_query=is_query)
        place = _place(source, rows[name], positions[name])
        modality = Modality(values, *panels_of(scan, measured), scan.depths, scan.checksums, scan.has_nan, **place)
        read[name] = modality, scan, measured
    return read


def _place(source: Source, rows: np.ndarray, positions: np.ndarray) -> dict[str, Any]:
    """Give the fields of a modality that say where it is in the user's object."""
    columns = np.where(positions >= 0, source.columns[positions], -1)
    origin = {"holder": source.holder, "slot": source.slot, "obsm_key": source.obsm_key}
    return origin | {"rows": rows, "columns": columns, "owned": source.columns}


def _assemble(
    data: Data,
    schema: Schema,
    modalities: dict[str, Modality],
    covariates: Covariates,
    cells: np.ndarray,
    kept: np.ndarray,
    **further: Any,
) -> Dataset:
    if len(kept) < len(cells):
        modalities = {name: modality.take(kept) for name, modality in modalities.items()}
    covariates = covariates.take(kept)
    encoded, levels = schema.design.encode(covariates, len(kept)), schema.design.levels_of(covariates)
    return Dataset(schema, modalities, *encoded, data.obs_names.copy(deep=True), cells[kept], levels, **further)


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
