"""What modalities say about one another, in the cells that have both."""

import warnings
from collections.abc import Mapping
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from mufacet._runtime.log import listing

MIN_CELLS = 100
# Leading components that predict, and those that must be predictable if two modalities are of the same cells.
N_PREDICTORS = 15
N_LEADING = 3
MIN_SHARED = 0.02
CLEAR_SIGNAL = 0.8
# A modality is filled in from this many cells that have it, or from one for every ten that lack it.
ENOUGH_DONORS = 200
MAX_LACKING_PER_DONOR = 10
NEXT_TO_NO_WEIGHT = 0.02


def predictable_share(scores: Tensor, others: Tensor) -> Tensor:
    """Give the adjusted R squared of each column of ``scores`` on the leading columns of ``others``."""
    scores, others = ((part - part.mean(0)).cpu().double() for part in (scores, others[:, :N_PREDICTORS]))
    residuals = scores - others @ torch.linalg.lstsq(others, scores).solution
    unexplained = residuals.square().sum(0) / scores.square().sum(0).clamp_min(1e-30)
    return (1 - unexplained * (len(scores) - 1) / max(len(scores) - 1 - others.shape[1], 1)).clamp(0, 1).float()


def warn_if_unrelated(
    names: list[str], scores: list[Tensor], reliabilities: list[Tensor], measured: np.ndarray
) -> None:
    """Warn of two modalities that each have clear structure and share none, as when their rows are mixed up."""
    for first, second in combinations(range(len(names)), 2):
        both = measured[:, first] & measured[:, second]
        if both.sum() < MIN_CELLS or min(reliabilities[first].max(), reliabilities[second].max()) < CLEAR_SIGNAL:
            continue
        by_chance = 4 * (2 * N_PREDICTORS) ** 0.5 / both.sum()
        if predictable_share(scores[first][both, :N_LEADING], scores[second][both]).max() < MIN_SHARED + by_chance:
            warnings.warn(
                f"{names[first]!r} and {names[second]!r} each have clear structure, but share none. Check that each "
                "matrix's rows belong to its barcodes.",
                stacklevel=2,
            )


def warn_of_idle_modalities(weights: Mapping[str, float]) -> None:
    """Warn of modalities whose learned weight is so small that the result is not a joint one."""
    used = [name for name, weight in weights.items() if weight >= NEXT_TO_NO_WEIGHT]
    for name, weight in weights.items():
        if name not in used:
            warnings.warn(
                f"{name!r} has next to no weight ({weight:.1%}), because it shows little structure beyond noise. The "
                f"result rests on {listing(used)} alone; do not report it as one that draws on {name!r}. Check its "
                "depth and its features, or set the weights with `modality_weights=`.",
                stacklevel=3,
            )


def check_donors(names: list[str], measured: np.ndarray) -> None:
    """Refuse a modality that too few cells link to the others: the cells that lack it would cluster apart."""
    if len(names) == 1:
        return
    for name, has in zip(names, measured.T, strict=True):
        n_donors, n_lacking = int((has & (measured.sum(1) > 1)).sum()), int((~has).sum())
        needed = min(ENOUGH_DONORS, n_lacking // MAX_LACKING_PER_DONOR)
        if n_donors < needed:
            raise ValueError(
                f"{n_lacking:,} cells lack {name!r}, and only {n_donors} have it together with another modality; at "
                f"least {needed} are needed to place the rest. Check that barcodes are spelled alike in all "
                f"modalities, or leave {name!r} out with `modalities=[...]`."
            )
