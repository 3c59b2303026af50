import os
import random
import signal
import subprocess
import sys

import mudata as md
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from scvi.model.base import BaseModelClass

import mufacet as mf

QUICK = {"max_epochs": 6, "progress_bar": False, "accelerator": "cpu"}


def simulated(n_cells=300, **options):
    return mf.datasets.simulate(n_cells, **{"n_genes": 200, "n_peaks": 400, "n_states": 1, **options})


@pytest.fixture(scope="module")
def trained():
    mdata = simulated()
    return mdata, mf.tl.scmcs(mdata, **{**QUICK, "max_epochs": 20})


def test_planted_types_and_their_number_come_back(trained):
    mdata, model = trained
    assert isinstance(model, BaseModelClass)
    assert mf.metrics.ari(mdata.obs["cell_type"], mdata.obs["scmcs"]) > 0.98
    assert mdata.uns["scmcs"]["n_clusters"] == 4
    assert mdata.obsm["X_scmcs"].dtype == np.float32


def test_training_lowers_the_losses_and_moves_every_part_of_the_network(trained):
    mdata, model = trained
    for term in ("train_loss", "reconstruction_rna", "reconstruction_atac", "reconstruction_adt", "discriminator"):
        assert model.history[term].iloc[-1, 0] < model.history[term].iloc[0, 0]
    mf.SCMCS.setup_mudata(mdata)
    still = mf.SCMCS(mdata)
    still.train(**QUICK, lr=0)
    start = dict(still.module.named_parameters())
    assert [name for name, weights in model.module.named_parameters() if torch.equal(weights, start[name])] == []


def test_a_cells_embedding_does_not_depend_on_its_company(trained):
    mdata, model = trained
    for rows in ([7], [250, 7, 31]):
        np.testing.assert_allclose(
            model.get_latent_representation(mdata[rows].copy()), mdata.obsm["X_scmcs"][rows], atol=1e-4
        )


def test_the_seed_alone_decides_and_global_random_state_is_left_alone():
    def run(seed, global_seed):
        torch.manual_seed(global_seed)
        mdata = simulated(100)
        before = torch.get_rng_state(), random.getstate()
        mf.tl.scmcs(mdata, n_clusters=4, random_state=seed, **QUICK)
        assert torch.equal(before[0], torch.get_rng_state())
        assert before[1] == random.getstate()
        return mdata.obsm["X_scmcs"]

    first = run(0, 1)
    np.testing.assert_array_equal(first, run(np.int64(0), 2))
    assert not np.allclose(first, run(1, 1))


@pytest.mark.parametrize("modalities", [["rna"], ["atac"], ["adt"], ["atac", "adt"]])
def test_any_modalities_serve(modalities):
    mdata = simulated(type_effect=1.5)
    mf.tl.scmcs(mdata, n_clusters=4, modalities=modalities, **QUICK)
    assert mf.metrics.ari(mdata.obs["cell_type"], mdata.obs["scmcs"]) > 0.85
    assert list(mdata.uns["scmcs"]["modality_weights"]) == modalities


@pytest.mark.parametrize(
    "switch",
    [{"attention": False}, {"discriminator_weight": 0}, {"contrastive_weight": 0}, {"count_likelihoods": False}],
)
def test_each_part_can_be_switched_off(trained, switch):
    mdata = simulated()
    model = mf.tl.scmcs(mdata, n_clusters=4, **switch, **{**QUICK, "max_epochs": 20})
    assert not np.array_equal(mdata.obsm["X_scmcs"], trained[0].obsm["X_scmcs"])
    assert next(iter(switch)).removesuffix("_weight") not in model.history
    assert mf.metrics.ari(mdata.obs["cell_type"], mdata.obs["scmcs"]) > 0.95


