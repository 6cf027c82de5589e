"""A recorded model has the values of the function, and its derivatives."""

import copy
import math
import pickle

import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import gpuaurora as ga
from gpuaurora._device.elementwise import elementwise
from gpuaurora._trace.formula import record
from gpuaurora._trace.operations import COMPOSED, PARTIALS
from tests.checks import assert_close, assert_equal
from tests.curves.fitting import decays, fit_on

UFUNCS = {name: getattr(np, name, None) or getattr(special, name, None) for name in sorted({*COMPOSED, *PARTIALS})}
UFUNCS = {name: each for name, each in UFUNCS.items() if isinstance(each, np.ufunc) or name == "sinc"}
POINTS = np.array([-31.3, -2.6, -0.7, -0.004, 0.003, 0.35, 0.8, 1.7, 12.2])


def with_derivatives(model, x, *parameters):
    formula, numbers = record(model, None, len(parameters))
    with np.errstate(all="ignore"):
        return np.broadcast_arrays(x, *formula.with_derivatives(2)(np.asarray(x, float), *parameters, *numbers))[1:]


@pytest.mark.parametrize("name", UFUNCS)
def test_each_function_has_its_own_values_and_slopes(name):
    function = UFUNCS[name]
    uses = [lambda u: function(u, 0.9), lambda u: function(1.1, u)] if getattr(function, "nin", 1) == 2 else [function]
    for use in uses:
        with np.errstate(all="ignore"):
            u = POINTS[np.isfinite(use(POINTS) * 1.0)]
        u = u[abs(u) > 0.1] if name in ("remainder", "floor_divide") else u
        value, slope, bend = with_derivatives(lambda x, a, use=use: use(x + a), u, 0.0)
        assert_close(value, use(u), 1e-13)
        h = 1e-3 * np.fmin(abs(u), 1)
        far_left, left, middle, right, far_right = (1.0 * use(u + k * h) for k in range(-2, 3))
        assert_close(slope, (8 * (right - left) - far_right + far_left) / (12 * h), 1e-6, 1e-15 * abs(middle) / h)
        second = (16 * (right + left) - 30 * middle - far_right - far_left) / (12 * h * h)
        assert_close(bend, second, 1e-5, 1e-14 * (abs(middle) + abs(u * slope)) / h**2)


def tangle(x, a, b, m=np, s=special):
    waves = m.sin(a * x) * m.cos(b + x) + m.tan(a / 3) + m.floor(x) * b
    return waves + s.erf(a * b * x) / s.erfc(b - x) + (x + a) ** b + m.log1p(a * x) * m.expm1(-b) + m.sqrt(a + b * x)


def test_gradients_and_hessians_are_those_of_mpmath(backend):
    x, (formula, numbers) = np.array([0.1, 0.9, 2.3, 4.0, 5.6]), record(tangle, None, 2)
    got = elementwise(backend.engine, formula.with_derivatives(2), backend.put(x), 1.3, 0.6, *numbers)
    for values, orders in zip(got, [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2)], strict=True):
        want = [mpmath.diff(lambda a, b, t=t: tangle(t, a, b, mpmath, mpmath), (1.3, 0.6), orders) for t in x]
        assert_close(backend.get(values), want, 1e-12)


@pytest.mark.parametrize(
    ("model", "x", "want"),
    [
        (lambda x, a, b: a * x**b, 0, [0, 0, 0]),
        (lambda x, a, b: a + x**b, 0, [2, 1, 0]),
        (lambda x, a, b: a * np.exp(-np.exp(b * x)), 1e4, [0, 0, 0]),
        (lambda x, a, b: 1 / (1 + (x / a) ** b), 0, [1, 0, 0]),
        (lambda x, a, b: 1 / (1 + (a / x) ** b), 0, [0, 0, 0]),
        (lambda x, a, b: a / (1 + np.exp(b * np.log(x))), 0, [2, 1, 0]),
        (lambda x, a, b: a / (1 + np.exp(b * x)), 1e4, [0, 0, 0]),
        (lambda x, a, b: a * np.exp(-b / x), 0, [0, 0, 0]),
        (lambda x, a, b: np.sqrt(a * x) + b, 0, [0.5, 0, 1]),
        (lambda x, a, b: np.where(x > 0, a * np.log(x), b), -1, [0.5, 0, 1]),
        (lambda x, a, b: np.where(x > a, np.sqrt(x - a), 0) * b, 1, [0, 0, 0]),
        (lambda x, a, b: a * (x - b) ** 3, -0.5, [-2, -1, -6]),
        (lambda x, a, b: np.clip(a * x, 0, b) + (x > 0) * np.polyval([a, b], x), 3, [7, 3, 2]),
    ],
)
def test_a_derivative_is_finite_where_the_true_one_is(model, x, want):
    value, *slopes = with_derivatives(model, [x], np.float64(2), np.float64(0.5))
    assert_close(np.ravel([value, *slopes[:2]]), want)
    assert np.isfinite(slopes).all()


