"""The cells, groups, features and genes that a user names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from natsort import natsorted

from mufacet import _keys
from mufacet._data.chunk import Kind
from mufacet._data.kinds import resolve_name
from mufacet._data.lookup import Data, as_list, obs_column
from mufacet._data.sources import Source, find_sources, named_sources
from mufacet._io.tables import examples, find_column, match_names
from mufacet._results.stored import facet_columns, get_result
from mufacet._runtime.log import listing

Features = str | Sequence[str] | Mapping[str, str | Sequence[str]]
Genes: TypeAlias = str | Iterable[str] | Mapping[str, Iterable[str]] | pd.DataFrame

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
    names = {source.name: source.var.index for source in sources}
    kinds = {source.name: source.kind for source in sources}
    requests: Iterable[tuple[str | None, str | Sequence[str]]]
    requests = features.items() if isinstance(features, Mapping) else [(None, features)]
    located: dict[str, np.ndarray] = {}
    for modality, wanted in requests:
        resolved = None if modality is None else resolve_name(modality, kinds)
        if modality is not None and resolved is None:
            raise ValueError(f"Unknown modality {modality!r}. Use one of {listing(names)}.")
        wanted = as_list(wanted)
        found = {name: match_names(wanted, names[name]) for name in ([resolved] if resolved else names)}
        absent = np.all([positions < 0 for positions in found.values()], axis=0)
        if absent.any():
            raise KeyError(f"The features {examples(np.array(wanted)[absent])} are not in {listing(found)}.")
        located |= {name: pd.unique(positions[positions >= 0]) for name, positions in found.items()}
    if not any(map(len, located.values())):
        raise ValueError("`features` is empty. Name at least one.")
    return {name: positions for name, positions in located.items() if len(positions)}


def gene_lists(data: Data, genes: Genes, modality: str | None, n_top: int | None) -> dict[str, pd.Index]:
    """Return named lists of genes; ``n_top`` shortens only those of a ranked table."""
    if isinstance(genes, str):
        if genes not in data.uns and any(genes in source.var.index for source in find_sources(data).values()):
            return {"genes": pd.Index([genes])}
        result = get_result(data, genes, "tl.markers")
        if "table" not in result:
            raise ValueError(
                f"uns[{genes!r}] is not a list of genes. Pass the table of tl.markers or tl.informative_features, "
                "or the 'markers' of tl.explain_facets."
            )
        genes = result["table"]
    if isinstance(genes, pd.DataFrame):
        lists = _table_lists(data, genes, modality, n_top)
    else:
        lists = dict(genes) if isinstance(genes, Mapping) else {"genes": genes}
    named = {str(key): pd.Index(as_list(names), dtype=object).astype(str).unique() for key, names in lists.items()}
    if not any(map(len, named.values())):
        raise ValueError("There are no genes to analyse. Pass `genes=`, or find markers with looser thresholds.")
    return named


def _table_lists(data: Data, table: pd.DataFrame, modality: str | None, n_top: int | None) -> dict:
    column = next((name for name in ("feature", "gene") if name in table.columns), None)
    if column is None:
        raise ValueError(f"A table of genes needs a column 'feature' or 'gene'; this one has {listing(table.columns)}.")
    # Pooled with the rises, the falls would credit a group with the very programs that it lacks.
    if "log2_fold_change" in table.columns and (table["log2_fold_change"] > 0).any():
        table = table[table["log2_fold_change"] > 0]
    if "modality" in table.columns:
        table = table[table["modality"] == source_of(data, "rna", modality).name]
    groups = find_column(table, ["group", "factor", "cluster", "module"])
    labels = np.full(len(table), "genes") if groups is None else groups.astype(str).to_numpy()
    if "facet" in table.columns:
        labels = (table["facet"].astype(str) + " " + labels).to_numpy()
    return {key: names.iloc[:n_top] for key, names in table[column].groupby(labels, sort=False)}


def pooled(lists: Mapping[str, pd.Index]) -> pd.Index:
    """Return every gene of some lists once."""
    return pd.Index(np.concatenate([names.to_numpy() for names in lists.values()])).unique()
