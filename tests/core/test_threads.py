"""Work in blocks on several threads gives what one block gives, and the user's thread settings come back."""

import threading

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import mufacet as mf
from mufacet._data.reading import read_dataset
from mufacet._embedding.pca import PCA
from mufacet._runtime.devices import computing
from mufacet._runtime.threads import parallel_map


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr("mufacet._runtime.threads._cpu_count", lambda: 16)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_operations_get_one_thread_and_blocks_get_all_that_the_user_allows(three_threads):
    barrier = threading.Barrier(3, timeout=30)

    def work(number):
        barrier.wait()
        return number, threading.get_ident(), torch.get_num_threads(), torch.is_grad_enabled()

    with threadpool_limits(2, "blas"):
        users = blas_threads()
        with pytest.raises(KeyboardInterrupt), computing(), computing(), torch.no_grad():
            assert (torch.get_num_threads(), blas_threads()) == (1, {1})
            numbers, threads, settings, grads = zip(*parallel_map(work, range(9)))
            raise KeyboardInterrupt
        assert (torch.get_num_threads(), blas_threads()) == (3, users)
    assert (numbers, len(set(threads)), set(settings), set(grads)) == (tuple(range(9)), 3, {1}, {False})


@pytest.mark.parametrize("name", ["rna", "atac", "adt"])
def test_small_blocks_give_the_same_components(three_threads, monkeypatch, name):
    mdata = mf.datasets.simulate(200, n_genes=600, n_peaks=300)
    mdata[name].var["highly_variable"] = np.arange(mdata[name].n_vars) % 4 > 0
    counts = read_dataset(mdata).sample(200, 0).counts[name]
    before, whole = counts.matrix.copy(), PCA().fit_transform(counts, 0)
    monkeypatch.setattr("mufacet._linalg.csr.BLOCK_ENTRIES", 500)
    with computing():
        pca = PCA()
        for scores in (pca.fit_transform(counts, 0), pca.transform(counts)):
            np.testing.assert_allclose(scores[:, :3], whole[:, :3], atol=1e-3)
    assert (before != counts.matrix).nnz == 0
