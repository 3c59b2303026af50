import numpy as np
import pytest

from mufacet._cluster.split_test import Gap, _held_out_discriminant, measure_gap


def halves(along, threshold):
    points = np.column_stack([along, np.random.default_rng(1).normal(size=(len(along), 5))])
    return points[np.argsort(along >= threshold, kind="stable")], np.count_nonzero(along < threshold)


def test_each_position_is_that_of_a_ridge_regression_without_the_cell():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(12, 4)), rng.normal(size=(9, 4)) + 1
    points, side = np.vstack([first, second]), np.repeat([0.0, 1], [12, 9])
    within = sum(np.square(part - part.mean(0)).sum() for part in (first, second)) / 21
    penalty = np.diag([0, *[within + 1e-4 * points.var(0).sum()] * 4])
    terms, expected = np.column_stack([np.ones(21), points]), []
    for cell in range(21):
        x, y = np.delete(terms, cell, 0), np.delete(side, cell)
        expected.append(terms[cell] @ np.linalg.solve(x.T @ x + penalty, x.T @ y) - side.mean())
    centered, side = points - points.mean(0), side - side.mean()
    np.testing.assert_allclose(_held_out_discriminant(centered, side, side @ centered), expected, atol=1e-9)


@pytest.mark.parametrize("counts", [(200, 200), (2000, 60)])
def test_the_z_score_is_standard_normal_at_the_edge_of_the_null(counts):
    drawn = np.random.default_rng(0).poisson([*counts, 2 / (1 / counts[0] + 1 / counts[1])], (4000, 3))
    scores = [Gap(*map(int, row), 1.0).z_score() for row in drawn]
    assert abs(np.mean(scores)) < 0.1
    assert np.std(scores) == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("shape", ["normal", "uniform", "exponential", "heavy"])
@pytest.mark.parametrize("quantile", [0.5, 0.95])
def test_no_cut_of_one_population_shows_a_valley(shape, quantile):
    rng = np.random.default_rng(0)
    along = rng.standard_t(3, 20_000) if shape == "heavy" else getattr(rng, shape)(size=20_000)
    assert measure_gap(*halves(along, np.quantile(along, quantile))).z_score() < 2.5


def test_a_small_type_on_the_flank_of_a_large_one_shows_a_valley():
    rng = np.random.default_rng(0)
    assert measure_gap(*halves(np.r_[rng.normal(size=3000), rng.normal(8, 1, 30)], 4.5)).kind(1.0) == "real"


def test_close_sides_need_a_deeper_valley():
    assert [Gap(500, 500, 250, distance).kind(1.0) for distance in (1, 0.1)] == ["real", "minor"]
    assert [Gap(500, 500, between, 0.1).kind(1.0) for between in (5, 500)] == ["real", "gradient"]
