"""Which features set each group of cells apart from the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtr

from mufacet._biology.moments import CELLS, DETECTED, LEVEL, SCALE, SQUARES, TOTAL, fit_scalings, group_moments
from mufacet._data.dataset import Dataset

_TINY = 1e-12


@dataclass(frozen=True)
class Contrast:
    """One group against the other cells, for each feature; ``score`` is a t statistic, 0 where there is no test."""

    score: np.ndarray
    degrees_of_freedom: np.ndarray
    log2_fold_change: np.ndarray
    fraction_in: np.ndarray
    fraction_out: np.ndarray


def contrast(inside: np.ndarray, outside: np.ndarray) -> Contrast:
    """Compare two sets of cells from their sums (moments by strata by features).

    Differences are taken within each stratum and averaged with Mantel-Haenszel weights. On sparse counts Student's
    standard error is far too small for a rise in a small group, and Welch's far too large. Going a third of the way
    from the first to the second cancels the skew, and comes close to a Poisson likelihood-ratio test.
    """
    usable = (inside[CELLS] > 1) & (outside[CELLS] > 1)
    n_in, n_out = np.where(usable, inside[CELLS], 2), np.where(usable, outside[CELLS], 2)
    information = usable * n_in * n_out / (n_in + n_out)
    total_information = np.maximum(information.sum(axis=0), _TINY)
    weight = information / total_information
    fraction_in, level_in, mean_in = (inside[[DETECTED, LEVEL, TOTAL]] * (weight / n_in)).sum(axis=1)
    fraction_out, level_out, mean_out = (outside[[DETECTED, LEVEL, TOTAL]] * (weight / n_out)).sum(axis=1)

    scatter_in = np.maximum(inside[SQUARES] - inside[TOTAL] ** 2 / n_in, 0)
    scatter_out = np.maximum(outside[SQUARES] - outside[TOTAL] ** 2 / n_out, 0)
    welch = np.sqrt((weight**2 * (scatter_in / (n_in * (n_in - 1)) + scatter_out / (n_out * (n_out - 1)))).sum(axis=0))
    pooled = (scatter_in + scatter_out) / (n_in + n_out - 2)
    # Scaling up shallow cells scales up their noise, so such a set varies more than the pool by chance alone.
    # A few scaled counts say little about that noise, so the deeper set's variance also tells what to expect.
    scale_in, scale_out = (np.maximum(x[SCALE], _TINY) / n for x, n in ((inside, n_in), (outside, n_out)))
    per_scale = np.maximum(
        pooled * (n_in + n_out) / (scale_in * n_in + scale_out * n_out),
        (scatter_in / scale_in + scatter_out / scale_out) / (n_in + n_out - 2),
    )
    variance = np.maximum(pooled, per_scale * (scale_in * n_out + scale_out * n_in) / (n_in + n_out))
    student = np.sqrt((weight * variance).sum(axis=0) / total_information)
    # The floor keeps rounding from passing for a difference in a constant feature.
    error = np.maximum(student + np.maximum(welch - student, 0) / 3, 1e-6 * (mean_in + mean_out) + _TINY)
    # Satterthwaite's rule, for an error of which only Welch's third rests on the smaller set.
    freedom = (usable * (np.minimum(n_in, n_out) - 1)).sum(axis=0) * (
        3 * error / np.maximum(welch, student + _TINY)
    ) ** 2

    # One count in the smaller set, added to both, keeps the fold change finite without reversing it.
    pseudocount = 1 / np.maximum(total_information, 1)
    return Contrast(
        score=(mean_in - mean_out) / error,
        degrees_of_freedom=np.minimum(freedom, (usable * (n_in + n_out - 2)).sum(axis=0)),
        log2_fold_change=np.log2((level_in + pseudocount) / (level_out + pseudocount)),
        fraction_in=fraction_in,
        fraction_out=fraction_out,
    )


class Comparison:
    """Each group of cells against the others of its stratum; a cell with -1 for either is left out.

    ``blocks`` gives each cell's combination of stratum and group, over which moments are to be summed.
    """

    def __init__(self, groups: np.ndarray, strata: np.ndarray | None = None) -> None:
        strata = np.zeros(len(groups), dtype=np.int64) if strata is None else strata.astype(np.int64)
        known = (groups >= 0) & (strata >= 0)
        n_groups = int(groups.max()) + 1
        self.blocks = np.full(len(groups), -1)
        pairs, self.blocks[known] = np.unique(strata[known] * n_groups + groups[known], return_inverse=True)
        self.n_blocks = len(pairs)
        self._group = pairs % n_groups
        _, self._starts, self._stratum = np.unique(pairs // n_groups, return_index=True, return_inverse=True)

    def contrasts(self, scalings: list[np.ndarray]) -> Iterator[tuple[int, Contrast]]:
        """Yield each group's code and its weakest contrast in the moments of some scalings."""
        totals = [np.add.reduceat(moments, self._starts, axis=1) for moments in scalings]
        for group in np.unique(self._group):
            own = self._group == group
            sides = ((moments[:, own], everyone[:, self._stratum[own]]) for moments, everyone in zip(scalings, totals))
            yield int(group), reduce(_weaker, (contrast(inside, everyone - inside) for inside, everyone in sides))


