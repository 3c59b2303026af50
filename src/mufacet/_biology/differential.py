"""What differs between conditions, with donors as the replicates."""

import warnings
from collections.abc import Callable, Mapping
from itertools import product
from math import comb

import numpy as np
import pandas as pd
from scipy.special import ndtr
from scipy.stats import false_discovery_control

from mufacet._biology.pseudobulk import Pseudobulk, measured_in_samples, size_factors
from mufacet._biology.samples import MIN_DONORS, Design, Samples
from mufacet._runtime.log import listing, logger

_MIN_COUNTS = 10
# Among so few ways to divide the donors, an unrelated trait picks the condition's one time in twenty or more.
_FEW_DIVISIONS = 20


def load_test() -> Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, ...]]:
    """Import the test, which needs an optional package."""
    try:
        # Importing PyDESeq2 would silence every FutureWarning of the user's program.
        with warnings.catch_warnings():
            from mufacet._biology.deseq import condition_scores
    except ModuleNotFoundError as error:
        raise ImportError(
            "Tests across donors need PyDESeq2, which is optional. Install it with "
            "`pip install 'pydeseq2>=0.5.4,<0.6'`, or install mufacet with its extra `[differential]`."
        ) from error
    return condition_scores


def compare(counts: np.ndarray, sizes: np.ndarray, designs: list[Design]) -> pd.DataFrame:
    """Test counts (samples by features) in designs that share no donor, and join them by Stouffer's weighted sum."""
    change, score, weight = np.zeros((3, len(designs), counts.shape[1]))
    for part, design in enumerate(designs):
        seen = np.flatnonzero(counts[design.rows].any(axis=0))
        if len(seen):
            own = counts[np.ix_(design.rows, seen)]
            change[part, seen], error, score[part, seen] = load_test()(own, sizes[design.rows], design.matrix)
            # A feature's own error would give more weight to the design that has the larger score by chance.
            weight[part, seen] = 1 / np.median(error)
    weight /= np.maximum(np.linalg.norm(weight, axis=0), 1e-12)
    joined = (weight * score).sum(axis=0)
    return pd.DataFrame(
        {"log2_fold_change": (weight**2 * change).sum(axis=0), "score": joined, "pvalue": 2 * ndtr(-np.abs(joined))}
    )


def describe(designs: list[Design]) -> dict[str, object]:
    """Name the kind of comparison, and count its donors."""
    kinds = {design.paired for design in designs}
    exposed = np.concatenate([[], *(design.matrix[:, -1] for design in designs)])
    return {
        "design": ["untested", "paired" if True in kinds else "unpaired", "partly paired"][len(kinds)],
        "n_condition": int(exposed.sum()),
        "n_reference": int((1 - exposed).sum()),
    }


def adjusted(table: pd.DataFrame, families: list[str]) -> np.ndarray:
    """Adjust p-values over the whole table and within each family, by Benjamini-Hochberg, and take the larger.

    The first alone lets a group with no change borrow the lax threshold of one with many. The second alone finds
    something in one group or another of nearly every study.
    """
    within = table.groupby(families)["pvalue"].transform(false_discovery_control)
    return np.maximum(within.to_numpy(), false_discovery_control(table["pvalue"]))


