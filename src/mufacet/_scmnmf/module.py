"""The learned state of an SCMNMF model, and what it says of any cells."""

from typing import Any

from torch import Tensor, nn

from mufacet._core.cells import Kind
from mufacet._core.fitted import Fitted
from mufacet._scmnmf.estimates import Estimator
from mufacet._scmnmf.objective import Factors, Penalties
from mufacet._scmnmf.preparation import Preparation
from mufacet._scmnmf.projection import Prior, project
from mufacet._scmnmf.target import Completed, Target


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
        self.estimators: Any = nn.ModuleList(
            Estimator(name, kind, is_counts[name], len(kinds) == 1) for name, kind in kinds.items()
        )

    @property
    def penalties(self) -> Penalties:
        """The weights of the objective."""
        return Penalties(self.loading_penalty, *self.weights.tolist())

    def prior(self, points: Tensor) -> Prior:
        """Look up the memberships of the reference cells round some positions in the joint space."""
        return Prior.from_reference(points, self.reference, self.reference_membership, self.n_neighbors)

    def project(self, target: Target | Completed, prior: Prior) -> Factors:
        """Find the scores and memberships of a target's cells."""
        return project(target, self.loadings, self.profiles, prior, self.penalties)

    def reorder_clusters(self, order: Tensor) -> None:
        """Renumber the clusters, so that the new first is ``order[0]``."""
        self.profiles = self.profiles[order]
        self.reference_membership = self.reference_membership[:, order].contiguous()
        for estimator in self.estimators:
            estimator.reorder_last(order)
