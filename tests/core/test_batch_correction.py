import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from mufacet._embedding.alignment import Alignment
from mufacet._embedding.batch_correction import BatchCorrection, _shared_shifts
from mufacet._embedding.design import DesignMatrix

N_DIMENSIONS = 16


def planted(table, *, effect=2.0, seed=0):
    """Give clean points, observed points, types and batches, from a table of sizes (batches by types)."""
    rng = np.random.default_rng(seed)
    table = np.array(table)
    batches, types = np.divmod(np.repeat(np.arange(table.size), table.ravel()), table.shape[1])
    clean = 10 * np.eye(N_DIMENSIONS)[types] + rng.standard_normal((len(types), N_DIMENSIONS))
    observed = clean + effect * rng.standard_normal((len(table), N_DIMENSIONS))[batches]
    return torch.tensor(clean).float(), torch.tensor(observed).float(), types, torch.tensor(batches)[:, None]


def no_covariates(points):
    return torch.zeros(len(points), 0)


def fitted(points, groups, covariates=None):
    covariates = no_covariates(points) if covariates is None else covariates
    n_levels = tuple(int(column.max()) + 1 for column in groups.T)
    return BatchCorrection().fit(points, groups, n_levels, covariates, seed=0)


def corrected(points, groups, covariates=None):
    covariates = no_covariates(points) if covariates is None else covariates
    alignment, n_levels = Alignment(), tuple(int(column.max()) + 1 for column in groups.T)
    points = alignment.fit_transform(points, torch.ones_like(points), torch.ones(points.shape[1], 1), groups, seed=0)
    correction = BatchCorrection().fit(points, groups, n_levels, covariates, 0, alignment.levels)
    return points - correction.offsets(points, groups, covariates)


def error(points, clean):
    """The root mean square difference, in units of the noise, after the best common translation."""
    return float((points - clean - (points - clean).mean(0)).square().mean().sqrt())


def purity(points, types):
    return (types[NearestNeighbors(n_neighbors=10).fit(points).kneighbors()[1]] == types[:, None]).mean()


@pytest.mark.parametrize("effect", [0.5, 1.5, 3.0])
@pytest.mark.parametrize(
    "table",
    [
        pytest.param([[100, 100, 100], [100, 100, 100]], id="balanced"),
        pytest.param([[250, 30, 60], [30, 250, 60]], id="skewed"),
        pytest.param([[100, 100, 100], [100, 100, 0]], id="type in one batch"),
        pytest.param([[100, 100, 100, 0], [100, 100, 0, 100]], id="a type of its own in each"),
        pytest.param([[100, 100, 100], [100, 100, 100], [0, 0, 100]], id="sorted batch"),
    ],
)
def test_planted_shifts_are_removed_and_types_stay_apart(table, effect):
    clean, observed, types, groups = planted(table, effect=effect)
    result = corrected(observed, groups)
    assert error(result, clean) < 0.3 < error(observed, clean)
    assert purity(result, types) > 0.99


def test_a_type_that_responds_more_than_the_rest_is_still_matched():
    clean, observed, types, groups = planted([[150, 150, 150]] * 2, effect=1.5)
    observed += 1.5 * (observed - clean) * torch.tensor(types == 0)[:, None]
    result = corrected(observed, groups)
    for kind in range(3):
        assert error(result[types == kind], clean[types == kind]) < 0.3


def test_crossed_nested_and_continuous_covariates_are_removed_together():
    clean, observed, _, donor = planted([[60, 60, 60]] * 4)
    generator = torch.Generator().manual_seed(0)
    lane = torch.randint(3, (len(clean), 1), generator=generator)
    covariates = torch.randn(len(clean), 2, generator=generator)
    observed += 2 * torch.randn(3, N_DIMENSIONS, generator=generator)[lane[:, 0]]
    observed += covariates @ torch.randn(2, N_DIMENSIONS, generator=generator)
    assert error(corrected(observed, torch.cat([donor, donor // 2, lane], dim=1), covariates), clean) < 0.45
    assert error(corrected(observed, donor), clean) > 1.5


def test_a_batch_of_one_cell_stays_with_its_type():
    _, observed, types, groups = planted([[200, 60, 60], [200, 60, 60], [0, 0, 1]], effect=0.5)
    result = corrected(observed, groups)
    assert set(types[torch.cdist(result[-1:], result)[0].argsort()[:20]]) == {2}


def test_nothing_moves_without_covariates_or_with_one_batch():
    _, observed, _, groups = planted([[100, 100]])
    assert torch.equal(corrected(observed, groups[:, :0]), observed)
    torch.testing.assert_close(corrected(observed, groups), observed, atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(1, 3), (2, 1), (5, 40), (50, 2)])
@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_tiny_or_constant_input_gives_finite_offsets(shape, scale):
    points = scale * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert corrected(points, torch.arange(len(points))[:, None] % 2).isfinite().all()


def test_the_result_follows_the_units_and_not_the_company():
    _, observed, _, groups = planted([[100, 100], [50, 150]])
    offsets = fitted(observed, groups).offsets(observed, groups, no_covariates(observed))
    restored = BatchCorrection()
    restored.load_state_dict(fitted(observed, groups).state_dict())
    assert torch.equal(restored.offsets(observed, groups, no_covariates(observed)), offsets)
    alone = restored.offsets(observed[-1:], groups[-1:], no_covariates(observed[-1:]))
    torch.testing.assert_close(alone, offsets[-1:], atol=1e-4, rtol=0)
    torch.testing.assert_close(64 * corrected(observed / 64, groups), corrected(observed, groups), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "query", [[80, 80, 80, 0], [0, 0, 150, 0], [80, 80, 0, 80]], ids=["same types", "one type", "a new type"]
)
def test_an_unseen_batch_is_mapped_onto_the_unchanged_reference(query):
    clean, observed, types, groups = planted([[100, 100, 100, 0], [100, 100, 100, 0], query])
    old, none = groups[:, 0] < 2, no_covariates(observed)
    reference = fitted(observed[old], groups[old])
    before = reference.offsets(observed[old], groups[old], none[old])
    offsets = reference.adapted(observed[~old], groups[~old], (3,), none[~old]).offsets(observed, groups, none)
    torch.testing.assert_close(offsets[old], before, atol=1e-4, rtol=0)
    assert reference.n_levels.tolist() == [2]
    assert error(observed - offsets, clean) < 0.3
    assert purity(observed - offsets, types) > 0.99


def test_shared_shifts_solve_the_penalised_regression_with_an_intercept_for_each_anchor():
    rng = np.random.default_rng(0)
    points, covariates = rng.standard_normal((40, 3)), rng.standard_normal((40, 1))
    levels, weights = rng.integers(3, size=40), rng.dirichlet(np.ones(2), 40)
    dense = np.column_stack([covariates, np.eye(3)[levels]])
    # One weighted row for each cell and anchor, then the ridge's rows.
    rows = [np.sqrt(weights[:, [k]]) * np.column_stack([dense, np.tile(np.eye(2)[k], (40, 1))]) for k in range(2)]
    targets = [np.sqrt(weights[:, [k]]) * points for k in range(2)]
    expected = np.linalg.lstsq(np.vstack([*rows, np.eye(4, 6)]), np.vstack([*targets, np.zeros((4, 3))]))[0][:4]
    expected[1:] -= expected[1:][levels].mean(0)

    design = DesignMatrix(torch.tensor(levels)[:, None], [3], torch.tensor(covariates))
    found = _shared_shifts(torch.tensor(points), design, design.gram(), torch.tensor(weights))
    np.testing.assert_allclose(found, expected, atol=1e-10)