def expression_tables(
    sums: Mapping[str, Pseudobulk],
    samples: Samples,
    groups: pd.Index,
    features: Mapping[str, pd.Index],
    kinds: Mapping[str, str],
    min_cells: int,
) -> tuple[list[pd.DataFrame], pd.DataFrame]:
    """Test each group in each modality. Gives the tables of features, and one that describes each comparison."""
    panels = {name: _panels(bulk, kinds[name]) for name, bulk in sums.items()}
    tables, comparisons = [], []
    unmeasured: dict[str, None] = {}
    for (code, group), (name, bulk), level in product(enumerate(groups), sums.items(), samples.others):
        usable = bulk.n_cells[code] >= min_cells
        labels = {"group": group, "modality": name, "condition": level}
        designs = samples.designs(level, usable)
        comparisons.append(labels | describe(designs))
        if not designs:
            continue
        counts = bulk.counts[code].astype(np.float64).round()
        rows = np.concatenate([design.rows for design in designs])
        shared = np.concatenate([[], *(own for measured, own in panels[name] if measured[rows].all())]).astype(int)
        sizes = np.ones(len(samples))
        sizes[rows] = size_factors(counts[rows][:, shared] if len(shared) else counts[rows])
        for measured, own in panels[name]:
            if not (parts := samples.designs(level, np.isin(np.arange(len(samples)), rows) & measured)):
                unmeasured |= dict.fromkeys(features[name][own])
                continue
            tested = own[_has_enough_counts(counts[:, own], parts)]
            used = np.concatenate([design.rows for design in parts])
            mean = (counts[np.ix_(used, tested)] / sizes[used, None]).mean(axis=0)
            named = pd.DataFrame(labels | {"feature": features[name][tested], "mean_count": mean})
            tables.append(named.join(compare(counts[:, tested], sizes, parts)))
    if unmeasured:
        logger.warning(
            "Not testing %s in some groups: they are zero throughout so many samples that they seem not to have been "
            "measured there, as after an outer join.",
            listing(unmeasured, 6),
        )
    return [table for table in tables if len(table)], pd.DataFrame(comparisons)


def _panels(bulk: Pseudobulk, kind: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """List each set of samples that measured the same features, as a mask, with those features."""
    measured = measured_in_samples(bulk.counts.sum(axis=0, dtype=np.float64), kind)
    panel = pd.factorize(np.array([column.tobytes() for column in np.packbits(measured, axis=0).T], dtype=object))[0]
    return [(measured[:, own[0]], own) for own in pd.Series(panel).groupby(panel).indices.values()]


def _has_enough_counts(counts: np.ndarray, designs: list[Design]) -> np.ndarray:
    """Keep what half the smaller condition's donors could show. The rule does not see which samples have the counts."""
    used = counts[np.concatenate([design.rows for design in designs])]
    n_exposed = sum(design.matrix[:, -1].sum() for design in designs)
    least = max(MIN_DONORS, min(n_exposed, len(used) - n_exposed) / 2)
    return (used.sum(axis=0) >= _MIN_COUNTS) & ((used > 0).sum(axis=0) >= least)


def report(comparisons: pd.DataFrame, samples: Samples, min_cells: int) -> None:
    """Say what was compared with what, and what could not be."""
    untested = comparisons[comparisons["design"] == "untested"]
    need = f"at least {MIN_DONORS} donors in each condition, each with min_cells={min_cells} cells"
    if len(untested) == len(comparisons):
        raise ValueError(f"Too few replicates: no test has {need}. Use coarser groups, or lower `min_cells`.")
    if len(untested):
        # Only the labels that differ between comparisons are needed to name one.
        telling = [key for key in ("group", "modality", "condition") if key in comparisons]
        telling = [key for key in telling if comparisons[key].nunique() > 1]
        others = [key for key in telling if key != "modality"]
        n_modalities = comparisons["modality"].nunique() if "modality" in telling else 1
        # What is untested in every modality is named once.
        if others and len(untested) == len(untested.drop_duplicates(others)) * n_modalities:
            telling = others
        names = untested[telling].agg(", ".join, axis=1).unique()
        logger.warning("Not testing %s: a test needs %s.", listing(names), need)
    unpaired = comparisons[comparisons["design"] == "unpaired"]
    if len(unpaired) + len(untested) == len(comparisons):
        n_condition, n_reference = unpaired["n_condition"].max(), unpaired["n_reference"].max()
        if comb(n_condition + n_reference, n_condition) <= _FEW_DIVISIONS:
            logger.warning(
                "With %d donors against %d, a batch, sex or genotype often divides them as the condition does, and "
                "its effect is then reported as the condition's. Confirm what you find in more donors.",
                *(n_condition, n_reference),
            )
    kinds = comparisons["design"].drop(untested.index).unique()
    logger.info("Compared %s with %r (%s).", listing(samples.others), samples.reference, " or ".join(kinds))
