"""How much each feature says about a factor or a cluster."""

import numpy as np


def factor_scores(loadings: np.ndarray, profiles: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Give features by factors: each loading times the log of its enrichment over the mean cell's fitted level.

    Both sides are taken as shares of the modality, so a feature that is merely abundant everywhere scores nothing.
    """
    mean_cell = loadings @ (sizes @ profiles)
    expected = np.outer(mean_cell / max(mean_cell.sum(), 1e-30), loadings.sum(0))
    return loadings * np.log(np.maximum(loadings, 1e-30) / np.maximum(expected, 1e-30))


def cluster_scores(loadings: np.ndarray, profiles: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Give features by clusters: the level that the model fits to a cluster, less that of the cells outside it."""
    others = sizes * (1 - np.eye(len(sizes)))
    n_others = others.sum(1, keepdims=True)
    return loadings @ (profiles - others @ profiles / np.maximum(n_others, 1)).T * (n_others.T > 0)


def best_features(scores: np.ndarray, n_top: int | None) -> np.ndarray:
    """Give the positions of the highest positive scores, best first."""
    positive = np.flatnonzero(scores > 0)
    return positive[np.argsort(-scores[positive], kind="stable")[:n_top]]


RULES = {"factor": factor_scores, "cluster": cluster_scores}
