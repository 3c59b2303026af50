import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

import mufacet as mf
from mufacet._embedding.alignment import Alignment
from mufacet._embedding.batch_correction import BatchCorrection, _shared_shifts
from mufacet._embedding.design import DesignMatrix
from mufacet._embedding.modes import Modes, find_modes
from mufacet._embedding.registration import Doubt, Registration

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


class Correction(torch.nn.Module):
    """Both steps, as the joint space takes them for one modality."""

    def __init__(self):
        super().__init__()
        self.alignment, self.rest = Alignment(), BatchCorrection()

    def fit(self, points, groups, covariates):
        n_levels, blocks = tuple(int(column.max()) + 1 for column in groups.T), torch.ones(points.shape[1], 1)
        points = self.alignment.fit_transform(points, torch.ones_like(points), blocks, groups, seed=0)
        self.rest.fit(points, groups, n_levels, covariates, 0, self.alignment.levels)
        return self

    def offsets(self, points, groups, covariates):
        aligned = self.alignment.transform(points, torch.ones_like(points), groups)
        return points - aligned + self.rest.offsets(aligned, groups, covariates)

    def adapted(self, points, groups, n_levels, covariates):
        copy, known = Correction(), torch.ones_like(points)
        copy.alignment = self.alignment.adapted(points, known, groups, self.rest.n_seen(len(n_levels)))
        aligned, free = copy.alignment.transform(points, known, groups), ~copy.alignment.is_held(groups)
        copy.rest = self.rest.adapted(aligned[free], groups[free], n_levels, covariates[free])
        return copy


def fitted(points, groups, covariates=None):
    return Correction().fit(points, groups, no_covariates(points) if covariates is None else covariates)


def corrected(points, groups, covariates=None):
    covariates = no_covariates(points) if covariates is None else covariates
    return points - fitted(points, groups, covariates).offsets(points, groups, covariates)


def doubts(correction):
    return [doubt for _, doubt in sorted(correction.alignment.levels.items())]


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
    restored = Correction()
    restored.load_state_dict(fitted(observed, groups).state_dict())
    assert torch.equal(restored.offsets(observed, groups, no_covariates(observed)), offsets)
    alone = restored.offsets(observed[-1:], groups[-1:], no_covariates(observed[-1:]))
    torch.testing.assert_close(alone, offsets[-1:], atol=1e-4, rtol=0)
    torch.testing.assert_close(64 * corrected(observed / 64, groups), observed - offsets, atol=1e-3, rtol=0)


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
    assert reference.rest.n_levels.tolist() == [2]
    assert error(observed - offsets, clean) < 0.3
    assert purity(observed - offsets, types) > 0.99


@pytest.mark.parametrize("query", [[80, 80, 80, 0], [0, 0, 150, 0], [0, 0, 1, 0]], ids=["all", "one type", "one cell"])
def test_a_reference_without_batches_takes_a_query_that_has_one(query):
    _, observed, types, groups = planted([[100, 100, 100, 0], query])
    old, none = groups[:, 0] == 0, no_covariates(observed)
    new = (observed[~old], groups[~old] - 1)
    moved = new[0] - fitted(observed[old], groups[old, :0]).adapted(*new, (1,), none[~old]).offsets(*new, none[~old])
    centers = torch.stack([observed[old][types[old] == kind].mean(0) for kind in range(3)])
    assert (torch.cdist(moved, centers).argmin(1).numpy() == types[~old]).all()
    assert (moved - centers[types[~old]]).square().mean() < (1.1 if len(moved) > 1 else 4)


@pytest.mark.parametrize("seed", range(6))
def test_a_shift_longer_than_the_distance_between_types_is_found_at_any_mix(seed):
    rng = np.random.default_rng(seed)
    table = np.exp(rng.uniform(np.log(20), np.log(300), (2, rng.integers(3, 8)))).astype(int)
    clean, observed, _, groups = planted(table, effect=4.0, seed=seed)
    assert error(corrected(observed, groups), clean) < 0.35


