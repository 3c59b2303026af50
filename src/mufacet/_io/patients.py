"""Which sample belongs to which patient, and which one of a patient's samples stands for the tumour."""

import numpy as np
import pandas as pd

from mufacet._io.tables import examples, names_of, words
from mufacet._runtime.log import logger

# In "TCGA-02-0001-01A-11R" the patient is followed by the type of sample: 01 to 09 tumours, 10 to 19 normal tissue.
_BARCODE = r"^((?:tcga|target)-\w+-\w+)-(\d\d)(?:[a-z]|-|$).*"


def _keys(names: pd.Series) -> pd.Series:
    """Spell names alike, also after R has turned their dashes into dots."""
    return names_of(names).str.casefold().str.replace(r"[._]", "-", regex=True).reset_index(drop=True)


def pair_samples(cohort: list[pd.Series], samples: pd.Series) -> pd.DataFrame:
    """Pair each ``row`` of a cohort with each ``sample`` of the same name, by whichever of its columns pairs most.

    If no name agrees, a sample's name may extend the patient's, as "P-0001-T01" does "P-0001".
    """
    theirs, *columns = (_keys(x).str.replace(_BARCODE, r"\1-\2", regex=True).dropna() for x in (samples, *cohort))
    stems = theirs.map(lambda name: [name[:i] for i, letter in enumerate(name) if letter == "-"]).explode().dropna()
    for names in (theirs, stems):
        found = names.astype(object).rename_axis("sample").reset_index(name="key")
        options = [found.merge(own.rename_axis("row").reset_index(name="key")) for own in columns]
        pairs = max(options, key=lambda pairs: pairs["row"].nunique())
        if len(pairs):
            break
    return pairs[["row", "sample"]].sort_values(["row", "sample"], ignore_index=True)


def one_a_patient(patients: pd.Series, samples: list[pd.Series], sample_types: pd.Series | None) -> np.ndarray:
    """Mark each patient's primary tumour, or else another tumour. The arguments have one row a sample."""
    barcodes = pd.concat([_keys(names).str.extract(_BARCODE) for names in samples]).groupby(level=0).first()
    patient, rank = barcodes[0].where(barcodes[0].notna(), _keys(patients)), barcodes[1].astype(float)
    is_normal = rank.between(10, 19)
    if sample_types is not None:
        types = words(sample_types).fillna("").astype(str).reset_index(drop=True)
        is_normal |= types.str.contains(r"\bnormal\b")
        rank = rank.fillna(1.0 * ~types.str.startswith("primary"))
    # A table of normal samples alone was chosen on purpose.
    rank = rank.fillna(0).mask(is_normal & (not is_normal.all()))
    kept = rank.notna() & (patient.isna() | (rank == rank.groupby(patient).transform("min")))
    # Vials and aliquots of one tumour have different barcodes.
    is_aliquot = barcodes[0].notna() & ~pd.concat(map(_keys, samples), axis=1).duplicated(keep=False)
    is_repeat = kept & patient.notna() & patient.where(kept).duplicated()
    if (is_repeat & ~is_aliquot).any():
        twice = examples(patients[(is_repeat & ~is_aliquot).to_numpy()])
        raise ValueError(f"These patients occur twice, or have several samples: {twice}. Keep one of each.")
    kept &= ~is_repeat
    if not kept.all():
        logger.warning("Leaving out %d samples that are normal tissue or a patient's further tumour.", sum(~kept))
    return kept.to_numpy()
