"""Features that say nothing of a cell's biology: sample tags, isotype controls, and those that the user names."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import translate

import numpy as np
import pandas as pd
from scipy.optimize import nnls
from scipy.sparse import csc_matrix, csr_matrix, hstack

from mufacet._data.chunk import Chunk, Counts
from mufacet._data.names import plain_names
from mufacet._data.schema import Features
from mufacet._runtime.log import listing, logger

TAG, ISOTYPE, EXCLUDED = "sample tag", "isotype control", "excluded"
_NAMED = {
    TAG: re.compile(r"hash(ing|tag|\W|_|\d|$)|(^|[^a-z])(hto|cmo|lmo)([^a-z]|$)|sample.?tag|multi.?seq", re.IGNORECASE),
    ISOTYPE: re.compile(
        r"isotype|iso($|[^a-z])|ig[gm].*(control|ctrl)|(control|ctrl|mouse|rat|hamster).?ig[gm]|^igg(1|2a|2b)($|[\W_])",
        re.IGNORECASE,
    ),
}
# A tag is on or off, with this many standard deviations between the two, ...
MIN_SEPARATION = 3.5
# ... the features that rise with it most explain less of it than this, unlike a lineage marker's, ...
MAX_EXPLAINED = 0.25
N_COMPANIONS = 20
# ... and this share of the cells have exactly one of the tags; the rest are doublets or unstained.
MIN_SINGLETS = 0.7
MIN_CELLS = 100


def select(features: dict[str, Features], patterns: Sequence[str], argument: str) -> dict[str, list[int]]:
    """Find in each modality the features that have one of some names, or match one of some patterns such as "MT-*"."""
    found: dict[str, set[int]] = {name: set() for name in features}
    is_used = np.zeros(len(patterns), dtype=bool)
    for name, own in features.items() if len(patterns) else ():
        positions = own.find(patterns)
        found[name].update(positions[positions >= 0].tolist())
        is_used |= positions >= 0
        for number in (n for n, pattern in enumerate(patterns) if positions[n] < 0 and set("*?[") & set(pattern)):
            for names in (names for names in (own.names, own.symbols) if names is not None):
                matches = np.flatnonzero(plain_names(names).str.match(translate(patterns[number]), case=False))
                found[name].update(matches.tolist())
                is_used[number] |= bool(len(matches))
    if not is_used.any() and len(patterns):
        raise ValueError(f"`{argument}` matches no feature: {listing(patterns)}. Give names, or patterns like 'MT-*'.")
    if not is_used.all():
        logger.warning("`%s` has entries that match no feature: %s.", argument, listing(np.array(patterns)[~is_used]))
    return {name: sorted(positions) for name, positions in found.items()}


def with_controls_aside(name: str, features: Features, excluded: list[int], cells: Chunk | None) -> Features:
    """Set aside the ``excluded`` features and, given a sample of ``cells`` with antibodies, the controls among them."""
    reasons = {EXCLUDED: excluded}
    if cells is not None:
        names = plain_names(features.names)
        reasons |= {why: [i for i, x in enumerate(names) if pattern.search(x)] for why, pattern in _NAMED.items()}
        reasons[TAG] = sorted({*reasons[TAG], *_tags_by_counts(name, names, cells)})
    set_aside: dict[str, list[int]] = {}
    for reason, positions in reasons.items():
        taken = set() if reason == EXCLUDED else {*features.trusted}.union(*set_aside.values())
        if positions := [position for position in positions if position not in taken]:
            set_aside[reason] = positions
    for reason, positions in set_aside.items():
        if reason != EXCLUDED:
            message = "Modality %r: leaving the %ss %s out of the embedding. `keep_features=` overrules that."
            logger.warning(message, name, reason, listing(features.names[positions]))
    return replace(features, set_aside=set_aside)


def _tags_by_counts(name: str, names: pd.Index, cells: Chunk) -> list[int]:
    """Find antibodies of which each cell has exactly one, and that nothing else goes with."""
    cells = cells.take(cells.counts[name].measured)
    if len(cells) < MIN_CELLS or cells.counts[name].normalized:
        return []
    logged = np.log1p(cells.counts[name].matrix.toarray())
    is_on, separation = _two_levels(logged)
    switches = np.flatnonzero(separation > MIN_SEPARATION)
    if len(switches) < 2:
        return []
    # Cells differ in how much of any antibody they take up, which would make all of them correlate.
    others = [_logged(counts) for key, counts in cells.counts.items() if key != name]
    residuals = logged - np.median(logged - np.median(logged, axis=0), axis=1, keepdims=True)
    features = hstack([csr_matrix(residuals), *others], format="csc")
    lone = switches[_explained(features, is_on[:, switches], switches) < MAX_EXPLAINED]
    tags = lone[np.linalg.lstsq(is_on[:, lone].astype(float), np.ones(len(cells)))[0] > 0.5]
    untagged = is_on[:, tags].sum(axis=1) == 0
    # The tag of a sample with a biology of its own does go with other features, but fills the gap that the rest leave.
    fills = [switch for switch in switches if untagged[is_on[:, switch]].mean() > MIN_SINGLETS]
    whole = [*tags, *fills] if len(fills) < len(tags) else list(tags)
    antigens = {found[0].upper() for tag in whole if (found := re.match(r"CD\d+[a-z]*", names[tag], re.IGNORECASE))}
    if len(tags) < 2 or len(antigens) == len(whole) or np.mean(is_on[:, whole].sum(axis=1) == 1) < MIN_SINGLETS:
        return []
    return [int(tag) for tag in whole]


def _two_levels(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split each column by Otsu's threshold; give the upper side, and the gap in standard deviations within sides."""
    ordered, n = np.sort(values, axis=0).astype(np.float64), len(values)
    n_low = np.arange(1, n)[:, None]
    sums = ordered.cumsum(axis=0)[:-1]
    gaps = (ordered.sum(axis=0) - sums) / (n - n_low) - sums / n_low
    between = gaps**2 * n_low * (n - n_low) / n**2
    best = between.argmax(axis=0), np.arange(values.shape[1])
    # Counts of zero and one would otherwise pass for two tight levels.
    return values > ordered[best], gaps[best] / np.sqrt(np.maximum(ordered.var(axis=0) - between[best], 0.2))


def _logged(counts: Counts) -> csr_matrix:
    depths = np.maximum(np.asarray(counts.matrix.sum(axis=1)), 1e-30)
    return csr_matrix(counts.matrix.multiply(depths.mean() / depths)).log1p()


def _explained(features: csc_matrix, targets: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Give each target's R squared, with non-negative weights, on the features but its ``own`` that go with it most."""
    targets = (targets - targets.mean(axis=0)) / targets.std(axis=0)
    variances = np.asarray(features.power(2).mean(axis=0) - np.square(features.mean(axis=0))).T
    correlations = features.T @ targets / np.sqrt(np.maximum(variances, 1e-12))
    correlations[own, np.arange(len(own))] = -np.inf
    # The companions are chosen among many, so in few cells only few may be fitted.
    n_companions = min(N_COMPANIONS, len(correlations) - 1, len(targets) // MIN_CELLS)
    explained = []
    for target, column in zip(targets.T, correlations.T, strict=True):
        companions = features[:, np.argsort(-column)[:n_companions]].toarray()
        explained.append(1 - nnls(companions - companions.mean(axis=0), target)[1] ** 2 / len(target))
    return np.array(explained)
