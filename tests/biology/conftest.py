import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from mudata import MuData
from scipy.sparse import csr_matrix

import mufacet as mf


@pytest.fixture
def cells():
    return mf.datasets.simulate(400, n_genes=120, n_peaks=200, n_proteins=12)


@pytest.fixture
def make_mudata():
    """Build a MuData from the counts and feature names of each modality."""

    def make(**modalities):
        return MuData(
            {
                name: AnnData(
                    csr_matrix(np.asarray(counts, dtype=np.float32)),
                    obs=pd.DataFrame(index=[f"cell{i}" for i in range(len(counts))]),
                    var=pd.DataFrame(index=names),
                )
                for name, (counts, names) in modalities.items()
            }
        )

    return make


SAVES = {
    "plain": lambda text: text.encode(),
    "crlf-bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "comma": lambda text: text.replace("\t", ",").encode(),
    "semicolon": lambda text: text.replace("\t", ";").encode(),
    "lower-case": lambda text: text.lower().encode(),
    "blank-lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "title": lambda text: f"Table S1: the data, as of May\n\n{text}".encode(),
    "trailing-separator": lambda text: text.replace("\n", "\t\n").encode(),
}


@pytest.fixture(params=[*SAVES, "gzip", "zip"])
def saved(request, tmp_path):
    """Save tab-separated text in one of the ways that users do."""

    def save(text, name="table.txt"):
        if request.param == "gzip":
            (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
            return tmp_path / f"{name}.gz"
        if request.param == "zip":
            with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
                archive.writestr(name, text)
            return tmp_path / f"{name}.zip"
        (tmp_path / name).write_bytes(SAVES[request.param](text))
        return tmp_path / name

    return save
