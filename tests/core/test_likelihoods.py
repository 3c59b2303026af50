import numpy as np
import pytest
import torch
from scipy import sparse
from scvi.distributions import NegativeBinomial, ZeroInflatedNegativeBinomial

from mufacet._imputation.poisson import poisson_regression
from mufacet._scmcs import likelihoods
from mufacet._scmcs.tiles import Tiles, deal_cells, deal_features

REFERENCES = {
    "ZINB": lambda x, mean, theta, dropout: ZeroInflatedNegativeBinomial(
        mu=mean.exp(), theta=theta.exp(), zi_logits=dropout
    ).log_prob(x),
    "NEGATIVE_BINOMIAL": lambda x, mean, theta: NegativeBinomial(mu=mean.exp(), theta=theta.exp()).log_prob(x),
    "BERNOULLI": lambda x, logit: torch.distributions.Bernoulli(logits=logit).log_prob((x > 0).double()),
    "SQUARED_ERROR": lambda x, mean: -((torch.log(1 + mean.exp()) - torch.log(1 + x)) ** 2),
}


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.float32, 2e-3)])
def test_likelihood_matches_a_dense_reference_in_value_and_gradient(name, dtype, tolerance):
    rng = np.random.default_rng(0)
    likelihood = getattr(likelihoods, name)
    mask = torch.tensor(rng.random((12, 30)) < 0.8).double()
    counts = torch.tensor(rng.negative_binomial(1, 0.05, (12, 30)) * (rng.random((12, 30)) < 0.3)) * mask
    exact = [torch.tensor(rng.normal(0, 1.5, (12, 30)), requires_grad=True) for _ in range(1 + len(likelihood.starts))]
    expected = (REFERENCES[name](counts, *exact) * mask).sum()

    ours = [parameter.detach().to(dtype).requires_grad_() for parameter in exact]
    positions = counts.flatten().nonzero()[:, 0]
    padded = [torch.nn.functional.pad(part, (0, 7)) for part in (positions, counts.flatten()[positions].to(dtype))]
    value = likelihood.log_likelihood(ours, *padded, mask.to(dtype))

    assert value.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    for got, wanted in zip(torch.autograd.grad(value, ours), torch.autograd.grad(expected, exact)):
        torch.testing.assert_close(got.double(), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("seed", "density"), [(0, 0.0), (1, 0.02), (2, 0.3), (3, 0.3), (4, 1.0)])
def test_tiles_hold_exactly_the_matrix(placed, seed, density):
    rng = np.random.default_rng(seed)
    n_cells, n_features = rng.integers(3, 70, 2)
    matrix = sparse.random(n_cells, n_features, density=density, format="csr", dtype=np.float32, random_state=seed)
    minibatches = deal_cells(n_cells, 16, seed)
    blocks = deal_features(np.arange(n_features), matrix.getnnz(0), 10)
    tiles = Tiles.cut(placed(matrix), minibatches, blocks)

    assert set(minibatches.ravel()) == set(range(n_cells))
    assert len(set(blocks.ravel())) == blocks.size > n_features - len(blocks)
    for i, rows in enumerate(minibatches):
        for j, columns in enumerate(blocks):
            indices = torch.tensor([[i], [j]], device=tiles.values.device)
            positions, values = (part.cpu() for part in tiles.entries(*indices))
            dense = torch.zeros(len(rows) * len(columns)).index_add_(0, positions, values)
            np.testing.assert_array_equal(dense.reshape(len(rows), -1), matrix[rows][:, columns].toarray())


def test_poisson_regression_matches_newtons_method():
    rng = np.random.default_rng(0)
    basis = np.column_stack([np.ones(200), rng.normal(size=(200, 3))])
    exposure, precision = rng.uniform(0.5, 3, (200, 1)), np.array([0, 1, 1, 4.0])
    counts = rng.poisson(exposure * np.exp(basis @ rng.normal(0, 0.6, (4, 6))))
    found, fitted = poisson_regression(*map(torch.tensor, (basis, exposure, basis.T @ counts, precision / 2)), (2,))

    for feature, observed in enumerate(counts.T):
        exact = np.zeros(4)
        for _ in range(200):
            mean = exposure[:, 0] * np.exp(basis @ exact)
            gradient = basis.T @ (observed - mean) - precision * exact
            exact += 0.2 * np.linalg.solve((basis.T * mean) @ basis + np.diag(precision), gradient)
        np.testing.assert_allclose(found[:, feature], exact, atol=2e-3)
        np.testing.assert_allclose(fitted[:, feature], mean, rtol=1e-2)
