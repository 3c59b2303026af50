"""Choosing the facets to return, with their numbers of clusters given or not."""

import math
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from mufacet._cluster.cut import cut
from mufacet._facets.crossing import CrossingSearch, combined, compact, fit_jointly, n_levels
from mufacet._facets.evidence import consistency, crossing_score, depth_share, held_out_gaps, independence, strength
from mufacet._facets.main_facet import main_facet
from mufacet._facets.mixture import fit_mixture, on_grid
from mufacet._facets.splits import CLEAN

MAX_DEPTH_SHARE = 0.5
MAX_COMBINATIONS = 1024
_CONFIRMED_CONSISTENCY = 0.45
_CONFIRMED_INDEPENDENCE = 0.75
_MIN_NOVELTY = 0.3
_PLAUSIBLE = 0.45
_LARGEST_CROSSING = 4


@dataclass(frozen=True)
class Choice:
    """The facets to return, and those that are modelled only so that they do not distort them."""

    offered: list[Tensor]
    hidden: list[Tensor]


def choose_freely(search: CrossingSearch, depths: Tensor) -> Choice:
    """Keep every facet that passes its tests and does not follow depth."""
    facets = _with_main_facet(search, search.discover(divide_all=True))
    follows = [_depth_share(search, facets, number, depths) >= MAX_DEPTH_SHARE for number in range(len(facets))]
    offered = [labels for labels, is_depth in zip(facets, follows, strict=True) if not is_depth]
    hidden = [labels for labels, is_depth in zip(facets, follows, strict=True) if is_depth]
    if not offered and not search.known:
        labels = torch.as_tensor(cut(search.points, None, search.seed).labels, device=search.points.device)
        return Choice([compact(labels)], [])
    return Choice(offered, hidden)


def choose_counted(search: CrossingSearch, n_clusters: list[int], depths: Tensor) -> Choice:
    """Find a facet for each number, from the fewest clusters to the most; the last is the main one."""
    *crossing, main_k = sorted(n_clusters)
    found = search.discover(divide_all=max(crossing, default=2) > 2, max_facets=len(n_clusters) + 1)
    spare, hidden = _ranked(search, found, depths)
    offered: list[Tensor] = []
    for k in crossing:
        misses = [(abs(n_levels(labels) - k), abs(n_levels(labels) - main_k)) for labels in spare]
        # A facet whose number of clusters is nearer to the main one's is left for that.
        suitable = [(miss, number) for number, (miss, main_miss) in enumerate(misses) if miss <= main_miss]
        if suitable:
            start = spare.pop(min(suitable)[1])
        else:
            start = _best_guess(search, [*offered, *hidden, *spare], None if spare else main_k, depths)
        offered.append(search.force(k, [*offered, *hidden], start))

    # With cell types given, or few clusters asked for, the last facet may be one more that crosses the rest.
    rival = None
    if main_k <= _LARGEST_CROSSING and (spare or search.known):
        start = spare[0] if spare else _best_guess(search, [*offered, *hidden], None, depths)
        rival = search.force(main_k, [*offered, *hidden], start) if search.known or n_levels(start) == main_k else None

    unasked = _clean(search, offered, spare)
    while math.prod([*n_clusters, *map(n_levels, [*search.known, *hidden, *unasked])]) > MAX_COMBINATIONS:
        if not (unasked or hidden):
            break
        (unasked or hidden).pop()
    main = main_facet(search.points, [*search.known, *offered, *hidden, *unasked], main_k, search.seed)
    merit = _merit(search, [main, *offered], depths)
    if rival is not None and _merit(search, [rival, *offered], depths) > merit:
        return Choice([*offered, rival], [*hidden, *(labels for labels in unasked if labels is not spare[0])])
    weaker = [labels for labels in unasked if _merit(search, [labels, *offered], depths) < merit]
    weaker = [labels for labels in weaker if _margin(search.points, [labels, main]) >= 1]
    if len(weaker) < len(unasked):
        # What outweighs the main facet, or does not cross it, belongs in it.
        main = main_facet(search.points, [*search.known, *offered, *hidden, *weaker], main_k, search.seed)
    return Choice([*offered, main], [*hidden, *weaker])


