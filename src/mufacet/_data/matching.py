"""Finding a model's modalities and features in a query."""

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from mufacet._data.kinds import is_unrelated
from mufacet._data.lookup import Data
from mufacet._data.names import ID_COLUMNS, SYMBOL_COLUMNS, names_in, pair_features
from mufacet._data.peaks import best_overlaps
from mufacet._data.schema import Features, Schema
from mufacet._data.sources import Modalities, Source, find_sources, is_unnamed, named_sources, report_unused
from mufacet._runtime.log import listing, logger

# A modality is mapped if the query has this share of the training data's values, or this many of its features.
MIN_COVERAGE = 1 / 3
MIN_FEATURES = {"rna": 100, "atac": 1_000, "adt": 5, "other": 100}


def match_modalities(data: Data, schema: Schema, modalities: Modalities) -> dict[str, tuple[Source, np.ndarray]]:
    """Give, for each of the model's modalities that the query has, its source and the positions of the features."""
    sources = find_sources(data)
    unclaimed = dict(sources) if modalities is None else {s.name: s for s in named_sources(sources, modalities)}
    # An AnnData that does not say what it holds is known by its features alone.
    named = modalities is not None or not is_unnamed(sources)
    matched: dict[str, Source] = {}
    for name, features in schema.features.items():
        alike = [s for s in unclaimed.values() if s.kind == features.kind != "other" and s.name not in schema.features]
        if named and name in unclaimed:
            matched[name] = unclaimed.pop(name)
        elif named and len(alike) == 1:
            matched[name] = unclaimed.pop(alike[0].name)
    for source in list(unclaimed.values()):
        coverages = {
            name: _sufficiency(features, match_features(features, source.var))
            for name, features in schema.features.items()
            if name not in matched and not is_unrelated(source.name) and _may_be(source, features, named)
        }
        best = max(coverages, key=lambda name: coverages[name], default=None)
        if best is not None and (coverages[best] >= 1 or not named):
            matched[best] = unclaimed.pop(source.name)

    if not matched or (modalities is not None and unclaimed):
        raise ValueError(
            f"The model was trained on {listing(schema.features)}, and none of those matches the query's "
            f"{listing(unclaimed)}. Give the kinds of the modalities to map, as in modalities={{'name': 'rna'}}."
        )
    if modalities is None:
        report_unused(sources, list(matched.values()))
    if absent := [name for name in schema.features if name not in matched]:
        logger.info("Mapping without %s, which the query lacks.", listing(absent))
    return {
        name: (matched[name], _checked_positions(features, matched[name]))
        for name, features in schema.features.items()
        if name in matched
    }


def match_features(features: Features, var: pd.DataFrame) -> np.ndarray:
    """Give the position in ``var`` of each of the model's features, or -1."""
    ids = names_in(var, ID_COLUMNS)
    if features.names.equals(var.index) and (features.ids is None or ids is None or features.ids.equals(ids)):
        return np.arange(len(var))
    # Ids come first, to win a tie: the suffixes that make names unique depend on the order of the features.
    ours, theirs = [features.ids, features.names, features.symbols], [ids, var.index, names_in(var, SYMBOL_COLUMNS)]
    positions = pair_features(ours, theirs)
    if features.kind == "atac" and (positions < 0).any():
        return np.where(positions < 0, best_overlaps(features.names, var.index)[0], positions)
    return positions


def pooling_of(features: Features, var: pd.DataFrame, positions: np.ndarray) -> csr_matrix | None:
    """Give the matrix, a query's peaks by the model's, that adds each to the peak that it overlaps most.

    It is ``None`` where the ``positions`` pair all that overlap one to one.
    """
    targets = np.full(len(var), -1)
    targets[positions[positions >= 0]] = np.flatnonzero(positions >= 0)
    is_paired = np.count_nonzero(targets >= 0) == np.count_nonzero(positions >= 0) == len(var)
    if features.kind != "atac" or (is_paired and features.merged_into is None):
        return None
    if not is_paired:
        by_overlap = best_overlaps(features.names, var.index)[1]
        targets = np.where(by_overlap >= 0, by_overlap, targets)
    found = np.flatnonzero(targets >= 0)
    entries = np.ones(len(found), np.float32), (found, features.holders_of(targets[found]))
    return csr_matrix(entries, shape=(len(var), len(positions)))


def coverage(features: Features, positions: np.ndarray) -> float:
    """Give the share of the training data's non-zero values that lie in the features found."""
    weights = features.detection if features.preferred is None else features.detection * features.preferred
    return float(np.average(positions >= 0, weights=weights if weights.any() else None))


def _sufficiency(features: Features, positions: np.ndarray) -> float:
    """Give how many times over the features found are enough to map with."""
    used = (features.detection > 0) & (True if features.preferred is None else features.preferred)
    return max(
        coverage(features, positions) / MIN_COVERAGE, np.sum(used & (positions >= 0)) / MIN_FEATURES[features.kind]
    )


def _may_be(source: Source, features: Features, named: bool) -> bool:
    return not named or "other" in (source.kind, features.kind) or source.kind == features.kind


def _checked_positions(features: Features, source: Source) -> np.ndarray:
    positions = match_features(features, source.var)
    n_found, share = np.count_nonzero(positions >= 0), coverage(features, positions)
    report = (
        f"Modality {source.name!r} has {n_found:,} of the model's {len(positions):,} features "
        f"({100 * n_found // len(positions)}%), a coverage of {int(100 * share)}% of the values seen in training"
    )
    if _sufficiency(features, positions) < 1:
        remedy = "Use peaks of the same genome build" if features.kind == "atac" else "Name them alike"
        raise ValueError(
            f"{report}; at least {MIN_COVERAGE:.0%}, or {MIN_FEATURES[features.kind]:,} features that it uses, "
            "are needed. Missing features include "
            f"{listing(features.names[positions < 0][:3])}, and the query's look like {listing(source.var.index[:3])}. "
            f"{remedy}, pass the query with its features unfiltered, or leave the modality out with `modalities=`."
        )
    if n_found < len(positions):
        logger.warning("%s. The rest are treated as not measured.", report)
    return positions
