"""Gene positions from GTF, GFF3, BED and UCSC's files, and from tables."""

import re
from pathlib import Path
from statistics import mode

import numpy as np
import pandas as pd

from mufacet._io.gtf import read_gtf
from mufacet._io.tables import (
    File,
    Table,
    column,
    fields_of,
    find_column,
    find_header,
    first_lines,
    is_blank,
    names_of,
    numbers,
    open_text,
    read_table,
    refuse,
    separator,
    simplified,
)

# In UCSC's tables "name" is the transcript.
_NAMES = ["gene_name", "gene_symbol", "gene", "symbol", "name2", "name", "gene_id"]
_IDS = ["gene_id"]
_CHROMOSOMES = ["chromosome", "chrom", "chr", "seqname", "seqnames"]
_STARTS, _ENDS = ["start", "chromStart", "txStart"], ["end", "chromEnd", "txEnd"]
# Cell Ranger, Signac, ChIPseeker and HOMER list peaks, each with its nearest gene.
_OF_PEAKS = ["peak_type", "distance", "distance_to_tss", "peak", "peak_id", "query_region"]
_STRANDS = {"+": False, "1": False, "+1": False, ".": False, "*": False, "-": True, "-1": True}
_COMMENTS = "#", "track ", "browser "
# R writes 100000 as 1e+05.
_NUMBER = re.compile(r"\d+(\.\d+)?([eE]\+?\d+)?")
# Formats with no header, by their fields (n a number, s a strand, t other text), with the names of their columns.
_GTF = ".[ts].nn.s.."
_TRANSCRIPT = "name chrom strand txStart txEnd"
_LAYOUTS = {
    "n..snnnnn...[tn]tt": f"bin {_TRANSCRIPT} . . . . . . name2",  # refGene, ncbiRefSeq
    "..snnnnn...[tn]tt": f"{_TRANSCRIPT} . . . . . . name2",  # extended genePred
    "n..snnnnn": f"bin {_TRANSCRIPT}",
    "t..snnnnn": f"gene_name {_TRANSCRIPT}",  # refFlat
    "..snnnnn": _TRANSCRIPT,  # genePred, knownGene
    ".nn.s(?!s)": "chrom start end name strand",
    ".nn.": "chrom start end name score strand",  # BED
}


def read_genes(annotation: Table) -> pd.DataFrame:
    """Read gene, id, chromosome, start, end (0-based, half-open) and reverse, with one row a locus."""
    table = read_table(annotation) if isinstance(annotation, pd.DataFrame) else _read_file(annotation)
    if (telling := find_column(table, _OF_PEAKS)) is not None:
        raise ValueError(
            f"The column {telling.name!r} shows that this table lists peaks with the genes near them, and not where "
            "the genes lie. Pass the gene annotation, such as genes/genes.gtf.gz of the Cell Ranger reference."
        )
    genes, chromosomes = names_of(column(table, _NAMES)), names_of(column(table, _CHROMOSOMES))
    ids, strand = find_column(table, _IDS), find_column(table, ["strand"])
    start, end = column(table, _STARTS), column(table, _ENDS)
    first, last = numbers(start), numbers(end)
    refuse(start, ~(first % 1 == 0), "Positions must be whole numbers.")
    refuse(end, ~((last % 1 == 0) & (last >= first)), "An end must be a whole number, not before its start.")
    reverse = np.zeros(len(table), dtype=bool)
    if strand is not None:
        parsed = names_of(strand).fillna(".").map(_STRANDS)
        refuse(strand, parsed.isna(), "A strand must be '+', '-' or '.'.")
        reverse = parsed.to_numpy(dtype=bool)
    # R's "NA" and BED's "." on several chromosomes stand for no name. In one place, "NA" is a gene.
    for blank in ("NA", "."):
        genes = genes.mask((genes == blank) & (chromosomes[genes == blank].nunique() > 1))
    ids = genes if ids is None else names_of(ids)
    loci = pd.DataFrame(
        {
            "gene": np.where(genes.isna(), ids, genes),
            "id": np.where(ids.isna(), genes, ids),
            "chromosome": chromosomes.to_numpy(),
            "start": first.astype(np.int64),
            "end": last.astype(np.int64),
            "reverse": reverse,
        }
    )
    if loci.dropna().empty:
        raise ValueError("The annotation has no row with both a chromosome and a gene. Use a gene annotation.")
    return loci.dropna().reset_index(drop=True)


def _read_file(file: File) -> pd.DataFrame:
    lines = first_lines(file)
    rows = {number: fields_of(line) for number, line in lines.items() if not line.startswith(_COMMENTS)}
    layouts = {number: layout for number, fields in rows.items() if (layout := _layout_of(fields))}
    layout = mode(layouts.values()) if layouts else None
    if layout != _GTF:
        text, values = [*_NAMES, *_IDS, *_CHROMOSOMES], [*_STARTS, *_ENDS, "strand", *_OF_PEAKS]
        names = fields_of(lines.get(find_header(lines, [*text, *values]), ""))
        if {*map(simplified, names)} & {*map(simplified, [*_STARTS, *_OF_PEAKS])}:
            return read_table(file, text=text, values=values, only=True)
    if layout is None:
        shown = next((lines[number].strip()[:80] for number in rows), "")
        raise ValueError(
            f"{Path(file).name}, which begins {shown!r}, is not GTF (9 fields separated by tabs), BED (chromosome, "
            "start, end, gene name and optionally score and strand), one of UCSC's gene tables, or a table whose "
            "header names a chromosome, start, end and gene."
        )
    typical = next(number for number in layouts if layouts[number] == layout)
    sep = separator(lines[typical])
    # A title may come first, but a line with several fields is a record, even if a faulty one.
    first = next(n for n in rows if n == typical or sum(map(bool, fields_of(lines[n], sep))) > 3)
    if layout == _GTF:
        return read_gtf(file, sep, first)
    return _read_headless(file, first, sep, _LAYOUTS[layout].split()[: len(rows[typical])])


def _layout_of(fields: list[str]) -> str | None:
    shape = "".join("n" if _NUMBER.fullmatch(x) else "s" if x in ("+", "-", ".", "?") else "t" for x in fields)
    return next((layout for layout in (_GTF, *_LAYOUTS) if re.match(layout, shape)), None)


def _read_headless(file: File, first_line: int, sep: str, columns: list[str]) -> pd.DataFrame:
    with open_text(file) as text:
        rows = {
            number: fields_of(line, sep)[: len(columns)]
            for number, line in enumerate(text, start=1)
            if number >= first_line and not line.startswith(_COMMENTS) and not is_blank(line)
        }
    return pd.DataFrame(rows.values(), list(rows), columns)
