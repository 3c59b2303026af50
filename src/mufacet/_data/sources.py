"""Choosing the modalities of a MuData or AnnData to model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from mufacet._data.chunk import Kind
from mufacet._data.kinds import KINDS, feature_type_column, is_unrelated, kind_named, kind_suggested, resolve_name
from mufacet._data.lookup import Data, as_list, check_is_data, in_memory
from mufacet._data.names import SYMBOL_COLUMNS, names_in, pair_features
from mufacet._data.protein_obsm import protein_adata, protein_key
from mufacet._data.values import Values
from mufacet._io.matrices import RAW, RowReader, X
from mufacet._runtime.log import listing, logger

Modalities: TypeAlias = str | Sequence[str] | Mapping[str, str] | None

# What muon calls the feature types of a 10x file.
_MUON_NAMES: dict[Kind | None, str] = {"rna": "rna", "atac": "atac", "adt": "prot"}


@dataclass(frozen=True)
class Source:
    """A modality as the user holds it: the ``columns`` of ``adata``, which ``var`` describes.

    ``holder`` is the key of ``adata`` in a MuData, or ``None`` where the data is that AnnData itself. ``slot`` is the
    matrix to read. Once it has been inspected, ``values`` says what it holds, and ``logged`` whether normalised values
    are evidently logarithms. For antibodies that an AnnData keeps in ``obsm[obsm_key]``, ``adata`` is a wrapper.
    """

    name: str
    kind: Kind
    holder: str | None
    adata: AnnData
    columns: np.ndarray
    var: pd.DataFrame
    slot: str = X
    values: Values = Values.WHOLE
    logged: bool | None = None
    obsm_key: str | None = None

    @property
    def place(self) -> str:
        """The matrix as a message names it."""
        return {X: "X", RAW: "raw"}.get(self.slot, f"layers[{self.slot!r}]")

    @property
    def stored_columns(self) -> np.ndarray:
        """The features' positions in the matrix, or -1. ``raw`` also keeps those that were filtered out later."""
        if self.slot != RAW or self.adata.var_names.equals(self.adata.raw.var_names):
            return self.columns
        var = self.adata.raw.var
        # Seurat's converter numbers the features of raw, and moves their names to a column.
        return pair_features([self.var.index], [var.index, names_in(var, SYMBOL_COLUMNS)])

    @property
    def reader(self) -> RowReader:
        """A reader of the matrix."""
        return RowReader.of(self.adata, self.slot, self.stored_columns)


def find_sources(data: Data) -> dict[str, Source]:
    """List every modality; those whose kind is not evident have the kind "other"."""
    check_is_data(data)
    if not data.n_obs or (isinstance(data, AnnData) and not data.n_vars):
        raise ValueError("The data has no cells or no features. Check the filter that selected them.")
    if isinstance(data, AnnData):
        sources = _split_by_feature_type(data)
        if all(source.kind != "adt" for source in sources.values()) and (key := protein_key(data)):
            proteins = protein_adata(data, key)
            sources["prot"] = Source(
                "prot", "adt", None, proteins, np.arange(proteins.n_vars), proteins.var, obsm_key=key
            )
        return sources
    if data.axis == 1:
        raise ValueError(
            "This MuData holds data sets that share features (axis=1), not modalities of the same cells. "
            "Join them with anndata.concat and pass batch_key."
        )
    named = {kind_named(name) for name in data.mod}
    sources = {}
    for name, adata in data.mod.items():
        if isinstance(adata, MuData):
            logger.warning("Leaving out %r, which is itself a MuData.", name)
            continue
        if not (adata.n_obs and adata.n_vars):
            # As in a subset of mosaic data.
            logger.info("Leaving out %r, which has no cells or no features.", name)
            continue
        var = in_memory(adata.var)
        kind = kind_named(name)
        if kind is None and (suggested := kind_suggested(name, var)) not in named:
            kind = suggested
        sources[name] = Source(name, kind or "other", name, adata, np.arange(len(var)), var)
    if not sources:
        raise ValueError(f"None of the modalities ({listing(data.mod)}) has both cells and features.")
    return sources


