"""The units of a loss and of its parameters decide neither the answer nor `success`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import scipy.optimize

from gpuaurora.optimization import lbfgs, modified_newton
from tests.checks import assert_close
from tests.optimization.problems import PROBLEMS, valley, valley_gradient

NAMED = {problem.name: problem for problem in PROBLEMS}
FACTORS = 10.0 ** np.array([-14, -11, -8, -5, -2, 0, 3, 6, 9])
both_methods = pytest.mark.parametrize("method", [lbfgs, modified_newton], ids=lambda method: method.__name__)


class Case(NamedTuple):
    """A loss of rows of two parameters, in the array library `xp`; and where its minimum is."""

    loss: Callable
    gradient: Callable
    start: tuple
    answer: np.ndarray


def decay(xp, put, noise):
    t = np.linspace(0, 5, 20)
    y = 3 * np.exp(-0.7 * t) + noise * np.random.default_rng(0).standard_normal(20)
    fit = scipy.optimize.least_squares(lambda x: x[0] * np.exp(-x[1] * t) - y, [3, 0.7], ftol=None, gtol=1e-14)
    t, y = put(t), put(y)

    def gradient(x):
        curve = xp.exp(-x[:, 1:] * t)
        pull = 2 * (x[:, :1] * curve - y) * curve
        return xp.stack([pull.mean(1), -(pull * x[:, :1] * t).mean(1)], 1)

    return Case(lambda x: ((x[:, :1] * xp.exp(-x[:, 1:] * t) - y) ** 2).mean(1), gradient, (1, 1), fit.x)


def waiting_times(xp, put):
    means = np.random.default_rng(1).exponential([20, 3], (50, 2)).mean(0)
    d = put(means)
    return Case(lambda x: (xp.log(x) + d / x).sum(1), lambda x: 1 / x - d / x**2, (1, 1), means)


def counts(xp, put):
    X, y = put(np.array([[1.0, 0], [1, 1], [1, 2]])), put(np.array([3.0, 6, 12]))

    def eta(x):
        return (x[:, None] * X).sum(2)

    def gradient(x):
        return ((xp.exp(eta(x)) - y)[..., None] * X).sum(1)

    return Case(lambda x: (xp.exp(eta(x)) - y * eta(x)).sum(1), gradient, (0, 0), np.log([3, 2]))


CASES = {
    "exact decay": lambda xp, put: decay(xp, put, 0),
    "noisy decay": lambda xp, put: decay(xp, put, 0.1),
    "waiting times": waiting_times,
    "counts": counts,
    "valley": lambda xp, put: Case(valley, valley_gradient, (-1.2, 1), np.ones(2)),
}


def draw(seed):
    """Factors for the loss, and units for the parameters: every factor alone, and then with random units."""
    units = 10 ** np.random.default_rng(seed).uniform(-10, 10, (2 * len(FACTORS), 2))
    return np.tile(FACTORS, 3), np.vstack([np.ones((len(FACTORS), 2)), units])


def check(result, units, answer):
    x, success = np.array(result.x.tolist()) / units, np.array(result.success.tolist())
    assert success[: len(FACTORS)].all(), result.message
    assert success.mean() > 0.8, result.message
    assert_close(x[success], np.tile(answer, (success.sum(), 1)), rtol=1e-4)


@both_methods
@pytest.mark.parametrize("name", CASES)
def test_a_batch_in_any_units(method, given, name):
    solve_in_any_units(SimpleNamespace(xp=np, put=np.asarray), method, given, name)


@both_methods
def test_the_kernels_in_any_units(gpu, method):
    solve_in_any_units(gpu, method, lambda gradient: gradient, "noisy decay")


def solve_in_any_units(backend, method, given, name):
    case, (factors, units) = CASES[name](backend.xp, backend.put), draw(len(name))
    c, u = backend.put(factors), backend.put(units)
    gradient = given(lambda x: c[:, None] * case.gradient(x / u) / u)
    check(method(lambda x: c * case.loss(x / u), backend.put(units * case.start), grad_fn=gradient), units, case.answer)


@both_methods
@pytest.mark.parametrize("library", ["jax", "torch"])
def test_automatic_derivatives_in_any_units(method, library):
    module, (factors, units) = pytest.importorskip(library), draw(0)
    xp, put, compiled = (module.numpy, np.asarray, module.jit) if library == "jax" else (module, module.tensor, None)
    case, c, u = decay(xp, put, 0.1), put(factors), put(units)

    def loss(x):
        return c * case.loss(x / u)

    check(method(compiled(loss) if compiled else loss, units * case.start, backend=library), units, case.answer)


@pytest.mark.parametrize("name", ["brown_badly_scaled", "helical_valley", "gaussian", "osborne"])
@both_methods
def test_a_standard_problem_times_any_factor(method, name):
    problem = NAMED[name]
    want = scipy.optimize.least_squares(problem.residuals, problem.start, "cs", ftol=None, xtol=1e-15, gtol=None).x
    for c in (1e-14, 1e9):
        gradient = lambda x, c: c * problem.gradient(x)  # noqa: E731
        result = method(lambda x, c: c * problem.loss(x), problem.start, args=(c,), grad_fn=gradient, max_iter=999)
        assert result.success, result.message
        assert_close(result.x, want, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(("centre", "width"), [(5e7, 1e7), (-3e15, 1e14), (2e25, 1e25)])
def test_a_start_that_is_tiny_beside_its_parameters_scale(minimise, given, centre, width):
    centre, width = np.array([centre, 2]), np.array([width, 1])
    gradient = given(lambda x: 2 * (x - centre) / width**2)
    result = minimise(lambda x: (((x - centre) / width) ** 2).sum(), [1, 1], grad_fn=gradient)
    # In rounding, the Hessian that differences give there is singular.
    assert result.success or "try modified_newton" in result.message
    assert_close(result.x, centre if result.success else [1, 1], rtol=1e-5)


def test_lbfgs_finds_units_for_many_parameters():
    rng = np.random.default_rng(2)
    X, y, units = rng.standard_normal((100, 12)), rng.standard_normal(100), 10 ** rng.uniform(-6, 6, 12)
    A = X / units
    result = lbfgs(lambda b: ((A @ b - y) ** 2).mean(), np.zeros(12), grad_fn=lambda b: (A @ b - y) @ A / 50)
    assert result.success, result.message
    assert_close(result.x / units, np.linalg.lstsq(X, y)[0], atol=1e-5)


@both_methods
@pytest.mark.parametrize("factor", [1e-14, 1])
@pytest.mark.parametrize(
    ("loss", "gradient"),
    [
        (lambda x: -np.log(x), lambda x: -1 / x),
        (lambda x: np.logaddexp(0, -x), lambda x: -1 / (1 + np.exp(x))),
        (lambda x: np.where(x > 0, (x + 1) ** 2, np.inf), lambda x: 2 * x + 2),
    ],
    ids=["logarithm", "separated", "edge"],
)
def test_a_flat_loss_without_a_minimum_is_no_success(method, factor, loss, gradient):
    assert not method(lambda x: factor * loss(x), [1], grad_fn=lambda x: factor * gradient(x), max_iter=60).success


@both_methods
def test_a_parameter_with_a_large_offset(method, given):
    t = 1.7e9 + np.linspace(0, 50, 30)

    def peak(x):
        return x[1] * np.exp(-((t - x[0]) ** 2) / 50)

    def gradient(x):
        pull = 2e-14 * (peak(x) - y) * peak(x)
        return np.array([pull @ (t - x[0]) / 25, pull.sum() / x[1]])

    y = peak([1.7e9 + 25, 2])
    result = method(lambda x: 1e-14 * ((peak(x) - y) ** 2).sum(), [1.7e9 + 21, 1], grad_fn=given(gradient))
    assert result.success, result.message
    assert_close(result.x - [1.7e9, 0], [25, 2], rtol=1e-5)


@both_methods
def test_a_start_next_to_the_minimum(method, given):
    result = method(valley, [1 + 1e-9, 1], grad_fn=given(valley_gradient))
    assert result.success, result.message
    assert_close(result.x, 1, rtol=1e-7)


@pytest.mark.parametrize(("name", "powers"), [("jennrich_sampson", [-5, -1]), ("box", [-2, -5, 4])])
def test_a_parameter_that_runs_off_along_a_plateau_is_brought_back(name, powers):
    problem, units = NAMED[name], 10.0 ** np.array(powers)
    gradient = lambda x: problem.gradient(x / units) / units  # noqa: E731
    result = lbfgs(lambda x: problem.loss(x / units), problem.start * units, grad_fn=gradient, max_iter=999)
    assert result.success, result.message
    assert problem.is_solved(result.fun), result.fun
