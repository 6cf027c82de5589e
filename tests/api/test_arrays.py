"""The kinds of array that a call takes, and how their batch axes broadcast."""

import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from tests.checks import FIELDS, assert_close, assert_digits, assert_equal, assert_same_fit
from tests.fitting import OnHost, assert_matches_lapack, fit_on, problem
from tests.oracles import exact_fit


@pytest.mark.parametrize("dtypes", ["f4 f4 f4", "i8 u1 ?", "? i2 u4", "i1 f2 i4"])
def test_any_real_dtype_is_fitted_to_float64_accuracy(backend, dtypes):
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 99, (40, 6)).round(1) * (rng.random((40, 6)) < 0.6), *rng.uniform(1, 99, (2, 40))
    arrays = [array.astype(dtype) for array, dtype in zip(values, dtypes.split(), strict=True)]
    fit, want = fit_on(backend, *arrays), exact_fit(*arrays)
    assert fit.coef.dtype == fit.stderr.dtype == np.float64
    assert_digits(fit.coef, want.coef)
    assert_digits(fit.stderr, want.stderr, 13)


def as_memory_map(array, folder):
    np.save(path := folder / f"{array.ndim}.npy", array)
    return np.load(path, mmap_mode="r")


HOST_KINDS = {
    "list": lambda array, _: array.tolist(),
    "objects": lambda array, _: array.astype(object),
    "big-endian": lambda array, _: array.astype(">f8"),
    "long double": lambda array, _: array.astype(np.longdouble),
    "frame": lambda array, _: pd.DataFrame(array) if array.ndim == 2 else pd.Series(array),
    "read-only memory map": as_memory_map,
}


@pytest.mark.parametrize("kind", HOST_KINDS)
def test_host_inputs_give_numpy_results(backend, kind, tmp_path):
    X, y, _ = problem(batch=())
    fit = ga.lstsq(*(HOST_KINDS[kind](array, tmp_path) for array in (X, y)))
    assert type(fit.coef) is np.ndarray
    assert_matches_lapack(fit, X, y)


def test_masked_none_and_na_are_missing(backend):
    X, y, _ = problem(batch=())
    gap = np.arange(40) == 3
    masked = np.ma.array(y, mask=gap)
    frame = pd.DataFrame(X).astype("Float64")
    frame.iloc[3, 1] = pd.NA
    for design, response in ((X, masked), (X, [masked]), (X, masked.tolist()), (frame, y)):
        assert_equal(ga.lstsq(design, response, on_status="ignore").status, ga.Status.INVALID_DATA)
        assert_digits(ga.lstsq(design, response, nan_policy="omit").coef.ravel(), exact_fit(X[~gap], y[~gap]).coef)


def test_mixed_inputs_give_results_on_the_gpu(gpu):
    X, y, _ = problem()
    for inputs in ((gpu.put(X), y), (X, gpu.put(y))):
        assert_matches_lapack(OnHost(gpu, ga.lstsq(*inputs)), X, y)


@pytest.mark.parametrize(
    "batches",
    [((2, 1), (3,), ()), ((), (), (4,)), ((), (2, 3), ()), ((1,), (1, 1), ()), ((2, 1, 1), (3, 1), (4,))],
    ids=str,
)
def test_leading_axes_broadcast(backend, batches):
    X, y, weights = (problem(batch)[which] for which, batch in enumerate(batches))
    batch = np.broadcast_shapes(*batches)
    fit = fit_on(backend, X, y, weights)
    whole = np.broadcast_to(X, (*batch, 40, 3)), *(np.broadcast_to(array, (*batch, 40)) for array in (y, weights))
    assert fit.shape == batch
    assert_matches_lapack(fit, *whole)
    assert_same_fit(fit, fit_on(backend, *whole), rtol=1e-10)


@pytest.mark.parametrize("options", [{"method": "cholesky"}, {"method": "svd"}, {"cov_type": "HC3"}], ids=str)
def test_later_passes_find_their_models_in_a_broadcast_batch(backend, options):
    X, y = problem((3, 1))[0], problem((2,), seed=1)[1]
    X[1, ..., 2] = X[1, ..., 1] + 1e-10 * X[1, ..., 2]
    X[2] *= 1e-200
    fit = fit_on(backend, X, y, np.ones(40), **options)
    for i, j in np.ndindex(3, 2):
        assert_same_fit(fit[i, j], fit_on(backend, X[i, 0], y[j], np.ones(40), **options), ["coef", "stderr"], 1e-12)


@pytest.mark.parametrize("options", [{}, {"method": "svd"}, {"pivoting": "norm"}, {"cov_type": "HC3"}], ids=str)
@pytest.mark.parametrize(("designs", "batch"), [((0,), (0,)), ((), (0,)), ((2, 0), (2, 0))], ids=str)
def test_an_empty_batch(backend, options, designs, batch):
    X, y = np.ones((*designs, 40, 3)), np.ones((*batch, 40))
    fit, one = fit_on(backend, X, y, on_status="raise", **options), fit_on(backend, *problem(batch=())[:2])
    for name in FIELDS:
        assert getattr(fit, name).shape == batch + getattr(one, name).shape, name
    assert fit.conf_int().shape == (*batch, 3, 2)
    assert fit.residuals(X, y).shape == fit.leverage(X).shape == y.shape
    assert fit.to_frame().empty
    assert "0 models" in fit.summary()


def test_a_single_column(backend):
    y = problem()[1]
    fit = fit_on(backend, np.ones((5, 40, 1)), y)
    assert_close(fit.coef[:, 0], y.mean(axis=1))
    assert_close(fit.stderr[:, 0], y.std(axis=1, ddof=1) / np.sqrt(40))
    assert_close(fit.r2, 0, atol=1e-14)
