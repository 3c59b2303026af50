"""The factorial mixture, and the test for a real facet."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import multivariate_normal, norm
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import homogeneity_score

from mufacet._facets import evidence, mixture
from mufacet._facets.mixture import RIDGE, Mixture
from mufacet._facets.sample import Sample, explained, strength
from mufacet._facets.splits import Discriminant


def tensors(cells):
    points = torch.tensor(cells.obsm["X_scmcs"])
    return points - points.mean(0), *(torch.tensor(labels.cat.codes.tolist()) for _, labels in cells.obs.items())


def sample(points, clusters=None):
    none = torch.zeros(len(points), dtype=torch.long)
    return Sample(points, none, none, points[:, :0], none if clusters is None else clusters)


def test_additive_step_is_least_squares(plant, monkeypatch):
    monkeypatch.setattr(mixture, "INTERACTION", 0.0)
    points, a, b, c = tensors(plant((3, 2, 2), (10, 7, 5)))
    fit = Mixture.from_labels(points, c, [a, b], 2)
    design = np.hstack([np.eye(3)[a], np.eye(2)[b], np.eye(2)[c]])
    fitted = design @ np.linalg.lstsq(design, points.double().numpy())[0]
    np.testing.assert_allclose(fit.means[c, 2 * a + b], fitted, atol=2e-3)
    covariance = np.cov((points.numpy() - fitted).T, bias=True) + RIDGE * np.eye(12)
    np.testing.assert_allclose(np.linalg.inv(fit.precision), covariance, atol=2e-3)
    np.testing.assert_allclose(fit.log_prior.exp()[1], np.outer(a.bincount(), b.bincount()).ravel() / 700**2, rtol=1e-3)


def log_joint(fit, points):
    covariance = np.linalg.inv(fit.precision.double())
    densities = [multivariate_normal(mean, covariance).logpdf(points) for mean in fit.means[0]]
    return np.transpose(densities) + fit.log_prior.numpy()


def test_memberships_match_scipy(plant):
    points, a, b = tensors(plant((3, 2), (3, 2)))
    fit = Mixture.from_labels(points, 0 * a, [a, b], 1).refit(points, 0 * a, 3)
    joint = softmax(log_joint(fit, points), 1).reshape(-1, 3, 2)
    for found, expected in zip(fit.memberships(points, 0 * a), (joint.sum(2), joint.sum(1)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_additive_em_never_lowers_the_penalized_likelihood(plant, monkeypatch, seed):
    monkeypatch.setattr(mixture, "INTERACTION", 0.0)
    points, a, _ = tensors(plant(seed=seed))
    start = [torch.randint(k, (700,), generator=torch.Generator().manual_seed(seed + k)) for k in (4, 2)]
    fit, history = Mixture.from_labels(points, 0 * a, start, 1), []
    for _ in range(12):
        history.append(np.logaddexp.reduce(log_joint(fit, points), 1).mean() - RIDGE * fit.precision.trace() / 2)
        fit = fit.refit(points, 0 * a, 1)
    assert np.diff(history).min() > -1e-4


def test_a_step_of_the_pursuit_is_linear_discriminant_analysis(plant):
    points, a = tensors(plant((2,), (3,)))
    half_odds = Discriminant(points, 0 * a).log_odds(2.0 * a[None] - 1, torch.ones(1, 700))[0]
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(points.double(), a).decision_function(points.double())
    np.testing.assert_allclose(2 * half_odds, expected, atol=0.05)


def test_consistency_tells_a_grid_from_a_tree_and_from_an_exclusive_or(plant):
    points, a, b = tensors(plant())
    assert evidence.consistency(sample(points, 2 * a + b), b) > 0.95
    assert evidence.consistency(sample(points, 2 * a + b), b ^ (a % 2)) < evidence.MIN_CONSISTENCY
    assert strength(points, b) == pytest.approx(49 * b.float().var().item(), rel=0.1)
    # Two lineages, each of four types along branches of its own.
    branches = 8 * torch.cat([torch.eye(8)[4 * b + a], b[:, None]], 1)
    assert evidence.consistency(sample(branches, 2 * a + b), b) < 0.1


def test_consistency_of_one_skewed_parallelogram():
    corners = np.array([[0, 0, 0], [4, 0, 0], [0, 5, 0], [3, 7, 2]], dtype=float)
    codes = torch.arange(40) % 4
    shifts, offsets = corners[2:] - corners[:2], corners[1::2] - corners[::2]
    across = shifts[0] @ shifts[1] / np.linalg.norm(shifts, axis=1).prod()
    along = 2 * offsets[0] @ offsets[1] / np.square(offsets).sum()
    found = evidence.consistency(sample(torch.tensor(corners).float()[codes], codes), codes // 2)
    assert found == pytest.approx(2 / (1 / across + 1 / along), abs=1e-4)


def test_a_few_doublets_do_not_stand_in_for_the_types():
    # One side has three types, and the other a fourth with a few doublets of it and each of them.
    corners = 10 * torch.cat([torch.eye(4), (torch.eye(4)[:3] + torch.eye(4)[3]) / 2])
    codes = torch.arange(7).repeat_interleave(torch.tensor([300, 300, 300, 500, 10, 10, 10]))
    assert evidence.consistency(sample(corners[codes], codes), (codes > 2).long()) < 0.2


@pytest.mark.parametrize("shape", ["normal", "exponential", "uniform"])
def test_one_hump_has_no_gap_whatever_its_shape(shape):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        points = torch.tensor(np.c_[5 * getattr(rng, shape)(size=400), rng.normal(size=(400, 15))], dtype=torch.float32)
        assert evidence.split_gap(sample(points), (points[:, 0] > points[:, 0].mean()).long()).pvalue > 1e-3


@pytest.mark.parametrize("n_cells", [1000, 10_000])
def test_the_gap_of_two_gaussians_does_not_depend_on_their_number(n_cells):
    split = torch.arange(n_cells) % 8 // 4
    points = torch.randn(n_cells, 10, generator=torch.Generator().manual_seed(0))
    points[:, 0] += 4 * split
    middle, end = (sum(np.diff(norm.cdf([at - 0.6, at + 0.6], mean))[0] for mean in (0, 4)) for at in (2, 0))
    assert evidence.split_gap(sample(points), split).depth == pytest.approx(1 - middle / end, abs=0.08)


def test_equal_depth_removes_a_curved_effect_and_keeps_the_shift(plant):
    points, a, b = tensors(plant())
    depths = b[:, None] + 0.5 * torch.randn(700, 1, generator=torch.Generator().manual_seed(0))
    moved = replace(sample(points + 3 * depths - depths.square(), a), depths=depths)
    difference = evidence.at_equal_depth(moved, b).points - points
    assert difference.std(0).max() < 0.3


def test_explained_entropy_matches_scikit_learn(plant):
    _, a, b = tensors(plant())
    assert explained(a, a // 2 + 2 * b) == pytest.approx(homogeneity_score(a, a // 2 + 2 * b), abs=1e-5)
