"""Factorisations from random starts: how well they agree, and their consensus."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._scmnmf.objective import Factors, Penalties
from mufacet._scmnmf.solver import factorize
from mufacet._scmnmf.start import Sketch, start_factors
from mufacet._scmnmf.target import Target
from mufacet._scmnmf.updates import TINY

# A slight pull of W towards the mean cell. It bounds the score of a factor whose features a cell did not measure.
RIDGE = Penalties(clusters=0.05)


def restart(
    target: Target, sketched: Sketch, n_factors: int, seed: int, number: int, *, tol: float, max_iter: int
) -> Factors:
    """Factorise from the random start with this number."""
    start = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
    return factorize(target, start_factors(sketched, n_factors, start), RIDGE, tol=tol, max_iter=max_iter)


def match(reference: Tensor, loadings: Tensor) -> tuple[Tensor, Tensor]:
    """Pair factors one to one by correlation; give the loadings in the reference's order, and the correlations."""
    first, second = (normalize(rows - rows.mean(1, keepdim=True)) for rows in (reference, loadings))
    correlation = (first @ second.T).clamp(-1, 1)
    rows, partners = linear_sum_assignment(correlation.numpy(force=True), maximize=True)
    return loadings[partners], correlation[rows, partners]


def agreement(reference: Tensor, runs: list[Tensor]) -> Tensor:
    """Give each factor's mean correlation with its partners in the runs."""
    return torch.stack([match(reference, run)[1] for run in runs]).mean(0)


def consensus(runs: list[Tensor]) -> Tensor:
    """Give the entrywise median of the matched loadings, in which a factor found by few runs has no say."""
    center = max(runs, key=lambda run: float(agreement(run, runs).mean()))
    for _ in range(2):
        center = normalize(torch.stack([match(center, run)[0] for run in runs]).median(0).values + TINY)
    return center
