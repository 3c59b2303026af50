"""Dense modules in a network of protein interactions."""

import numpy as np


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