def through_a_second_name(x, a, b):
    u = b * x
    v = u
    v *= a
    return np.exp(-u)


def through_a_list(x, a, b):
    parts = [np.exp(-x), np.ones_like(x), np.zeros_like(x)]
    for part, size in zip(parts, (a, b, a), strict=True):
        part += size  # noqa: PLW2901
        np.multiply(part, size, out=part)
    return sum(parts)


def on_copies(x, a, b):
    for own in x.copy(), x.flatten(), copy.copy(x), x * 1, +x, x**1, np.full_like(x, b), np.clip(x, None, 9):
        own *= a  # noqa: PLW2901
    view = x.ravel()
    view %= b
    return x


def on_numbers(x, a, b):
    c, d = a, np.where(b > 0, b, 0)
    e = d
    c *= 3
    c += x
    e *= 5
    return a * c + d


def by_kind(x, a, b):
    try:
        len(a)
    except TypeError:
        a = 2 * a
    return a * x * (1 if isinstance(x, np.ndarray) else 2) + (b if np.isscalar(b) else 0)


def by_masks(x, a, b):
    return a * ((x > 0) * (x > 1) + (x > 2)) + b


@pytest.mark.parametrize("model", [through_a_second_name, through_a_list, on_copies, on_numbers, by_kind, by_masks])
def test_the_record_is_the_function_that_python_runs(model):
    x, parameters = np.array([0.3, 1.1, 2.9]), np.array([1.3, 0.7])
    assert_close(with_derivatives(model, x, *parameters)[0], model(x.copy(), *parameters))


def with_fallback(x, a):
    try:
        return x * math.exp(a)
    except Exception:
        return x * a


def with_if(x, a):
    return a if x > 0 else 0


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_if, "np.where"),
        (with_fallback, "np.exp for math.exp.*catches that error"),
        (lambda x, a: max(x - a, 0), "np.maximum"),
        (lambda x, a: math.exp(a * x), "np.exp for math.exp"),
        (lambda x, a: a * x / x.max(), r"\.max.*before the fit"),
        (lambda x, a: np.cumsum(a * x), "np.cumsum"),
        (lambda x, a: a * x[0], "as a tuple"),
        (lambda x, a: a * np.arange(3), r"shape \(3,\).*tuple"),
        (lambda x, a: special.j0(a * x), "j0"),
        (lambda x, a: pd.Series([1, 2, 3]) * a, r"shape \(3,\).*tuple"),
        (lambda x, a: stats.norm.pdf(x - a), "scipy.stats"),
        (lambda x, a: round(a * x), "round.*functions of NumPy"),
        (lambda x, a: (a * x, a), "one value for each row"),
        (lambda x, a: a * 1j, "real numbers"),
        (lambda x, a: None, "return real numbers"),
    ],
)
def test_what_cannot_be_traced_is_named_with_a_mend(model, message):
    with pytest.raises(TypeError, match=message):
        ga.curve_fit(model, [1, 2, 3], [1, 2, 3], [1])


def test_numbers_from_the_surroundings_are_never_stale(host):
    t, y, _ = decays()
    unit = np.array([0.1])

    def model(t, size, rate, floor):
        return size * np.exp(-rate * unit * t) + floor

    first = fit_on(host, t, y, [3, 10, 1], model)
    before = first.predict(t)
    unit[0] = 0.3
    second = fit_on(host, t, y, [3, 10, 1], model)
    assert_close(second.coef * [1, 3, 1], first.coef, 1e-7)
    assert first._curve.formula == second._curve.formula  # so one kernel served both
    assert_equal(pickle.loads(pickle.dumps(first)).predict(t), before)


def test_the_parameters_names_label_the_results_and_stay_out_of_the_formula():
    t, y, _ = decays()
    fit = ga.curve_fit(lambda t, κ, *b, unit=2: b[0] * np.exp(-κ * t) + b[1] * unit, t, y, [1, 3, 1])
    assert fit.names == ["κ", "b0", "b1"]
    assert "κ" not in repr(fit._curve)
