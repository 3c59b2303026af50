"""The learned state of an SCMNMF model, and what it says of any cells."""

from typing import Any

import numpy as np
from torch import Tensor

from mufacet._cluster.clustering import Clustering
from mufacet._data.chunk import Kind
from mufacet._fitted import Fitted
from mufacet._imputation.imputer import Imputer
from mufacet._linalg.neighbors import NeighborIndex
from mufacet._scmnmf.objective import Factors, Penalties
from mufacet._scmnmf.preparation import Preparation
from mufacet._scmnmf.projection import Prior, project
from mufacet._scmnmf.target import Completed, Target

# W and B, cells by factors and by clusters, and each cell's leaf.
Solution = tuple[Tensor, Tensor, np.ndarray | None]


class Factorization(Fitted):
    """H, F and the weights of the objective, with the reference cells to which new cells are joined."""

    loadings: Tensor
    profiles: Tensor
    loading_penalty: Tensor
    weights: Tensor
    reference: Tensor
    reference_membership: Tensor
    variance_explained: Tensor
    stability: Tensor
    cluster_sizes: Tensor

    def __init__(self, kinds: dict[str, Kind], is_counts: dict[str, bool], n_neighbors: int) -> None:
        super().__init__(
            "loadings",
            "profiles",
            "loading_penalty",
            "weights",
            "reference",
            "reference_membership",
            "variance_explained",
            "stability",
            "cluster_sizes",
        )
        self.config: dict[str, Any] = {"kinds": kinds, "is_counts": is_counts, "n_neighbors": n_neighbors}
        self.names, self.n_neighbors = list(kinds), n_neighbors
        self.preparation = Preparation(kinds)
        self.clusters = Clustering()
        self.imputer = Imputer(kinds, is_counts)

    @property
    def penalties(self) -> Penalties:
        """The weights of the objective."""
        return Penalties(self.loading_penalty, *self.weights.tolist())

    def prior(self, points: Tensor, search: NeighborIndex) -> Prior:
        """Look up the memberships of the reference cells round some positions in the joint space."""
        return Prior.from_reference(points, search, self.reference_membership, self.n_neighbors)

    def project(self, target: Target | Completed, prior: Prior) -> Factors:
        """Find the scores and memberships of a target's cells."""
        return project(target, self.loadings, self.profiles, prior, self.penalties)

    def leaves(self, scores: Tensor, membership: Tensor) -> np.ndarray | None:
        """Give each cell's leaf within the cluster of its largest membership, if there is a tree."""
        return self.clusters.leaves_within(scores, membership.argmax(1).numpy()) if self.clusters.has_tree else None

    def numbered(self, scores: Tensor, membership: Tensor) -> Solution:
        """Order the clusters by their sizes among these cells, whose W and B are on the host."""
        before, leaves = self.clusters.cluster_of, self.clusters.leaves_within(scores, membership.argmax(1).numpy())
        self.clusters.renumber(leaves)
        order = before.new_empty(len(self.profiles))
        order[self.clusters.cluster_of] = before
        self.profiles = self.profiles[order]
        self.reference_membership = self.reference_membership[:, order].contiguous()
        membership = membership[:, order.cpu()]
        self.cluster_sizes = membership.argmax(1).bincount(minlength=len(order)).to(order.device)
        return scores, membership, leaves
