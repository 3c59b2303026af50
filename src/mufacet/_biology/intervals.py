"""Peaks in the regions of genes, with errors for names and annotations that do not fit."""

import numpy as np
import pandas as pd

from mufacet._data.names import find_features
from mufacet._data.peaks import coordinates, overlapping_pairs
from mufacet._io.tables import examples
from mufacet._runtime.log import logger

_PROMOTER_BASES = 500
_SHIFT_BASES = 50_000
# So many chance hits are needed to tell that there are no more at the true starts.
_MIN_CHANCE_HITS = 30


def parse_peaks(names: pd.Index) -> pd.DataFrame:
    """Read chromosome, start and end from every name."""
    peaks = coordinates(names)
    if len(unread := names.delete(peaks.index)):
        raise ValueError(
            f"{len(unread):,} peak names, such as {examples(unread)}, give no position. "
            "Name peaks as 'chr1:1-2', 'chr1-1-2' or 'chr1_1_2'."
        )
    return peaks


def overlaps(regions: pd.DataFrame, peaks: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of every region and peak that share a base, of which there must be some."""
    region, peak = overlapping_pairs(regions, peaks)
    if not len(region):
        peak_names, gene_names = (
            examples(f"{row.chromosome}:{row.start}-{row.end}" for row in x.drop_duplicates("chromosome").itertuples())
            for x in (peaks, regions)
        )
        raise ValueError(
            f"No peak overlaps any gene's region. Peaks lie at {peak_names} and the regions at {gene_names}. "
            "Use an annotation of the same species and genome build, with the same chromosome names."
        )
    return region, peak


def transcription_starts(loci: pd.DataFrame) -> np.ndarray:
    """Give each locus's first base, on its own strand."""
    return np.where(loci["reverse"], loci["end"] - 1, loci["start"])


def check_build(loci: pd.DataFrame, peaks: pd.DataFrame) -> None:
    """Warn if peaks do not favour the genes' starts. Promoters are open, but another build puts them elsewhere."""

    def n_open(shift: int) -> int:
        at = transcription_starts(loci) + shift
        promoters = loci.assign(start=at - _PROMOTER_BASES, end=at + _PROMOTER_BASES)
        return len(np.unique(overlapping_pairs(promoters, peaks)[0]))

    found, by_chance = n_open(0), n_open(_SHIFT_BASES)
    # Bins cover most of the genome, and so favour nothing.
    if _MIN_CHANCE_HITS <= by_chance < len(loci) / 3 and found < 2 * by_chance:
        logger.warning(
            "Peaks lie at %d of the genes' starts, and at %d of as many places nearby. Promoters should be far more "
            "often open: the annotation seems to be of another genome build or species than the peaks.",
            *(found, by_chance),
        )


def genes_of_loci(loci: pd.DataFrame, var: pd.DataFrame) -> np.ndarray:
    """Give each locus's position in ``var``, or -1.

    An identifier comes before a name, because symbols change between releases and some are shared.
    """
    has_id = (loci["id"] != loci["gene"]).to_numpy()
    by_id, by_name = np.where(has_id, find_features(loci["id"], var), -1), find_features(loci["gene"], var)
    return np.where(by_id >= 0, by_id, np.where(has_id & np.isin(by_name, by_id), -1, by_name))
