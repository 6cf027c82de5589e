"""Views are read as their copies are, and nothing is written to them."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.fitting import METHODS, OnHost, assert_matches_lapack, fit_on, problem

# Each takes the array module, X (5, 80, 6) and y (5, 80), and gives views of three columns.
VIEWS = {
    "leading columns": lambda xp, X, y: (X[..., :3], y),
    "alternate rows and columns": lambda xp, X, y: (X[:, ::2, ::2], y[:, 1::2]),
    "fortran order": lambda xp, X, y: (xp.asfortranarray(X[..., :3]), xp.asfortranarray(y)),
    "reversed rows": lambda xp, X, y: (X[:, ::-1, :3], y[:, ::-1]),
    "reversed models and columns": lambda xp, X, y: (X[::-1, :, 2::-1], y[::-1]),
    "broadcast design": lambda xp, X, y: (xp.broadcast_to(X[0, :, :3], (5, 80, 3)), y),
    "broadcast response": lambda xp, X, y: (X[..., :3], xp.broadcast_to(y[0], (5, 80))),
    "response inside the design": lambda xp, X, y: (X[..., :3], X[..., 5]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_fits_as_its_copy(backend, view):
    X, y, _ = problem(n=80, p=6)
    fit = OnHost(backend, ga.lstsq(*VIEWS[view](backend.xp, backend.put(X), backend.put(y))))
    X, y = VIEWS[view](np, X, y)
    assert_matches_lapack(fit, X, y)
    want = fit_on(backend, X, y)
    assert_same_fit(fit, want, ["coef", "stderr", "rss"], rtol=1e-13)
    assert_close(1 - fit.r2, 1 - want.r2, 1e-13)  # r2 is accurate in absolute terms


def test_rows_that_start_between_two_aligned_pairs(backend):
    X, y, _ = problem(p=6)
    shifted = backend.put(np.append(0.0, X))[1:].reshape(X.shape)
    assert_matches_lapack(OnHost(backend, ga.lstsq(shifted, backend.put(y))), X, y)


@pytest.mark.parametrize("method", METHODS)
def test_fortran_ordered_inputs_are_not_overwritten(backend, method):
    originals = problem(batch=())
    X, y, weights = inputs = [backend.xp.asfortranarray(backend.put(array)) for array in originals]
    assert_matches_lapack(OnHost(backend, ga.lstsq(X, y, weights=weights, method=method)), *originals)
    for array, original in zip(inputs, originals, strict=True):
        assert_equal(backend.get(array), original)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_spline_has_the_same_bits_in_any_memory_order(weighted):
    rng = np.random.default_rng(0)
    x, y, weights = np.sort(rng.random((30, 100))), rng.normal(size=(30, 100)), rng.random((30, 100))
    y[0, 3] = np.nan
    rows, columns = (
        ga.smooth(order(x), order(y), weights=order(weights) if weighted else None, device="cpu")
        for order in (np.ascontiguousarray, np.asfortranarray)
    )
    for name in ("fitted", "lam", "rss"):
        np.testing.assert_array_equal(getattr(columns, name), getattr(rows, name))


def test_predictions_have_the_same_bits_in_any_memory_order():
    X = np.random.default_rng(0).normal(size=(5, 40, 7))
    fit = ga.lstsq(X[..., 1:], X[..., 0], device="cpu")
    np.testing.assert_array_equal(fit.predict(np.asfortranarray(X[..., 1:])), fit.predict(X[..., 1:]))
