from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse

import mufacet as mf
from mufacet._data.chunk import Chunk, Counts
from mufacet._embedding.features import dispersion, select_features, tally
from mufacet._embedding.joint import JointSpace
from mufacet._embedding.pca import PCA, spike_reliability


def counts_of(matrix, kind="rna"):
    return Counts.complete(sparse.csr_matrix(matrix, dtype=np.float32), kind)


def simulated(**options):
    mdata = mf.datasets.simulate(600, n_genes=300, n_peaks=600, n_states=1, **options)
    return Chunk.plain({name: counts_of(adata.X, name) for name, adata in mdata.mod.items()})


def test_dispersion_is_pearsons_statistic_and_selects_planted_genes():
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.5, 3, (400, 1)) * rng.uniform(0.3, 5, 100)
    rates[:100, 40:50] *= 4
    matrix = rng.poisson(rates)
    expected = np.outer(matrix.sum(1), matrix.sum(0)) / matrix.sum()
    counts = counts_of(matrix)
    sums = tally(counts, 1)
    np.testing.assert_allclose(dispersion(counts, sums), ((matrix - expected) ** 2 / expected).mean(0), rtol=1e-3)
    assert len(np.intersect1d(select_features(counts, sums, 10), np.arange(40, 50))) >= 9


def test_leading_components_match_a_dense_svd():
    counts, reduction = simulated().counts["rna"], PCA()
    scores = reduction.fit_transform(counts, 0).numpy()
    dense = reduction.normalizer.transform(counts).stored().dense().numpy().astype(np.float64)
    left, singular, _ = np.linalg.svd(dense - dense.mean(0), full_matrices=False)
    np.testing.assert_allclose(reduction.variances[:3], singular[:3] ** 2 / len(dense), rtol=1e-3)
    np.testing.assert_allclose(np.abs(scores[:, :3].T @ left[:, :3]).diagonal() / len(dense) ** 0.5, 1, atol=1e-3)


def test_reliability_is_the_squared_correlation_with_a_planted_component():
    rng = np.random.default_rng(0)
    truth, axis = rng.normal(size=1500), rng.normal(size=500)
    left, singular, _ = np.linalg.svd(
        np.outer(truth, 1.5 * axis / np.linalg.norm(axis)) + rng.normal(size=(1500, 500)), full_matrices=False
    )
    reliability = spike_reliability(torch.tensor(singular**2 / 1500), 1500, 500)
    assert reliability[0].item() == pytest.approx(np.corrcoef(left[:, 0], truth)[0, 1] ** 2, abs=0.04)
    assert not reliability[3:].any()


@pytest.mark.parametrize("noise", ["rna", "atac", "adt"])
def test_a_modality_without_signal_gets_almost_no_weight(noise):
    weights = fitted(simulated(noise_modalities=[noise])).modality_weights()
    assert sum(weights.values()) == pytest.approx(1)
    assert weights.pop(noise) < 0.02
    assert min(weights.values()) > 0.05


@pytest.mark.parametrize("kind", ["rna", "atac", "adt"])
def test_scores_from_part_of_the_features_keep_their_scale(kind):
    counts, reduction = simulated().counts[kind], PCA()
    full = reduction.fit_transform(counts, 0)[:, :2].numpy().ravel()
    seen = np.arange(counts.matrix.shape[1]) % 3 > 0
    partial = reduction.transform(replace(counts_of(counts.matrix.toarray() * seen, kind), panels=seen[None]))
    assert np.polyfit(full, partial[:, :2].numpy().ravel(), 1)[0] == pytest.approx(1, abs=0.2)


def fitted(cells):
    joint = JointSpace({name: name for name in cells.counts})
    joint.fit_placement(joint.fit_scores(cells, 0), cells, 0)
    return joint


@pytest.mark.parametrize("informative", [True, False])
def test_three_antibodies_count_if_they_mark_types(informative):
    mdata, rng = mf.datasets.simulate(600, n_genes=300, n_peaks=0, n_states=1), np.random.default_rng(0)
    types = mdata.obs["cell_type"].cat.codes.to_numpy()
    marked = (types if informative else rng.permutation(types))[:, None] == np.arange(3)
    panel = counts_of(rng.poisson(rng.lognormal(3 + 3 * marked, 0.3)), "adt")
    weight = fitted(Chunk.plain({"rna": counts_of(mdata["rna"].X), "adt": panel})).modality_weights()["adt"]
    assert weight > 0.2 if informative else weight < 0.02


def test_rows_that_were_mixed_up_get_a_warning():
    counts = simulated().counts
    shuffled = counts["atac"].take(np.random.default_rng(0).permutation(600))
    with pytest.warns(UserWarning, match="'rna' and 'atac' each have clear structure, but share none"):
        fitted(Chunk.plain({"rna": counts["rna"], "atac": shuffled}))


def test_too_few_cells_with_both_modalities_are_refused():
    counts, cell = simulated().counts, np.arange(600)[:, None]
    rna = counts_of(counts["rna"].matrix.toarray() * (cell < 305))
    adt = counts_of(counts["adt"].matrix.toarray() * (cell >= 295), "adt")
    with pytest.raises(ValueError, match="295 cells lack 'rna', and only 10 have it together"):
        fitted(Chunk.plain({"rna": rna, "adt": adt}))
