"""Merging groups of cells, two at a time, along the neighbour graph."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from mufacet._linalg.kmeans import group_means

LEAK = 0.09

# Takes each pair's contact and squared distance, and the groups' sizes.
Affinity = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def balanced_affinity(contact: np.ndarray, distance: np.ndarray, size: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Join small touching groups first, which grows even pieces that keep within a type."""
    return (contact + 1e-6) / np.sqrt(size * other * distance)


def type_affinity(contact: np.ndarray, distance: np.ndarray, size: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Join groups that touch and lie close, with little regard to size, so that a large type stays whole."""
    # The share of the smaller group's edges that lead into the larger: past LEAK it is only an offshoot.
    leak = (contact * np.sqrt(np.maximum(size, other) / np.minimum(size, other)) / LEAK) ** 8
    return (contact + 0.004) * (size + other) / (size * other) ** (1 / 3) / distance * (1 + 4 * leak / (1 + leak))


def modularity(edges: np.ndarray, labels: np.ndarray) -> float:
    """Give the share of the edges between groups that lie within clusters, less the share expected by chance."""
    volumes = np.bincount(labels, edges.sum(1)) / edges.sum()
    return float(edges[labels[:, None] == labels].sum() / edges.sum() - volumes @ volumes)


class Groups:
    """Groups of cells with their sizes, centres and the graph's edges between them."""

    def __init__(self, views: Tensor, neighbors: Tensor, labels: Tensor) -> None:
        """Take ``views`` as cells by views by dimensions; distances are the geometric mean over the views."""
        k = int(labels.max()) + 1
        means, sizes = group_means(views.flatten(1), labels, k)
        means = means.unflatten(1, views.shape[1:])
        edges = torch.bincount((labels[:, None] * k + labels[neighbors]).ravel(), minlength=k * k).reshape(k, k)
        self.means, self.sizes = means.numpy(force=True).astype(float), sizes.numpy(force=True).astype(float)
        self.edges = (edges + edges.T).numpy(force=True).astype(float)
        self.volumes = self.edges.sum(1)

    def merges(self, affinity: Affinity) -> Iterator[np.ndarray]:
        """Merge down to one group, giving the original groups' labels at each number of groups."""
        k = len(self.sizes)
        owner, alive = np.arange(k), np.ones(k, dtype=bool)

        def affinities(group: int) -> np.ndarray:
            distance = (np.square(self.means - self.means[group]).sum(2) + 1e-12).prod(1) ** (1 / self.means.shape[1])
            contact = self.edges[group] / np.sqrt(self.volumes[group] * self.volumes)
            row = np.where(alive, affinity(contact, distance, self.sizes[group], self.sizes), -1)
            row[group] = -1
            return row

        table = np.stack([affinities(group) for group in range(k)])
        for _ in range(k - 1):
            kept, gone = divmod(int(table.argmax()), k)
            yield (np.cumsum(alive) - 1)[owner]
            share = self.sizes[gone] / (self.sizes[kept] + self.sizes[gone])
            self.means[kept] += share * (self.means[gone] - self.means[kept])
            for total in (self.sizes, self.volumes, self.edges, self.edges.T):
                total[kept] += total[gone]
            owner[owner == gone], alive[gone] = kept, False
            table[gone] = table[:, gone] = -1
            table[kept] = table[:, kept] = affinities(kept)
        yield np.zeros(k, dtype=owner.dtype)
