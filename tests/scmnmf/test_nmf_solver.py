from itertools import islice

import numpy as np
import pytest
import torch
from scipy.optimize import brentq, minimize
from scipy.sparse import csr_matrix
from sklearn.decomposition import NMF

from mufacet._linalg.neighbors import neighbor_graph
from mufacet._linalg.sparse import place
from mufacet._scmnmf.coverage import Block
from mufacet._scmnmf.graph import Graph, choose_anchors
from mufacet._scmnmf.objective import Factors, Penalties
from mufacet._scmnmf.projection import Prior, project
from mufacet._scmnmf.rank import hold_out
from mufacet._scmnmf.restarts import RIDGE, consensus, match
from mufacet._scmnmf.solver import descend, factorize
from mufacet._scmnmf.start import sketch, start_factors
from mufacet._scmnmf.target import Completed, Target
from mufacet._scmnmf.updates import descend_unit_rows, onto_simplex
from mufacet._scmnmf.variance import variance_explained

PENALTIES = Penalties(loadings=0.02, scores=0.3, clusters=0.5, graph=20.0)
CASES = pytest.mark.parametrize(("gaps", "batches"), [(False, False), (True, False), (True, True)])


def plain_factors(target, n_factors, penalties, **options):
    start = start_factors(sketch(Completed.with_means(target), n_factors), n_factors)
    return factorize(target, start, penalties, **options)


def joint_problem(case):
    """Give the start, the graph, and its Laplacian built independently."""
    scores, loadings = start_factors(sketch(Completed.with_means(case.target), 3), 3)
    neighbors, _ = neighbor_graph(scores.T, 4)
    labels = torch.as_tensor(case.labels)
    membership = torch.eye(3, dtype=torch.float64)[labels]
    edges = np.zeros((len(labels), len(labels)))
    np.put_along_axis(edges, neighbors.numpy(), 1 / 8, axis=1)
    edges = edges + edges.T
    graph = Graph(neighbors, choose_anchors(labels, neighbors, torch.ones(len(labels)), 0.3))
    start = Factors(scores, loadings, membership, (scores @ membership / membership.sum(0)).T)
    return start, graph, torch.tensor(np.diag(edges.sum(1)) - edges)


def dense_terms(case, laplacian, w, h, b, f):
    x, mask = torch.tensor(case.dense), torch.tensor(case.mask)
    return {
        "reconstruction": ((x - w @ h) * mask).square().sum(),
        "loading_sparsity": PENALTIES.loadings * (h * mask.sum(0)).sum(),
        "score_sparsity": PENALTIES.scores * w.sum(),
        "clusters": PENALTIES.clusters * (w - b @ f).square().sum(),
        "graph": PENALTIES.graph * torch.trace(b.T @ laplacian @ b),
    }


def plain_target(values):
    return Target([Block.complete(place(csr_matrix(values, dtype=np.float32)))])


@CASES
def test_sparse_products_equal_dense(problem, gaps, batches):
    case, rng = problem(0, gaps=gaps, batches=batches), np.random.default_rng(1)
    w, h = rng.random((4, 60)), rng.random((4, 37))
    np.testing.assert_allclose(case.target.project(torch.tensor(h)), h @ case.dense.T, atol=1e-10)
    np.testing.assert_allclose(case.target.collect(torch.tensor(w)), w @ case.dense, atol=1e-10)
    squares = np.square((case.dense - w.T @ h) * case.mask)
    found = case.target.residual_squares(torch.tensor(w), torch.tensor(h))
    np.testing.assert_allclose(found, [squares[:, :25].sum(), squares[:, 25:].sum()])
    completed = Completed(case.target, torch.tensor(w), torch.tensor(h))
    filled = np.where(case.mask, case.dense, w.T @ h)
    np.testing.assert_allclose(completed.project(torch.tensor(h)), h @ filled.T)
    np.testing.assert_allclose(completed.collect(torch.tensor(w)), w @ filled)


