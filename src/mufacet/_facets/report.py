"""What speaks for each facet, as a table and in words."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from scipy.sparse.csgraph import minimum_spanning_tree
from sklearn.metrics import adjusted_rand_score
from torch import Tensor
from torch.nn.functional import normalize

from mufacet._facets.evidence import MAX_PVALUE, Gap, at_equal_depth, consistency, split_gap
from mufacet._facets.sample import MAX_EXPLAINED, Sample, combined, explained, level_means, n_levels, strength
from mufacet._facets.splits import MIN_SHARE
from mufacet._linalg.kmeans import group_means

COLUMNS = ["n_clusters", "strength", "stability", "gap", "pvalue", "consistency", "independence", "depth_share"]


def evidence_table(cells: Sample, facets: list[Tensor], refits: list[list[Tensor]]) -> pd.DataFrame:
    """Give a row for each facet; ``refits`` holds the facets as two disjoint halves of the cells settle them."""
    rows = []
    for axis, labels in enumerate(facets):
        others = combined(cells.known, *facets[:axis], *facets[axis + 1 :])
        gap, parallel, depth_share = _between_neighbors(replace(cells, clusters=others), combined(labels))
        crossing = [parallel, 1 - explained(labels, others)] if others.any() else [math.nan, math.nan]
        share = strength(cells.points - level_means(cells.points, others), labels) / float(cells.points.var(0).sum())
        stability = adjusted_rand_score(*(refit[axis] for refit in refits))
        rows.append([len(labels.unique()), share, stability, gap.depth, gap.pvalue, *crossing, depth_share])
    return pd.DataFrame(rows, columns=COLUMNS, dtype=float).astype({"n_clusters": int})


def _between_neighbors(cells: Sample, labels: Tensor) -> tuple[Gap, float, float]:
    """Pool the gap, consistency and share of depth over the pairs of levels in the shortest tree that joins them."""
    means = group_means(cells.points, labels, n_levels(labels))[0]
    edges = minimum_spanning_tree(torch.cdist(means, means).add(1).triu(1).numpy()).nonzero()
    rows = [[0, 0, 0.0, 0.0, 1e-9]]
    for first, second in zip(*edges, strict=True):
        inside = (labels == first) | (labels == second)
        pair, split = cells[inside], (labels[inside] == second).long()
        gap, equal = split_gap(pair, split), at_equal_depth(pair, split)
        within = torch.cat([split[:, None], pair.depths], 1)
        within = normalize(within - level_means(within, pair.clusters), dim=0)
        depth_share = float(max((within[:, 0] @ within[:, 1:]).square(), default=math.nan))
        rows.append([gap.between, gap.peak, len(pair) * consistency(equal, split), len(pair) * depth_share, len(pair)])
    between, peak, parallel, by_depth, n_cells = np.sum(rows, axis=0).tolist()
    return Gap(int(between), int(peak)), parallel / n_cells, by_depth / n_cells


def summary(evidence: pd.DataFrame, set_aside: pd.DataFrame, n_cells: int, *, chosen: bool, guided: bool) -> str:
    """Say what was found among ``n_cells`` and, if the number of facets was ``chosen``, what could have been missed."""
    besides = " besides the given labels" if guided else ""
    *first, last = [str(k) for k in evidence["n_clusters"]] or [""]
    if evidence.empty:
        sentences = [f"Found no facet{besides}."]
    elif last == "1" and not first:
        sentences = ["Found no clusters: the one facet holds all cells together."]
    else:
        facets = f"{len(evidence)} facets, of {', '.join(first)} and {last}" if first else f"1 facet, of {last}"
        sentences = [f"Found {facets} clusters{besides and ',' + besides}."]
    if (set_aside["reason"] == "depth").any():
        sentences.append("A split that follows sequencing depth, and has no gap at equal depth, was set aside.")
    if (set_aside["reason"] != "depth").any():
        sentences.append("There are more facets than were asked for; n_clusters=None returns them all.")
    if chosen:
        sentences.append(
            f"The search of {n_cells:,} cells looked for shifts that move most cell types and leave a gap. It would "
            f"miss an effect that is weak, graded, confined to some types or to under {MIN_SHARE:.0%} of the cells, or "
            "removed by batch_key. To test a known condition, use tl.differential_expression."
        )
    return " ".join(sentences)


def doubts(evidence: pd.DataFrame, n_halvings: list[int]) -> list[str]:
    """List the reasons not to take a returned facet at face value."""
    found = []
    for (name, row), halvings in zip(evidence.iterrows(), n_halvings, strict=True):
        if row["pvalue"] > MAX_PVALUE:
            found.append(f"{name} has no clear gap between clusters (p = {row['pvalue']:.2g}): it may cut a continuum.")
        if row["depth_share"] >= MAX_EXPLAINED:
            found.append(f"{name} goes with sequencing depth, which predicts {row['depth_share']:.0%} of it.")
        if row["independence"] < 1 - MAX_EXPLAINED:
            found.append(f"{name} is not independent: the other labels explain {1 - row['independence']:.0%} of it.")
        if halvings:
            found.append(f"The data do not fill the clusters of {name}: {halvings} came from halving a larger one.")
    return found
