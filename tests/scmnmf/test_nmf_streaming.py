import os
import subprocess
import sys

import mudata as md
import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score as ari

import mufacet as mf
from mufacet._runtime import limits
from mufacet._scmnmf import streaming

OPTIONS = {"n_clusters": 4, "n_factors": 6, "batch_key": "batch", "sample_size": 200, "n_passes": 3}

WORKER = f"""
import sys
from pathlib import Path

import mudata, numpy as np, torch.distributed as dist
import mufacet as mf
from mufacet._scmnmf import streaming

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
mdata, read, own_chunks = mudata.read_h5mu(folder / "cells.h5mu"), [], streaming.own_chunks
streaming.own_chunks = lambda *args: (read.extend(cells.index) or cells for cells in own_chunks(*args))
options = {OPTIONS} | {{"accelerator": "cpu", "progress_bar": False}}


def fit(name, cells, **extra):
    passes = mf.tl.scmnmf(cells, **options, **extra).pass_history_
    results = dict(w=cells.obsm["X_scmnmf"], b=cells.obsm["scmnmf_membership"], h=cells["rna"].varm["scmnmf"])
    np.savez(folder / name, **results, objective=passes["objective"], read=read)


try:
    fit("halves", mdata[rank::2].copy(), distributed=True)
except ValueError as error:
    (folder / f"{{rank}}.txt").write_text(str(error))
fit(str(rank), mdata, distributed=True)
if rank == 0:
    # Made here, since another number of threads would round differently.
    fit("alone", mdata)
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def streamed(simulate, fit, tmp_path_factory):
    """A mosaic study in shuffled order, its file, and the one-process result."""
    whole = simulate(700, n_batches=2)
    whole = whole[np.random.default_rng(0).permutation(700)]
    mdata = md.MuData({name: adata[: 500 if name == "adt" else 700].copy() for name, adata in whole.mod.items()})
    mdata.obs[["cell_type", "batch"]] = whole.obs[["cell_type", "batch"]]
    folder = tmp_path_factory.mktemp("streamed")
    mdata.write(folder / "cells.h5mu")
    return mdata, folder, fit(mdata, **OPTIONS)


def test_passes_over_all_cells_lower_the_objective(streamed):
    mdata, _, model = streamed
    assert len(model.module.reference) == 200
    assert (mdata.uns["scmnmf"]["pass_history"]["objective"].diff().dropna() < 0).tolist() == [True, True]
    assert ari(mdata.obs["cell_type"], mdata.obs["scmnmf"]) > 0.95
    assert mdata.obs["scmnmf"].value_counts(sort=False).is_monotonic_decreasing
    np.testing.assert_allclose(model.get_latent_representation(mdata.copy()), mdata.obsm["X_scmnmf"], atol=1e-4)


def test_small_chunks_from_disk_give_the_result_in_memory(streamed, fit, monkeypatch):
    mdata, folder, _ = streamed
    monkeypatch.setattr(limits, "RESIDENT_VALUES", 0)
    monkeypatch.setattr(streaming, "CHUNK_CELLS", 150)
    backed = mf.read_backed(folder / "cells.h5mu")
    assert not fit(backed, **OPTIONS).dataset.in_memory
    np.testing.assert_allclose(backed.obsm["X_scmnmf"], mdata.obsm["X_scmnmf"], atol=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_processes_share_the_cells_and_match_one(streamed):
    mdata, folder, _ = streamed
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, folder, rank], env=environment) for rank in "01"]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second, alone = (dict(np.load(folder / f"{name}.npz")) for name in ("0", "1", "alone"))
    assert len(set(first["read"])) == len(set(second["read"])) == 350
    assert not set(first["read"]) & set(second["read"])
    for name in ("w", "b", "h", "objective"):
        np.testing.assert_array_equal(first[name], second[name])
        np.testing.assert_allclose(first[name], alone[name], atol=2e-4)
    assert ari(mdata.obs["cell_type"], second["b"].argmax(1)) > 0.95
    assert all("different cells" in (folder / f"{rank}.txt").read_text() for rank in "01")


def test_distributed_without_a_process_group_says_how_to_start_one(simulate, fit):
    with pytest.raises(RuntimeError, match="init_process_group"):
        fit(simulate(60), distributed=True)


@pytest.mark.parametrize("n_passes", [0, 1])
def test_an_interrupt_while_streaming_leaves_a_usable_model(simulate, monkeypatch, n_passes):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    mdata = simulate()
    mf.SCMNMF.setup_mudata(mdata)
    model = mf.SCMNMF(mdata, n_clusters=4, n_factors=6)
    with monkeypatch.context() as patch:
        patch.setattr(streaming, "own_chunks", interrupt)
        model.train(sample_size=200, n_passes=n_passes, progress_bar=False)
    assert ari(mdata.obs["cell_type"], model.predict()["scmnmf"]) > 0.9