@CASES
@pytest.mark.parametrize("seed", range(3))
def test_the_dense_objective_is_what_is_reported_and_falls(problem, seed, gaps, batches):
    case = problem(seed, gaps=gaps, batches=batches)
    start, graph, laplacian = joint_problem(case)
    values = []
    for x, terms in islice(descend(case.target, start, PENALTIES, graph, tol=0), 15):
        expected = dense_terms(case, laplacian, x.scores.T, x.loadings, x.membership, x.profiles)
        values.append(float(sum(expected.values())))
        assert terms == pytest.approx({"objective": values[-1]} | {name: float(t) for name, t in expected.items()})
        assert min(part.min() for part in vars(x).values()) >= 0
        np.testing.assert_allclose(x.loadings.norm(dim=1), 1)
        np.testing.assert_allclose(x.membership.sum(1), 1)
    assert len(values) == 15
    assert (np.diff(values) < 0).all()


@CASES
def test_optimality_conditions_hold_at_the_end(problem, gaps, batches):
    case = problem(3, gaps=gaps, batches=batches)
    start, graph, laplacian = joint_problem(case)

    def violation(x):
        w, h, b, f = (part.clone().requires_grad_() for part in (x.scores.T, x.loadings, x.membership, x.profiles))
        sum(dense_terms(case, laplacian, w, h, b, f).values()).backward()
        # Each constraint's multiplier comes off the gradient; what is left is zero, or positive at a zero entry.
        gradients = (
            (w, w.grad),
            (f, f.grad),
            (h, h.grad - h * (h * h.grad).sum(1, keepdim=True)),
            (b[graph.free], (b.grad - (b * b.grad).sum(1, keepdim=True))[graph.free]),
        )
        return max(torch.where(part > 0, grad.abs(), -grad).max().item() for part, grad in gradients)

    *_, (end, _) = islice(descend(case.target, start, PENALTIES, graph, tol=1e-13), 3_000)
    assert violation(start) > 1
    assert violation(end) < 1e-3
    anchored = np.setdiff1d(np.arange(60), graph.free)
    assert torch.equal(end.membership[anchored], start.membership[anchored])
    assert not torch.equal(end.membership, start.membership)


def test_a_looser_tolerance_stops_sooner(problem):
    case = problem(0)
    start, graph, _ = joint_problem(case)
    loose, tight = (sum(1 for _ in descend(case.target, start, PENALTIES, graph, tol=tol)) for tol in (1e-2, 1e-7))
    assert loose < tight


@pytest.mark.parametrize("seed", range(3))
def test_planted_factors_come_back_from_a_third_of_the_entries_missing(seed):
    rng = np.random.default_rng(seed)
    w, h = (
        rng.gamma(1, 1, (200, 5)) * (rng.random((200, 5)) < 0.4),
        rng.gamma(1, 1, (5, 90)) * (rng.random((5, 90)) < 0.4),
    )
    panels, panel = np.arange(90) % 3 != np.arange(3)[:, None], np.arange(200) % 3
    target = Target([Block(place(csr_matrix(w @ h * panels[panel])), panel, panels)])
    found = plain_factors(target, 5, RIDGE, tol=1e-6, max_iter=100)
    assert match(torch.tensor(h), found.loadings)[1].min() > 0.99
    unseen = ~panels[panel]
    assert np.corrcoef((found.scores.T @ found.loadings)[unseen], (w @ h)[unseen])[0, 1] > 0.98


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_loss_matches_scikit_learn(simulate):
    values = simulate(n_states=2)["rna"].X.log1p()
    reference = NMF(5, random_state=0).fit(values).reconstruction_err_ ** 2
    found = plain_factors(plain_target(values), 5, Penalties(), tol=1e-6, max_iter=200)
    assert np.square(values.toarray() - (found.scores.T @ found.loadings).numpy()).sum() < 1.0005 * reference


