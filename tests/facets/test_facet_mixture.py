"""The factorial mixture, and the evidence that is read from it."""

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from mufacet._facets import evidence
from mufacet._facets.mixture import RIDGE, fit_mixture, labels_of, on_grid, only


def tensors(cells):
    points = torch.tensor(cells.obsm["X_scmcs"])
    return points - points.mean(0), *(torch.tensor(labels.cat.codes.tolist()) for _, labels in cells.obs.items())


def test_additive_step_is_least_squares(plant):
    points, a, b = tensors(plant((3, 2)))
    mixture, _ = fit_mixture(points, on_grid([a, b], (3, 2)), n_iter=1, interaction=0.0)
    design = np.hstack([np.eye(3)[a], np.eye(2)[b]])
    fitted = design @ np.linalg.lstsq(design, points.double().numpy())[0]
    np.testing.assert_allclose(mixture.means[0, a, b], fitted, atol=2e-3)
    covariance = np.cov((points.numpy() - fitted).T, bias=True) + RIDGE * np.eye(12)
    np.testing.assert_allclose(np.linalg.inv(mixture.precision[0]), covariance, atol=2e-3)
    np.testing.assert_allclose(mixture.log_prior.exp()[0], np.outer(a.bincount(), b.bincount()) / 700**2, rtol=1e-3)


def test_posterior_and_likelihood_match_scipy(plant):
    points, a, b = tensors(plant((3, 2), (3, 2)))
    mixture, probabilities = fit_mixture(points, on_grid([a, b], (3, 2)), n_iter=3)
    covariance = np.linalg.inv(mixture.precision[0].double())
    joint = np.array([multivariate_normal(mean, covariance).logpdf(points) for mean in mixture.means.reshape(6, -1)])
    joint += mixture.log_prior.reshape(6, 1).numpy()
    np.testing.assert_allclose(probabilities.reshape(6, -1), np.exp(joint - logsumexp(joint, 0)), atol=1e-4)
    penalty = RIDGE * float(mixture.precision[0].trace()) / 2
    assert float(mixture.log_likelihood(points)) == pytest.approx(logsumexp(joint, 0).mean() - penalty, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_additive_em_never_lowers_the_likelihood_and_starts_do_not_interact(plant, seed):
    points = tensors(plant(seed=seed))[0]
    generator = torch.Generator().manual_seed(seed)
    starts = on_grid([torch.randint(k, (3, len(points)), generator=generator) for k in (4, 2)], (4, 2))
    probabilities, history = starts, []
    for _ in range(12):
        mixture, probabilities = fit_mixture(points, probabilities, n_iter=1, interaction=0.0)
        history.append(mixture.log_likelihood(points))
    assert torch.stack(history).diff(dim=0).min() > -1e-4
    alone = fit_mixture(points, starts[1:2], n_iter=12, interaction=0.0)[1]
    torch.testing.assert_close(alone[0], probabilities[1], atol=1e-2, rtol=0)


def test_known_labels_stay_and_excluded_cells_teach_nothing(plant):
    points, a, b = tensors(plant())
    wrong = b.roll(1)
    _, probabilities = fit_mixture(points, on_grid([a, wrong], (4, 2)), n_iter=3, allowed=only(wrong, 2))
    assert torch.equal(labels_of(probabilities, 1)[0], wrong)
    masked, _ = fit_mixture(points, on_grid([a, b], (4, 2)), n_iter=2, included=(torch.arange(700) < 300)[None])
    subset, _ = fit_mixture(points[:300], on_grid([a[:300], b[:300]], (4, 2)), n_iter=2)
    torch.testing.assert_close(masked.means, subset.means, atol=1e-3, rtol=0)


def test_consistency_tells_a_facet_from_an_exclusive_or(plant):
    points, a, b = tensors(plant())
    true, _ = fit_mixture(points, on_grid([a, b], (4, 2)), n_iter=1)
    twisted, _ = fit_mixture(points, on_grid([a, b ^ (a % 2)], (4, 2)), n_iter=1)
    assert min(evidence.independence(true, 1), evidence.independence(twisted, 1)) > 0.9
    assert evidence.consistency(true, 1) > 0.95
    assert evidence.consistency(twisted, 1) < 0
    assert float(evidence.strength(true, 1)) == pytest.approx(49 * b.float().var().item(), rel=0.1)


@pytest.mark.parametrize("shape", ["normal", "exponential", "uniform"])
def test_one_hump_has_no_gap_whatever_its_shape(shape):
    pvalues = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        points = torch.tensor(np.c_[5 * getattr(rng, shape)(size=400), rng.normal(size=(400, 15))], dtype=torch.float32)
        points -= points.mean(0)
        _, probabilities = fit_mixture(points, on_grid([(points[:, 0] > 0).long()], (2,)), n_iter=10)
        (gap,) = evidence.held_out_gaps(points, probabilities, 0, seed)
        pvalues.append(gap.pvalue)
    assert min(pvalues) > 1e-3


def test_slices_of_a_continuum_do_not_make_a_gap():
    points = torch.randn(2000, 5, generator=torch.Generator().manual_seed(0))
    points[:, 0] = torch.linspace(-20, 20, 2000)
    slices = torch.arange(2000) // 250
    assert not evidence.held_out_gaps(points, on_grid([slices % 4, slices // 4], (4, 2)), 1, seed=0)[0].is_real


def test_two_humps_have_a_gap(plant):
    points, a = tensors(plant((2,), (5,)))
    assert evidence.held_out_gaps(points, on_grid([a], (2,)), 0, seed=0)[0].is_real


def test_depth_share_holds_the_other_facets_fixed():
    depth = torch.rand(2000, 1, generator=torch.Generator().manual_seed(0))
    deep, other = (depth[:, 0] > depth.median()).long(), torch.arange(2000) % 2
    assert evidence.depth_share(deep, other, depth) > 0.95
    assert evidence.depth_share(other, deep, depth) < 0.02
    assert evidence.depth_share(2 * deep + other, other, depth) > 0.95
