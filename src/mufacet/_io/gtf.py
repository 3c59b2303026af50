"""Genes from GTF and GFF3 files."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from gffutils.constants import dialect
from gffutils.feature import feature_from_line

from mufacet._io.tables import File, fields_of, is_blank, numbers, open_text

_NAME_KEYS = ["gene_name", "gene", "name", "gene_id"]
_GENE, _TRANSCRIPT, _EXON = range(3)
_LEVELS = {"gene": _GENE, "transcript": _TRANSCRIPT, "mrna": _TRANSCRIPT, "exon": _EXON}
# Mammals' longest introns have a little over a million bases. Exons further apart belong to two copies of a gene.
_LONGEST_INTRON = 2_000_000
# The dialects are given, because gffutils' own guess is misled by an "=" inside quotes.
_GFF3 = dialect | {"quoted GFF2 values": True, "semicolon in quotes": True, "repeated keys": True}
_GTF = _GFF3 | {"fmt": "gtf", "keyval separator": " "}


def read_gtf(file: File, sep: str, first_line: int) -> pd.DataFrame:
    """Read gene_name, gene_id, chromosome, strand, start and end (0-based, half-open), with one row a locus."""
    records = _records(file, sep, first_line)
    # Exons then share their transcript's text, which is parsed once.
    texts = records["attributes"].str.replace(r'; ?exon_(id|number) "?[\w.]+"?', "", regex=True)
    codes, distinct = pd.factorize(texts)
    names = pd.DataFrame(map(_names, distinct), columns=["gene_name", "gene_id", "transcript_id"]).iloc[codes]
    table = names.set_axis(records.index).assign(
        chromosome=records["chromosome"].str.strip('" '),
        strand=records["strand"].str.strip('" '),
        start=numbers(records["start"].str.strip('" ')) - 1,
        end=numbers(records["end"].str.strip('" ')),
    )
    is_named, is_gene = table["gene_name"].notna(), records["level"] == _GENE
    if not is_named.any():
        raise ValueError(f"No record of {Path(file).name} names its gene with any of the attributes {_NAME_KEYS}.")
    gene = ["gene_name", "gene_id", "chromosome", "strand"]
    transcripts = _merged(table[is_named & ~is_gene], [*gene, "transcript_id"], _LONGEST_INTRON)
    return pd.concat([table[is_named & is_gene], _merged(transcripts, gene, 0)]).sort_index()


def _records(file: File, sep: str, first_line: int) -> pd.DataFrame:
    """Keep each chromosome's genes, or else its transcripts, or else its exons, as of UCSC's files and transgenes."""
    rows: dict[int, tuple] = {}
    best: dict[str, int] = {}
    with open_text(file) as text:
        for number, line in enumerate(text, start=1):
            if number < first_line or line.startswith(("#", '"#')) or is_blank(line):
                continue
            if line.startswith(">"):  # GFF3 may end in sequences
                break
            fields = line.split(sep, 8)
            if len(fields) < 9:
                raise ValueError(
                    f"Line {number} of {Path(file).name} has {len(fields)} fields, where GTF has 9. Is it cut short?"
                )
            feature = fields[2].strip('" ').casefold()
            level = _LEVELS.get("gene" if feature.endswith("gene") else feature)
            if level is not None and level <= best.get(fields[0], _EXON):
                best[fields[0]] = level
                # A spreadsheet quotes the attributes as a whole.
                attributes = fields_of(fields[8], sep)[0] if fields[8].lstrip().startswith('"') else fields[8]
                rows[number] = fields[0], level, fields[3], fields[4], fields[6], attributes
    if not rows:
        raise ValueError(f"{Path(file).name} has no gene, transcript or exon records. Use a gene annotation.")
    records = pd.DataFrame(rows.values(), list(rows), ["chromosome", "level", "start", "end", "strand", "attributes"])
    return records[records["level"] == records["chromosome"].map(best)]


def _names(attributes: str) -> tuple[str | None, str | None, str]:
    """Give a record's gene name, gene identifier and transcript."""
    text = " ".join(attributes.split()).replace("; ", ";").replace(" ;", ";")
    parsed = feature_from_line("\t".join([*"........", text]), _GFF3 if re.match(r"[\w-]+=", text) else _GTF).attributes
    values = {key.casefold(): found[0].strip() for key, found in parsed.items() if found and found[0].strip()}
    name = next((values[key] for key in _NAME_KEYS if key in values), None)
    return name, values.get("gene_id", name), values.get("transcript_id", "")


def _merged(parts: pd.DataFrame, keys: list[str], gap: int) -> pd.DataFrame:
    """Join the intervals that agree in ``keys`` and lie within ``gap`` bases of one another."""
    parts = parts.assign(line=parts.index, owner=parts.groupby(keys).ngroup()).sort_values(["owner", "start"])
    reached = parts.groupby("owner")["end"].cummax().groupby(parts["owner"]).shift()
    locus = np.cumsum(~(parts["start"] <= reached + gap))
    spans = parts.groupby(locus).agg(dict.fromkeys(keys, "first") | {"start": "min", "end": "max", "line": "min"})
    return spans.set_index("line")
