"""Agreement between clusterings of the same cells."""

from itertools import combinations

import numpy as np


def overlaps(first: np.ndarray, second: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Give the Jaccard index of each cluster of one labelling with each cluster of another."""
    shape = (first.max() + 1, second.max() + 1)
    both = np.bincount(first * shape[1] + second, weights, shape[0] * shape[1]).reshape(shape)
    return both / np.maximum(both.sum(1, keepdims=True) + both.sum(0) - both, 1e-12)


def cluster_stability(runs: list[np.ndarray], weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Give each pair of runs' Jaccard index of a cluster with its best match, as means over cells and over clusters."""
    by_cell, by_cluster = [], []
    for first, second in combinations(runs, 2):
        table = overlaps(first, second, weights)
        forth, back = table.max(1), table.max(0)
        by_cell.append(np.average(forth[first] + back[second], weights=weights) / 2)
        by_cluster.append((forth.mean() + back.mean()) / 2)
    return np.array(by_cell), np.array(by_cluster)


def consensus_votes(runs: list[np.ndarray]) -> np.ndarray:
    """Give each cell's share of the runs' votes for each cluster of the most typical run."""
    agreement = [sum(overlaps(run, other)[run, other].mean() for other in runs) for run in runs]
    labels = runs[int(np.argmax(agreement))]
    votes = np.sum([overlaps(run, labels)[run] for run in runs], axis=0)
    return votes / votes.sum(1, keepdims=True)