def _weaker(one: Contrast, other: Contrast) -> Contrast:
    """Keep what two contrasts agree on: the score and fold change nearer to 0, or 0 where their signs differ."""
    nearer = {
        name: np.median([getattr(one, name), getattr(other, name), np.zeros(len(one.score))], axis=0)
        for name in ("score", "log2_fold_change")
    }
    return replace(one, degrees_of_freedom=np.minimum(one.degrees_of_freedom, other.degrees_of_freedom), **nearer)


def significant(result: Contrast, max_pvalue_adj: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features that pass, with their two-sided and Benjamini-Hochberg p-values.

    Larger p-values cannot change which features pass, so they are counted but never computed.
    """
    tested = (result.degrees_of_freedom > 0) & (result.fraction_in + result.fraction_out > 0)
    candidates = np.flatnonzero(tested & (np.abs(result.score) >= -ndtri(max_pvalue_adj / 2)))
    pvalues = 2 * stdtr(result.degrees_of_freedom[candidates], -np.abs(result.score[candidates]))
    order = np.argsort(pvalues, kind="stable")
    candidates, pvalues = candidates[order], pvalues[order]
    adjusted = np.minimum.accumulate((pvalues * tested.sum() / np.arange(1, len(order) + 1))[::-1])[::-1].clip(max=1)
    passed = adjusted <= max_pvalue_adj
    return candidates[passed], pvalues[passed], adjusted[passed]


def marker_table(
    dataset: Dataset,
    groups: np.ndarray,
    strata: np.ndarray | None = None,
    *,
    n_top: int | None = None,
    max_pvalue_adj: float = 0.05,
    min_log2_fold_change: float | None = 0.25,
) -> pd.DataFrame:
    """List each group's markers in each modality, best first; ``group`` and ``feature`` hold positions."""
    comparison = Comparison(groups, strata)
    moments = group_moments(dataset, fit_scalings(dataset), comparison.blocks, comparison.n_blocks)
    contrasts = ((name, *found) for name, sums in moments.items() for found in comparison.contrasts(sums))
    parts = []
    for name, group, result in contrasts:
        features, pvalues, adjusted = significant(result, max_pvalue_adj)
        score, change = result.score[features], result.log2_fold_change[features]
        best = np.arange(len(features))
        if min_log2_fold_change is not None:
            best = best[(score > 0) & (change >= min_log2_fold_change)]
        best = best[np.lexsort((features[best], -score[best]))][:n_top]
        parts.append(
            {
                "group": np.full(len(best), group),
                "modality": np.full(len(best), name, dtype=object),
                "feature": features[best],
                "rank": np.arange(1, len(best) + 1),
                "score": score[best],
                "log2_fold_change": change[best],
                "pvalue": pvalues[best],
                "pvalue_adj": adjusted[best],
                "fraction_in": result.fraction_in[features[best]],
                "fraction_out": result.fraction_out[features[best]],
            }
        )
    table = pd.DataFrame({column: np.concatenate([part[column] for part in parts]) for column in parts[0]})
    return table.sort_values("group", kind="stable", ignore_index=True)
