"""The groups, modalities and features that a user names."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from natsort import natsorted

from mufacet import _keys
from mufacet._data.chunk import Kind
from mufacet._data.kinds import resolve_name
from mufacet._data.lookup import Data, as_list, obs_column
from mufacet._data.names import SYMBOL_COLUMNS, find_features, names_in, plain_names
from mufacet._data.sources import Source, find_sources, named_sources
from mufacet._io.tables import examples
from mufacet._results.stored import facet_columns
from mufacet._runtime.log import listing

Features = str | Sequence[str] | Mapping[str, str | Sequence[str]]

MAX_GROUPS = 1000


def categories(data: Data, key: str, max_groups: int = MAX_GROUPS) -> pd.Categorical:
    """Return an ``obs`` column as categories, in the order in which scanpy would colour them."""
    values = obs_column(data, key)
    present = values.dropna().unique()
    if len(present) > max_groups:
        raise ValueError(
            f"obs[{key!r}] has {len(present):,} different values, and the limit is {max_groups:,}. "
            "Name a column of clusters or labels."
        )
    if not len(present):
        raise ValueError(f"obs[{key!r}] has only missing values. Name a column of clusters or labels.")
    if isinstance(values.dtype, pd.CategoricalDtype):
        return pd.Categorical(values)
    return pd.Categorical(values, categories=natsorted(present))


def clustering_keys(data: Data, keys: str | Sequence[str] | None) -> list[str]:
    """Return the given ``obs`` columns, or else every clustering that mufacet has stored."""
    if keys is not None and len(keys):
        return as_list(keys)
    results = [key for key, entry in data.uns.items() if isinstance(entry, Mapping) and "params" in entry]
    models = [key for key in sorted(results) if key in data.obs.columns and _keys.embedding(key) in data.obsm]
    found = [*models, *(column for key in sorted(results) for column in facet_columns(data, key))]
    if not found:
        raise ValueError("No clustering is stored. Run mufacet.tl.scmcs first, or name columns of obs.")
    return found


def source_of(data: Data, kind: Kind, modality: str | None) -> Source:
    """Return the named modality, or else the only one of a kind."""
    sources = find_sources(data)
    if modality is not None:
        return named_sources(sources, {modality: kind})[0]
    alike = [source for source in sources.values() if source.kind == kind]
    if len(alike) != 1:
        raise ValueError(f"Cannot tell which of the modalities {listing(sources)} is {kind.upper()}. Pass its name.")
    return alike[0]


def locate(sources: Sequence[Source], features: Features) -> dict[str, np.ndarray]:
    """Find features' positions in each modality; a name that comes with no modality is taken from all that have it."""
    names = {source.name: source.var for source in sources}
    kinds = {source.name: source.kind for source in sources}
    requests: Iterable[tuple[str | None, str | Sequence[str]]]
    requests = features.items() if isinstance(features, Mapping) else [(None, features)]
    located: dict[str, np.ndarray] = {}
    for modality, wanted in requests:
        resolved = None if modality is None else resolve_name(modality, kinds)
        if modality is not None and resolved is None:
            raise ValueError(f"Unknown modality {modality!r}. Use one of {listing(names)}.")
        wanted = as_list(wanted)
        found = {name: find_features(wanted, names[name]) for name in ([resolved] if resolved else names)}
        absent = np.all([positions < 0 for positions in found.values()], axis=0)
        if absent.any():
            raise KeyError(f"The features {examples(np.array(wanted)[absent])} are not in {listing(found)}.")
        located |= {name: pd.unique(positions[positions >= 0]) for name, positions in found.items()}
    if not any(map(len, located.values())):
        raise ValueError("`features` is empty. Name at least one.")
    return {name: positions for name, positions in located.items() if len(positions)}


def readable_names(var: pd.DataFrame) -> pd.Index:
    """Give each feature's symbol where the index holds identifiers, as in CELLxGENE's files, and else its name."""
    names, symbols = plain_names(var.index), names_in(var, SYMBOL_COLUMNS)
    return names if symbols is None else names.where(symbols.isin(["nan", "None", ""]), symbols)


def add_symbols(table: pd.DataFrame, data: Data, kinds: Mapping[str, Kind]) -> None:
    """Put ``feature_name`` beside a table's ``feature``, if any modality keeps its symbols in a column."""
    sources = named_sources(find_sources(data), kinds)
    if all(names_in(source.var, SYMBOL_COLUMNS) is None for source in sources):
        return
    symbols = table["feature"].to_numpy(dtype=object, copy=True)
    for source in sources:
        own = (table["modality"] == source.name).to_numpy()
        symbols[own] = readable_names(source.var)[find_features(symbols[own], source.var)]
    table.insert(table.columns.get_loc("feature") + 1, "feature_name", symbols)
