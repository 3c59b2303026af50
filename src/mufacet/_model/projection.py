"""What a trained model says of some cells."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mufacet._data.dataset import Dataset
from mufacet._results.storable import as_clustering

if TYPE_CHECKING:
    from mufacet._model.transfer import Query


@dataclass(frozen=True)
class Projection:
    """The embedding and clusters of a data set's cells, in its order. The arrays must not be modified.

    ``clusters`` holds codes below ``n_clusters``. ``membership`` is cells by clusters, for a model that has it.
    ``leaves`` holds each cell's leaf in the tree of clusters, for a model that has one. ``weights`` is cells by
    modalities, for a model that weights them by cell. ``findings`` lists what is in doubt about the batches.
    """

    dataset: Dataset
    embedding: np.ndarray
    clusters: np.ndarray
    confidence: np.ndarray
    n_clusters: int
    membership: np.ndarray | None = None
    leaves: np.ndarray | None = None
    weights: np.ndarray | None = None
    findings: pd.DataFrame | None = None
    query: "Query | None" = field(default=None, kw_only=True, repr=False)

    def clustering(self) -> tuple[pd.Categorical, np.ndarray]:
        """Give the cluster of each of the user's cells, missing for one that was left out, and the confidence in it."""
        clusters = as_clustering(self.dataset.to_user_order(self.clusters, fill=-1), self.n_clusters)
        return clusters, self.dataset.to_user_order(self.confidence).astype(np.float32)

    def memberships(self) -> np.ndarray:
        """Give the membership of each of the user's cells. One that was left out belongs to all clusters alike."""
        return self.dataset.to_user_order(np.asarray(self.membership), fill=1 / self.n_clusters)
