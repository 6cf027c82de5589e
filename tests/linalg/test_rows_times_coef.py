"""Rows times coefficients, against rational arithmetic."""

import numpy as np
import pytest

from gpuaurora._linalg.products import rows_times_coef
from tests import emulator
from tests.checks import assert_close, assert_equal
from tests.oracles import fractions


def product_on(backend, X, coef, exact=True, in_two=False, **vectors):
    engine, vectors = backend.engine, {name: backend.put(values) for name, values in vectors.items()}
    with engine.activate():
        result = rows_times_coef(engine, backend.put(X), backend.put(coef), exact=exact, in_two=in_two, **vectors)
    return backend.get(result)


def cancelling(models, n, p, shared):
    """Columns of very different sizes, and residuals from the size of y down to its rounding."""
    rng = np.random.default_rng([models, n, p])
    scales = 10 ** rng.uniform(-9, 9, p)
    X, coef = rng.normal(size=(1 if shared else models, n, p)) * scales, rng.normal(size=(models, p)) / scales
    y = (X @ coef[..., None])[..., 0] + 10 ** rng.uniform(-17, 0, (models, n))
    return X, coef, coef * rng.uniform(-1e-16, 1e-16, coef.shape), y


def assert_resolved(backend, X, coef, low, y):
    want = fractions(y) - (fractions(X) @ (fractions(coef) + fractions(low))[..., None])[..., 0]
    hi, lo = product_on(backend, X, coef, in_two=True, low=low, minus_from=y)
    size = abs(y) + (abs(X) @ abs(coef)[..., None])[..., 0]
    assert (abs((fractions(hi) + fractions(lo) - want).astype(float)) <= 1e-30 * size).all()
    assert_equal(hi + lo, hi)
    assert_equal(product_on(backend, X, coef, low=low, minus_from=y), hi)


@pytest.mark.parametrize(
    "shape", [(11, 1, 3), (9, 3, 17), (13, 12, 10), (3, 71, 8), (2, 1027, 2), (1, 9, 700)], ids=str
)
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_residuals_are_resolved_to_two_doubles(backend, shape, shared):
    assert_resolved(backend, *cancelling(*shape, shared))


def test_residuals_stay_exact_when_the_compiler_fuses_products(gpu):
    with emulator.configured(fused=True):
        assert_resolved(gpu, *cancelling(2, 5, 19, False))


@pytest.mark.parametrize("exact", [False, True])
def test_a_row_does_not_depend_on_the_others_or_on_strides(backend, exact):
    X, coef, _, _ = cancelling(21, 45, 19, True)
    whole = product_on(backend, X, coef, exact)
    assert_close(whole, coef @ X[0].T, 0, 1e-13)
    assert_equal(product_on(backend, X.repeat(21, axis=0), coef, exact), whole)
    assert_equal(product_on(backend, np.asfortranarray(X[0]), coef[4], exact), whole[4])
    assert_equal(product_on(backend, X[:, 7:8], np.asfortranarray(coef), exact), whole[:, 7:8])


def test_batch_axes_broadcast_and_narrow_types_are_exact(backend):
    rng = np.random.default_rng(0)
    X, coef = rng.normal(size=(2, 1, 13, 9)).astype(np.float32), rng.normal(size=(3, 9))
    y = rng.integers(-9, 9, (3, 13), np.int8)
    want = fractions(y.astype(float)) - (fractions(X) @ fractions(coef)[..., None])[..., 0]
    assert_equal(product_on(backend, X, coef, minus_from=y), want.astype(float))


def test_the_ends_of_the_range(backend):
    X = np.array([[1, np.inf], [np.inf, -np.inf], [np.nan, 1], [1e308, 1e308], [1e308, -1e308], [1e-300, 0], [1, 2]])
    hi, lo = product_on(backend, X, np.ones(2), in_two=True, minus_from=np.array([0, 0, 0, 0, 1, 0, 3.0]))
    assert_equal(hi, [-np.inf, np.nan, np.nan, -np.inf, 1, -1e-300, 0])
    assert_equal(lo, 0)
    assert product_on(backend, np.ones((3, 0, 2)), np.ones(2)).shape == (3, 0)
    assert product_on(backend, np.ones((5, 2)), np.ones((0, 2))).shape == (0, 5)
