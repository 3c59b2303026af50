"""Dense modules in a network of protein interactions."""

import numpy as np
import pandas as pd

from mufacet._data.names import find_features
from mufacet._io.tables import examples
from mufacet._runtime.log import listing, logger


def adjacency_of(edges: pd.DataFrame, genes: pd.DataFrame, organism: object) -> tuple[np.ndarray, str]:
    """Give the interactions among some genes as a symmetric boolean matrix with an empty diagonal, and the organism."""
    first, second = (find_features(edges[end], genes) for end in "ab")
    if (first < 0).all() and (second < 0).all():
        raise ValueError(
            f"None of the table's interactors {examples(edges['a'])} is among the genes {examples(genes.index)}. "
            "For STRING's protein identifiers, pass its protein.info file as `aliases=`."
        )
    organism = _likeliest_organism(edges[(first >= 0) | (second >= 0)], genes) if organism is None else str(organism)
    own = (edges["organism"] == organism).to_numpy()
    if not own.any():
        raise ValueError(f"The table has no organism {organism!r}, only {listing(edges['organism'].unique())}.")
    rows = own & (first >= 0) & (second >= 0) & (first != second)
    network = np.zeros((len(genes), len(genes)), dtype=bool)
    network[first[rows], second[rows]] = True
    return network | network.T, organism


def _likeliest_organism(edges: pd.DataFrame, genes: pd.DataFrame) -> str:
    """Choose the organism that spells most of the genes as the data does: mice have Cd4, and people CD4."""
    names = edges.melt("organism", ["a", "b"]).drop_duplicates(["organism", "value"])
    is_exact = names["value"].isin([*genes.index, *genes.to_numpy().ravel()])
    merits = is_exact.groupby(names["organism"]).agg(["sum", "size"]).sort_values(["sum", "size"], ascending=False)
    if len(merits) > 1:
        logger.warning("The table covers several organisms. Using %s; `organism=` names another.", merits.index[0])
    return merits.index[0]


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
