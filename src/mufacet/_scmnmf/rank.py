"""Choosing the number of factors, by the error on entries that a factorisation did not see."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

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


def hold_out(target: Target, rng: np.random.Generator) -> tuple[Target, Target]:
    """Split the measured entries in two: each fold of cells keeps back its own fold of the features."""
    cell_fold = rng.permutation(target.n_cells) % N_FOLDS
    kept: list[Block] = []
    held: list[Block] = []
    for block in target.blocks:
        matrix, feature_fold = block.matrix, (rng.permutation(block.matrix.shape[1]) % N_FOLDS).astype(np.uint8)
        is_held = matrix.of_rows(cell_fold.astype(np.uint8)) == matrix.of_columns(feature_fold)
        held_by_fold = feature_fold == np.arange(N_FOLDS)[:, None]
        panel = np.where(block.panel >= 0, block.panel * N_FOLDS + cell_fold, -1)
        for part, entries, allowed in ((kept, ~is_held, ~held_by_fold), (held, is_held, held_by_fold)):
            panels = (block.panels[:, None] & allowed).reshape(-1, allowed.shape[1])
            part.append(Block(matrix.where(entries), panel, panels))
    return Target(kept, target.offsets, target.decoder), Target(held, target.offsets, target.decoder)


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
    rng = np.random.default_rng(seed)
    splits = [hold_out(target, rng) for _ in range(n_restarts)]
    sketches = [sketch(Completed.with_means(kept), ranks[-1]) for kept, _ in splits]
    baselines = np.array(
        [
            [float(part.residual_squares(target.ones, split[0].regress(target.ones)).sum()) for part in split]
            for split in splits
        ]
    ).clip(min=TINY)
    errors, by_cell, stability = [], [], []
    for rank in tqdm(ranks, "Ranks", disable=not progress_bar, leave=False):
        runs = [
            restart(splits[i][0], sketches[i], rank, seed, i, tol=tol, max_iter=max_iter) for i in range(n_restarts)
        ]
        squares = [
            [float(part.residual_squares(run.scores, run.loadings).sum()) for part in split]
            for run, split in zip(runs, splits, strict=True)
        ]
        errors.append(squares / baselines)
        change = sum(_change_by_cell(held, run) for run, (_, held) in zip(runs, splits, strict=True))
        by_cell.append(change * target.n_cells / baselines[:, 1].sum())
        stability.append(np.mean([float(match(a.loadings, b.loadings)[1].mean()) for a, b in combinations(runs, 2)]))
        table = _choice(np.array(errors), np.array(by_cell), clusters)
        if stop_early and len(table) - table["chosen"].argmax() > PATIENCE:
            break
    table.insert(0, "n_factors", ranks[: len(table)])
    table.insert(4, "stability", stability)
    return table


def _change_by_cell(held: Target, run: Factors) -> np.ndarray:
    """Give each cell's squared error, less the sum of its squared values, which is the same at every rank."""
    fitted = held.coverage.project(run.loadings, run.scores, run.loadings)
    return (run.scores * (fitted - 2 * held.project(run.loadings))).sum(0).numpy(force=True)


def _choice(errors: np.ndarray, by_cell: np.ndarray, clusters: np.ndarray) -> pd.DataFrame:
    """Choose from the errors (ranks by restarts by training and held out) and those of each cell (ranks by cells).

    The smallest rank within one standard error of the best serves most cells. A rare type's factor costs all others a
    little noise and so raises the mean error, which is why the rank rises until no cluster has much more to gain.
    """
    training, held_out = np.moveaxis(errors, 2, 0)
    excess = held_out - held_out[held_out.mean(1).argmin()]
    standard_error = excess.std(1, ddof=1) / excess.shape[1] ** 0.5
    n_underfitted = np.zeros(len(errors), dtype=np.int64)
    for rank in range(len(errors) - 1):
        gains = pd.DataFrame((by_cell[rank] - by_cell[rank + 1 :]).T).groupby(clusters)
        n_underfitted[rank] = (gains.mean() - 2 * gains.sem() > MIN_GAIN).any(axis=1).sum()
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
