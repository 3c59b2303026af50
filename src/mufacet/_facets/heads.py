"""One attention head for each facet, started from the search's result and trained on the paper's losses."""

import math

import torch
from torch import Tensor, nn

from mufacet._cluster.mixture import discriminant_axes
from mufacet._facets.losses import clustering_loss, reconstruction_loss, redundancy_loss, soft_assignment
from mufacet._linalg.functional import floored_softmax
from mufacet._linalg.kmeans import group_means

BANK_CELLS = 128
LOSS_NAMES = ("reconstruction", "redundancy", "clustering")
_BATCH_CELLS = 512
_LEARNING_RATE = 2e-3


def attend(queries: Tensor, keys: Tensor, values: Tensor, bank_keys: Tensor, bank_values: Tensor) -> Tensor:
    """Equation 18 for each cell over itself and a fixed bank, so that no other cell changes its result.

    Half of each key's squared length is taken from its score: a cell then attends to cells near it, where the plain
    product would favour those farthest from the origin.
    """
    own = (queries * keys - keys.square() / 2).sum(1, keepdim=True)
    others = queries @ bank_keys.T - bank_keys.square().sum(1) / 2
    weights = floored_softmax(torch.cat([own, others], 1) / math.sqrt(queries.shape[1]))
    return weights[:, :1] * values + weights[:, 1:] @ bank_values


class Head(nn.Module):
    """A facet's subspace and its cluster centres."""

    def __init__(self, points: Tensor, labels: Tensor, k: int, bank: Tensor) -> None:
        super().__init__()
        # The axes that best part the clusters. They need k - 1, and one more lets two clusters be drawn.
        axes = discriminant_axes(points, labels).flip(1)[:, :k]
        self.projections = nn.Parameter(torch.cat([axes] * 3, 1))
        with torch.no_grad():
            centers = group_means(self(points, bank), labels, k)[0]
        self.centers = nn.Parameter(centers)

    def forward(self, points: Tensor, bank: Tensor) -> Tensor:
        """Place cells in the subspace."""
        queries, keys, values = (points @ self.projections).chunk(3, 1)
        _, bank_keys, bank_values = (bank @ self.projections).chunk(3, 1)
        return attend(queries, keys, values, bank_keys, bank_values)


class Heads(nn.Module):
    """All heads, with the decoder of equation 19. ``points`` are centred and in random order."""

    bank: Tensor

    def __init__(self, points: Tensor, memberships: list[Tensor]) -> None:
        super().__init__()
        self.register_buffer("bank", points[:BANK_CELLS].clone())
        self.heads = nn.ModuleList(Head(points, own.argmax(1), own.shape[1], self.bank) for own in memberships)
        with torch.no_grad():
            joined = torch.cat(self(points), 1)
            gram = joined.T @ joined + 1e-3 * len(points) * torch.eye(joined.shape[1], device=points.device)
        self.decoder = nn.Parameter(torch.linalg.solve(gram, joined.T @ points))

    def forward(self, points: Tensor) -> list[Tensor]:
        """Place cells in each head's subspace."""
        return [head(points, self.bank) for head in self.heads]

    def assign(self, subspaces: list[Tensor]) -> list[Tensor]:
        """Give each head's probabilities, cells by clusters."""
        return list(map(soft_assignment, subspaces, (head.get_parameter("centers") for head in self.heads)))

    def losses(self, points: Tensor) -> Tensor:
        """Give the three terms of equation 25, unweighted, in the order of ``LOSS_NAMES``."""
        subspaces = self(points)
        return torch.stack(
            [
                reconstruction_loss(points, torch.cat(subspaces, 1) @ self.decoder),
                redundancy_loss(subspaces),
                torch.stack([clustering_loss(assignment) for assignment in self.assign(subspaces)]).sum(),
            ]
        )


@torch.enable_grad()
def train_heads(heads: Heads, points: Tensor, n_steps: int, weights: tuple[float, float], seed: int) -> Tensor:
    """Minimise equation 25, whose two betas are ``weights``, and give the three losses at each step."""
    optimizer = torch.optim.Adam(heads.parameters(), _LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, n_steps)
    batches = torch.randint(len(points), (n_steps, _BATCH_CELLS), generator=torch.Generator().manual_seed(seed))
    betas, history = points.new_tensor([1, *weights]), points.new_zeros(n_steps, len(LOSS_NAMES))
    for step, rows in enumerate(batches.to(points.device)):
        losses = heads.losses(points[rows])
        optimizer.zero_grad()
        (losses @ betas).backward()
        optimizer.step()
        schedule.step()
        history[step] = losses.detach()
    return history
