"""Peak positions, and their overlap with stretches of the genome."""

import numpy as np
import pandas as pd

from mufacet._io.tables import examples

# Longer than any chromosome, so that all of them fit on one axis.
_CHROMOSOME_SPAN = 2**40


def parse_peaks(names: pd.Index) -> pd.DataFrame:
    """Read chromosome, start and end from names such as ``chr1:1-2``, ``chr1-1-2`` and ``chr1_1_2``."""
    parts = names.astype(str).str.extract(r"^\s*(.+)[:_-](\d+)[:_-](\d+)\s*$")
    unread = parts[0].isna().to_numpy()
    if unread.any():
        raise ValueError(
            f"{unread.sum():,} peak names, such as {examples(names[unread])}, give no position. "
            "Name peaks as 'chr1:1-2', 'chr1-1-2' or 'chr1_1_2'."
        )
    return pd.DataFrame({"chromosome": parts[0], "start": parts[1].astype(np.int64), "end": parts[2].astype(np.int64)})


def _chromosomes(names: pd.Series) -> np.ndarray:
    """Spell UCSC's and Ensembl's chromosome names alike."""
    codes, distinct = pd.factorize(names)
    return distinct.str.casefold().str.removeprefix("chr").str.replace(r"^m$", "mt", regex=True).to_numpy()[codes]


def overlaps(regions: pd.DataFrame, peaks: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of every region and peak that share a base; both are half-open."""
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
    if not touching.any():
        peak_names, gene_names = (
            examples(f"{row.chromosome}:{row.start}-{row.end}" for row in x.drop_duplicates("chromosome").itertuples())
            for x in (peaks, regions)
        )
        raise ValueError(
            f"No peak overlaps any gene's region. Peaks lie at {peak_names} and the regions at {gene_names}. "
            "Use an annotation of the same species and genome build, with the same chromosome names."
        )
    return region[touching], peak[touching]
