"""Work in blocks on several threads gives what one block gives, and the user's thread settings come back."""

import threading

import numpy as np
import pytest
import torch
from scipy.sparse import csr_matrix
from scipy.sparse import random as random_matrix
from threadpoolctl import threadpool_info, threadpool_limits

import mufacet as mf
from mufacet._data.reading import read_dataset
from mufacet._embedding.pca import PCA
from mufacet._linalg import csr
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


@pytest.mark.parametrize("seed", range(4))
def test_matrices_are_rearranged_in_blocks_as_scipy_does_at_once(three_threads, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    matrix = random_matrix(90, 70, density=0.2**seed, format="csr", dtype=np.float32, random_state=rng)
    rows = rng.integers(90, size=200)
    monkeypatch.setattr(csr, "BLOCK_ENTRIES", 20)
    with computing():
        first, *others = (csr.row_view(matrix, run) for run in csr.entry_blocks(matrix.indptr))
        joined = [csr.join_rows(first, others, guess) for guess in (0, matrix.nnz // 3, matrix.nnz, 2 * matrix.nnz)]
        found = [csr.transposed(matrix), csr.take_rows(matrix, rows), *joined]
    for own, expected in zip(found, [matrix.T.tocsr(), matrix[rows], *[matrix] * 4], strict=True):
        assert own.shape == expected.shape
        for part in ("data", "indices", "indptr"):
            np.testing.assert_array_equal(getattr(own, part), getattr(expected, part))


def test_counts_read_in_small_blocks_are_the_same_and_the_users_keep_their_nan(three_threads, monkeypatch):
    mdata = mf.datasets.simulate(200, n_genes=100, n_peaks=0, n_batches=2)
    proteins = mdata["adt"]
    values = csr_matrix(proteins.X).toarray()
    values[mdata.obs["batch"].cat.codes == 0, :3] = np.nan
    proteins.X = csr_matrix(values)
    before, whole = proteins.X.copy(), read_dataset(mdata, batch_key="batch")
    monkeypatch.setattr(csr, "BLOCK_ENTRIES", 50)
    blocked = read_dataset(mdata, batch_key="batch")
    assert blocked.has_same_cells(whole)
    for name, features in blocked.schema.features.items():
        assert (blocked.modalities[name].values != whole.modalities[name].values).nnz == 0
        np.testing.assert_array_equal(features.detection, whole.schema.features[name].detection)
    assert list(blocked.schema.features["adt"].unmeasured.values()) == [[0, 1, 2]]
    np.testing.assert_array_equal(proteins.X.data, before.data)