@pytest.mark.parametrize("seed", range(4))
def test_types_are_matched_across_species_in_which_each_has_moved_its_own_way(seed):
    # A type's own shift is as long as its distance from the other types, and the two mixes are opposite.
    table, rng = np.array([[300, 150, 80, 50, 30, 30], [30, 30, 50, 80, 150, 300]]), np.random.default_rng(seed)
    _, observed, types, groups = planted(table, seed=seed)
    own = 10 * np.linalg.qr(rng.standard_normal((24, 12)))[0].T.reshape(2, 6, 24)[groups[:, 0], types]
    observed = torch.cat([observed, torch.tensor(own + rng.standard_normal(own.shape)).float()], dim=1)
    correction, first = fitted(observed, groups), groups[:, 0] == 0
    result = observed - correction.offsets(observed, groups, no_covariates(observed))
    assert (types[~first][torch.cdist(result[first], result[~first]).argmin(1)] == types[first]).mean() > 0.99
    assert mf.metrics.batch_mixing(result, groups[:, 0], types) > 0.9
    assert doubts(correction) == [Doubt.BENT] * 2


@pytest.mark.parametrize("effect", [0.0, 1.0])
def test_a_sorted_library_that_holds_most_of_a_type_stays_that_type(effect):
    clean, observed, _, groups = planted([[200, 12, 100, 80], [200, 12, 100, 80], [0, 250, 0, 0]], effect=effect)
    # The types are close, as in shallow data.
    clean[:, :4], observed[:, :4] = 0.6 * clean[:, :4], observed[:, :4] - 0.4 * clean[:, :4]
    assert error(corrected(observed, groups), clean) < 0.3


@pytest.mark.parametrize("others", [1, 2])
def test_a_library_of_a_type_that_no_other_has_is_left_in_place_and_reported(others):
    clean, observed, types, groups = planted([[100, 100, 100, 0]] * others + [[0, 0, 0, 150]], effect=0.2)
    correction = fitted(observed, groups)
    assert doubts(correction) == [Doubt.NONE] * others + [Doubt.HELD]
    assert error(corrected(observed, groups), clean) < 0.3

    old, none = torch.tensor(types < 3), no_covariates(observed)
    adapted = fitted(observed[old], groups[old]).adapted(observed[~old], groups[~old], (others + 1,), none[~old])
    assert purity(observed - adapted.offsets(observed, groups, none), types) > 0.99


def test_batches_of_one_type_each_are_reported_and_ordinary_ones_are_not():
    _, observed, _, groups = planted(100 * np.eye(3, dtype=int), effect=0.2)
    assert doubts(fitted(observed, groups)) == [Doubt.UNCONFIRMED] * 3
    _, observed, _, groups = planted([[100, 100, 100], [40, 200, 100]], effect=3.0)
    assert doubts(fitted(observed, groups)) == [Doubt.NONE] * 2


def test_more_batches_than_are_matched_at_once_and_a_large_effect_in_the_second_column():
    clean, observed, _, groups = planted([[20, 15, 10]] * 40, effect=3.0)
    assert error(corrected(observed, groups), clean) < 0.35
    clean, observed, _, groups = planted([[200, 30, 60], [30, 200, 60]], effect=4.0)
    assert error(corrected(observed, torch.cat([torch.arange(len(groups))[:, None] % 2, groups], 1)), clean) < 0.35


def test_each_type_is_one_mode_whatever_its_size():
    clean, _, types, _ = planted([[600, 100, 25]])
    modes = find_modes(clean / 4, torch.ones_like(clean), temperature=0.45, most=24, seed=0)
    means = torch.stack([clean[types == kind].mean(0) / 4 for kind in range(3)]).double()
    order = modes.sizes.argsort(descending=True)
    np.testing.assert_allclose(modes.sizes[order], [600, 100, 25], atol=0.1)
    np.testing.assert_allclose(modes.centers[order], means, atol=0.03)


def test_a_batch_is_matched_by_the_modalities_that_it_has():
    centers, blocks = 2 * torch.eye(3).repeat(1, 2).double(), torch.eye(2).repeat_interleave(3, 0).double()
    sizes, known = torch.full((3,), 100.0).double(), blocks[:, 0].expand(3, -1)
    batches = [Modes((centers.flip(0) + 3) * known, sizes, known), Modes(centers, sizes, torch.ones_like(centers))]
    moves, _ = Registration(batches, blocks, torch.ones(6).double(), fixed=True).solve()
    np.testing.assert_allclose(moves[0], 3 * known, atol=0.02)
    assert not moves[1].any()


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
