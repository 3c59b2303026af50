import pandas as pd
from mudata import MuData
from scipy.sparse import load_npz

from mufacet.datasets._download import SCMOMAT, Folder, fetch, paired

_HASHES = {
    "GxC1.npz": "44e48e6243954feafe0541f33b6b116093ca1ed4a25fc2f3ca146d89d1ab1bab",
    "RxC1.npz": "59d6f46dc4e908194bfc859b7773bc666d96ab74d9386b0a8f92d6b29dfcacf7",
    "genes.txt": "9d722d1d281f5ff152dc8a1fb257fec883b8aa28ea3f4f79783d0595dd8b4833",
    "regions.txt": "d77319b1ad8a51af2c97ffa5d23d5458e95356b1926e9ae4e0ab821cc7e492a3",
    "meta_c1.csv": "05ea13be8042f66ee51516ccf9fd28ca43972498a69748a9e89b5b1ca280b037",
}
_SOURCE = "Chen, Lake and Zhang 2019 (GEO GSE126074), from github.com/PeterZZQ/scMoMaT (MIT licence)"


def snare_adbrain(*, cache_dir: Folder = None) -> MuData:
    """Load SNARE-seq of adult mouse cortex: 10,309 cells, 1,677 genes and 25,734 peaks (6 MB).

    The data are from Chen, Lake and Zhang 2019 (GEO GSE126074), on the features that the scMoMaT authors chose.

    Parameters
    ----------
    cache_dir
        Where the files are kept, in a folder named after the data set. By default ``$MUFACET_CACHE``, or the user's
        cache folder. Files that are there already are not downloaded.

    Returns
    -------
    MuData
        Raw counts in ``rna`` and ``atac``, with ``obs["cell_type"]`` (the study's 23 RNA clusters),
        ``obs["cell_type_coarse"]`` (the scMoMaT authors' 15 groups) and ``obs["batch"]`` (12 libraries).

    Examples
    --------
    >>> import mufacet as mf
    >>> mf.datasets.snare_adbrain().shape  # doctest: +SKIP
    (10309, 27411)
    """
    files = fetch("snare_adbrain", f"{SCMOMAT}/MOp_5batches/", _HASHES, cache_dir)
    columns = {"Ident": "cell_type", "cluster (remapped)": "cell_type_coarse", "Batch": "batch"}
    obs = pd.read_csv(files["meta_c1.csv"], index_col=0, dtype=str)[list(columns)].rename(columns=columns)
    rna = load_npz(files["GxC1.npz"]), files["genes.txt"].read_text("utf-8").splitlines()
    atac = load_npz(files["RxC1.npz"]), files["regions.txt"].read_text("utf-8").splitlines()
    return paired({"rna": rna, "atac": atac}, obs, _SOURCE)