def test_more_factors_than_the_true_rank_stay_finite():
    values = np.outer(np.arange(12), np.arange(8) % 3)
    found = plain_factors(plain_target(values), 8, Penalties(), tol=0, max_iter=30)
    np.testing.assert_allclose(found.scores.T @ found.loadings, values, atol=0.05)
    np.testing.assert_allclose(found.loadings.norm(dim=1), 1, rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_simplex_projection_agrees_with_root_finding(seed):
    rows = np.random.default_rng(seed).normal(size=(20, 7)) * 10.0 ** (seed - 3)
    for row, found in zip(rows, onto_simplex(torch.tensor(rows))):
        threshold = brentq(lambda t, row=row: np.maximum(row - t, 0).sum() - 1, row.min() - 1, row.max())
        np.testing.assert_allclose(found, np.maximum(row - threshold, 0), atol=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_a_unit_row_with_uneven_curvature_is_solved_exactly(seed):
    rng = np.random.default_rng(seed)
    curvatures, linear = rng.gamma(1, 3, 3), np.abs(rng.normal(size=9)) * np.tile([1, 1, -1], 3)

    def value(row):
        return np.repeat(curvatures, 3) @ row**2 - 2 * linear @ row

    start, unit = np.full(9, 1 / 3), {"type": "eq", "fun": lambda row: row @ row - 1}
    best = minimize(value, start, bounds=[(0, 1)] * 9, constraints=unit, tol=1e-12)
    arguments = (torch.tensor(x) for x in (start[None], curvatures[:, None, None], linear[None]))
    found = descend_unit_rows(*arguments, [slice(0, 3), slice(3, 6), slice(6, 9)], 1)[0].numpy()
    assert found @ found == pytest.approx(1)
    assert value(found) <= best.fun + 1e-7


def test_projection_solves_each_cells_convex_problem(problem):
    case = problem(0, gaps=True)
    start, graph, _ = joint_problem(case)
    *_, (model, _) = islice(descend(case.target, start, PENALTIES, graph, tol=0), 30)
    h, f = model.loadings.numpy(), model.profiles.numpy()
    expected = np.random.default_rng(0).dirichlet(np.ones(3), 60)
    prior = Prior(torch.tensor(expected), torch.arange(60) >= 50)
    found = project(case.target, model.loadings, model.profiles, prior, PENALTIES)
    np.testing.assert_array_equal(found.membership[50:], expected[50:])
    for i in range(6):

        def value(x, i=i):
            w, b = x[:3], x[3:]
            fit = np.square((case.dense[i] - w @ h) * case.mask[i]).sum() + PENALTIES.scores * w.sum()
            return (
                fit
                + PENALTIES.clusters * np.square(w - b @ f).sum()
                + PENALTIES.graph * np.square(b - expected[i]).sum()
            )

        simplex = {"type": "eq", "fun": lambda x: x[3:].sum() - 1}
        best = minimize(value, np.full(6, 1 / 3), bounds=[(0, None)] * 6, constraints=simplex, tol=1e-10)
        assert value(np.r_[found.scores[:, i], found.membership[i]]) == pytest.approx(best.fun, rel=1e-3)


def test_variance_explained_adds_up_to_r_squared(problem):
    case = problem(1, gaps=True, batches=True)
    found = plain_factors(case.target, 3, Penalties(scores=2.0), tol=1e-6, max_iter=50)
    explained = variance_explained(case.target, found.scores, found.loadings)
    data = np.ma.array(case.dense, mask=~case.mask)
    total, left = (np.square(x - x.mean(0)).sum(0) for x in (data, data - (found.scores.T @ found.loadings).numpy()))
    np.testing.assert_allclose(
        explained.sum(0), [1 - left[s].sum() / total[s].sum() for s in (slice(25), slice(25, 37))]
    )
    assert (explained >= 0).all()


def test_held_out_entries_are_a_fifth_and_the_rest_are_kept(problem):
    case = problem(2, gaps=True, batches=True)
    identity = torch.eye(37, dtype=torch.float64)
    kept, held, order = hold_out(case.target, np.random.default_rng(0))
    parts = [part.project(identity).T.numpy() for part in (kept, held)]
    np.testing.assert_allclose(sum(parts), case.dense[:, order], atol=1e-12)
    assert not (parts[0] * parts[1]).any()
    assert held.n_measured.sum() / case.mask.sum() == pytest.approx(0.2, abs=0.03)


def test_the_consensus_ignores_order_and_a_stray_run():
    generator = torch.Generator().manual_seed(0)
    truth = torch.nn.functional.normalize(torch.rand(4, 50, generator=generator) ** 4)
    runs = [
        truth[torch.randperm(4, generator=generator)] + 0.01 * torch.rand(4, 50, generator=generator) for _ in range(4)
    ]
    assert match(truth, consensus([torch.rand(4, 50, generator=generator), *runs]))[1].min() > 0.999


def test_a_start_that_is_already_the_optimum_costs_two_sweeps(problem):
    target = problem(0).target
    best = factorize(
        target, start_factors(sketch(Completed.with_means(target), 3), 3), Penalties(), tol=1e-9, max_iter=999
    )
    assert len(list(descend(target, best, Penalties(), tol=1e-5))) <= 2
