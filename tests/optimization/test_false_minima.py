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
