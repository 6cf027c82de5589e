"""Starts that lead exactly to a point where the gradient vanishes, but which is no minimum."""

import numpy as np
import pytest
import scipy.optimize

from gpuaurora.optimization import lbfgs, modified_newton
from tests.checks import assert_close, assert_equal
from tests.optimization.problems import PROBLEMS, Counted

NAMED = {problem.name: problem for problem in PROBLEMS}


def product(x):
    return (x[..., 0] * x[..., 1] - 1) ** 2


def product_gradient(x):
    return 2 * (x[..., :1] * x[..., 1:] - 1) * x[..., ::-1]


@pytest.mark.parametrize("seed", range(3))
def test_a_mixture_whose_means_start_equal(minimise, seed):
    data = np.random.default_rng(seed).normal([-2, 2 + seed], 1, (99, 2)).ravel()

    def loss(means):
        return -np.logaddexp(*(-((data - mean) ** 2) / 2 for mean in means)).sum()

    result = minimise(loss, [0, 0], max_iter=30)
    assert result.success, result.message
    assert_close(np.sort(result.x), scipy.optimize.minimize(loss, [-2, 2]).x, atol=1e-5)


def test_a_saddle_that_is_level_along_every_axis(backend, minimise, given):
    result = minimise(product, backend.put(np.zeros(2)), grad_fn=given(product_gradient))
    assert result.success, result.message
    assert result.fun < 1e-12


@pytest.mark.parametrize("method", [lbfgs, modified_newton], ids=lambda method: method.__name__)
def test_a_factorisation_that_starts_from_zeros(method):
    target = np.random.default_rng(0).standard_normal((6, 5))
    result = method(lambda x: ((x[:12].reshape(6, 2) @ x[12:].reshape(2, 5) - target) ** 2).sum(), np.zeros(22))
    assert result.success, result.message
    assert_close(result.fun, (np.linalg.svdvals(target)[2:] ** 2).sum(), rtol=1e-9)


def test_the_rim_of_a_well(minimise):
    result = minimise(lambda x: -np.exp(-x @ x), [4, 3])
    assert result.success, result.message
    assert_close(result.x, 0, atol=1e-6)


def test_lbfgs_passes_the_saddle_of_biggs():
    problem = NAMED["biggs"]
    result = lbfgs(problem.loss, problem.start, grad_fn=problem.gradient, max_iter=1000)
    assert result.success, result.message
    assert result.fun < 1e-9


@pytest.mark.parametrize("far", [-20, -42, -300])
def test_lbfgs_leaves_the_plateau_of_jennrich_and_sampson(far):
    problem = NAMED["jennrich_sampson"]
    result = lbfgs(problem.loss, [0.33, far], grad_fn=problem.gradient)
    assert result.success, result.message
    assert problem.is_solved(result.fun), result.fun
    by_differences = lbfgs(problem.loss, [0.33, far])  # which may see no slope at all there
    assert by_differences.success == problem.is_solved(by_differences.fun)


def test_a_problem_leaves_a_saddle_alike_alone_and_in_a_batch(backend, minimise, given):
    starts = np.array([[0, 0], [1, -1], [2, 0.5], [np.nan, 0], [3e3, 1]])
    batch = minimise(product, backend.put(starts), grad_fn=given(product_gradient), max_iter=20)
    assert backend.get(batch.success)[[0, 2]].all()
    for row in range(3):
        alone = minimise(product, backend.put(starts[row : row + 1]), grad_fn=given(product_gradient), max_iter=20)
        assert_equal(backend.get(batch.x)[row], backend.get(alone.x)[0])
        assert batch.message[row] == alone.message[0]


def test_leaving_a_saddle_is_an_update(minimise):
    seen, loss = [], Counted(product)
    result = minimise(loss, [0, 0], callback=lambda *update: seen.append(update))
    assert [iteration for iteration, _, _ in seen] == list(range(result.nit))
    assert all(value == product(x) < 1 for _, x, value in seen)
    assert result.nfev == loss.calls


@pytest.mark.parametrize("p", [12, 30])
def test_lbfgs_leaves_a_shallow_saddle_among_many_parameters(p):
    rng = np.random.default_rng(p)
    Q, curvature = np.linalg.qr(rng.standard_normal((p, p)))[0], np.append(-0.01, np.linspace(1, 100, p - 1))

    def loss(x):
        return curvature @ (Q @ x) ** 2 + (Q[0] @ x) ** 4

    def gradient(x):
        return 2 * (curvature * (Q @ x)) @ Q + 4 * (Q[0] @ x) ** 3 * Q[0]

    result = lbfgs(loss, rng.standard_normal(p - 1) @ Q[1:], grad_fn=gradient, max_iter=300)
    assert result.success, result.message
    assert_close(result.fun, -(0.01**2) / 4, rtol=1e-6)
