"""The mathematics of mapping, against planted truth and plain float64 formulas."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from scipy.stats import multivariate_normal

from mufacet._data.chunk import Chunk, Counts
from mufacet._mapping import classifier
from mufacet._mapping.atlas import MIN_CELLS, Atlas, Profiles, pooled
from mufacet._mapping.classifier import Examples, combined, example_rows, refined
from mufacet._mapping.comparison import ABSENCE_PER_DRIFT, Side, compare


def profiles(rng, n_states, n_features):
    rates = np.exp(rng.normal(0, 1, n_features) + 1.5 * (rng.random((n_states, n_features)) < 0.15))
    return (rates / rates.sum(1, keepdims=True)).astype(np.float32)


def test_pooling_adds_up_rows_and_leaves_empty_groups_zero():
    rng = np.random.default_rng(0)
    dense, groups = rng.poisson(0.5, (40, 7)).astype(np.float32), rng.choice([0, 1, 3], 40)
    np.testing.assert_array_equal(pooled(csr_matrix(dense), groups, 5), np.eye(5)[groups].T @ dense)


def test_profiles_and_dispersions_come_back_also_where_half_the_cells_lack_features():
    rng = np.random.default_rng(0)
    shares, states, panel = profiles(rng, 3, 60), np.arange(3000) % 3, np.arange(3000) // 1500
    panels = np.array([np.ones(60, bool), np.arange(60) >= 20])
    # Molecules of the last feature come in fours.
    counts = rng.poisson(2000 * shares[states] / np.r_[np.ones(59), 4]) * np.r_[np.ones(59), 4] * panels[panel]
    found = Profiles.fit(Counts(csr_matrix(counts, dtype="f4"), "rna", panel, panels), np.arange(60), states, np.eye(3))
    assert np.abs(np.log(found.shares / shares)).mean() < 0.06
    assert np.median(found.dispersion) == pytest.approx(1, abs=0.2)
    assert found.dispersion[-1] == pytest.approx(4, rel=0.2)


def test_no_state_is_small_enough_to_give_a_cell_away():
    rng = np.random.default_rng(0)
    embedding = np.r_[rng.normal(0, 0.01, (98, 3)) + np.eye(3)[np.arange(98) % 2], [[0, 0, 5], [0, 0, -5]]]
    cells = Chunk.plain({"rna": Counts.complete(csr_matrix(rng.poisson(3, (100, 9)), dtype="f4"), "rna")})
    atlas = Atlas.fit(cells, embedding.astype(np.float32), {"rna": np.arange(9)}, 2)
    assert (100 * atlas.weights**2 / (atlas.weights**2).sum()).min() >= MIN_CELLS - 1e-3


@pytest.mark.parametrize("drift", [0, 0.6, 1.3])
def test_planted_gains_come_back_whatever_the_mix_of_states_and_a_new_state_stands_out(drift):
    rng = np.random.default_rng(1)
    shares, log_gains = profiles(rng, 7, 500), rng.normal(0, drift, 500)
    seen = shares[[0] * 12 + [1] * 4 + [2] * 3 + [6]] * np.exp(log_gains)
    observed = rng.poisson(20_000 * seen / seen.sum(1, keepdims=True)).astype(np.float32)
    side = Side(observed, shares[:6], np.ones(500, np.float32), np.full(500, 1e5, np.float32), 1)
    evidence = compare([side], np.full(6, 1 / 6, np.float32), np.full(20, 25))
    assert side.drift == pytest.approx(drift, abs=0.15)
    assert np.std(np.log(side.gains) - log_gains) < 0.05 + 0.25 * drift
    assert evidence.misfit[:-1].max() < 0.15 < 0.5 < evidence.misfit[-1]
    assert np.abs(evidence.absence[:-1]).max() < 0.05 + ABSENCE_PER_DRIFT * drift


def test_a_modality_gives_its_own_columns_and_the_others_predict_those_of_an_absent_one():
    encodings = np.array([[[1, 2, 3], [4, 5, 6], [7, 8, 9]], [[1, 2, 3], [np.nan] * 3, [7, 8, 9]]], np.float32)
    np.testing.assert_array_equal(combined(encodings, [1, 1, 1]), [[1, 5, 9], [1, 5, 9]])
    np.testing.assert_array_equal(combined(encodings, [1, 1, 1], np.array([True, False, False])), [[1, 2, 3]] * 2)


def test_examples_are_bounded_and_keep_rare_labels_whole():
    codes = np.random.default_rng(0).permutation(np.repeat([0, 1, 3], [40_000, 10_000, 12]))
    sizes = np.bincount(codes[example_rows(codes)])
    assert sizes[3] == 12
    assert sizes[0] == pytest.approx(2 * sizes[1], rel=0.01)
    assert sizes.sum() <= classifier.MAX_EXAMPLES


@pytest.mark.parametrize("present", [[1], [0, 2], [0, 1, 3]])
def test_the_classifier_gives_bayes_rule_for_the_labels_that_have_examples(present):
    rng = np.random.default_rng(0)
    codes, means = np.repeat(present, 2000), 1.2 * np.eye(4)
    points = (means[codes] + rng.normal(size=(len(codes), 4))).astype(np.float32)
    examples = Examples(points[:, None], codes, np.bincount(codes, minlength=4))
    density = np.column_stack([multivariate_normal(means[c]).pdf(points) * (c in present) for c in range(4)])
    found = examples.probabilities(points, [4], np.array([True]), foreign=False)
    assert np.abs(found - density / density.sum(1, keepdims=True)).mean() < 0.015


def test_refining_mends_noisy_labels_and_thins_out_an_absent_one():
    rng = np.random.default_rng(0)
    truth = np.arange(600) % 2
    points = (5 * np.eye(6)[truth] + rng.normal(size=(600, 6))).astype(np.float32)
    odds = np.exp(1.5 * np.eye(3)[truth] + rng.normal(size=(600, 3)) - [0, 0, 1.5])
    prior = (odds / odds.sum(1, keepdims=True)).astype(np.float32)
    assert np.mean(prior.argmax(1) == truth) < 0.87
    found = refined(prior, points).argmax(1)
    assert np.mean(found == truth) > 0.96
    assert np.mean(found == 2) < np.mean(prior.argmax(1) == 2)
