"""What a model keeps of its reference's counts: the mean profiles of a few dozen states."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.sparse import csr_matrix
from torch.nn.functional import normalize

from mufacet._data.chunk import Chunk, Counts
from mufacet._embedding.features import MIN_CAP_TO_EVEN_SHARE, max_share, usable_counts
from mufacet._linalg.kmeans import kmeans, nearest_center
from mufacet._linalg.sparse import stack
from mufacet._runtime.devices import HOST

MIN_STATES = 64
CELLS_PER_STATE = 20
# No profile is made of fewer cells, so none gives a cell's counts away.
MIN_CELLS = 5
MAX_FEATURES = 4_000
# A profile is drawn towards those of the states near it by this many counts a feature.
PRIOR_COUNTS = 0.5
NEARNESS = 8.0


@dataclass(frozen=True)
class Profiles:
    """One modality of the states, at the positions ``features``.

    ``shares`` is states by features, with rows that sum to one. ``dispersion`` is each feature's variance within
    states as a multiple of its mean, and ``totals`` its sum over the reference.
    """

    features: np.ndarray
    shares: np.ndarray
    dispersion: np.ndarray
    totals: np.ndarray

    @classmethod
    def fit(cls, counts: Counts, features: np.ndarray, states: np.ndarray, nearness: np.ndarray) -> Self:
        """Average the cells of each state. ``nearness`` is states by states."""
        if len(features) > MAX_FEATURES:
            totals = counts.on(HOST).column_sums()[features]
            features = np.sort(features[np.argsort(-totals, kind="stable")[:MAX_FEATURES]])
        matrix, panels, kept = capped(counts, features), counts.panels[:, features], counts.measured
        sums = pooled(matrix, states, len(nearness))
        abundance = sums.sum(0) / np.maximum(np.bincount(counts.panel[kept], minlength=len(panels)) @ panels, 1)
        # A cell's depth is what it would have had on all features.
        depth = np.asarray(matrix.sum(axis=1)).ravel() * abundance.sum() / (panels @ abundance + 1e-30)[counts.panel]
        by_panel = csr_matrix((depth[kept], (states[kept], counts.panel[kept])), (len(nearness), len(panels)))
        exposure = by_panel @ panels.astype(np.float32)
        overall = (abundance + 1e-9) / (abundance + 1e-9).sum()
        prior = 0.98 * (nearness @ sums + overall) / (nearness @ exposure + 1) + 0.02 * overall
        weight = PRIOR_COUNTS * len(features)
        shares = (sums + weight * prior) / (exposure + weight)

        rows = np.repeat(np.arange(len(depth)), np.diff(matrix.indptr))
        crossed = matrix.data * (matrix.data - 2 * depth[rows] * shares[states[rows], matrix.indices])
        squared = csr_matrix((depth[kept] ** 2, (states[kept], counts.panel[kept])), by_panel.shape) @ panels.astype(
            float
        )
        residual = np.bincount(matrix.indices, crossed, len(features)) + (squared * shares**2).sum(0)
        dispersion = np.maximum(residual / np.maximum((exposure * shares).sum(0), 1e-30), 1)
        shares /= shares.sum(1, keepdims=True)
        return cls(features, *(part.astype(np.float32) for part in (shares, dispersion, sums.sum(0))))


class Atlas(NamedTuple):
    """The states of a reference: their ``weights``, which favour small ones, and each modality's profiles."""

    weights: np.ndarray
    profiles: list[Profiles]

    @classmethod
    def fit(cls, cells: Chunk, embedding: np.ndarray, features: dict[str, np.ndarray], n_clusters: int) -> Self:
        """Cut the cells' embedding into states, several for each cluster, and average the given features in them."""
        directions = normalize(torch.from_numpy(embedding - embedding.mean(0)))
        n_states = min(max(MIN_STATES, 2 * n_clusters), len(cells) // CELLS_PER_STATE + n_clusters, len(cells))
        centers, labels = kmeans(directions, n_states, seed=0, n_iter=8)
        sizes = torch.bincount(labels, minlength=n_states)
        centers = centers[sizes >= MIN_CELLS] if sizes.max() >= MIN_CELLS else centers[:1]
        states = nearest_center(directions, centers).numpy()
        nearness = (NEARNESS * normalize(centers) @ normalize(centers).T).softmax(1).numpy()
        weights = np.sqrt(np.bincount(states, minlength=len(centers)), dtype=np.float32)
        profiles = [Profiles.fit(cells.counts[name], kept, states, nearness) for name, kept in features.items()]
        return cls(weights / weights.sum(), profiles)

    def to_saved(self, prefix: str) -> dict[str, np.ndarray]:
        """Give the arrays under names that start with ``prefix``."""
        parts = {
            f"{prefix}.{i}.{name}": array for i, own in enumerate(self.profiles) for name, array in vars(own).items()
        }
        return {f"{prefix}.weights": self.weights} | parts

    @classmethod
    def from_saved(cls, arrays: dict[str, np.ndarray], prefix: str) -> Self | None:
        """Rebuild the atlas that was saved under ``prefix``, if there is one."""
        if f"{prefix}.weights" not in arrays:
            return None
        n_modalities = sum(name.startswith(f"{prefix}.") and name.endswith(".shares") for name in arrays)
        names = [field.name for field in fields(Profiles)]
        profiles = [Profiles(*(arrays[f"{prefix}.{i}.{name}"] for name in names)) for i in range(n_modalities)]
        return cls(arrays[f"{prefix}.weights"], profiles)


def capped(counts: Counts, features: np.ndarray) -> csr_matrix:
    """Give some features' counts with dominant genes capped, so that haemoglobin does not make every cell look new."""
    share = min(1.0, max(max_share(counts), MIN_CAP_TO_EVEN_SHARE / max(counts.panels.sum(1).max(initial=0), 1)))
    whole = replace(counts, excluded=np.empty(0, int))
    blocks = whole.map_blocks(lambda block: usable_counts(block, share).take_columns(features), HOST)
    return stack(blocks, counts.matrix.nnz).csr


def pooled(matrix: csr_matrix, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """Add up the rows of each group, into a dense array."""
    order = np.argsort(groups, kind="stable")
    ordered = matrix[order]
    starts = ordered.indptr[np.searchsorted(groups[order], np.arange(n_groups + 1))]
    # Rows laid end to end repeat columns, which toarray adds up.
    return csr_matrix((ordered.data, ordered.indices, starts), shape=(n_groups, matrix.shape[1])).toarray()
