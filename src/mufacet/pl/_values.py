"""The numbers of each cell that a plot can show: columns, factors, and features' values."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mufacet import _keys
from mufacet._biology.layers import read_blocks, rows_in
from mufacet._biology.selection import categories, readable_names
from mufacet._data.counts import slot_of
from mufacet._data.kinds import resolve_name
from mufacet._data.lookup import Data, find_obs_column, get_embedding, modalities_of, run_first
from mufacet._data.names import find_features
from mufacet._data.sources import Source, find_sources
from mufacet._data.values import Values, classify
from mufacet._io.matrices import RowReader, X
from mufacet._results.ownership import records_of
from mufacet._runtime.log import listing
from mufacet._scmnmf.results import choose_factors, stored_result
from mufacet.pl._scatter import MAX_POINTS
from mufacet.pl._text import label

_LAZY_BLOCKS = 32
_PROBE_CELLS = 64
# Whole numbers are labels if they are this few, or if they count up to at most _MAX_NUMBERED.
_MAX_LEVELS, _MAX_NUMBERED = 20, 100


class Column(NamedTuple):
    """The labels or numbers of one panel, with its ``title`` as plot text and the ``unit`` of its colour bar."""

    key: str
    title: str
    values: pd.Categorical | np.ndarray
    unit: str = ""


class Feature(NamedTuple):
    """A feature whose values are read once it is known which cells are drawn."""

    source: Source
    position: int


def find_columns(data: Data, keys: Sequence[str], layer: str | None) -> list[Column | Feature]:
    """Look for keys in ``obs``, then among factors and tables in ``obsm``, then in every modality's features."""
    columns = {key: _column(data, key) for key in keys}
    features = _features(data, [key for key, column in columns.items() if column is None], layer)
    return [each for key, column in columns.items() for each in (features[key] if column is None else [column])]


def _column(data: Data, key: str) -> Column | None:
    if (values := find_obs_column(data, key)) is not None:
        is_number = pd.api.types.is_numeric_dtype(values) and not _are_labels(values)
        return Column(key, label(key), _numbers(values) if is_number else categories(data, key))
    prefix, _, name = key.partition(":")
    if isinstance(table := data.obsm.get(prefix), pd.DataFrame) and name in table.columns:
        return Column(key, label(name), _numbers(table[name]), label(prefix))
    if factor := re.fullmatch(r"(?:(.+):)?factor_(\d+)", key):
        model, number = factor[1] or _keys.SCMNMF, int(factor[2])
        choose_factors(stored_result(data, model)["variance_explained"].index, number)
        return Column(key, label(key), get_embedding(data, _keys.embedding(model))[:, number - 1], "Score")
    return None


def _features(data: Data, keys: list[str], layer: str | None) -> dict[str, list[Feature]]:
    """Find all the keys in one search of each modality, which may have 100,000 names to go through."""
    sources = find_sources(data) if keys and data.n_vars else {}
    kinds = {name: source.kind for name, source in sources.items()}
    wanted: dict[str, dict[str, str]] = {name: {} for name in sources}
    for key in keys:
        prefix, _, name = key.partition(":")
        modality = resolve_name(prefix, kinds) if name else None
        for each in sources if modality is None else [modality]:
            wanted[each][key] = key if modality is None else name
    found: dict[str, list[Feature]] = {key: [] for key in keys}
    for name, names in wanted.items():
        for key, position in zip(names, find_features(names.values(), sources[name].var) if names else (), strict=True):
            found[key] += [Feature(sources[name], int(position))] if position >= 0 else []
    for key in (key for key in keys if not found[key]):
        inner = [f"{holder}:{column}" for holder, adata in modalities_of(data).items() for column in adata.obs.columns]
        raise KeyError(
            f"{key!r} is neither a column of obs nor a feature.{run_first(key)} "
            f"The columns are: {listing(dict.fromkeys([*data.obs.columns, *inner]), 30)}."
        )
    # A bare name may also occur in a modality that lacks the layer.
    return {
        key: [each for each in features if slot_of(each.source.adata, layer or X)] or features
        for key, features in found.items()
    }


def _numbers(values: pd.Series) -> np.ndarray:
    return values.to_numpy(dtype=np.float64, na_value=np.nan)


