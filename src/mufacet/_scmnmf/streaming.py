"""Passes over all cells, a chunk at a time, in which each process reads only its own chunks."""

from collections.abc import Iterator
from functools import reduce
from operator import add

import torch
from torch import Tensor

from mufacet._data.chunk import Chunk
from mufacet._data.dataset import Dataset
from mufacet._linalg.neighbors import NeighborIndex
from mufacet._runtime.progress import counted
from mufacet._scmnmf.blocks import update_shared
from mufacet._scmnmf.coverage import Index
from mufacet._scmnmf.module import Factorization
from mufacet._scmnmf.objective import Sums, objective_terms
from mufacet._scmnmf.preparation import Preparation
from mufacet._scmnmf.processes import Processes
from mufacet._scmnmf.target import inner

CHUNK_CELLS = 16_384
# Reading the cells costs far more than a pass over H, so H is solved almost exactly each time.
N_SHARED_PASSES = 20


def own_chunks(dataset: Dataset, processes: Processes, size: int | None = None) -> Iterator[Chunk]:
    """Read this process's share of the cells, in chunks of bounded memory and at least one for every process."""
    size = min(size or CHUNK_CELLS, dataset.n_cells // processes.size)
    return dataset.chunks(size, shard=(processes.rank, processes.size))


def refine(module: Factorization, dataset: Dataset, processes: Processes) -> dict[str, float]:
    """Solve for every cell's W and B, then for H and F from their sums, and give the terms of the objective."""
    groups: list[Index] = []
    search = NeighborIndex(module.reference)

    def summarize(cells: Chunk) -> Sums:
        data, points = module.preparation.transform(cells)
        target = data.target
        groups[:] = target.coverage.features
        prior = module.prior(points, search)
        factors = module.project(target, prior)
        gap = factors.membership - prior.membership
        return Sums.of(target, factors.scores, factors.membership, inner(gap, gap))

    own = reduce(add, map(summarize, own_chunks(dataset, processes)))
    sums = Sums(**{name: processes.add_up(part, module.loadings.device) for name, part in vars(own).items()})
    penalties = module.penalties
    module.loadings, module.profiles = update_shared(
        sums, module.loadings, module.profiles, groups, penalties, N_SHARED_PASSES
    )
    return objective_terms(sums, module.loadings, module.profiles, groups, penalties)


def embed(
    module: Factorization,
    preparation: Preparation,
    dataset: Dataset,
    processes: Processes,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Give W and B of all cells, on the host, in the data set's order and in every process."""
    scores = torch.zeros(dataset.n_cells, len(module.loadings))
    membership = torch.zeros(dataset.n_cells, len(module.profiles))
    search = NeighborIndex(module.reference)
    for cells in counted(own_chunks(dataset, processes, chunk_size), dataset.n_cells // processes.size):
        data, points = preparation.transform(cells)
        factors = module.project(data, module.prior(points, search))
        scores[cells.index], membership[cells.index] = factors.scores.T.cpu(), factors.membership.cpu()
    return processes.add_up(scores, module.loadings.device), processes.add_up(membership, module.loadings.device)
