"""A start far larger than the minimum, or on a plateau, gives no false success."""

import numpy as np
import pytest

from gpuaurora.optimization import lbfgs, modified_newton
from tests.checks import assert_close

T = np.linspace(0, 5, 30)
X = np.column_stack([np.ones(30), T, T * T])
both_methods = pytest.mark.parametrize("method", [lbfgs, modified_newton], ids=lambda method: method.__name__)


@both_methods
def test_small_coefficients(method, given):
    scales = np.array([[1], [1e-6], [1e-9], [1e-10], [1e-12]])
    y = X @ [1, 2, 3] + np.random.default_rng(0).standard_normal(30)
    gradient = given(lambda x: 2 * (x @ X.T - scales * y) @ X)
    result = method(lambda x: ((x @ X.T - scales * y) ** 2).sum(1), np.ones((5, 3)), grad_fn=gradient)
    assert result.success.all()
    assert_close(result.x / scales, np.tile(np.linalg.lstsq(X, y)[0], (5, 1)), atol=1e-3)


@pytest.mark.parametrize("scale", [1e-9, 1e-12])
def test_a_small_amplitude(given, scale):
    y = 3 * scale * np.exp(-0.7 * T)

    def gradient(x):
        curve = np.exp(-x[1] * T)
        pull = 2 * (x[0] * curve - y) * curve
        return np.array([pull.mean(), -(pull * x[0] * T).mean()])

    result = lbfgs(lambda x: np.mean((x[0] * np.exp(-x[1] * T) - y) ** 2), [1, 1], grad_fn=given(gradient))
    assert result.success
    assert_close(result.x / [scale, 1], [3, 0.7], atol=1e-4)


ZEROS = {
    "quartic": (lambda x: (x**4).sum(), [0, 0, 0]),
    "partly": (lambda x: (x[0] - 1) ** 4 + x[1] ** 4 + x[2] ** 2, [1, 0, 0]),
    "exact fit": (lambda x: ((X @ x - X @ [1.1, 0, 3.3]) ** 2).sum(), [1.1, 0, 3.3]),
    "cancelling": (lambda x: (np.exp(x) - 1 - x).sum(), [0, 0, 0]),
}


@both_methods
@pytest.mark.parametrize("name", ZEROS)
def test_a_minimum_at_zero(method, name):
    loss, answer = ZEROS[name]
    result = method(loss, [1.4, 0.8, 0.4])
    assert result.success
    assert result.fun == loss(result.x)
    assert_close(result.x, answer, atol=1e-3)


@both_methods
@pytest.mark.parametrize("power", [1, -1], ids=["rate", "lifetime"])
@pytest.mark.parametrize("span", [3600, 86400])
def test_a_start_on_a_plateau(method, span, power):
    t = np.linspace(0, span, 30)
    y = 3 * np.exp(-3 * t / span)

    def loss(x):
        return ((x[0] * np.exp(-t * x[1] ** power) - y) ** 2).sum()

    def gradient(x):
        return np.array([loss(x + 1e-100j * unit).imag * 1e100 for unit in np.eye(2)])

    with np.errstate(all="ignore"):  # differences would reach a negative lifetime, where the loss overflows
        result = method(loss, [1, 1], grad_fn=gradient if power < 0 else None)
    assert result.success
    assert_close([result.x[0], span * result.x[1] ** power], [3, 3], atol=1e-4)
