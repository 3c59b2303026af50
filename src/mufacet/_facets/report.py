"""What speaks for each facet, as a table and in words."""

import math

import pandas as pd
from sklearn.metrics import adjusted_rand_score
from torch import Tensor

from mufacet._facets.choice import MAX_DEPTH_SHARE
from mufacet._facets.crossing import combined
from mufacet._facets.evidence import (
    MAX_PVALUE,
    Gap,
    consistency,
    depth_share,
    gaps,
    independence,
    refit_on_halves,
    strength,
)
from mufacet._facets.mixture import Mixture, labels_of, only

COLUMNS = ["n_clusters", "strength", "stability", "gap", "pvalue", "consistency", "independence", "depth_share"]
_SPLITS = 3
_REDUNDANT = 0.6


def evidence_table(
    points: Tensor, mixture: Mixture, probabilities: Tensor, strata: Tensor, depths: Tensor, seed: int
) -> pd.DataFrame:
    """Give a row for each axis of a joint mixture but the last, which holds the known ``strata``."""
    axes = range(len(mixture.shape) - 1)
    halves, placed, included = refit_on_halves(points, probabilities, _SPLITS, seed, only(strata, mixture.shape[-1]))
    labels = [labels_of(probabilities, axis)[0] for axis in axes]
    rows = []
    for axis in axes:
        refits = labels_of(placed, axis).numpy(force=True)
        pairs = gaps(points, halves, placed, ~included[:2], axis)
        gap = Gap(sum(pair.between for pair in pairs), sum(pair.peak for pair in pairs))
        alone = math.prod(mixture.shape) == mixture.shape[axis]
        others = combined(points, [strata, *labels[:axis], *labels[axis + 1 :]])
        rows.append(
            [
                mixture.shape[axis],
                float(strength(mixture, axis)),
                sum(map(adjusted_rand_score, refits[::2], refits[1::2])) / _SPLITS,
                gap.depth,
                gap.pvalue,
                math.nan if alone else float(consistency(mixture, axis)),
                math.nan if alone else float(independence(mixture, axis)),
                depth_share(labels[axis], others, depths) if depths.shape[1] else math.nan,
            ]
        )
    return pd.DataFrame(rows, columns=COLUMNS, dtype=float).astype({"n_clusters": int})


def summary(evidence: pd.DataFrame, set_aside: pd.DataFrame, *, chosen: bool, guided: bool) -> str:
    """Say what was found; ``chosen`` tells whether the number of facets came from the data."""
    besides = " besides the given labels" if guided else ""
    *first, last = [str(k) for k in evidence["n_clusters"]] or [""]
    if evidence.empty:
        sentences = [f"Found no facet{besides}."]
    elif last == "1" and not first:
        sentences = ["Found no clusters: the one facet holds all cells together."]
    elif first:
        sentences = [
            f"Found {len(evidence)} facets, of {', '.join(first)} and {last} clusters{besides and ',' + besides}."
        ]
    else:
        sentences = [f"Found 1 facet, of {last} clusters{besides and ',' + besides}."]
        if chosen:
            sentences.append("There is no evidence of another." if guided else "There is no evidence of a second.")
    follows_depth = set_aside["depth_share"] >= MAX_DEPTH_SHARE
    if follows_depth.any():
        sentences.append("A split that follows sequencing depth was set aside.")
    if not follows_depth.all():
        sentences.append("There are more facets than were asked for; n_clusters=None returns them all.")
    return " ".join(sentences)


def doubts(evidence: pd.DataFrame, n_halvings: list[int]) -> list[str]:
    """List the reasons not to take a returned facet at face value."""
    found = []
    for (name, row), halvings in zip(evidence.iterrows(), n_halvings, strict=True):
        if row["pvalue"] > MAX_PVALUE:
            found.append(f"{name} has no clear gap between clusters (p = {row['pvalue']:.2g}): it may cut a continuum.")
        if row["depth_share"] >= MAX_DEPTH_SHARE and row["n_clusters"] > 1:
            found.append(f"{name} follows sequencing depth, which explains {row['depth_share']:.0%} of it.")
        if row["independence"] < _REDUNDANT:
            found.append(f"{name} is not independent: the other labels explain {1 - row['independence']:.0%} of it.")
        if halvings:
            found.append(f"The data do not fill the clusters of {name}: {halvings} came from halving a larger one.")
    return found
