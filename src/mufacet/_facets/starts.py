"""Starting points for a two-way split that runs across the clusters of a background."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._facets.mixture import RIDGE, on_grid, only
from mufacet._linalg.kmeans import kmeans

_FINE_CLUSTERS = (8, 20)


def split_starts(points: Tensor, n_starts: int, n_background: int, seed: int) -> Tensor:
    """Propose labels on a grid of ``n_background`` by 2, each from one direction along which cells may be split.

    A strong facet shows as an offset that recurs between fine clusters; a weak one, which the fine clusters miss,
    as a flat-topped direction of what they leave.
    """
    share = max(1, n_starts // 8)
    filters, shifts = [], []
    for number, k in enumerate(_FINE_CLUSTERS):
        centers, labels = kmeans(points, min(k, len(points) // 2), seed=seed + number, n_iter=8)
        offsets = _recurring_offsets(centers, torch.bincount(labels, minlength=len(centers)), 2 * share)
        filters.append(offsets)
        shifts.append(offsets)
        # The coarser clusters are the likelier to leave a weak split whole.
        rest = points - centers[labels] if number == 0 else points - points.mean(0)
        found = _two_peaked_directions(rest, 2 * share, seed + number)
        filters.append(found[0])
        shifts.append(found[1])

    return _start_labels(points, torch.cat(filters), torch.cat(shifts), n_background, seed)


def _start_labels(points: Tensor, filters: Tensor, shifts: Tensor, n_background: int, seed: int) -> Tensor:
    """For each direction, run k-means with it taken out, then halve each cluster along it."""
    positions = filters @ points.T
    flattened = (points - positions[..., None] * shifts[:, None]).mT.contiguous()
    rows = torch.randint(len(points), (len(filters), 1, n_background), generator=torch.Generator().manual_seed(seed))
    centers = flattened.take_along_dim(rows.to(points.device), 2).mT
    for _ in range(6):
        background = (centers @ flattened - centers.square().sum(2, keepdim=True) / 2).max(1).indices
        members = only(background, n_background).to(points.dtype)
        weights = members / members.sum(2, keepdim=True).clamp_min(1)
        centers = weights @ flattened.mT
    above = positions > (weights @ positions[..., None])[..., 0].gather(1, background)
    return on_grid([background, above.long()], (n_background, 2))


def principal_axes(centered: Tensor) -> tuple[Tensor, Tensor]:
    """Give the variances, largest first, and their axes as columns."""
    variances, axes = torch.linalg.eigh((centered.T @ centered / len(centered)).cpu().double())
    return variances.flip(0).clamp_min(0).to(centered), axes.flip(1).to(centered)


def _recurring_offsets(centers: Tensor, sizes: Tensor, count: int) -> Tensor:
    """Pick unlike directions between two centres that most other cells' clusters also have a partner along."""
    directions = normalize(centers[:, None] - centers[None], dim=-1)
    first, second = torch.triu_indices(len(centers), len(centers), 1, device=centers.device)
    offsets = directions[first, second]
    support = sizes.to(centers.dtype) @ (directions @ offsets.T).square().amax(1)
    remaining, picks = support, []
    for _ in range(count):
        picks.append(offsets[remaining.argmax()])
        remaining = torch.minimum(remaining, support * (1 - (offsets @ picks[-1]) ** 4))
    return torch.stack(picks)


def _two_peaked_directions(centered: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Give filters and matching shifts that bring projections nearest to +1 and -1, by projection pursuit.

    Half of the runs begin on the leading principal axes and half at random.
    """
    variances, axes = principal_axes(centered)
    scales = (variances + RIDGE).sqrt()
    white = centered @ (axes / scales)
    directions = torch.randn(4 * count, len(scales), generator=torch.Generator().manual_seed(seed))
    leading = min(2 * count, len(scales))
    directions[:leading] = torch.eye(leading, len(scales))
    directions = normalize(directions.to(centered.device), dim=1)
    for _ in range(15):
        signs = (2 * directions @ white.T).tanh()
        # Half of FastICA's Newton term: faster than plain ascent, and less drawn to heavy tails than the whole.
        directions = normalize(signs @ white / len(white) - (1 - signs.square()).mean(1, keepdim=True) * directions)
    projections = directions @ white.T
    flatness = projections.abs().mean(1) / projections.std(1).clamp_min(1e-6)
    picks = []
    for _ in range(count):
        picks.append(directions[flatness.argmax()])
        flatness = flatness - ((directions @ picks[-1]).abs() > 0.8).to(flatness.dtype)
    chosen = torch.stack(picks)
    return chosen / scales @ axes.T, chosen * scales @ axes.T
