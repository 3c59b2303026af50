"""Tables of protein interactions, and the dense modules in them."""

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


def _core(adjacency: np.ndarray, k: int) -> np.ndarray:
    """Return the positions of the largest subgraph in which every node has at least ``k`` neighbours."""
    degree = adjacency.sum(axis=1)
    kept = np.ones(len(adjacency), dtype=bool)
    while (weak := kept & (degree < k)).any():
        kept &= ~weak
        degree -= adjacency[weak].sum(axis=0)
    return np.flatnonzero(kept)


def density(adjacency: np.ndarray) -> float:
    """Return the share of possible edges that exist."""
    return float(adjacency.sum() / max(len(adjacency) * (len(adjacency) - 1), 1))


def _node_weight(neighborhood: np.ndarray) -> float:
    """Return k times the density of the highest k-core."""
    while True:
        k = int(neighborhood.sum(axis=1).min())
        tighter = _core(neighborhood, k + 1)
        if not len(tighter):
            return k * density(neighborhood)
        neighborhood = neighborhood[tighter][:, tighter]


def dense_modules(network: np.ndarray, *, tolerance: float = 0.2, min_size: int = 3) -> list[np.ndarray]:
    """Find disjoint dense modules in a boolean adjacency matrix by MCODE (Bader and Hogue 2003), best first.

    A module grows from the heaviest free node through neighbours within ``tolerance`` of its weight, and then loses
    the members that hang by a single edge.
    """
    neighborhoods = (np.append(np.flatnonzero(row), node) for node, row in enumerate(network))
    weights = np.array([_node_weight(network[near][:, near]) for near in neighborhoods])
    free = np.ones(len(network), dtype=bool)
    modules = []
    for seed in np.argsort(-weights, kind="stable"):
        if not free[seed]:
            continue
        heavy = weights >= (1 - tolerance) * weights[seed]
        members = frontier = np.array([seed])
        while len(frontier):
            free[frontier] = False
            frontier = np.flatnonzero(network[frontier].any(axis=0) & free & heavy)
            members = np.append(members, frontier)
        members = np.sort(members[_core(network[members][:, members], 2)])
        if len(members) >= max(min_size, 1):
            modules.append(members)
    return sorted(modules, key=lambda members: -len(members) * density(network[members][:, members]))
