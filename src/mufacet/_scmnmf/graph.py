"""The neighbour graph that keeps memberships smooth, and the anchor cells that fix what each cluster is."""

import numpy as np
import torch
from scipy.sparse import csr_matrix, diags
from torch import Tensor

from mufacet._linalg.sparse import place
from mufacet._scmnmf.target import inner


class Graph:
    """The Laplacian of a symmetrised nearest-neighbour graph, scaled to a mean degree of one.

    ``free`` lists the cells whose memberships may move; the rest are anchors.
    """

    def __init__(self, neighbors: Tensor, anchored: Tensor) -> None:
        n_cells, k = neighbors.shape
        half = np.full(n_cells * k, 0.5 / max(k, 1), dtype=np.float32)
        edges = csr_matrix((half, neighbors.numpy(force=True).ravel(), np.arange(n_cells + 1) * k), (n_cells, n_cells))
        edges = edges + edges.T
        degrees = place(edges).row_sums()
        laplacian = (diags(degrees) - edges).tocsr()
        free = np.flatnonzero(~anchored.numpy(force=True))
        self.free = torch.as_tensor(free, device=neighbors.device)
        self.laplacian = place(laplacian, neighbors.device)
        self.free_rows = place(laplacian[free], neighbors.device)
        # L is at most 2 D, so a step scaled by this cannot overshoot.
        self.stiffness = torch.as_tensor(2 * degrees[free, None], device=neighbors.device)

    def roughness(self, membership: Tensor) -> float:
        """Give ``tr(B' L B)``."""
        return max(inner(membership, self.laplacian @ membership), 0.0)


def choose_anchors(labels: Tensor, neighbors: Tensor, confidence: Tensor, share: float) -> Tensor:
    """Mark the most typical ``share`` of each cluster, and at least one cell: those whose neighbours agree most."""
    agreement = ((labels[neighbors] == labels[:, None]).sum(1) + 1) * confidence
    order = agreement.argsort(descending=True, stable=True)
    anchored = torch.zeros_like(labels, dtype=torch.bool)
    for cluster in labels.unique():
        members = order[labels[order] == cluster]
        anchored[members[: max(1, round(share * len(members)))]] = True
    return anchored
