"""Telling from its name and features what a modality measures."""

import re

import pandas as pd

from mufacet._data.chunk import Kind

KINDS: tuple[Kind, ...] = ("rna", "atac", "adt", "other")

_NAMES: dict[Kind, str] = {
    "rna": "rna gex gene genes geneexpression expression mrna scrna snrna rnaseq scrnaseq snrnaseq transcriptome",
    "atac": "atac peak peaks scatac snatac atacseq scatacseq snatacseq accessibility chromatin "
    "chromatinaccessibility tiles bins",
    "adt": "adt adts prot protein proteins antibody antibodies antibodycapture proteinexpression cite citeseq "
    "abseq surfaceprotein",
}
_ALIASES = {alias: kind for kind, aliases in _NAMES.items() for alias in aliases.split()}
# Tags, guides, receptors, and matrices derived from another modality.
_UNRELATED = re.compile(
    r"hto|hash|cmo|multiplex|crispr|guide|grna|gdo|airr|tcr|bcr|vdj|antigen|custom|activit|score|motif|chromvar|spliced"
)
_PEAK = r".+[:_-]\d+[_-]\d+$"


def kind_named(name: object) -> Kind | None:
    """Give the kind of which this is a usual name."""
    return _ALIASES.get(re.sub(r"[^a-z0-9]", "", str(name).lower()))


def is_unrelated(name: str) -> bool:
    """Tell whether a name belongs to data that says nothing new about a cell's state."""
    return _UNRELATED.search(name.lower()) is not None


def kind_suggested(name: str, var: pd.DataFrame) -> Kind | None:
    """Infer a kind from a word in the name, from 10x feature types, or from features named like genomic intervals."""
    if is_unrelated(name):
        return None
    column = feature_type_column(var)
    for clues in (re.split(r"[^a-z]+", name.lower()), var[column].unique() if column else []):
        kinds = {kind_named(clue) for clue in clues} - {None}
        if len(kinds) == 1:
            return kinds.pop()
    first = var.index[:100].astype(str)
    return "atac" if len(first) and first.str.match(_PEAK).mean() > 0.9 else None


def feature_type_column(var: pd.DataFrame) -> str | None:
    """Find the column in which Cell Ranger or scvi-tools recorded each feature's modality."""
    for column in ("feature_types", "feature_type", "modality"):
        if column in var.columns and any(kind_named(value) for value in var[column].unique()):
            return column
    return None


def resolve_name(name: str, kinds: dict[str, Kind]) -> str | None:
    """Find a modality by its own name, or by any usual name of its kind if it is the only one of that kind."""
    if name in kinds:
        return name
    alike = [other for other, kind in kinds.items() if kind == kind_named(name)]
    return alike[0] if len(alike) == 1 else None
