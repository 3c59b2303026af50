"""Tables of protein interactions."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pandas as pd

from mufacet._io.tables import Table, column, find_column, header, names_of, numbers, read_table, refuse, words

_STRING_API = ("preferredName_A", "preferredName_B")
_PARTNERS = [
    _STRING_API,
    ("Official Symbol Interactor A", "Official Symbol Interactor B"),
    ("official_symbol_a", "official_symbol_b"),
    ("source_genesymbol", "target_genesymbol"),
    ("node1", "node2"),
    ("protein1", "protein2"),
    ("gene1", "gene2"),
    ("gene_a", "gene_b"),
    ("source", "target"),
    ("from", "to"),
]
_ORGANISMS = [
    ("Organism ID Interactor A", "Organism ID Interactor B"),
    ("Organism Interactor A", "Organism Interactor B"),
    ("Organism Name Interactor A", "Organism Name Interactor B"),
    ("organism_a_id", "organism_b_id"),
    ("organism_a", "organism_b"),
    ("ncbi_tax_id_source", "ncbi_tax_id_target"),
]
_SCORES = ["score", "weight"]
_STRING_SCORE = "combined_score"
_STRING_MEDIUM_CONFIDENCE = 0.4
_BIOGRID_TYPE = "Experimental System Type"
_ALIASES = ["string_protein_id", "protein_external_id", "id"], ["preferred_name", "gene", "symbol"]


def read_edges(
    table: Table, *, columns: Sequence[str] | None = None, aliases: Table | None = None, min_score: float | None = None
) -> pd.DataFrame:
    """Read the names ``a`` and ``b`` of trusted interactions within one ``organism``, which is "" if not given."""
    names = list(chain(columns or (), *_PARTNERS, *_ORGANISMS))
    edges = read_table(table, text=names, values=[*_SCORES, _STRING_SCORE, _BIOGRID_TYPE], only=True)
    partners = _pair(edges, _PARTNERS) if columns is None else [names_of(column(edges, [name])) for name in columns]
    if len(partners) != 2:
        raise ValueError(
            f"The interacting genes were not found in the table's header {header(edges)}. "
            "Name their two columns with `columns=`."
        )
    if aliases is not None:
        info = read_table(aliases, text=chain(*_ALIASES), only=True)
        gene_of = dict(zip(*(names_of(column(info, usual)) for usual in _ALIASES)))
        partners = [names.map(gene_of).fillna(names) for names in partners]
    # A column of numbers with a gap is read as 9606.0.
    organisms = [names.fillna("").str.removesuffix(".0").to_numpy() for names in _pair(edges, _ORGANISMS)]
    own, other = organisms or ("", "")
    found = pd.DataFrame({"a": partners[0].to_numpy(), "b": partners[1].to_numpy(), "organism": own})
    # A virus's protein may share its name with a gene of the host, as HIV's tat does.
    found = found[_trusted(edges, min_score) & (own == other)]
    if found.empty:
        raise ValueError(f"None of the table's {len(edges):,} rows is a physical interaction within one organism.")
    return found


def _pair(edges: pd.DataFrame, usual: list[tuple[str, str]]) -> list[pd.Series]:
    """Give the first pair of columns that the table has, or none."""
    for names in usual:
        if len(found := [values for name in names if (values := find_column(edges, [name])) is not None]) == 2:
            return [names_of(values) for values in found]
    return []


def _trusted(edges: pd.DataFrame, min_score: float | None) -> np.ndarray:
    kind = find_column(edges, [_BIOGRID_TYPE])
    trusted = np.ones(len(edges), dtype=bool) if kind is None else (words(kind) != "genetic").to_numpy()
    is_api = find_column(edges, _STRING_API) is not None
    string = find_column(edges, [_STRING_SCORE, "score"] if is_api else [_STRING_SCORE])
    if string is not None:
        score = numbers(string)
        limit = _STRING_MEDIUM_CONFIDENCE if min_score is None else min_score
        # STRING's downloads give thousandths, and its web site and API fractions.
        scale = 1000 if (score > 1).any() and not (score % 1 > 0).any() else 1
        refuse(string, score > scale, "Scores must all be fractions, or all whole numbers up to 1000.")
        score, limit = score / scale, limit / (1000 if limit > 1 else 1)
    elif min_score is not None:
        score, limit = numbers(column(edges, _SCORES, "Or leave out `min_score`.")), min_score
    else:
        return trusted
    if len(score) and not (score >= limit).any():
        highest = np.nanmax(score, initial=0)
        raise ValueError(f"No interaction has a score of {limit:g}; the highest is {highest:g}. Lower `min_score`.")
    return trusted & (score >= limit)