def _are_labels(values: pd.Series) -> bool:
    """Tell cluster numbers and flags from measurements."""
    levels = np.sort(pd.unique(_numbers(values.dropna())))
    if not 0 < len(levels) <= _MAX_NUMBERED + 1 or not np.isfinite(levels).all() or (levels % 1).any():
        return False
    return len(levels) <= _MAX_LEVELS or (abs(levels[0]) <= 1 and levels[-1] - levels[0] < len(levels))


def reader_of(source: Source, layer: str | None) -> RowReader:
    """Give the reader of a layer, or of ``X``."""
    slot = slot_of(source.adata, layer or X)
    if slot is None or (reader := replace(source, slot=slot).reader).fetch() is None:
        raise KeyError(f"Modality {source.name!r} has no {layer or 'X'!r}. Name a layer that it has, or run tl.impute.")
    return reader


def affordable_cells(data: Data, source: Source, layer: str | None) -> np.ndarray:
    """Mark the cells to draw from: of a lazy matrix, those in a few blocks, as any cell costs its whole block."""
    reader, rows = reader_of(source, layer), rows_in(data, source)
    n_blocks = -(-reader.n_rows // reader.block_rows)
    stride = (
        1
        if reader.in_memory or reader.by_column
        else max(1, min(n_blocks // _LAZY_BLOCKS, reader.n_rows // MAX_POINTS))
    )
    return np.where(rows >= 0, rows, np.arange(len(rows))) // reader.block_rows % stride == 0


def read_features(reader: RowReader, rows: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the values (rows by features) and each row's total (rows by 1); NaN where a cell lacks the modality."""
    values, totals = np.full((len(rows), len(features)), np.nan), np.full((len(rows), 1), np.nan)
    everything = np.ones(len(reader.columns), dtype=np.float32)
    if reader.by_column:
        # Each block of rows would cost a pass over the whole matrix.
        blocks: Iterable[tuple[np.ndarray, Any]] = [(np.arange(len(rows)), reader.read(rows))]
    else:
        blocks = read_blocks(reader, rows) if (rows >= 0).any() else ()
    for cells, block in blocks:
        chosen, sums = block[:, features], block @ everything
        chosen = chosen if isinstance(chosen, np.ndarray) else chosen.toarray()
        # Centred values can sum to zero.
        measured = (sums != 0) | chosen.any(axis=1)
        values[cells[measured]] = chosen[measured]
        totals[cells[measured], 0] = sums[measured]
    return values, totals


def feature_columns(
    data: Data, source: Source, positions: list[int], layer: str | None, cells: np.ndarray
) -> dict[int, Column]:
    """Read features in some ``cells``, leaving the others NaN. Counts are made fit to draw, and other values kept."""
    reader, rows = reader_of(source, layer), rows_in(data, source)[cells]
    values, totals = read_features(reader, rows, np.array(positions))
    record = records_of(data).get(layer or "")
    is_estimate = record is not None and record.call == "tl.impute"
    unit = label(layer or "X")
    if source.kind in ("rna", "adt") and (is_estimate or _holds_counts(reader, rows[totals[:, 0] > 0])):
        unit = f"log(1 + {unit if layer else 'count'})"
        # An antibody panel's total follows the cell's type, so only genes are scaled by it.
        if source.kind == "rna" and (totals > 0).any():
            values, unit = values * np.nanmedian(totals) / totals, f"{unit} at median depth"
        values = np.log1p(values)
    elif source.kind == "atac" and (is_estimate or layer is None):
        unit = "Chance of being open" if is_estimate else "Value in X"
    placed = np.full((len(positions), data.n_obs), np.nan, np.float32)
    placed[:, cells] = values.T
    names = readable_names(source.var)
    return {
        position: Column("", f"{label(names[position], 26)} ({label(source.name, 10)})", column, unit)
        for position, column in zip(positions, placed, strict=True)
    }


def _holds_counts(reader: RowReader, rows: np.ndarray) -> bool:
    held = classify(reader.read(np.sort(rows)[:_PROBE_CELLS]))
    return held.are_counts or held is Values.DEPTH_NORMALIZED
