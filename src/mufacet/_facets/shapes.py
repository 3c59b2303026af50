"""The last step: clusters with widths of their own, in a facet's subspace."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

_SWEEPS = 10
_FEW_CLUSTERS = 3
_MIN_VARIANCE = 0.05
_CELLS_FOR_WIDTH = 10.0
_DOUBT = 0.02


@dataclass(frozen=True)
class Shapes:
    """A diagonal Gaussian for each cluster.

    Treated cells vary more than controls, so one shared covariance puts the boundary too far into the treated side.
    """

    log_shares: Tensor
    centers: Tensor
    variances: Tensor

    @classmethod
    def fit(cls, subspace: Tensor, membership: Tensor) -> Self:
        """Run EM from the factorial mixture's ``membership`` (cells by clusters)."""
        # Among many clusters, further sweeps let the widest one gather every other's outliers.
        for _ in range(_SWEEPS if membership.shape[1] <= _FEW_CLUSTERS else 1):
            sizes = membership.sum(0)[:, None] + 1e-3
            centers = membership.T @ subspace / sizes
            scatter = (membership.T @ subspace.square() - sizes * centers.square()).clamp_min(0)
            pooled = scatter.sum(0) / len(subspace)
            variances = (scatter + _CELLS_FOR_WIDTH * pooled) / (sizes + _CELLS_FOR_WIDTH) + _MIN_VARIANCE
            shapes = cls((sizes[:, 0] / len(subspace)).log(), centers, variances)
            membership = shapes.logits(subspace).softmax(1)
        return shapes

    def logits(self, subspace: Tensor) -> Tensor:
        """Give each cell's log-probability of each cluster, up to a constant."""
        constant = self.log_shares - (self.centers.square() / self.variances + self.variances.log()).sum(1) / 2
        return subspace @ (self.centers / self.variances).T - subspace.square() @ (0.5 / self.variances).T + constant

    def probabilities(self, subspace: Tensor, membership: Tensor) -> Tensor:
        """Pool with the mixture's ``membership``, which knows the other facets but is never taken as certain."""
        logits = self.logits(subspace) + membership.clamp_min(_DOUBT).log()
        # Both opinions come from the same measurements, so their logarithms are averaged rather than added.
        return (logits / 2).softmax(1)
