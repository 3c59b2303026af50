"""Finding a model's modalities and features in a query."""

import numpy as np
import pandas as pd

from mufacet._data.kinds import is_unrelated, plain_peak_names
from mufacet._data.lookup import Data
from mufacet._data.schema import Features, Schema, feature_ids
from mufacet._data.sources import Modalities, Source, find_sources, is_unnamed, named_sources, report_unused
from mufacet._runtime.log import listing, logger

MIN_COVERAGE = 1 / 3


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
            name: coverage(features, match_features(features, source.var))
            for name, features in schema.features.items()
            if name not in matched and not is_unrelated(source.name) and _may_be(source, features, named)
        }
        best = max(coverages, key=lambda name: coverages[name], default=None)
        if best is not None and (coverages[best] >= MIN_COVERAGE or not named):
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
    """Give the position in ``var`` of each of the model's features, or -1, by whichever of names and ids finds most."""
    ids = feature_ids(var)
    if features.names.equals(var.index) and (features.ids is None or ids is None or features.ids.equals(ids)):
        return np.arange(len(var))
    ours, theirs = features.names.astype(str), var.index.astype(str)
    if features.kind == "atac":
        ours, theirs = plain_peak_names(ours), plain_peak_names(theirs)
    # Ids come first, to win a tie: the suffixes that make names unique depend on the order of the features.
    pairs = [(features.ids, ids), (ours, theirs), (features.ids, theirs), (ours, ids)]
    options = [_positions(wanted, held) for wanted, held in pairs if wanted is not None and held is not None]
    return max(options, key=lambda positions: np.count_nonzero(positions >= 0))


def coverage(features: Features, positions: np.ndarray) -> float:
    """Give the share of the training data's non-zero values that lie in the features found."""
    weights = features.detection if features.preferred is None else features.detection * features.preferred
    return float(np.average(positions >= 0, weights=weights if weights.any() else None))


def _may_be(source: Source, features: Features, named: bool) -> bool:
    return not named or "other" in (source.kind, features.kind) or source.kind == features.kind


def _positions(wanted: pd.Index, held: pd.Index) -> np.ndarray:
    if wanted.is_unique and held.is_unique:
        return held.get_indexer(wanted)
    positions = _numbered(held).get_indexer(_numbered(wanted))
    # Features that share a name can be told apart only if all are there and the order has been kept.
    n_wanted, n_held = (names.value_counts().reindex(wanted, fill_value=0).to_numpy() for names in (wanted, held))
    order_kept = (np.diff(positions[(positions >= 0) & (n_wanted == n_held)]) > 0).all()
    return np.where((n_wanted == n_held) & (order_kept | (n_wanted == 1)), positions, -1)


def _numbered(names: pd.Index) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([names, pd.Series(names).groupby(names.to_numpy()).cumcount()])


def _checked_positions(features: Features, source: Source) -> np.ndarray:
    positions = match_features(features, source.var)
    n_found, share = np.count_nonzero(positions >= 0), coverage(features, positions)
    report = (
        f"Modality {source.name!r} has {n_found:,} of the model's {len(positions):,} features "
        f"({100 * n_found // len(positions)}%), a coverage of {int(100 * share)}% of the values seen in training"
    )
    if share < MIN_COVERAGE:
        remedy = "Count the query's fragments in the model's peaks" if features.kind == "atac" else "Name them alike"
        raise ValueError(
            f"{report}; at least {MIN_COVERAGE:.0%} is needed. Missing features include "
            f"{listing(features.names[positions < 0][:3])}, and the query's look like {listing(source.var.index[:3])}. "
            f"{remedy}, pass the query with its features unfiltered, or leave the modality out with `modalities=`."
        )
    if n_found < len(positions):
        logger.warning("%s. The rest are treated as not measured.", report)
    return positions
