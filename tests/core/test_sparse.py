import numpy as np
import pytest
import torch
from scipy.sparse import csr_matrix

from mufacet._linalg.scaled_pattern import ScaledPattern
from mufacet._linalg.sparse import PIECE


@pytest.fixture(params=[(0, 0.0, np.int32), (1, 0.01, np.int32), (2, 0.3, np.int64), (3, 1.0, np.int32)])
def problem(request, placed):
    """A matrix with empty first and last rows and, where it is dense, rows of several pieces; and its float64 form."""
    seed, density, index_type = request.param
    rng = np.random.default_rng(seed)
    shape = (rng.integers(5, 40), rng.integers(2 * PIECE, 4 * PIECE))
    dense = rng.integers(1, 9, shape) * (rng.random(shape) < density) * 1.0
    dense[[0, 2, -1]] = 0
    matrix = csr_matrix(dense, dtype=np.float32)
    matrix.indptr, matrix.indices = matrix.indptr.astype(index_type), matrix.indices.astype(index_type)
    return placed(matrix), dense, rng


def assert_holds(matrix, expected):
    np.testing.assert_allclose(matrix.dense().cpu(), expected, rtol=1e-6)
    np.testing.assert_array_equal(matrix.row_lengths(), (expected != 0).sum(1))
    other = np.random.default_rng(0).normal(size=(expected.shape[1], 3))
    np.testing.assert_allclose((matrix @ torch.tensor(other, device=matrix.device)).cpu(), expected @ other, atol=1e-4)


def test_products_and_sums(problem):
    matrix, dense, _ = problem
    assert_holds(matrix, dense)
    assert_holds(matrix.T, dense.T)
    copy = matrix.with_values(matrix.values * 1)
    assert_holds(copy.T, dense.T)
    assert_holds(copy.scaled_in_place(0.5).T, dense.T / 2)
    np.testing.assert_array_equal(matrix.row_sums(), dense.sum(1))
    np.testing.assert_array_equal(matrix.column_sums(), dense.sum(0))
    np.testing.assert_array_equal(matrix.column_lengths(), (dense > 0).sum(0))
    assert matrix.sum_of_squares() == (dense**2).sum()


def test_arithmetic_on_entries(problem):
    matrix, dense, rng = problem
    by_row, by_column = (rng.uniform(1, 2, n) for n in dense.shape)
    changed = matrix.with_values(matrix.values * matrix.of_rows(by_row) / matrix.of_columns(by_column)).log1p()
    assert_holds(changed, np.log1p(dense * by_row[:, None] / by_column))
    assert_holds(matrix.where(matrix.values > 4), dense * (dense > 4))
    assert_holds(matrix, dense)


def test_rearranging(problem):
    matrix, dense, rng = problem
    n_rows, n_columns = dense.shape
    rows, columns = rng.integers(n_rows, size=50), rng.permutation(n_columns)[:100]
    assert_holds(matrix.take_rows(rows).take_columns(columns), dense[rows][:, columns])
    flat = matrix.of_rows(np.arange(n_rows) * n_columns) + matrix.columns
    assert_holds(matrix.moved(flat % n_rows, flat // n_rows, dense.shape), dense.reshape(n_columns, n_rows).T)


def test_each_row_keeps_the_columns_of_its_group(problem):
    matrix, dense, rng = problem
    mask, groups = rng.random((3, dense.shape[1])) < 0.5, rng.integers(3, size=len(dense))
    assert_holds(matrix.masked(mask, groups), dense * mask[groups])


def test_a_scaled_pattern_acts_as_the_matrix_that_it_stands_for(problem):
    matrix, dense, rng = problem
    by_row, by_column = (rng.uniform(1, 2, n) for n in dense.shape)
    scaled, dense = ScaledPattern.of(matrix.pattern(), by_row, by_column), (dense > 0) * by_row[:, None] * by_column
    for own, expected in ((scaled, dense), (scaled.T, dense.T), (scaled.scaled_in_place(3), 3 * dense)):
        other = rng.normal(size=(expected.shape[1], 3))
        np.testing.assert_allclose((own @ own.rows.new_tensor(other)).cpu(), expected @ other, atol=1e-3)
    np.testing.assert_allclose(scaled.column_sums(), dense.sum(0), rtol=1e-5)
    np.testing.assert_allclose(scaled.column_squares(), (dense**2).sum(0), rtol=1e-5)
    assert scaled.sum_of_squares() == pytest.approx((dense**2).sum(), rel=1e-5)
    columns, mask = rng.permutation(dense.shape[1])[:100], rng.random((2, 100)) < 0.5
    groups = rng.integers(2, size=len(dense))
    assert_holds(scaled.take_columns(columns).masked(mask, groups).stored(), dense[:, columns] * mask[groups])
