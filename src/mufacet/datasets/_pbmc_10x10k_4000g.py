from pathlib import Path

import pandas as pd
from mudata import MuData

from mufacet.datasets._download import GITHUB, Folder, fetch, paired

_TOTALVI = f"{GITHUB}/YosefLab/totalVI_reproducibility/27d65a9c49182f39df0c4325249bc7dc8e663dd0/data/raw_data/"
_TOTALVI_HASHES = {
    "pbmc10k_harmo_rna.csv.gz": "77cacfec0e17dce2a9b00c479a07a162e29dc9263ff5dc4cb5235df4679baba9",
}
_BREMSC = f"{GITHUB}/tarot0410/BREMSC/d5b89c26c9b25f3df3ebdcec2372ba108a100638/data/RealData/10X10k/"
_BREMSC_HASHES = {
    "Protein.csv": "dc5df5d1a0a1119aba164cd2633417d9b015d806d6775241eba05ebd73dd2b94",
    "truth_10X10k.csv": "3ede3f6ca2f4245bb585b3b1afd4d1d9c737bcccb0424e4069979e2a6572e8a9",
}
_SOURCE = (
    "10x Genomics pbmc_10k_protein_v3: RNA from github.com/YosefLab/totalVI_reproducibility (no licence file), "
    "proteins and labels from github.com/tarot0410/BREMSC (GPL-3)"
)


def pbmc_10x10k_4000g(*, cache_dir: Folder = None) -> MuData:
    """Load CITE-seq of human PBMC: 5,994 cells, 4,000 genes and 14 proteins (4 MB).

    The data are 10x Genomics' ``pbmc_10k_protein_v3``: the genes and cells that the totalVI authors chose, with the
    proteins and labels of the BREM-SC authors, and without the cells that those left unlabelled.

    Parameters
    ----------
    cache_dir
        Where the files are kept, in a folder named after the data set. By default ``$MUFACET_CACHE``, or the user's
        cache folder. Files that are there already are not downloaded.

    Returns
    -------
    MuData
        Raw counts in ``rna`` and ``adt``, with ``obs["cell_type"]`` (7 approximate types).

    Examples
    --------
    >>> import mufacet as mf
    >>> mf.datasets.pbmc_10x10k_4000g().shape  # doctest: +SKIP
    (5994, 4014)
    """
    files = fetch("pbmc_10x10k_4000g", _TOTALVI, _TOTALVI_HASHES, cache_dir)
    files |= fetch("pbmc_10x10k_4000g", _BREMSC, _BREMSC_HASHES, cache_dir)
    rna, adt = (_read_counts(files[name]) for name in ("pbmc10k_harmo_rna.csv.gz", "Protein.csv"))
    types = pd.read_csv(files["truth_10X10k.csv"], index_col="Barcode")["trueType"]
    types = types[(types != "unknown") & types.index.isin(rna.columns)]
    modalities = {
        "rna": (rna[types.index].to_numpy(), list(rna.index)),
        "adt": (adt[types.index].to_numpy(), list(adt.index.str.removesuffix("_TotalSeqB"))),
    }
    return paired(modalities, types.to_frame("cell_type"), _SOURCE)


def _read_counts(path: Path) -> pd.DataFrame:
    # In one piece: pandas is several times slower when it joins chunks of thousands of columns.
    return pd.read_csv(path, index_col=0, low_memory=False)
