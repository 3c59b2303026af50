"""Steps on quadratic functions over the three constraint sets: the orthant, its unit sphere and the simplex."""

import torch
from torch import Tensor

from mufacet._scmnmf.coverage import Index

TINY = 1e-12


def descend_rows(rows: Tensor, gram: Tensor, linear: Tensor, n_passes: int) -> Tensor:
    """Lower ``tr(R' gram R) - 2 <R, linear>`` over non-negative R, solving for one row at a time (HALS)."""
    curvature = gram.diagonal().clamp(min=TINY)[:, None]
    coupling = (gram / curvature).fill_diagonal_(0)
    rows = rows.clone(memory_format=torch.contiguous_format)
    columns, buffer = rows.T, rows.new_empty(rows.shape[1])
    steps = list(zip(rows, linear / curvature, coupling, strict=True))
    for _ in range(n_passes):
        for row, pull, others in steps:
            torch.clamp(torch.addmv(pull, columns, others, alpha=-1, out=buffer), min=0, out=row)
    return rows


def descend_unit_rows(loadings: Tensor, grams: Tensor, linear: Tensor, groups: list[Index], n_passes: int) -> Tensor:
    """Do as `descend_rows` does, keeping each row at unit length.

    Each group of features has the Gram matrix of the cells that measured it.
    """
    blocks = [loadings[:, features].clone(memory_format=torch.contiguous_format) for features in groups]
    pulls = [linear[:, features] for features in groups]
    curvatures = grams.diagonal(dim1=1, dim2=2).T.tolist()
    couplings = grams * (1 - torch.eye(len(loadings)).to(grams))
    for j in list(range(len(loadings))) * n_passes:
        parts = [
            torch.addmv(pull[j], block.T, coupling[j], alpha=-1).clamp_(min=0)
            for pull, block, coupling in zip(pulls, blocks, couplings, strict=True)
        ]
        # A factor that no cell uses keeps its loadings, so that cells can take it up again.
        scales = _unit_length_scales([float(part @ part) for part in parts], curvatures[j])
        for block, part, scale in zip(blocks, parts, scales, strict=False):
            torch.mul(part, scale, out=block[j])
    updated = torch.empty_like(loadings)
    for features, block in zip(groups, blocks, strict=True):
        updated[:, features] = block
    return updated


def _unit_length_scales(squares: list[float], curvatures: list[float]) -> list[float]:
    """Give each group's ``1 / (curvature + nu)``, with the multiplier nu at which the row has unit length.

    Newton's method on the reciprocal length climbs to the root from below, and needs one step for one group.
    A row that is all zero has no direction, and gets no scales.
    """
    live = [(square, curvature) for square, curvature in zip(squares, curvatures, strict=True) if square > TINY**2]
    if not live:
        return []
    nu = max(square**0.5 - curvature for square, curvature in live)
    for _ in range(50):
        squared_length = sum(square / (curvature + nu) ** 2 for square, curvature in live)
        if squared_length < 1 + 1e-10:
            break
        slope = sum(square / (curvature + nu) ** 3 for square, curvature in live)
        nu += (squared_length**0.5 - 1) * squared_length / slope
    return [1 / (c + nu) if square > TINY**2 else 0.0 for square, c in zip(squares, curvatures, strict=True)]


def onto_simplex(rows: Tensor) -> Tensor:
    """Give the nearest non-negative rows that sum to one."""
    # The threshold only rises as entries below it are dropped, and settles in a few rounds.
    threshold = rows.amax(1, keepdim=True) - 1
    n_kept = None
    for _ in range(rows.shape[1]):
        excess = (rows - threshold).clamp_(min=0)
        n_kept, n_before = excess.sign().sum(1, keepdim=True), n_kept
        if n_before is not None and torch.equal(n_kept, n_before):
            break
        threshold = threshold + (excess.sum(1, keepdim=True) - 1) / n_kept
    return (rows - threshold).clamp_(min=0)
