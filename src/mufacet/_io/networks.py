"""Tables of protein interactions."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import pandas as pd

from mufacet._io.tables import (
    Table,
    column,
    examples,
    find_column,
    header,
    match_names,
    numbers,
    read_table,
    refuse,
    simplified,
    words,
)

_PARTNERS = [
    ("preferredName_A", "preferredName_B"),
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
_SCORES = ["score", "weight"]
_STRING_SCORE = "combined_score"
_STRING_MEDIUM_CONFIDENCE = 0.4
_BIOGRID_TYPE = "Experimental System Type"


def read_network(
    table: Table,
    genes: pd.Index,
    *,
    columns: Sequence[str] | None = None,
    aliases: Table | None = None,
    min_score: float | None = None,
) -> np.ndarray:
    """Read the interactions among some genes as a symmetric boolean matrix with an empty diagonal."""
    useful = {simplified(name) for name in chain(columns or (), *_PARTNERS, _SCORES, [_STRING_SCORE, _BIOGRID_TYPE])}
    edges = read_table(table, lambda name: simplified(name) in useful)
    if columns is None:
        columns = next((pair for pair in _PARTNERS if all(find_column(edges, [x]) is not None for x in pair)), None)
    if columns is None or len(columns) != 2:
        raise ValueError(
            f"The interacting genes were not found in the table's header {header(edges)}, which must "
            "be its first line. Name their two columns with `columns=`."
        )
    partners = [column(edges, [name]) for name in columns]
    first, second = (_positions(names, genes, aliases) for names in partners)
    if (first < 0).all() and (second < 0).all():
        raise ValueError(
            f"None of the table's interactors {examples(partners[0])} is among the genes {examples(genes)}. "
            "For STRING's protein identifiers, pass its protein.info file as `aliases=`."
        )
    rows = np.flatnonzero((first >= 0) & (second >= 0) & (first != second))
    rows = rows[_trusted(edges, min_score)[rows]]
    network = np.zeros((len(genes), len(genes)), dtype=bool)
    network[first[rows], second[rows]] = True
    return network | network.T


def _positions(names: pd.Series, genes: pd.Index, aliases: Table | None) -> np.ndarray:
    if aliases is None:
        return match_names(names, genes)
    table = read_table(aliases)
    gene_of = match_names(column(table, ["preferred_name", "gene", "symbol"]), genes)
    return np.append(gene_of, -1)[match_names(names, column(table, ["string_protein_id", "protein_external_id", "id"]))]


def _trusted(edges: pd.DataFrame, min_score: float | None) -> np.ndarray:
    kind = find_column(edges, [_BIOGRID_TYPE])
    trusted = np.ones(len(edges), dtype=bool) if kind is None else (words(kind) != "genetic").to_numpy()
    string = find_column(edges, [_STRING_SCORE])
    if string is not None:
        score = numbers(string)
        limit = _STRING_MEDIUM_CONFIDENCE if min_score is None else min_score
        # STRING's downloads give thousandths, and its web site fractions.
        scale = 1000 if (score > 1).any() and not (score % 1 > 0).any() else 1
        refuse(string, score > scale, "Scores must all be fractions, or all whole numbers up to 1000.")
        return trusted & (score / scale >= limit / (1000 if limit > 1 else 1))
    if min_score is None:
        return trusted
    return trusted & (numbers(column(edges, _SCORES, "Or leave out `min_score`.")) >= min_score)
