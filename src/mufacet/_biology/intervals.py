"""Peaks in the regions of genes, with errors for names and annotations that do not fit."""

import numpy as np
import pandas as pd

from mufacet._data.names import find_features
from mufacet._data.peaks import coordinates, overlapping_pairs
from mufacet._io.tables import examples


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


def genes_of_loci(loci: pd.DataFrame, var: pd.DataFrame) -> np.ndarray:
    """Give each locus's position in ``var``, or -1.

    An identifier comes before a name, because symbols change between releases and some are shared.
    """
    has_id = (loci["id"] != loci["gene"]).to_numpy()
    by_id, by_name = np.where(has_id, find_features(loci["id"], var), -1), find_features(loci["gene"], var)
    return np.where(by_id >= 0, by_id, np.where(has_id & np.isin(by_name, by_id), -1, by_name))
