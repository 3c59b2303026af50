"""Choosing the number of factors, by the error on entries that a factorisation did not see."""

from collections.abc import Iterable
from itertools import combinations

import numpy as np
import pandas as pd

from mufacet._scmnmf.coverage import Block
from mufacet._scmnmf.restarts import match, restart
from mufacet._scmnmf.target import Target
from mufacet._scmnmf.updates import TINY

N_FOLDS = 5
PATIENCE = 3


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
    target: Target, ranks: Iterable[int], n_restarts: int, seed: int, *, tol: float, max_iter: int, stop_early: bool
) -> pd.DataFrame:
    """Fit each of the ascending ranks from several random starts, each of which holds out entries of its own.

    Errors are relative to that of the feature means. The rank that is chosen is the smallest whose held-out error
    is within one standard error of the least, with all ranks compared on the same held-out entries.
    ``stop_early`` leaves out the remaining ranks, which cost the most, once several in a row have been no better.
    """
    rng = np.random.default_rng(seed)
    splits = [hold_out(target, rng) for _ in range(n_restarts)]
    baselines = np.array(
        [
            [float(part.residual_squares(target.ones, split[0].regress(target.ones)).sum()) for part in split]
            for split in splits
        ]
    ).clip(min=TINY)
    tried, errors, stability = [], [], []
    for rank in ranks:
        runs = [restart(kept, rank, seed, i, tol=tol, max_iter=max_iter) for i, (kept, _) in enumerate(splits)]
        squares = [
            [float(part.residual_squares(run.scores, run.loadings).sum()) for part in split]
            for run, split in zip(runs, splits, strict=True)
        ]
        tried.append(rank)
        errors.append(squares / baselines)
        stability.append(np.mean([float(match(a.loadings, b.loadings)[1].mean()) for a, b in combinations(runs, 2)]))
        if stop_early and len(tried) - np.argmin([error[:, 1].mean() for error in errors]) > PATIENCE:
            break
    training, held_out = np.moveaxis(np.array(errors), 2, 0)
    excess = held_out - held_out[held_out.mean(1).argmin()]
    standard_error = excess.std(1, ddof=1) / n_restarts**0.5
    return pd.DataFrame(
        {
            "n_factors": tried,
            "held_out_error": held_out.mean(1),
            "standard_error": standard_error,
            "training_error": training.mean(1),
            "stability": stability,
            "chosen": np.arange(len(tried)) == np.argmax(excess.mean(1) <= standard_error),
        }
    )
