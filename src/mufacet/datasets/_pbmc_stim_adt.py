import pandas as pd
from mudata import MuData
from scipy.sparse import hstack, load_npz

from mufacet.datasets._download import SCMOMAT, Folder, fetch, paired

_HASHES = {
    "PxC1.npz": "79d1e6b50b420e32f0a7da9271e58dff39653c3f8b7047459c90b590086c4c63",
    "PxC2.npz": "611625ac33908133f3fc19101c860108d8608bcc33ff27ede08fd4027b86a546",
    "PxC3.npz": "590391f97b1482aa5619595b5fd4e123410525f0579dc44b54dd5b675862f24a",
    "PxC4.npz": "22487402b45824bfa5c7d46c9c64c9000d02bea70c0c80d857886c2a03998254",
    "proteins.txt": "234124f9eaffbcc75b8ef9de674e49802d5c45ff08c66f4bc4b19c43a94d439d",
    "meta_c1.csv": "6076d9a6b66d5411a07c1f7c3a36b6079bf55b2b6f386d6f70e3aa05cf2669d0",
    "meta_c2.csv": "29c42636a269ae6f4ea80145c493d01db47b08c3666b7eb2523e42a98021f9b1",
    "meta_c3.csv": "2e9ff07810c1b6d48105a49c120852ab9dba7529c934deeaaf024ac039c47f5d",
    "meta_c4.csv": "017b41088daed1d0daf0a0d6d696fa5f6620ec23d597e166d06dad22ac179368",
}
_SAMPLES = {1: ("ctrl", "CITE-seq"), 2: ("stim", "CITE-seq"), 3: ("ctrl", "ASAP-seq"), 4: ("stim", "ASAP-seq")}
_SOURCE = "Mimitou et al. 2021 (GEO GSE156478), from github.com/PeterZZQ/scMoMaT (MIT licence)"


def pbmc_stim_adt(*, cache_dir: Folder = None) -> MuData:
    """Load surface proteins of control and anti-CD3/CD28-stimulated human PBMC: 17,055 cells, 216 proteins (5 MB).

    The data are from Mimitou et al. 2021 (GEO GSE156478), as the scMoMaT authors prepared them.

    Parameters
    ----------
    cache_dir
        Where the files are kept, in a folder named after the data set. By default ``$MUFACET_CACHE``, or the user's
        cache folder. Files that are there already are not downloaded.

    Returns
    -------
    MuData
        Raw counts in ``adt``, with ``obs["cell_type"]`` (a clustering into 4 types), ``obs["condition"]`` and
        ``obs["batch"]``. The files do not state the last two. ``stim`` names the samples whose T cells are high in
        CD69 and CD25, and the batch follows from whether a sample's cells come with RNA or with ATAC.

    Examples
    --------
    >>> import mufacet as mf
    >>> mf.datasets.pbmc_stim_adt().shape  # doctest: +SKIP
    (17055, 216)
    """
    files = fetch("pbmc_stim_adt", f"{SCMOMAT}/ASAP-PBMC/", _HASHES, cache_dir)
    samples = []
    for number, (condition, batch) in _SAMPLES.items():
        types = pd.read_csv(files[f"meta_c{number}.csv"], index_col=0)["coarse_cluster"].add_prefix(f"c{number}_")
        samples.append(pd.DataFrame({"cell_type": types, "condition": condition, "batch": batch}))
    counts = hstack([load_npz(files[f"PxC{number}.npz"]) for number in _SAMPLES])
    return paired({"adt": (counts, files["proteins.txt"].read_text("utf-8").splitlines())}, pd.concat(samples), _SOURCE)
