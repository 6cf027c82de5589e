"""Valleys, plateaus and tiny minima give the right answer or a failure, and redundant parameters still succeed."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special

from gpuaurora.optimization import lbfgs, modified_newton
from tests.checks import assert_close

T = np.linspace(0.2, 5, 24)
both_methods = pytest.mark.parametrize("method", [lbfgs, modified_newton], ids=lambda method: method.__name__)
# Each model, and its parameters for data of size 1.
MODELS = {
    "decay to a level": (lambda a, k, c: a * np.exp(-k * T) + c, [3, 0.7, 1]),
    "rise": (lambda a, k: a * (1 - np.exp(-k * T)), [3, 0.7]),
    "logistic": (lambda a, k, m: a / (1 + np.exp(k * (m - T))), [3, 2, 2.5]),
    "power": (lambda a, b, c: a * T**b + c, [3, 0.7, 1]),
}
REDUNDANT = {
    "product": (lambda a, b, k: a * b * np.exp(-k * T), [2, 1.5, 0.7]),
    "sum": (lambda a, b, c: (a + b) * T + c, [2, 1.5, 0.7]),
    "ratio": (lambda a, b, c: a * T / (b + c * T), [3, 1.5, 0.7]),
    "origin": (lambda a, k, t0: a * np.exp(-k * (T - t0)), [2, 0.7, 0.3]),
    "unused": (lambda a, b, k: a * np.exp(-k * T) + 0 * b, [2, 1.5, 0.7]),
}


def fit_from_ones(method, model, y, p, given):
    def residuals(x):
        return model(*x.T[..., None]) - y

    def gradient(x):  # by the complex step
        return np.stack([2e100 * np.vecdot(residuals(x), residuals(x + 1e-100j * unit).imag) for unit in np.eye(p)], -1)

    return method(lambda x: (residuals(x) ** 2).sum(-1), np.ones((len(y), p)), grad_fn=given(gradient))


def noisy(model, truth):
    """Data, and their least sum of squares by SciPy from the truth."""
    y = model(*truth) + 0.03 * np.random.default_rng(0).standard_normal(len(T))
    return y, 2 * scipy.optimize.least_squares(lambda x: model(*x) - y, truth, ftol=1e-14, xtol=1e-14).cost


@both_methods
@pytest.mark.parametrize("name", MODELS)
def test_data_of_any_size_give_the_minimum_or_a_failure(method, given, name):
    (model, truth), sizes = MODELS[name], 10.0 ** np.array([-14, -11, -8, -6, -3, 0, 3])
    y, least = noisy(model, truth)
    result = fit_from_ones(method, model, sizes[:, None] * y, len(truth), given)
    assert result.success.sum() >= 2, result.message
    assert_close((result.fun / sizes**2)[result.success], least, rtol=1e-4)


@both_methods
@pytest.mark.parametrize("name", REDUNDANT)
def test_redundant_parameters_are_a_success(method, name):
    model, truth = REDUNDANT[name]
    y, least = noisy(model, truth)
    result = fit_from_ones(method, model, np.array([y, model(*truth)]), 3, lambda gradient: gradient)
    assert result.success.all(), result.message
    assert "flat" in result.message[0]
    assert_close(result.fun, [least, 0], atol=1e-10)


def test_the_kernels_search_a_valley_again(gpu):
    xp, (y, least) = gpu.xp, noisy(*REDUNDANT["sum"])
    t, y = gpu.put(T), gpu.put(y)

    def residuals(x):
        return (x[:, :1] + x[:, 1:2]) * t + x[:, 2:] - y

    def gradient(x):
        return 2 * xp.stack([(residuals(x) * column).sum(1) for column in (t, t, 1)], 1)

    result = lbfgs(lambda x: (residuals(x) ** 2).sum(1), xp.ones((2, 3)), grad_fn=gradient)
    assert all("flat" in message and "Converged" in message for message in result.message)
    assert_close(gpu.get(result.fun), least, rtol=1e-9)


@both_methods
def test_a_way_down_that_needs_one_parameter_to_rise_and_another_to_fall(method):
    def loss(x):
        return 2 - np.exp(-((np.log(abs(x) / [1e3, 1e-3])) ** 2).sum())

    result = method(loss, [1, 1])
    assert result.success, result.message
    assert_close(abs(result.x), [1e3, 1e-3], rtol=1e-4)


@both_methods
@pytest.mark.parametrize("size", [1e-14, 1e-25, 1e-60])
def test_a_tiny_minimum_is_not_taken_for_zero(method, size):
    X = np.column_stack([T**0, T, T * T])
    y = size * (X @ [1, 2, 3] + np.random.default_rng(0).standard_normal(len(T)))
    for max_iter in (100, *range(2, 16, 2)):
        result = method(
            lambda x: ((X @ x - y) ** 2).sum(), np.ones(3), grad_fn=lambda x: 2 * (X @ x - y) @ X, max_iter=max_iter
        )
        assert result.nit <= max_iter
        if result.success or max_iter == 100:
            assert result.success, result.message
            assert_close(result.x / size, np.linalg.lstsq(X, y / size)[0], atol=1e-3)


@pytest.mark.parametrize("coded", [0, 2])
def test_partly_separated_data_are_a_failure(minimise, given, coded):
    rng, group = np.random.default_rng(0), np.arange(60) % 3
    X, y = np.column_stack([group >= 0, group == coded, group == 1]) * 1.0, (rng.random(60) < 0.5) | (group == 0)
    gradient = given(lambda b: (scipy.special.expit(X @ b) - y) @ X)
    result = minimise(lambda b: (np.logaddexp(0, X @ b) - y * (X @ b)).sum(), np.zeros(3), grad_fn=gradient)
    assert not result.success
    assert "levels off" in result.message or "run off" in result.message


def two_rates(t, a, k, b, r):
    return a * np.exp(-k * t) + b * np.exp(-r * t)


# Each model, its parameters for data of size 1 over a time of 1, and the spans and sizes that lead into a level valley.
LEVEL = {
    "one rate for two terms": (two_rates, [3, 5, 2, 2], [0.01, 1, 5, 30], [1e-3, 1, 100]),
    "peak on a point": (lambda t, a, m, s: a * np.exp(-(((t - m) / s) ** 2)), [3, 0.5, 0.2], [1e3, 1e6], [1e-9, 1]),
    "step on a point": (lambda t, a, k, m: a / (1 + np.exp(k * (m - t))), [3, 9, 0.4], [1e3], [1, 30, 100]),
    "line for a hyperbola": (lambda t, a, k: a * t / (k + t), [3, 0.2], [0.01, 1], [1e-9, 1e-8]),
    "line for a decay": (lambda t, a, k, c: a * np.exp(-k * t) + c, [3, 4, 0.5], [1, 5], [1e-9]),
}


@both_methods
@pytest.mark.parametrize("name", LEVEL)
def test_a_level_valley_is_no_success(method, name):
    """A success is the least squares of SciPy from the truth, or another strict local minimum."""
    model, truth, spans, sizes = LEVEL[name]
    span, size = (np.repeat(each.ravel(), 3)[:, None] for each in np.meshgrid(spans, sizes))
    t = np.linspace(0, 1, 30)
    y = model(t, *truth) + 0.03 * np.random.default_rng(0).standard_normal((len(span), 30))

    def curve(*x):
        return model(span * t, *x)

    result = fit_from_ones(method, curve, size * y, len(truth), lambda gradient: gradient)
    with np.errstate(all="ignore"):
        J = np.stack([curve(*(result.x + 1e-100j * unit).T[..., None]).imag for unit in np.eye(len(truth))], -1)
    for i in np.flatnonzero(result.success):
        least = 2 * scipy.optimize.least_squares(lambda x, row=y[i]: model(t, *x) - row, truth).cost
        if result.fun[i] > 1.0001 * least * size[i, 0] ** 2:
            assert np.linalg.cond(J[i] / abs(J[i]).max(0)) < 1e4, result.x[i]


@both_methods
def test_a_lifetime_that_meets_one_point_is_no_success(method):
    t = np.linspace(0, 5, 24)
    y = 2 * np.exp(-t / 0.5) * (-1) ** (t > 0) + np.exp(-t / 3)  # the second term is worse at any lifetime above 0

    def loss(x):
        return ((two_rates(t, x[0], 1 / x[1], x[2], 1 / x[3]) - y) ** 2).sum()

    rest = scipy.optimize.least_squares(lambda x: x[0] * np.exp(-t[1:] / x[1]) - y[1:], [0.3, 10]).x
    result = method(loss, [y[0] - rest[0], 1e-3, *rest])
    assert not result.success or abs(result.x[[1, 3]]).min() > 0.02


@both_methods
@pytest.mark.parametrize("offset", [1e4, 1.7e9])
def test_a_narrow_peak_far_from_zero_is_a_success(method, given, offset):
    def peak(a, m, s):
        return a * np.exp(-(((T - (m - offset)) / s) ** 2))

    y, least = noisy(lambda a, m, s: a * np.exp(-(((T - m) / s) ** 2)), [3, 2.5, 0.8])
    gradient = given(lambda x: np.array([2e100 * (peak(*x) - y) @ peak(*(x + 1e-100j * e)).imag for e in np.eye(3)]))
    result = method(lambda x: ((peak(*x) - y) ** 2).sum(), [1, offset + 2, 1], grad_fn=gradient)
    assert result.success, result.message
    assert_close(result.fun, least, rtol=1e-7)


def test_a_matrix_factorisation_is_a_success():
    rng = np.random.default_rng(0)
    Y = rng.standard_normal((3, 4, 3))

    def gradient(x):
        U, V = x[:, :8].reshape(-1, 4, 2), x[:, 8:].reshape(-1, 2, 3)
        return 2 * np.hstack([((U @ V - Y) @ V.mT).reshape(-1, 8), (U.mT @ (U @ V - Y)).reshape(-1, 6)])

    def loss(x):
        return ((x[:, :8].reshape(-1, 4, 2) @ x[:, 8:].reshape(-1, 2, 3) - Y) ** 2).sum((1, 2))

    result = lbfgs(loss, rng.standard_normal((3, 14)), grad_fn=gradient)
    assert result.success.all(), result.message
    assert_close(result.fun, np.linalg.svd(Y)[1][:, -1] ** 2, rtol=1e-8)


@both_methods
def test_a_gradient_that_lacks_a_term_is_no_success(method):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 3))
    y, share = rng.standard_normal((30, 3)) @ X.T, np.repeat([0, 0.5, 1], 10)[:, None]  # of the penalty's gradient
    result = method(
        lambda b: ((b @ X.T - y) ** 2).sum(1) + (b * b).sum(1),
        np.zeros((30, 3)),
        grad_fn=lambda b: 2 * (b @ X.T - y) @ X + 2 * share * b,
    )
    assert list(result.success) == list(share[:, 0] == 1)
    assert any("grad_fn is not" in message for message in result.message)
    assert_close(result.x[20:], np.linalg.solve(X.T @ X + np.eye(3), X.T @ y[20:].T).T, atol=1e-6)