def test_a_modality_adds_its_own_signal_and_noise_costs_nothing():
    mdata = simulated(600, n_peaks=1500, n_proteins=0, n_states=2, state_modalities=["atac"], state_effect=1.5)
    truth = mdata.obs["cell_type"].astype(str) + mdata.obs["state"].astype(str)
    mf.tl.scmcs(mdata, n_clusters=8, **QUICK)
    mf.tl.scmcs(mdata, n_clusters=8, modalities=["rna"], key_added="alone", **QUICK)
    assert mf.metrics.ari(truth, mdata.obs["scmcs"]) > mf.metrics.ari(truth, mdata.obs["alone"]) + 0.15

    noisy = simulated(600, noise_modalities=["atac", "adt"])
    mf.tl.scmcs(noisy, n_clusters=4, **QUICK)
    mf.tl.scmcs(noisy, n_clusters=4, modalities=["rna"], key_added="alone", **QUICK)
    both, alone = (mf.metrics.ari(noisy.obs["cell_type"], noisy.obs[key]) for key in ("scmcs", "alone"))
    assert both > alone - 0.02 > 0.8


def test_a_type_of_half_a_percent_gets_its_own_cluster():
    mdata = simulated(2400, n_types=5, rare_fraction=0.005, n_genes=500)
    mf.tl.scmcs(mdata, **QUICK)
    rare = mdata.obs["cell_type"] == mdata.obs["cell_type"].cat.categories[-1]
    cluster = mdata.obs["scmcs"] == mdata.obs["scmcs"][rare].mode()[0]
    assert (rare & cluster).sum() / (rare | cluster).sum() > 0.8


def test_more_cells_than_the_sample_are_streamed():
    mdata = simulated(500)
    mf.tl.scmcs(mdata, n_clusters=4, sample_size=200, **QUICK)
    assert mf.metrics.ari(mdata.obs["cell_type"], mdata.obs["scmcs"]) > 0.95


def test_a_second_call_trains_further():
    mdata = simulated(100)
    model = mf.tl.scmcs(mdata, n_clusters=4, **QUICK)
    model.train(**QUICK)
    assert list(model.history["train_loss"].index) == list(range(12))
    assert not np.array_equal(model.get_latent_representation(), mdata.obsm["X_scmcs"])


def test_an_interrupt_leaves_a_usable_model_and_the_interrupt_handler():
    class Interrupt(Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 3:
                raise KeyboardInterrupt

    mdata, handler = simulated(), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        mf.tl.scmcs(mdata, n_clusters=4, callbacks=[Interrupt()], **QUICK)
    assert not mdata.uns
    model = mf.SCMCS(mdata, n_clusters=4)
    with pytest.warns(UserWarning, match="interrupted after 3 epochs"):
        model.train(callbacks=[Interrupt()], **QUICK)
    assert signal.getsignal(signal.SIGINT) is handler
    assert model.train_params_["interrupted"]
    assert mf.metrics.ari(mdata.obs["cell_type"], model.predict()["scmcs"]) > 0.95


@pytest.mark.parametrize("by_callback", [True, False])
def test_early_stopping_and_loggers_see_each_epochs_loss(by_callback, tmp_path):
    callbacks = [EarlyStopping("train_loss", min_delta=1e6, patience=1)] if by_callback else []
    stopping = {"early_stopping": not by_callback, "early_stopping_min_delta": 1e6, "early_stopping_patience": 1}
    logger, options = CSVLogger(tmp_path), QUICK | stopping | {"progress_bar": True}
    model = mf.tl.scmcs(simulated(), n_clusters=4, sample_size=100, callbacks=callbacks, logger=logger, **options)
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv")["train_loss"]
    assert len(logged) == 2
    np.testing.assert_allclose(logged, model.history["train_loss"]["train_loss"], rtol=1e-5)
    assert len(callbacks) == by_callback


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_clusters": 101}, ValueError, "more than the 100 cells"),
        ({"n_clusters": 2.5}, ValueError, "whole number"),
        ({"max_epochs": 0}, ValueError, "max_epochs"),
        ({"n_latent": 1}, ValueError, "n_latent"),
        ({"precision": "16-mixed"}, ValueError, "precision=.16-mixed. does not apply"),
        ({"max_steps": 4}, ValueError, "max_steps=4 does not apply"),
        ({"enable_checkpointing": True}, ValueError, "model.save"),
        ({"callbacks": [ModelCheckpoint()]}, ValueError, "model.save"),
        ({"accelerator": "abacus"}, ValueError, "abacus"),
        ({"modality_weights": {"rna": 1}}, ValueError, "no value for"),
        ({"n_clusterz": 3}, TypeError, "n_clusterz"),
    ],
)
def test_bad_options_are_refused_and_write_nothing(options, error, message):
    mdata = simulated(100)
    with pytest.raises(error, match=message):
        mf.tl.scmcs(mdata, **{**QUICK, **options})
    assert "scmcs" not in mdata.uns
    assert "X_scmcs" not in mdata.obsm


