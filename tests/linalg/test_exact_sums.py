"""Sums and inner products are within one ulp while their terms cancel by less than 1e25."""

import math

import numpy as np
import pytest

from gpuaurora import linalg
from tests import emulator
from tests.checks import assert_close, assert_equal, assert_within_ulp
from tests.oracles import fractions

CANCELLATIONS = np.array([1, 1e8, 1e16, 1e20, 9e24])
LENGTHS = [5, 12, 13, 97, 2500]


def cancelling(rng, factors):
    """A row of terms for each cancellation: their products with `factors` add up to that share of their sizes."""
    terms = rng.normal(size=(len(CANCELLATIONS), len(factors))) * 10 ** rng.uniform(-6, 6, len(factors))
    places = rng.permutation(len(factors))[:3]
    terms[:, places] = 0
    exact = fractions(factors)
    sums = fractions(terms) @ exact
    sizes = abs(terms) @ abs(factors) + abs(sums.astype(float))
    left = fractions(sizes / CANCELLATIONS) - sums
    for place in places:
        terms[:, place] = left / exact[place]
        left -= fractions(terms[:, place]) * exact[place]
    return terms, (fractions(terms) @ exact).astype(float)


@pytest.mark.parametrize("length", LENGTHS)
def test_fsum(backend, length):
    terms, want = cancelling(np.random.default_rng(length), np.ones(length))
    assert_within_ulp(backend.get(linalg.fsum(backend.put(terms))), want)
    assert_within_ulp(backend.get(linalg.fsum(backend.put(terms.T.copy()), axis=0)), want)


@pytest.mark.parametrize("length", LENGTHS)
def test_exact_residual(backend, length):
    rng = np.random.default_rng(length)
    b = rng.normal(size=length - 1)
    terms, want = cancelling(rng, np.append(-b, 1))
    X, y = backend.put(terms[:, :-1]), backend.put(terms[:, -1])
    assert_within_ulp(backend.get(linalg.exact_residual(X, y, backend.put(b))), want)


@pytest.mark.parametrize("length", LENGTHS)
def test_exact_xtr(backend, length):
    rng = np.random.default_rng(length)
    r = rng.normal(size=length)
    terms, want = cancelling(rng, r)
    assert_within_ulp(backend.get(linalg.exact_xtr(backend.put(terms.T.copy()), backend.put(r))), want)


def test_products_stay_exact_when_the_compiler_fuses_them(gpu):
    rng = np.random.default_rng(0)
    r = rng.normal(size=97)
    terms, want = cancelling(rng, r)
    with emulator.configured(fused=True):
        assert_within_ulp(gpu.get(linalg.exact_xtr(gpu.put(terms).T, gpu.put(r))), want)


def test_a_long_sum(backend):
    rng = np.random.default_rng(0)
    large = rng.normal(size=100_000) * 10 ** rng.uniform(0, 20, 100_000)
    terms = rng.permutation(np.concatenate([large, -large, rng.uniform(size=1000)]))
    assert_within_ulp(backend.get(linalg.fsum(backend.put(terms))), math.fsum(terms))


def test_batch_axes_broadcast_and_float32_is_exact(backend):
    rng = np.random.default_rng(0)
    X, y, b = rng.normal(size=(2, 1, 7, 3)).astype(np.float32), rng.normal(size=(4, 7)), rng.normal(size=3)
    residual, xtr = fractions(y) - fractions(X) @ fractions(b), (fractions(y)[:, None] @ fractions(X))[..., 0, :]
    assert_within_ulp(backend.get(linalg.exact_residual(backend.put(X), y, b)), residual.astype(float))
    assert_within_ulp(backend.get(linalg.exact_xtr(backend.put(X), y)), xtr.astype(float))


@pytest.mark.parametrize("exponent", [-900, 1000])
def test_factors_near_the_ends_of_the_range(backend, exponent):
    X, r = np.ldexp([[0.1], [0.2], [-0.3]], exponent), np.full(3, 0.7)
    want = (fractions(r) @ fractions(X)).astype(float)
    assert_within_ulp(backend.get(linalg.exact_xtr(backend.put(X), r)), want)


def test_infinity_nan_and_empty_sums(backend):
    terms = np.array([[1, np.inf], [-np.inf, 1], [np.inf, -np.inf], [np.nan, 1], [1e308, 1e308], [1, 2]])
    assert_equal(backend.get(linalg.fsum(backend.put(terms))), [np.inf, -np.inf, np.nan, np.nan, np.inf, 3])
    assert_equal(backend.get(linalg.fsum(backend.put(np.empty((2, 0))))), [0, 0])
    assert linalg.fsum(backend.put(np.empty((0, 2)))).shape == (0,)


@pytest.mark.parametrize("shape", [(40, 3, 2), (3, 70, 9), (2, 300, 70), (1, 4500, 2)], ids=str)
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_the_cpu_rounds_correctly(shape, shared):
    """With residuals of every size, down to the rounding of the terms."""
    rng = np.random.default_rng(shape)
    models, n, p = shape
    X = rng.normal(size=(1 if shared else models, n, p)) * 10 ** rng.uniform(-9, 9, p)
    b = rng.normal(size=(models, p)) / abs(X).max(axis=1)
    y = (X @ b[..., None])[..., 0] + 10 ** rng.uniform(-15, 0, (models, n))
    exact_X, exact_y = fractions(X), fractions(y)
    want = exact_y - (exact_X @ fractions(b)[..., None])[..., 0]
    assert_equal(linalg.exact_residual(X, y, b, device="cpu"), want.astype(float))
    y -= (X @ (np.linalg.pinv(X) @ y[..., None]))[..., 0] * (1 - 10 ** rng.uniform(-15, 0, (models, 1)))
    want = (fractions(y)[:, None] @ exact_X)[:, 0]
    assert_equal(linalg.exact_xtr(X, y, device="cpu"), want.astype(float))
    assert_equal(linalg.fsum(y, device="cpu"), [math.fsum(row) for row in y])


def test_a_sum_whose_sizes_overflow_though_it_does_not():
    assert linalg.fsum([1e308, 1e292, -1e308, 1e308, -1e308], device="cpu") == 1e292


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_entry_spoils_only_its_own_row_and_column(backend, bad):
    rng = np.random.default_rng(0)
    X, y, b = rng.normal(size=(90, 3)) * 1e9, rng.normal(size=90), rng.uniform(1, 2, 3)
    residual, xtr = (
        (fractions(y) - fractions(X) @ fractions(b)).astype(float),
        (fractions(y) @ fractions(X)).astype(float),
    )
    X[7, 1], residual[7], xtr[1] = bad, -bad, bad * y[7]
    assert_close(backend.get(linalg.exact_residual(backend.put(X), y, b)), residual, 3e-16)
    assert_close(backend.get(linalg.exact_xtr(backend.put(X), y)), xtr, 3e-16)
