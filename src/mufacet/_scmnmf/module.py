"""The learned state of an SCMNMF model, and what it says of any cells."""

from typing import Any

import torch
from torch import Tensor, nn

from mufacet._core.cells import Cells, Kind
from mufacet._core.fitted import Fitted
from mufacet._scmnmf.objective import Factors, Penalties
from mufacet._scmnmf.preparation import Preparation
from mufacet._scmnmf.projection import Prior, project
from mufacet._scmnmf.readout import Readout
from mufacet._scmnmf.target import Target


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
        )
        self.config: dict[str, Any] = {"kinds": kinds, "is_counts": is_counts, "n_neighbors": n_neighbors}
        self.names, self.n_neighbors = list(kinds), n_neighbors
        self.preparation = Preparation(kinds)
        self.readouts: Any = nn.ModuleList(Readout(kind, is_counts[name]) for name, kind in kinds.items())

    @property
    def penalties(self) -> Penalties:
        """The weights of the objective."""
        return Penalties(self.loading_penalty, *self.weights.tolist())

    def prior(self, points: Tensor) -> Prior:
        """Look up the memberships of the reference cells round some positions in the joint space."""
        return Prior.from_reference(points, self.reference, self.reference_membership, self.n_neighbors)

    def project(self, target: Target, prior: Prior) -> Factors:
        """Find the scores and memberships of a target's cells."""
        return project(target, self.loadings, self.profiles, prior, self.penalties)

    def fit_readouts(self, cells: Cells, factors: Factors) -> None:
        """Learn to predict every feature from the scores and memberships of these cells."""
        basis = torch.cat([factors.scores, factors.membership.T])
        for name, readout in zip(self.names, self.readouts, strict=True):
            readout.fit(cells.counts[name], self.depth(name, cells).numpy(force=True), basis)

    def depth(self, name: str, cells: Cells) -> Tensor:
        """Give each cell's total count in a modality, which is 0 where it was not measured."""
        normalizer = self.preparation.joint.reductions[name].normalizer
        return self.loadings.new_tensor(normalizer.depth(cells.counts[name]))

    def reorder_clusters(self, order: Tensor) -> None:
        """Renumber the clusters, so that the new first is ``order[0]``."""
        self.profiles, self.reference_membership = self.profiles[order], self.reference_membership[:, order]
        for readout in self.readouts:
            of_clusters = readout.coefficients[len(self.loadings) :]
            of_clusters.copy_(of_clusters[order])
