"""Nearest neighbours in bounded memory."""

import torch
from torch import Tensor

from mufacet._linalg.kmeans import kmeans, nearest_center
from mufacet._runtime.devices import map_blocks, map_on

EXACT_UP_TO = {"cpu": 3_000}
EXACT_UP_TO_ON_ACCELERATOR = 100_000
REGION_SIZE = 128
CANDIDATES = 2_000


def nearest_neighbors(query: Tensor, reference: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Find each query's ``k`` nearest reference points exactly: indices and squared distances, nearest first."""
    k = min(k, len(reference))
    center = reference.mean(0)  # Far from the origin, float32 would lose the distances.
    query, reference = query - center, reference - center
    norms = reference.square().sum(1)
    indices = torch.empty((len(query), k), dtype=torch.long, device=query.device)
    distances = query.new_empty((len(query), k))

    def search(rows: slice) -> None:
        distances[rows], indices[rows] = torch.addmm(norms, query[rows], reference.T, alpha=-2).topk(k, largest=False)

    list(map_blocks(search, len(query), len(reference), query.device))
    return indices, (distances + query.square().sum(1, keepdim=True)).clamp_min(0)


class InvertedFile:
    """A reference cut into regions. A search looks only round each query, so its time is linear in the queries."""

    def __init__(self, reference: Tensor, seed: int = 0) -> None:
        n_regions = min(max(1, len(reference) // REGION_SIZE), 2_048)
        order = torch.randperm(len(reference), generator=torch.Generator().manual_seed(seed)).to(reference.device)
        self.reference = reference
        self.centers, _ = kmeans(reference[order[: 32 * n_regions]], n_regions, seed=seed, n_iter=4)
        self.members = self._by_region(reference)
        self.nearby = torch.cdist(self.centers, self.centers).argsort(dim=1, stable=True).cpu()

    def neighbors(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Find about the ``k`` nearest reference points of each query: indices and squared distances."""
        reference, k = self.reference, min(k, len(self.reference))
        askers = self.members if query is reference else self._by_region(query)
        sizes = torch.tensor([len(rows) for rows in self.members])
        wanted = max(CANDIDATES, 4 * k, 4 * len(reference) // len(sizes))
        n_probes = ((sizes[self.nearby].cumsum(1) < wanted).sum(1) + 1).tolist()
        indices = torch.empty((len(query), k), dtype=torch.long, device=query.device)
        distances = query.new_empty((len(query), k))

        def search(region: int) -> None:
            rows, nearby = askers[region], self.nearby[region, : n_probes[region]].tolist()
            candidates = torch.cat([self.members[other] for other in nearby])
            found, distances[rows] = nearest_neighbors(query[rows], reference.index_select(0, candidates), k)
            indices[rows] = candidates[found]

        list(map_on(query.device, search, [region for region, rows in enumerate(askers) if len(rows)]))
        return indices, distances

    def _by_region(self, points: Tensor) -> list[Tensor]:
        region = nearest_center(points, self.centers)
        return region.argsort(stable=True).split(torch.bincount(region, minlength=len(self.centers)).tolist())


class NeighborIndex:
    """Finds neighbours among fixed reference points: exactly, unless they are so many that regions are quicker."""

    def __init__(self, reference: Tensor, seed: int = 0) -> None:
        self.reference = reference
        is_small = len(reference) <= EXACT_UP_TO.get(reference.device.type, EXACT_UP_TO_ON_ACCELERATOR)
        self._regions = None if is_small else InvertedFile(reference, seed)

    def neighbors(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Give the indices and squared distances of each query's ``k`` nearest reference points."""
        return self._regions.neighbors(query, k) if self._regions else nearest_neighbors(query, self.reference, k)


def neighbor_graph(points: Tensor, k: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Find each point's ``k`` nearest others: indices and squared distances, approximate when there are many."""
    indices, distances = NeighborIndex(points, seed).neighbors(points, k + 1)
    is_self = indices == torch.arange(len(points), device=points.device)[:, None]
    # Among duplicates a point need not come first, or at all.
    keep = is_self.int().argsort(dim=1, stable=True)[:, :-1]
    return indices.gather(1, keep), distances.gather(1, keep)


def neighbor_vote(query: Tensor, search: NeighborIndex, codes: Tensor, k: int = 15) -> Tensor:
    """Give each query's share of each code among its nearest reference points, the nearer counting for more."""
    indices, distances = search.neighbors(query, k)
    weights = torch.softmax(-2 * distances / distances[:, -1:].clamp_min(1e-12), dim=1)
    return query.new_zeros((len(query), int(codes.max()) + 1)).scatter_add_(1, codes[indices], weights)