def choose_sources(data: Data, modalities: Modalities, *, any_kind: bool) -> list[Source]:
    """Pick the modalities to train on, in the order rna, atac, adt, other.

    Without ``any_kind`` they must be at most one each of RNA, ATAC and ADT.
    """
    sources = find_sources(data)
    if modalities is not None:
        chosen = named_sources(sources, modalities)
    else:
        chosen = [source for source in sources.values() if source.kind != "other"]
        if not chosen and any_kind:
            chosen = [source for source in sources.values() if not is_unrelated(source.name)]
        report_unused(sources, chosen)

    unknown = [source.name for source in chosen if source.kind == "other"]
    if not chosen or (unknown and not any_kind):
        names = unknown or list(sources)
        raise ValueError(
            f"Unknown modality: cannot tell which of {listing(names)} is RNA, ATAC or ADT. "
            f"Give the kinds, as in modalities={{{next(iter(names), 'name')!r}: 'rna'}}."
        )
    for kind in KINDS[:-1]:
        alike = [source.name for source in chosen if source.kind == kind]
        if len(alike) > 1 and (modalities is None or not any_kind):
            raise ValueError(f"The modalities {listing(alike)} all hold {kind.upper()}. Choose one with `modalities=`.")
    return sorted(chosen, key=lambda source: (KINDS.index(source.kind), source.name))


def named_sources(sources: dict[str, Source], modalities: Modalities) -> list[Source]:
    """Pick the modalities that the user named, with the kinds that they gave."""
    wanted = dict(modalities) if isinstance(modalities, Mapping) else dict.fromkeys(as_list(modalities), "")
    if not wanted:
        raise ValueError(f"`modalities` is empty. Name at least one of {listing(sources)}.")
    chosen = {}
    for name, kind_name in wanted.items():
        kind = "other" if kind_name == "other" else kind_named(kind_name)
        if kind_name != "" and kind is None:
            raise ValueError(f"Modality {name!r} was given the unknown kind {kind_name!r}. Use {listing(KINDS)}.")
        found = resolve_name(name, {source.name: source.kind for source in sources.values()})
        if found is not None:
            chosen[found] = replace(sources[found], kind=kind or sources[found].kind)
        elif len(wanted) == 1 and is_unnamed(sources) and (kind := kind or kind_named(name)):
            chosen[name] = replace(next(iter(sources.values())), name=name, kind=kind)
        else:
            raise ValueError(f"Unknown modality {name!r}. Pass `modalities=` names from {listing(sources)}.")
    return list(chosen.values())


def is_unnamed(sources: dict[str, Source]) -> bool:
    """Tell whether these come from an AnnData that does not say what it holds."""
    only = next(iter(sources.values()))
    return len(sources) == 1 and only.holder is None and feature_type_column(only.var) is None


def report_unused(sources: dict[str, Source], used: list[Source]) -> None:
    """Log each modality that is left alone."""
    for name in sorted(sources.keys() - {source.name for source in used}):
        if is_unrelated(name):
            logger.info("Leaving the unrelated modality %r alone.", name)
        else:
            logger.warning("Leaving the modality %r alone. `modalities=` chooses those to use and their kinds.", name)


def _split_by_feature_type(adata: AnnData) -> dict[str, Source]:
    var = in_memory(adata.var)
    column = feature_type_column(var)
    if column is None:
        kind = kind_suggested("", var) or "rna"
        return {kind: Source(kind, kind, None, adata, np.arange(len(var)), var)}
    codes, types = pd.factorize(var[column], use_na_sentinel=False)
    names = np.array([_MUON_NAMES.get(kind_named(value), str(value)) for value in types], dtype=object)
    sources = {}
    for name in dict.fromkeys(names):
        columns = np.flatnonzero((names == name)[codes])
        sources[name] = Source(name, kind_named(name) or "other", None, adata, columns, var.iloc[columns])
    return sources
