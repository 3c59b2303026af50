"""Gene sets from GMT files and tables."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from mufacet._io.tables import (
    File,
    Table,
    column,
    fields_of,
    find_header,
    first_lines,
    is_blank,
    names_of,
    open_text,
    read_table,
    separator,
    simplified,
)

GeneSets: TypeAlias = Table | Mapping[str, Iterable[str]]

_TERMS = ["term", "geneset", "gs_name", "pathway", "source"]
_GENES = ["gene", "genesymbol", "symbol", "target"]
# Enrichr's libraries write "CD4,1.0".
_WEIGHT = re.compile(r",[-+]?[\d.]+(e[-+]?\d+)?$", re.IGNORECASE)


def read_gene_sets(source: GeneSets) -> dict[str, list[str]]:
    """Read a GMT file, a mapping, or a table with one row for each term and gene."""
    if isinstance(source, Mapping):
        return {str(term): [genes] if isinstance(genes, str) else list(genes) for term, genes in source.items()}
    if not isinstance(source, pd.DataFrame) and not _has_header(source):
        return _read_gmt(source)
    table = read_table(source, text=[*_TERMS, *_GENES], only=True)
    terms, genes = (names_of(column(table, names)) for names in (_TERMS, _GENES))
    return {term: members.dropna().tolist() for term, members in genes.groupby(terms.to_numpy(), sort=False)}


def _has_header(file: File) -> bool:
    lines = first_lines(file)
    names = {simplified(name) for name in fields_of(lines.get(find_header(lines, [*_TERMS, *_GENES]), ""))}
    return all(names.intersection(map(simplified, usual)) for usual in (_TERMS, _GENES))


def _read_gmt(file: File) -> dict[str, list[str]]:
    with open_text(file) as text:
        lines = [line for line in text if not is_blank(line) and not line.startswith("#")]
    sep = separator(max(lines, key=len, default=""))
    sets: dict[str, list[str]] = {}
    # Line by line, so that a stray quote in a description cannot swallow the sets after it.
    for fields in (fields_of(line, sep) for line in lines):
        sets.setdefault(fields[0], []).extend(_WEIGHT.sub("", x) if "," in x else x for x in fields[2:] if x)
    if sep == " " or not any(sets.values()):
        raise ValueError(
            f"{Path(file).name} is not a GMT file, whose lines hold a name, a description and genes, separated by "
            "tabs. A table with one row for each term and gene needs the column names 'term' and 'gene'."
        )
    return sets
