"""Gene positions from GTF, GFF3 and BED files."""

import csv
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from mufacet._io.tables import (
    File,
    Table,
    column,
    find_column,
    is_blank,
    numbers,
    open_text,
    read_table,
    refuse,
    separator,
)

_NAME_KEYS = ["gene_name", "gene", "Name", "gene_id"]
_ATTRIBUTES = {key: re.compile(rf'(?:^|[;"])\s*{key}[ =]+"*([^";]+)', re.IGNORECASE) for key in _NAME_KEYS}
_STRANDS = {"+": False, "1": False, "+1": False, ".": False, "*": False, "-": True, "-1": True}


def read_genes(annotation: Table) -> pd.DataFrame:
    """Read gene, id, chromosome, start, end (0-based, half-open) and reverse, with one row a locus."""
    table = read_table(annotation) if isinstance(annotation, pd.DataFrame) else _read_file(annotation)
    genes = column(table, ["gene_name", "gene", "symbol", "name", "gene_id"])
    ids, strand = find_column(table, ["gene_id"]), find_column(table, ["strand"])
    start, end = column(table, ["start", "chromStart", "txStart"]), column(table, ["end", "chromEnd", "txEnd"])
    first, last = numbers(start), numbers(end)
    refuse(start, ~(first % 1 == 0), "Positions must be whole numbers.")
    refuse(end, ~((last % 1 == 0) & (last >= first)), "An end must be a whole number, not before its start.")
    reverse = np.zeros(len(table), dtype=bool)
    if strand is not None:
        parsed = strand.astype(object).where(strand.notna(), ".").astype(str).str.strip().map(_STRANDS)
        refuse(strand, parsed.isna(), "A strand must be '+', '-' or '.'.")
        reverse = parsed.to_numpy(dtype=bool)
    loci = pd.DataFrame(
        {
            "gene": _texts(genes),
            "id": _texts(genes if ids is None else ids),
            "chromosome": _texts(column(table, ["chromosome", "chrom", "chr", "seqname", "seqnames"])),
            "start": first.astype(np.int64),
            "end": last.astype(np.int64),
            "reverse": reverse,
        }
    )
    return loci[genes.notna().to_numpy()].reset_index(drop=True)


def _texts(values: pd.Series) -> np.ndarray:
    return values.astype(str).str.strip().to_numpy(dtype=object)


def _read_file(file: File) -> pd.DataFrame:
    with open_text(file) as text:
        lines = (
            (number, line)
            for number, line in enumerate(text, start=1)
            if not line.startswith(("#", "track ", "browser ")) and not is_blank(line)
        )
        number, first = next(lines, (0, ""))
        sep = separator(first)
        records = chain([(number, first)], lines)
        fields = _fields(first, sep)
        if len(fields) >= 9 and fields[3].isdigit() and fields[4].isdigit() and not fields[1].isdigit():
            return _read_gtf(records, sep, Path(file).name)
        if len(fields) >= 4 and fields[1].isdigit():
            rows = {number: _fields(line, sep)[:6] for number, line in records}
            table = pd.DataFrame(rows.values(), index=list(rows))
            # Gene lists are often written with the strand straight after the name, where BED has a score.
            last = ["strand", "other"] if 4 in table and table[4].isin(["+", "-"]).any() else ["score", "strand"]
            return table.set_axis(["chromosome", "start", "end", "name", *last][: table.shape[1]], axis=1)
    if not any(field.casefold().endswith("start") for field in fields):
        raise ValueError(
            f"Line {number} of {Path(file).name}, {first.strip()[:80]!r}, is not GTF (9 fields separated by tabs), "
            "BED (chromosome, start, end, gene name and optionally score and strand) or a header that names those."
        )
    return read_table(file)


def _fields(line: str, sep: str) -> list[str]:
    return [field.strip() for field in next(csv.reader([line.strip(" \n")], delimiter=sep, skipinitialspace=True))]


def _read_gtf(records: Iterable[tuple[int, str]], sep: str, name: str) -> pd.DataFrame:
    """Read the gene records or, as UCSC's files have none, the span of each gene's transcripts and exons."""
    genes: dict[int, list[str]] = {}
    parts: dict[int, list[str]] = {}
    for number, line in records:
        if line.startswith(">"):  # GFF3 may end in sequences
            break
        fields = line.split(sep, 8)
        if len(fields) < 9:
            raise ValueError(f"Line {number} of {name} has {len(fields)} fields, where GTF has 9. Is it cut short?")
        feature = fields[2].strip('" ').casefold()
        if feature.endswith("gene"):
            genes[number] = fields
        elif not genes and feature in ("transcript", "exon"):
            parts[number] = fields
    rows = genes or parts
    if not rows:
        raise ValueError(f"{name} has no gene, transcript or exon records. Use a gene annotation.")
    raw = pd.DataFrame(rows.values(), index=list(rows))
    chromosome, start, end, strand = (raw[i].str.strip('" ') for i in (0, 3, 4, 6))
    table = pd.DataFrame(
        {
            "gene_name": [_attribute(text, _NAME_KEYS) for text in raw[8]],
            "gene_id": [_attribute(text, ["gene_id", *_NAME_KEYS]) for text in raw[8]],
            "chromosome": chromosome,
            "strand": strand,
            "start": numbers(start.rename("start")) - 1,
            "end": numbers(end.rename("end")),
        }
    )
    if table["gene_name"].isna().all():
        raise ValueError(f"No record of {name} names its gene with any of the attributes {_NAME_KEYS}.")
    if genes:
        return table
    loci = table.groupby(["gene_name", "gene_id", "chromosome", "strand"], sort=False, as_index=False)
    return loci.agg({"start": "min", "end": "max"})


def _attribute(text: str, keys: list[str]) -> str | None:
    return next((found[1].strip() for key in keys if (found := _ATTRIBUTES[key].search(text))), None)
