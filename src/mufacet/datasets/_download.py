"""Public files, fetched once and checked against their hashes."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pooch
from anndata import AnnData
from mudata import MuData
from scipy.sparse import csr_matrix, spmatrix

GITHUB = "https://raw.githubusercontent.com"
SCMOMAT = f"{GITHUB}/PeterZZQ/scMoMaT/dbd954de4b1be415cdea543baf2856df0fda6992/data/real"

Folder = str | os.PathLike[str] | None


def fetch(dataset: str, base_url: str, hashes: Mapping[str, str], cache_dir: Folder) -> dict[str, Path]:
    """Return the paths of files in the data set's folder of the cache, downloading those that are not there."""
    root = Path(cache_dir or os.environ.get("MUFACET_CACHE") or pooch.os_cache("mufacet")).expanduser()
    files = pooch.create(root / dataset, base_url, registry=dict(hashes), retry_if_failed=2)
    return {name: Path(files.fetch(name)) for name in hashes}


def paired(modalities: Mapping[str, tuple[spmatrix | np.ndarray, list[str]]], obs: pd.DataFrame, source: str) -> MuData:
    """Assemble a MuData from the counts (features by cells) and feature names of each modality."""
    cells = obs.index.rename(None)
    mdata = MuData(
        {
            name: AnnData(csr_matrix(counts.T, dtype=np.float32), pd.DataFrame(index=cells), pd.DataFrame(index=names))
            for name, (counts, names) in modalities.items()
        }
    )
    for name, labels in obs.items():
        mdata.obs[name] = pd.Categorical(labels)
    mdata.uns["source"] = source
    return mdata