def _with_main_facet(search: CrossingSearch, crossing: list[Tensor]) -> list[Tensor]:
    """Add the clusters that are left, if they are real, and give up any facet that turns out not to cross the rest."""
    main = main_facet(search.points, [*search.known, *crossing], None, search.seed)
    facets = [*crossing, main] if n_levels(main) > 1 and _is_facet(search, main, crossing) else crossing
    # Pair by pair, or two halves of one facet would be vouched for by their crossing a third.
    pairs, points = list(combinations(range(len(facets)), 2)), search.residual([])
    margins = [_margin(points, [facets[i], facets[j]]) for i, j in pairs]
    if min(margins, default=1) >= 1:
        return facets
    # Of the worst pair, the facet found later goes; the main one is always cut anew.
    first, second = pairs[margins.index(min(margins))]
    worst = second if second < len(crossing) else first
    return _with_main_facet(search, [*crossing[:worst], *crossing[worst + 1 :]])


def _margin(points: Tensor, pair: list[Tensor]) -> float:
    """Give a number above 1 if the first facet is independent enough of the second, and consistent enough across it."""
    grid = on_grid(pair, (n_levels(pair[0]), n_levels(pair[1])))
    mixture, _ = fit_mixture(points, grid, n_iter=1)
    return min(
        float(independence(mixture, 0)) / _CONFIRMED_INDEPENDENCE,
        float(consistency(mixture, 0)) / _CONFIRMED_CONSISTENCY,
    )


def _is_facet(search: CrossingSearch, labels: Tensor, others: list[Tensor]) -> bool:
    """Tell whether clusters have a gap somewhere, and are more than a restatement of the other facets."""
    mixture, probabilities = fit_jointly(search.points, [labels, *others], search.known, 10)
    pairs = held_out_gaps(search.points, probabilities, 0, search.seed)
    return any(gap.is_real for gap in pairs) and bool(independence(mixture, 0) >= _MIN_NOVELTY)


def _ranked(search: CrossingSearch, facets: list[Tensor], depths: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Order facets by the strength that depth does not account for, and set aside those that mostly follow it."""
    if not facets:
        return [], []
    mixture = search.polish(facets)[1]
    shares = [_depth_share(search, facets, number, depths) for number in range(len(facets))]
    # Half of the main facet can be strong and just pass the tests, so a doubtful crossing costs dearly.
    doubts = [min(1, float(crossing_score(mixture, number)) / CLEAN) ** 4 for number in range(len(facets))]
    merits = [float(strength(mixture, number)) * (1 - shares[number]) * doubts[number] for number in range(len(facets))]
    order = sorted(range(len(facets)), key=lambda number: -merits[number])
    return (
        [facets[number] for number in order if shares[number] < MAX_DEPTH_SHARE],
        [facets[number] for number in order if shares[number] >= MAX_DEPTH_SHARE],
    )


def _best_guess(search: CrossingSearch, others: list[Tensor], main_k: int | None, depths: Tensor) -> Tensor:
    """Give a split where none is real, looking past one that follows depth or only divides the main clusters."""
    split = search.split(others)
    if main_k is not None and split.crossing < _PLAUSIBLE:
        others = [*others, main_facet(search.points, [*search.known, *others], main_k, search.seed)]
        split = search.split(others)
    if _depth_share(search, [split.labels, *others], 0, depths) < MAX_DEPTH_SHARE / 2:
        return split.labels
    return search.split([*others, split.labels]).labels


def _clean(search: CrossingSearch, offered: list[Tensor], spare: list[Tensor]) -> list[Tensor]:
    """Keep the spare facets that cross the rest so plainly that they cannot be part of the main one."""
    if not spare:
        return []
    mixture = search.polish([*spare, *offered])[1]
    return [labels for axis, labels in enumerate(spare) if crossing_score(mixture, axis) >= CLEAN]


def _merit(search: CrossingSearch, facets: list[Tensor], depths: Tensor) -> float:
    """Give the first facet's strength, less the share of it that depth accounts for."""
    mixture, _ = fit_jointly(search.points, facets, search.known, 1)
    return float(strength(mixture, 0)) * (1 - _depth_share(search, facets, 0, depths))


def _depth_share(search: CrossingSearch, facets: list[Tensor], number: int, depths: Tensor) -> float:
    others = [*search.known, *facets[:number], *facets[number + 1 :]]
    return depth_share(facets[number], combined(search.points, others), depths)
