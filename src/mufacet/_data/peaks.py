"""Peaks as stretches of the genome. Peaks that were called apart share no names, so they are matched by overlap."""

import re

import numpy as np
import pandas as pd
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from mufacet._data.names import plain_names

_INTERVAL = re.compile(r"(?P<chromosome>.+?)[:_-](?P<start>\d{1,12})[:_-](?P<end>\d{1,12})")
# Longer than any chromosome, so that all of them fit on one axis.
_CHROMOSOME_SPAN = 2**40
# Two calls of one peak share at least this much of the shorter; neighbouring peaks and bins only touch.
_MIN_OVERLAP = 0.25
# Peaks of one sample seldom overlap. Where this share of them do, several samples' peaks have been joined.
_JOINED_SHARE = 0.2
# A chain of overlaps that is this many times its longest peak is a run of sliding windows, not one peak.
_MAX_CHAIN = 4


def coordinates(names: pd.Index) -> pd.DataFrame:
    """Read ``chr1:1-2``, ``chr1-1-2`` or ``chr1_1_2``. The table is indexed by position, and lacks other names."""
    found = {position: match for position, match in enumerate(map(_INTERVAL.fullmatch, plain_names(names))) if match}
    edges = {edge: np.array([int(match[edge]) for match in found.values()], np.int64) for edge in ("start", "end")}
    chromosomes = np.array([match["chromosome"] for match in found.values()], dtype=object)
    return pd.DataFrame({"chromosome": chromosomes, **edges}, index=np.fromiter(found, np.int64))


def overlapping_pairs(regions: pd.DataFrame, peaks: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Give the rows of every region and peak that share a base; both are half-open."""
    chromosome = pd.factorize(np.concatenate([_chromosomes(x["chromosome"]) for x in (regions, peaks)]))[0]
    region_offset, peak_offset = np.split(chromosome.astype(np.int64) * _CHROMOSOME_SPAN, [len(regions)])
    start, end = (regions[edge].to_numpy() + region_offset for edge in ("start", "end"))
    peak_start, peak_end = (peaks[edge].to_numpy() + peak_offset for edge in ("start", "end"))

    order = np.argsort(peak_start, kind="stable")
    first = np.searchsorted(np.maximum.accumulate(peak_end[order]), start, side="right")
    n_near = np.maximum(np.searchsorted(peak_start[order], end) - first, 0)
    region = np.repeat(np.arange(len(regions)), n_near)
    peak = order[np.arange(len(region)) + np.repeat(first - np.cumsum(n_near) + n_near, n_near)]
    touching = peak_end[peak] > start[region]
    return region[touching], peak[touching]


def merge_targets(names: pd.Index) -> np.ndarray | None:
    """Give, for each peak of joined samples, the first of the calls of the same peak; ``None`` if there are no such."""
    peaks = coordinates(names)
    pairs = _same_peaks(peaks, peaks)
    if len(pairs) <= len(peaks):
        return None
    graph = coo_matrix((np.ones(len(pairs)), (pairs["first"], pairs["second"])), shape=(len(names), len(names)))
    peaks = peaks.assign(length=peaks["end"] - peaks["start"], position=peaks.index)
    chains = peaks.groupby(connected_components(graph, directed=False)[1][peaks.index])
    span = chains["end"].transform("max") - chains["start"].transform("min")
    merged = (chains["end"].transform("size") > 1) & (span <= _MAX_CHAIN * chains["length"].transform("max"))
    if merged.sum() < _JOINED_SHARE * len(names):
        return None
    targets = np.arange(len(names))
    targets[peaks.index[merged]] = chains["position"].transform("min")[merged]
    return targets


def best_overlaps(ours: pd.Index, theirs: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Give the position in the other list of the peak that each of ours, and each of theirs, overlaps most, or -1."""
    pairs = _same_peaks(coordinates(ours), coordinates(theirs)).sort_values("share", kind="stable")
    forth, back = np.full(len(ours), -1), np.full(len(theirs), -1)
    # Of several assignments to one place, the last and largest stays.
    forth[pairs["first"]], back[pairs["second"]] = pairs["second"], pairs["first"]
    return forth, back


def _same_peaks(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """List the positions of the pairs that are calls of one peak, with the ``share`` of their union that both cover."""
    one, other = (peaks.iloc[rows] for peaks, rows in zip((first, second), overlapping_pairs(first, second)))
    starts, ends = (np.stack([one[edge], other[edge]]) for edge in ("start", "end"))
    shared = ends.min(0) - starts.max(0)
    pairs = pd.DataFrame({"first": one.index, "second": other.index, "share": shared / (ends.max(0) - starts.min(0))})
    return pairs[shared >= _MIN_OVERLAP * (ends - starts).min(0)]


def _chromosomes(names: pd.Series) -> np.ndarray:
    """Spell UCSC's and Ensembl's chromosome names alike."""
    codes, distinct = pd.factorize(names)
    plain = [str(name).casefold().removeprefix("chr") for name in distinct]
    return np.array(["mt" if name == "m" else name for name in plain], dtype=object)[codes]
