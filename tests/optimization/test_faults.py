"""Inputs on which minimisers are known to claim a false success, or to fail without cause."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special

from gpuaurora.optimization import lbfgs, modified_newton, newton_raphson
from tests.checks import assert_close, assert_equal
from tests.optimization.problems import valley, valley_gradient


@pytest.mark.parametrize("unit", [1e3, 1e9])
def test_a_first_step_that_overflows(backend, minimise, given, unit):
    X, y = backend.put(np.column_stack([np.ones(4), unit * np.arange(4)])), backend.put(np.array([1.0, 2, 4, 8]))
    result = minimise(
        lambda b: (backend.xp.exp(X @ b) - y * (X @ b)).sum(),
        backend.put(np.zeros(2)),
        grad_fn=given(lambda b: (backend.xp.exp(X @ b) - y) @ X),
    )
    assert result.success, result.message
    assert_close(backend.get(result.x) * [1, unit], [0, np.log(2)], atol=2e-6)


@pytest.mark.parametrize(("outside", "rate"), [(np.nan, 100), (np.inf, 100), (-np.inf, 100), (np.nan, 1e7)])
def test_a_search_backs_out_of_where_the_loss_is_not_finite(backend, minimise, given, outside, rate):
    xp = backend.xp
    result = minimise(
        lambda x: xp.where(x > 0, rate * x - xp.log(x), outside).sum(),
        backend.put(np.array([0.5])),
        grad_fn=given(lambda x: rate - 1 / x),
    )
    assert result.success, result.message
    assert_close(backend.get(result.x), [1 / rate], rtol=1e-7)
    assert_close(result.fun, 1 + np.log(rate))


@pytest.mark.parametrize(
    ("loss", "start"),
    [(lambda x: x.sum() * np.nan, [1, 2]), (valley, [np.nan, 1]), (lambda x: x[0] ** 2, [0, np.inf])],
)
def test_a_start_that_is_not_finite_fails_at_once(backend, minimise, loss, start):
    result = minimise(loss, backend.put(np.array(start)))
    assert (result.success, result.nit) == (False, 0)
    assert "not finite" in result.message
    assert result.nfev <= 10
    assert_equal(backend.get(result.x), start)


def test_a_gradient_that_is_not_finite_fails(backend, minimise):
    result = minimise(valley, backend.put(np.zeros(2)), grad_fn=lambda x: x * np.nan)
    assert not result.success
    assert "gradient" in result.message


@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize("power", [2, 3, 4])
def test_a_maximum_or_an_inflection_is_no_success(backend, minimise, given, start, power):
    loss, gradient = (lambda x: -(x**power).sum()), (lambda x: -power * x ** (power - 1))
    assert not minimise(loss, backend.put(np.array([-start])), grad_fn=given(gradient), max_iter=30).success


@pytest.mark.parametrize("start", [(1, 0), (0, 0)])
@pytest.mark.parametrize("scale", [1, 1e12])
def test_a_search_leaves_a_saddle(backend, minimise, given, start, scale):
    result = minimise(
        lambda x: scale * (x[0] ** 2 - x[1] ** 2 + x[1] ** 4),
        backend.put(np.array(start)),
        grad_fn=given(lambda x: scale * backend.xp.stack([2 * x[0], 4 * x[1] ** 3 - 2 * x[1]])),
    )
    assert result.success, result.message
    assert_close(abs(backend.get(result.x)), [0, 0.5**0.5], atol=1e-6)


def test_a_saddle_is_no_success_when_no_update_is_allowed(backend, minimise):
    assert not minimise(lambda x: x[0] * x[1], backend.put(np.zeros(2)), max_iter=0).success


@pytest.mark.parametrize("loss", [lambda x: (x[0] + x[1] - 1) ** 2, lambda x: (x[0] - 1) ** 2], ids=["ridge", "unused"])
def test_a_singular_hessian_stops_only_the_plain_method(backend, loss):
    start = backend.put(np.array([3.0, 0.5]))
    plain, damped = newton_raphson(loss, start), modified_newton(loss, start)
    assert not plain.success
    assert "singular" in plain.message
    assert damped.success
    assert damped.fun < 1e-12


def test_an_integer_start_is_as_good_as_floats(backend, minimise):
    from_integers, from_floats = (minimise(valley, backend.put(np.zeros(3, kind))) for kind in (int, float))
    assert from_integers.success
    assert_close(backend.get(from_integers.x), 1, atol=1e-5)
    assert_equal(backend.get(from_integers.x), backend.get(from_floats.x))


@pytest.mark.parametrize("line_search", ["strong-wolfe", "backtracking"])
@pytest.mark.parametrize(("scale", "centre"), [(1e4, 3), (1e20, np.pi), (1e-4, 1e9)])
def test_the_first_step_suits_any_scale(backend, given, line_search, scale, centre):
    result = lbfgs(
        lambda x: scale * ((x - centre) ** 2).sum(),
        backend.put(np.zeros(2)),
        grad_fn=given(lambda x: 2 * scale * (x - centre)),
        line_search=line_search,
    )
    assert result.success, result.message
    assert_close(backend.get(result.x), centre, rtol=1e-10)


def test_a_logit_of_many_rows(minimise, given):
    rng = np.random.default_rng(1)
    X = rng.standard_normal((100_000, 3))
    y = rng.random(len(X)) < scipy.special.expit(X @ [1, -2, 0.5])

    def gradient(b):
        return (scipy.special.expit(X @ b) - y) @ X

    result = minimise(lambda b: (np.logaddexp(0, X @ b) - y * (X @ b)).sum(), np.zeros(3), grad_fn=given(gradient))
    assert result.success, result.message
    assert np.linalg.norm(gradient(result.x)) < 2e-6


def test_a_start_at_the_minimum(backend, minimise, given):
    result = minimise(valley, backend.put(np.ones(3)), grad_fn=given(valley_gradient))
    assert (result.success, result.nit, result.fun) == (True, 0, 0)


@pytest.mark.parametrize("offset", [1e8, 1e12])
@pytest.mark.parametrize("cancels", [False, True])
def test_a_large_constant_hides_no_gradient(minimise, given, offset, cancels):
    def loss(x):
        return (offset + ((x - 3) ** 2).sum() + (x[0] - x[1]) ** 2) - cancels * offset

    result = minimise(loss, [0.0, 1], grad_fn=given(lambda x: 2 * (x - 3) + 2 * (x - x[::-1])))
    assert result.success, result.message
    assert_close(result.x, 3, atol=1e-15 * offset + 1e-6)


def test_a_gradient_that_is_down_to_rounding_is_a_success(backend, minimise, given):
    rng = np.random.default_rng(2)
    X, y = rng.standard_normal((50, 3)) * 1e6, rng.standard_normal(50) * 1e7
    A, b = backend.put(X), backend.put(y)
    gradient = given(lambda x: 2 * (A @ x - b) @ A)
    result = minimise(lambda x: ((A @ x - b) ** 2).sum(), backend.put(np.zeros(3)), grad_fn=gradient)
    assert result.success, result.message
    assert "rounding" in result.message
    assert_close(backend.get(result.x), np.linalg.lstsq(X, y)[0], rtol=1e-10)


def test_a_tolerance_of_zero_runs_to_rounding(minimise, given):
    result = minimise(lambda x: (np.exp(x) - 3 * x).sum(), [0.0, 2], grad_fn=given(lambda x: np.exp(x) - 3), tol=0)
    assert result.success, result.message
    assert_close(result.x, np.log(3), rtol=1e-11)


@pytest.mark.parametrize(
    "wrong", [lambda x: -valley_gradient(x), lambda x: valley_gradient(x) + 1e9, lambda x: x * 0 + 1]
)
def test_a_wrong_gradient_is_no_success(backend, minimise, wrong):
    assert not minimise(valley, backend.put(np.array([-1.2, 1])), grad_fn=wrong, max_iter=20).success


def test_a_kink_that_stops_the_search_is_no_success(minimise, given):
    def gradient(x):
        return 10 * np.copysign(1, x[0] - x[1]) * np.array([1, -1]) + 2 * (x.sum() - 4)

    result = minimise(lambda x: 10 * abs(x[0] - x[1]) + (x.sum() - 4) ** 2, [0.3, -1], grad_fn=given(gradient))
    assert not result.success or result.fun < 1e-4


def test_a_minimum_on_the_edge_of_the_domain_is_no_success(minimise, given):
    result = minimise(
        lambda x: (x + 1) @ (x + 1) if (x >= 0).all() else np.inf, [1, 2], grad_fn=given(lambda x: 2 * x + 2)
    )
    assert not result.success


def test_a_loss_without_a_lower_bound_is_no_success(backend, minimise, given):
    assert not minimise(lambda x: x.sum(), backend.put(np.zeros(2)), grad_fn=given(lambda x: 0 * x + 1)).success


@pytest.mark.parametrize("method", [lbfgs, modified_newton], ids=lambda method: method.__name__)
@pytest.mark.parametrize("start", [[3, 0.5], [-0.01, -0.5], [-20, 1]])
def test_a_hinge_is_minimised_anywhere_on_its_floor(method, given, start):
    result = method(lambda x: (np.maximum(x, 0) ** 2).sum(), start, grad_fn=given(lambda x: 2 * np.maximum(x, 0)))
    assert result.success, result.message
    assert result.fun < 1e-12


def test_a_noisy_loss_is_no_success(minimise):
    rng = np.random.default_rng(3)
    assert not minimise(lambda x: valley(x) + rng.standard_normal(), [-1.2, 1], max_iter=30).success


def test_extra_arguments_are_passed_on_untouched(backend, minimise):
    extras = (scipy.sparse.eye_array(2), "text", None, [1, 2], 3, backend.put(np.ones(2, np.float32)))

    def loss(x, *args, option):
        assert all(got is sent for got, sent in zip(args, extras, strict=True))
        assert option is extras
        return valley(x)

    assert minimise(loss, backend.put(np.zeros(2)), args=extras, kwargs={"option": extras}).success