def test_selected_features_are_the_ones_trained_on():
    mdata = simulated(100)
    mf.pp.select_features(mdata, n_top={"rna": 30})
    model = mf.tl.scmcs(mdata, n_clusters=4, **QUICK)
    used = model.module.joint.pcas["rna"].normalizer.features
    np.testing.assert_array_equal(used, np.flatnonzero(mdata["rna"].var["highly_variable"]))
    assert len(used) == 30


RANK_SCRIPT = """
import os, sys
import numpy as np
import mufacet as mf

mdata = mf.datasets.simulate(300, n_genes=200, n_peaks=400, n_states=1)
mf.tl.scmcs(mdata, max_epochs=20, accelerator="cpu", devices=2, strategy="ddp", progress_bar=False)
np.save(f"{sys.argv[1]}/{os.environ['LOCAL_RANK']}.npy", mdata.obsm["X_scmcs"])
mdata.uns["scmcs"]["history"].to_csv(f"{sys.argv[1]}/{os.environ['LOCAL_RANK']}.csv")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")
def test_two_processes_agree_with_each_other_and_with_one(tmp_path):
    (tmp_path / "ranks.py").write_text(RANK_SCRIPT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "ranks.py", tmp_path]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(launch, cwd=tmp_path, env=environment, check=True, timeout=600)
    first, second = (np.load(tmp_path / f"{rank}.npy") for rank in range(2))
    np.testing.assert_array_equal(first, second)
    assert (tmp_path / "0.csv").read_text() == (tmp_path / "1.csv").read_text()
    # One process takes the same steps if its minibatch holds the cells of both.
    alone = mf.tl.scmcs(simulated(), **{**QUICK, "max_epochs": 20}, batch_size=300).get_latent_representation()
    assert 0 < np.linalg.norm(first - alone) / np.linalg.norm(alone) < 0.1


def test_cellmix_beats_the_paper_and_survives_writing(shared_data, tmp_path):
    mdata = md.read_h5mu(shared_data / "cellmix_snare.h5mu")
    mf.tl.impute(mdata, mf.tl.scmcs(mdata, n_clusters=4, progress_bar=False))
    mdata.write(tmp_path / "result.h5mu")
    back = md.read_h5mu(tmp_path / "result.h5mu")
    assert mf.metrics.ari(back.obs["cell_type"], back.obs["scmcs"]) >= 0.94
    np.testing.assert_array_equal(back["atac"].layers["imputed"], mdata["atac"].layers["imputed"])
    assert back.uns["scmcs"]["history"].equals(mdata.uns["scmcs"]["history"])


def test_one_device_trains_inside_a_slurm_job_of_several_tasks(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    assert mf.tl.scmcs(simulated(), max_epochs=1, progress_bar=False).is_trained


def test_endless_training_is_refused():
    with pytest.raises(ValueError, match=r"max_epochs must be .* at most 100,000"):
        mf.tl.scmcs(simulated(), max_epochs=10**9, progress_bar=False)
