"""Gene sets from GMT files and tables."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from mufacet._io.tables import File, Table, column, is_blank, open_text, read_table, separator

GeneSets: TypeAlias = Table | Mapping[str, Iterable[str]]


def read_gene_sets(source: GeneSets) -> dict[str, list[str]]:
    """Read a GMT file, a mapping, or a DataFrame with one row for each term and gene."""
    if isinstance(source, pd.DataFrame):
        table = read_table(source)
        terms = column(table, ["term", "geneset", "gs_name", "pathway", "source"])
        genes = column(table, ["gene", "genesymbol", "symbol", "target"])
        source = dict(iter(genes.groupby(terms.to_numpy(), sort=False)))
    if not isinstance(source, Mapping):
        return _read_gmt(source)
    return {str(term): [genes] if isinstance(genes, str) else list(genes) for term, genes in source.items()}


def _read_gmt(file: File) -> dict[str, list[str]]:
    with open_text(file) as text:
        lines = [line for line in text if not is_blank(line) and not line.startswith("#")]
    sep = separator(max(lines, key=len, default=""))
    sets: dict[str, list[str]] = {}
    # Line by line, so that a stray quote in a description cannot swallow the sets after it.
    for fields in (next(csv.reader([line], delimiter=sep)) for line in lines):
        sets.setdefault(fields[0].strip(), []).extend(gene for gene in fields[2:] if gene.strip())
    if sep == " " or not any(sets.values()):
        raise ValueError(
            f"{Path(file).name} is not a GMT file, whose lines hold a name, a description and genes, separated by "
            "tabs. Pass a table with one row for each term and gene as a DataFrame."
        )
    return sets
