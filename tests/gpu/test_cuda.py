"""The paths that only a CUDA device takes, against those of the CPU."""

import mudata as md
import numpy as np
import pytest
import torch

import mufacet as mf
from mufacet._runtime import limits
from mufacet._runtime.devices import matmul_precision
from mufacet._scmcs import shards, stepper

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real CUDA device")
METHODS = ["scmcs", "scmnmf"]


@pytest.fixture
def mdata():
    """Two batches, one of which lacks some antibodies, and some cells with no ATAC."""
    full = mf.datasets.simulate(600, n_genes=600, n_peaks=1200, n_batches=2)
    counts = full["adt"].X.toarray()
    counts[(full.obs["batch"] == "batch_1").to_numpy(), :5] = np.nan
    full["adt"].X = counts
    mosaic = md.MuData({"rna": full["rna"], "atac": full["atac"][80:].copy(), "adt": full["adt"]})
    mosaic.obs = full.obs.loc[mosaic.obs_names]
    return mosaic


def fit(method, mdata, **options):
    defaults = {"n_clusters": 4, "batch_key": "batch", "accelerator": "cuda", "progress_bar": False}
    brief = {"max_epochs": 10} if method == "scmcs" else {"n_factors": 8}
    return getattr(mf.tl, method)(mdata, **defaults | brief | options)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("method", METHODS)
def test_a_gpu_finds_what_a_cpu_finds_and_a_seed_repeats_it_at_any_global_precision(method, mdata):
    on_host = fit(method, mdata, accelerator="cpu", key_added="host")
    model = fit(method, mdata)
    assert all(buffer.is_cuda for buffer in model.module.buffers() if buffer.numel())
    with matmul_precision("medium"):
        fit(method, mdata, key_added="again")
        assert torch.get_float32_matmul_precision() == "medium"
    assert mf.metrics.ari(mdata.obs["host"], mdata.obs[method]) > 0.98
    assert distance(model.get_imputed("rna"), on_host.get_imputed("rna")) < 0.1
    np.testing.assert_array_equal(mdata.obsm["X_again"], mdata.obsm[f"X_{method}"])
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_model_maps_cells_alike_on_either_device(method, mdata, tmp_path):
    model = fit(method, mdata)
    model.save(tmp_path / "model")
    query = mdata[::3].copy()
    query.obs["batch"] = query.obs["batch"].cat.rename_categories({"batch_0": "unseen"})
    on_host, on_gpu = (type(model).load(tmp_path / "model", accelerator=name) for name in ("cpu", "cuda"))
    assert distance(on_gpu.get_latent_representation(query), on_host.get_latent_representation(query)) < 1e-2
    for name in mdata.mod:
        assert distance(on_gpu.get_imputed(name, mdata=query), on_host.get_imputed(name, mdata=query)) < 1e-2


@pytest.mark.parametrize("method", METHODS)
def test_cells_stream_from_a_file(method, mdata, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RESIDENT_VALUES", 0)
    mdata.write(tmp_path / "cells.h5mu")
    backed = md.read_h5mu(tmp_path / "cells.h5mu", backed=True)
    fit(method, backed, sample_size=300)
    assert mf.metrics.ari(backed.obs["cell_type"], backed.obs[method]) > 0.95


@needs_cuda
@pytest.mark.parametrize("resident_share", [0, 0.25])
def test_graphs_and_streams_take_the_same_steps_as_plain_calls(mdata, monkeypatch, resident_share):
    monkeypatch.setattr(shards, "RESIDENT_SHARE_OF_GPU", resident_share)
    monkeypatch.setattr("mufacet._scmcs.objective.NOISE", 0)
    options = {"sample_size": 200, "batch_size": 40, "max_epochs": 4}
    replayed = fit("scmcs", mdata, **options).get_latent_representation()
    monkeypatch.setattr(stepper, "StepGraph", lambda step, device: None)
    plain = fit("scmcs", mdata, **options).get_latent_representation()
    untrained = fit("scmcs", mdata, lr=0, **options).get_latent_representation()
    assert distance(replayed, plain) < 0.05 * distance(untrained, plain)


@needs_cuda
def test_compiled_likelihoods_take_the_same_steps(mdata, monkeypatch):
    options = {"sample_size": 200, "batch_size": 40, "max_epochs": 4, "modalities": ["rna"]}
    plain, untrained = (fit("scmcs", mdata, lr=lr, **options).get_latent_representation() for lr in (1e-3, 0))
    monkeypatch.setattr(stepper, "STEPS_THAT_REPAY_COMPILING", 0)
    compiled = fit("scmcs", mdata, **options).get_latent_representation()
    assert distance(compiled, plain) < 0.05 * distance(untrained, plain)


def test_the_device_refuses_tensors_from_the_host():
    """Without this, the simulated device could pass everything."""
    on_gpu = torch.ones(3, device="cuda")
    for mistake in (lambda: on_gpu + torch.ones(3), on_gpu.numpy, lambda: torch.ones(3)[on_gpu.long()]):
        with pytest.raises((AssertionError, RuntimeError, TypeError)):
            mistake()


def test_facets_and_ranks(mdata):
    fit("scmcs", mdata)
    mf.tl.alternative_clusterings(mdata, n_clusters=[4, 2], accelerator="cuda")
    assert mf.metrics.ari(mdata.obs["cell_type"], mdata.obs["facet_1"]) > 0.95
    assert mf.metrics.ari(mdata.obs["state"], mdata.obs["facet_2"]) > 0.9
    options = {"ranks": [2, 5], "batch_key": "batch", "progress_bar": False}
    on_gpu, on_host = (mf.tl.select_rank(mdata, accelerator=name, **options) for name in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu["held_out_error"], on_host["held_out_error"], atol=0.02)
