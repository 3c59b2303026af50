"""Gene positions from GTF, GFF3, BED and UCSC's files, and from tables."""

import re
from pathlib import Path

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
    return loci.dropna().reset_index(drop=True)


def _read_file(file: File) -> pd.DataFrame:
    lines = first_lines(file)
    shapes = {number: _shape(line) for number, line in lines.items() if not line.startswith("#")}
    for number, shape in shapes.items():
        if re.match(_GTF, shape):
            return read_gtf(file, separator(lines[number]), number)
    text, values = [*_NAMES, *_IDS, *_CHROMOSOMES], [*_STARTS, *_ENDS, "strand", *_OF_PEAKS]
    names = fields_of(lines.get(find_header(lines, [*text, *values]), ""))
    if {*map(simplified, names)} & {*map(simplified, [*_STARTS, *_OF_PEAKS])}:
        return read_table(file, text=text, values=values, only=True)
    for number, shape in shapes.items():
        for pattern, columns in _LAYOUTS.items():
            if re.match(pattern, shape):
                return _read_headless(file, number, separator(lines[number]), columns.split()[: len(shape)])
    number = next(iter(shapes), 0)
    raise ValueError(
        f"Line {number} of {Path(file).name}, {lines.get(number, '').strip()[:80]!r}, is not GTF (9 fields separated "
        "by tabs), BED (chromosome, start, end, gene name and optionally score and strand), one of UCSC's gene "
        "tables, or a header that names a chromosome, start, end and gene."
    )


def _shape(line: str) -> str:
    return "".join("n" if x.isdigit() else "s" if x in ("+", "-", ".", "?") else "t" for x in fields_of(line))


def _read_headless(file: File, first_line: int, sep: str, columns: list[str]) -> pd.DataFrame:
    with open_text(file) as text:
        rows = {
            number: fields_of(line, sep)[: len(columns)]
            for number, line in enumerate(text, start=1)
            if number >= first_line and not line.startswith(("#", "track ", "browser ")) and not is_blank(line)
        }
    return pd.DataFrame(rows.values(), list(rows), columns)
