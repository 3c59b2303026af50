"""Equations 18-25 against plain NumPy in float64, with gradients by central differences."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import rel_entr, softmax

from mufacet._facets import losses
from mufacet._facets.heads import Heads, attend, train_heads


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_matches(function, reference, *arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    value, expected = function(*tensors), reference(*arrays)
    np.testing.assert_allclose(value.detach(), expected, rtol=1e-9, atol=1e-12)
    weights = random(*np.shape(expected), seed=9)
    gradients = torch.autograd.grad((value * torch.tensor(weights)).sum(), tensors)
    for array, gradient in zip(arrays, gradients, strict=True):
        numeric = np.zeros_like(array)
        for index in np.ndindex(array.shape):
            for step in (1e-6, -1e-6):
                moved = array.copy()
                moved[index] += step
                shifted = reference(*(moved if other is array else other for other in arrays))
                numeric[index] += np.sum(shifted * weights) / (2 * step)
        np.testing.assert_allclose(gradient, numeric, rtol=1e-5, atol=1e-7)


def attention(queries, keys, values, bank_keys, bank_values):
    rows = []
    for query, key, value in zip(queries, keys, values, strict=True):
        distances = cdist([query], [key, *bank_keys], "sqeuclidean")[0]
        rows.append(softmax(-distances / (2 * np.sqrt(len(query)))) @ np.array([value, *bank_values]))
    return np.array(rows)


def cka(first, second):
    centring = np.eye(len(first)) - 1 / len(first)

    def hsic(x, y):
        return np.trace(x @ x.T @ centring @ y @ y.T @ centring)

    return hsic(first, second) / np.sqrt(hsic(first, first) * hsic(second, second))


def student(head, centers):
    kernel = (1 + cdist(head, centers, "sqeuclidean")) ** -1
    return kernel / kernel.sum(1, keepdims=True)


def target(p):
    sharpened = np.array([[p[i, j] ** 2 / p[:, j].sum() for j in range(p.shape[1])] for i in range(len(p))])
    return sharpened / sharpened.sum(1, keepdims=True)


def test_attention():
    assert_matches(attend, attention, *(random(5, 3, seed=s) for s in range(3)), random(4, 3), random(4, 3, seed=1))


def test_reconstruction():
    def reference(points, decoded):
        return np.linalg.norm(points - decoded) ** 2 / (len(points) * points.var(0).sum())

    assert_matches(losses.reconstruction_loss, reference, random(6, 4), random(6, 4, seed=1))


def test_redundancy_sums_cka_over_pairs():
    assert_matches(
        lambda *heads: losses.redundancy_loss(list(heads)),
        lambda a, b, c: cka(a, b) + cka(a, c) + cka(b, c),
        *(random(7, width) for width in (2, 3, 4)),
    )


def test_redundancy_cannot_be_lowered_by_shrinking_and_is_zero_for_one_head():
    first, second = torch.tensor(random(50, 2)), torch.tensor(random(50, 3))
    assert float(losses.alignment(first / 100, second)) == pytest.approx(float(losses.alignment(first, second)))
    assert losses.redundancy_loss([first]) == 0


def test_soft_assignment_and_target():
    assert_matches(losses.soft_assignment, student, random(6, 2), random(3, 2))
    assert_matches(losses.target_distribution, target, student(random(6, 2), random(3, 2)))


def test_clustering_loss_holds_its_target_fixed():
    head, centers = random(6, 2), random(3, 2)
    fixed = target(student(head, centers))
    assert_matches(
        lambda h, c: losses.clustering_loss(losses.soft_assignment(h, c)),
        lambda h, c: rel_entr(student(h, c), fixed).sum() / len(h),
        head,
        centers,
    )


@pytest.fixture
def started(plant):
    cells = plant((3, 2), (6, 5), n_cells=150, n_dimensions=6)
    points = torch.tensor(cells.obsm["X_scmcs"] - cells.obsm["X_scmcs"].mean(0))
    memberships = [torch.eye(k)[cells.obs[name].cat.codes.tolist()] for name, k in (("a", 3), ("b", 2))]
    return Heads(points, memberships), points


def test_the_heads_put_the_equations_together(started):
    heads, points = started[0].double(), started[1].double()[:20]
    state = {name: value.numpy() for name, value in heads.state_dict().items()}
    outputs, divergence = [], 0
    for number in range(2):
        projections = np.split(state[f"heads.{number}.projections"], 3, axis=1)
        own, bank = ([cells @ matrix for matrix in projections] for cells in (points.numpy(), state["bank"]))
        outputs.append(attention(*own, *bank[1:]))
        p = student(outputs[-1], state[f"heads.{number}.centers"])
        divergence += rel_entr(p, target(p)).sum() / len(p)
    error = np.sum((points.numpy() - np.hstack(outputs) @ state["decoder"]) ** 2) / (20 * points.numpy().var(0).sum())
    np.testing.assert_allclose(heads.losses(points).detach(), [error, cka(*outputs), divergence], rtol=1e-8)


def test_training_lowers_the_objective_and_moves_every_parameter(started):
    heads, points = started
    before, parameters = heads.losses(points).detach(), [parameter.clone() for parameter in heads.parameters()]
    train_heads(heads, points, 30, (1.0, 1.0), seed=0)
    assert heads.losses(points).sum() < before.sum()
    assert not any(map(torch.equal, parameters, heads.parameters()))


def test_a_cell_is_placed_the_same_in_any_company(started):
    heads, points = started
    torch.testing.assert_close(heads(points[140:141])[0], heads(points)[0][140:141], atol=1e-4, rtol=1e-4)
