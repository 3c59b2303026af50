import re

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score

import mufacet as mf
from mufacet.datasets import _simulate
from mufacet.datasets._counts import negative_binomial


def predictability(mdata, modality, label):
    counts = mdata[modality].X.toarray()
    values = np.log1p(300 * counts / counts.sum(1, keepdims=True))
    return cross_val_score(RidgeClassifier(100), values, mdata.obs[label], cv=2, scoring="balanced_accuracy").mean()


@pytest.mark.parametrize("depth", [2.5, 30.0], ids=["sparse", "dense"])
def test_counts_follow_the_negative_binomial(depth):
    profile, theta = np.array([0.02, 0.18, 0.8]), 2.0
    depths = np.tile([0.5 * depth, 1.5 * depth], 20_000)
    counts = negative_binomial(depths, profile, theta, np.random.default_rng(0)).toarray()
    for parity in range(2):
        for observed, mean in zip(counts[parity::2].T, depths[parity] * profile):
            grid = np.arange(60)
            expected = stats.nbinom.cdf(grid, theta, theta / (theta + mean))
            np.testing.assert_allclose((observed[:, None] <= grid).mean(0), expected, atol=0.012)


def test_signal_is_only_where_it_was_planted():
    mdata = mf.datasets.simulate(
        600, n_peaks=600, n_states=[2, 2], state_modalities=["atac", "rna"], noise_modalities=["adt"], n_batches=2
    )
    for modality, label in [("rna", "cell_type"), ("atac", "state"), ("rna", "state_2"), ("rna", "batch")]:
        assert predictability(mdata, modality, label) > 0.9
    assert predictability(mdata, "rna", "state") < 0.6
    assert predictability(mdata, "atac", "state_2") < 0.6
    assert predictability(mdata, "adt", "cell_type") < 0.35


def test_rare_type_names_and_dropout():
    mdata = mf.datasets.simulate(400, rare_fraction=0.005, dropout=0)
    assert (mdata.obs["cell_type"] == "type_3").sum() == 2
    assert all(re.fullmatch(r"chr\d+:\d+-\d+", name) for name in mdata["atac"].var_names)
    assert mdata.var_names.is_unique
    halved = mf.datasets.simulate(400, rare_fraction=0.005, dropout=0.5)
    assert halved["rna"].X.nnz / mdata["rna"].X.nnz == pytest.approx(0.5, abs=0.01)


def test_the_seed_alone_decides_the_counts_in_memory_and_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(_simulate, "_CHUNK_CELLS", 40)
    in_memory = mf.datasets.simulate(100, random_state=1)
    on_disk = mf.datasets.simulate(100, random_state=1, path=tmp_path / "cells.h5mu")
    assert on_disk.isbacked
    assert on_disk.obs.equals(in_memory.obs)
    for name, adata in in_memory.mod.items():
        assert (on_disk[name].X[:] != adata.X).nnz == 0
    assert (mf.datasets.simulate(100, random_state=2)["rna"].X != in_memory["rna"].X).nnz > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_genes": 0, "n_peaks": 0, "n_proteins": 0}, "at least one"),
        ({"dropout": 1}, "dropout"),
        ({"rare_fraction": 2}, "rare_fraction"),
        ({"state_modalities": ["rna", "adt"]}, "one entry for each"),
        ({"n_peaks": 0, "noise_modalities": ["atac"]}, "not among"),
    ],
)
def test_impossible_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mf.datasets.simulate(10, **options)
