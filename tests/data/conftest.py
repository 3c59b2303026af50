import numpy as np
import pytest

import mufacet as mf
from mufacet._runtime import limits


@pytest.fixture(scope="session")
def _simulated():
    return mf.datasets.simulate(120, n_genes=60, n_peaks=80, n_proteins=8, n_types=3, n_batches=2, type_effect=2.0)


@pytest.fixture
def mdata(_simulated):
    """A small clean study: float32 CSR counts in rna, atac and adt."""
    return _simulated.copy()


@pytest.fixture
def streaming(monkeypatch):
    """Stream even the smallest file, in many blocks."""
    monkeypatch.setattr(limits, "RESIDENT_VALUES", 0)
    monkeypatch.setattr(limits, "BLOCK_VALUES", 700)


@pytest.fixture(scope="session")
def dense():
    """Give a study's values of one modality, with rows as the user has them."""

    def dense(dataset, modality):
        return dataset.to_user_order(dataset.read(np.arange(dataset.n_cells)).counts[modality].matrix.toarray())

    return dense


@pytest.fixture(scope="session", params=["scmcs", "scmnmf"])
def method(request):
    return request.param


@pytest.fixture(scope="session")
def fit(method):
    """Run ``tl.scmcs`` or ``tl.scmnmf`` briefly."""
    brief = {"scmcs": {"max_epochs": 2}, "scmnmf": {"n_factors": 5, "max_iter": 10}}[method]

    def fit(data, **options):
        defaults = {} if "model" in options else {"n_clusters": 3, **brief}
        return getattr(mf.tl, method)(data, accelerator="cpu", progress_bar=False, **defaults | options)

    return fit
