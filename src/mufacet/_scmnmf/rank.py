"""Choosing the number of factors, by the error on entries that a factorisation did not see."""

from collections.abc import Sequence
from itertools import combinations, islice, product
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor
from tqdm.auto import tqdm

from mufacet._runtime.devices import map_on
from mufacet._scmnmf.coverage import Block
from mufacet._scmnmf.objective import Factors
from mufacet._scmnmf.restarts import match, restart
from mufacet._scmnmf.start import sketch
from mufacet._scmnmf.target import Completed, Target
from mufacet._scmnmf.updates import TINY

N_FOLDS = 5
PATIENCE = 3
# A cluster lacks a factor if more would take this share of a cell's variance off its error, beyond two standard errors.
MIN_GAIN = 0.05


class Split(NamedTuple):
    """The entries to fit and those to predict. ``order`` gives each of their features' places in the target."""

    kept: Target
    held: Target
    order: np.ndarray


def hold_out(target: Target, rng: np.random.Generator) -> Split:
    """Split the measured entries in two: each fold of cells keeps back its own fold of the features.

    The features are shuffled, so that each fold is a run of them, which a sweep need not gather.
    """
    cell_fold = rng.permutation(target.n_cells) % N_FOLDS
    kept: list[Block] = []
    held: list[Block] = []
    orders = [rng.permutation(width) for width in target.widths]
    for block, order in zip(target.blocks, orders, strict=True):
        matrix = block.matrix.take_columns(order)
        is_held = np.arange(len(order)) * N_FOLDS // len(order) == np.arange(N_FOLDS)[:, None]
        panel = np.where(block.panel >= 0, block.panel * N_FOLDS + cell_fold, -1)
        for part, mask in ((kept, ~is_held), (held, is_held)):
            panels = (block.panels[:, None, order] & mask).reshape(-1, len(order))
            part.append(Block(matrix.masked(mask, cell_fold), panel, panels))
    order = np.concatenate([start + own for start, own in zip(np.cumsum([0, *target.widths]), orders, strict=False)])
    correction = target.offsets, target.decoder[:, order]
    return Split(Target(kept, *correction), Target(held, *correction), order)


def compare_ranks(
    target: Target,
    clusters: np.ndarray,
    ranks: Sequence[int],
    n_restarts: int,
    seed: int,
    *,
    tol: float,
    max_iter: int,
    stop_early: bool,
    progress_bar: bool,
) -> pd.DataFrame:
    """Fit each of the ascending ranks from several random starts, each of which holds out entries of its own.

    Errors are relative to that of the feature means, and all ranks are compared on the same held-out entries.
    ``stop_early`` leaves out the remaining ranks, which cost the most, once several in a row have been no better.
    """
    rng, ones = np.random.default_rng(seed), target.ones
    splits = [hold_out(target, rng) for _ in range(n_restarts)]
    guesses = [Completed.with_means(split.kept) for split in splits]
    sketches = [sketch(guess, ranks[-1]) for guess in guesses]
    baselines = np.array([_squares(split, ones, guess.guess[1]) for split, guess in zip(splits, guesses, strict=True)])
    baselines = baselines.clip(min=TINY)

    def fit(rank: int, number: int) -> tuple[list[float], np.ndarray, Tensor]:
        split = splits[number]
        run = restart(split.kept, sketches[number], rank, seed, number, tol=tol, max_iter=max_iter)
        loadings = run.loadings[:, np.argsort(split.order)]
        return _squares(split, run.scores, run.loadings), _change_by_cell(split.held, run), loadings

    errors, by_cell, stability = [], [], []
    fits = map_on(ones.device, lambda pair: fit(*pair), list(product(ranks, range(n_restarts))))
    for _ in tqdm(ranks, "Ranks", disable=not progress_bar, leave=False):
        squares, changes, runs = zip(*islice(fits, n_restarts), strict=True)
        errors.append(squares / baselines)
        by_cell.append(sum(changes) * target.n_cells / baselines[:, 1].sum())
        stability.append(np.mean([float(match(*pair)[1].mean()) for pair in combinations(runs, 2)]))
        table = _choice(np.array(errors), np.array(by_cell), clusters)
        if stop_early and len(table) - table["chosen"].argmax() > PATIENCE:
            break
    table.insert(0, "n_factors", ranks[: len(table)])
    table.insert(4, "stability", stability)
    return table


def _squares(split: Split, scores: Tensor, loadings: Tensor) -> list[float]:
    """Give the squared errors of the kept and of the held entries."""
    return [float(part.residual_squares(scores, loadings).sum()) for part in (split.kept, split.held)]


def _change_by_cell(held: Target, run: Factors) -> np.ndarray:
    """Give each cell's squared error, less the sum of its squared values, which is the same at every rank."""
    fitted = held.coverage.project(run.loadings, run.scores, run.loadings)
    return (run.scores * (fitted - 2 * held.project(run.loadings))).sum(0).numpy(force=True)


def _choice(errors: np.ndarray, by_cell: np.ndarray, clusters: np.ndarray) -> pd.DataFrame:
    """Choose from the errors (ranks by restarts by training and held out) and those of each cell (ranks by cells).

    The smallest rank within one standard error of the best serves most cells. A rare type's factor costs all others a
    little noise and so raises the mean error, which is why the rank rises until no cluster has much more to gain.
    A rank that costs as many clusters as much is no remedy.
    """
    training, held_out = np.moveaxis(errors, 2, 0)
    excess = held_out - held_out[held_out.mean(1).argmin()]
    standard_error = excess.std(1, ddof=1) / excess.shape[1] ** 0.5
    n_underfitted = np.zeros(len(errors), dtype=np.int64)
    for rank in range(len(errors) - 1):
        gains = pd.DataFrame((by_cell[rank] - by_cell[rank + 1 :]).T).groupby(clusters)
        gaining, losing = (sign * gains.mean() - 2 * gains.sem() > MIN_GAIN for sign in (1, -1))
        n_underfitted[rank] = gaining.loc[:, gaining.sum() > losing.sum()].any(axis=1).sum()
    places = np.arange(len(errors))
    is_enough = (places >= np.argmax(excess.mean(1) <= standard_error)) & (n_underfitted == 0)
    return pd.DataFrame(
        {
            "held_out_error": held_out.mean(1),
            "standard_error": standard_error,
            "training_error": training.mean(1),
            "n_underfitted": n_underfitted,
            "chosen": places == is_enough.argmax(),
        }
    )
