"""Many models, many rows and many columns: at full size on a real GPU, and in miniature everywhere."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora._device.cuda.launch import CudaKernel
from tests import emulator
from tests.checks import assert_digits, assert_equal
from tests.emulator import memory
from tests.fitting import REAL_GPU, OnHost, assert_matches_lapack, fit_on, problem, with_ones


def assert_long_model_is_exact(backend, n, **options):
    """Each row comes twice, with opposite errors, so the coefficients are known."""
    rng = np.random.default_rng(0)
    X = with_ones(*rng.integers(10**6, 10**6 + 99, (2, n // 2)))
    errors = rng.integers(-9, 10, n // 2)
    X, errors = np.concatenate([X, X]), np.concatenate([errors, -errors])
    fit = fit_on(backend, X, X @ [7, -3, 5] + errors, **options)
    assert (fit.status, fit.nobs) == (ga.Status.OK, n)
    assert_digits(fit.coef, [7, -3, 5])
    assert_digits(fit.rss, errors @ errors, 13)


@pytest.mark.parametrize("method", ["qr", "cholesky"])
def test_a_long_model(backend, method):
    assert_long_model_is_exact(backend, 20_000, method=method)


if REAL_GPU:

    @pytest.mark.parametrize("method", ["qr", "cholesky"])
    def test_four_million_rows(gpu, method):
        assert_long_model_is_exact(gpu, 4_000_000, method=method)

    @pytest.mark.parametrize(("models", "n", "p"), [(1, 2000, 500), (1000, 300, 150)])
    def test_hundreds_of_columns(gpu, models, n, p):
        X, y, _ = problem((models,), n, p)
        fit, some = fit_on(gpu, X, y), np.s_[:: max(models // 3, 1)]
        assert_equal(fit.status, ga.Status.OK)
        assert_matches_lapack(fit[some], X[some], y[some])

    def test_offsets_beyond_32_bits(gpu):
        """X has over 2^31 entries: 16 GiB in float64, so a smaller GPU takes them as single bytes."""
        count, rng = 2**21 + 1, np.random.default_rng(0)
        dtype = np.float64 if gpu.xp.cuda.Device().mem_info[0] > 30 * 2**30 else np.int8
        X, y = (rng.integers(-99, 100, shape).astype(dtype) for shape in ((2, 256, 4), (2, 256)))
        designs, responses = gpu.xp.empty((count, 256, 4), dtype), gpu.xp.empty((count, 256), dtype)
        for batch, pair in ((designs, X), (responses, y)):
            batch[:-1], batch[-1] = gpu.put(pair[0]), gpu.put(pair[1])
        fit = OnHost(gpu, ga.lstsq(designs, responses))
        assert_matches_lapack(fit[-2:], X, y)
        assert (fit.coef[:-1] == fit.coef[0]).all()
        del designs, responses, batch
        gpu.xp.get_default_memory_pool().free_all_blocks()


def test_launches_do_not_grow_with_the_number_of_models(gpu):
    X, y, _ = problem((100_000 if REAL_GPU else 2000,), n=16)
    with mock.patch.object(CudaKernel, "__call__", autospec=True, side_effect=CudaKernel.__call__) as launch:
        fit = fit_on(gpu, X, y)
    assert 1 <= launch.call_count <= 3
    assert_matches_lapack(fit, X, y)


@pytest.mark.parametrize("far", ["models", "rows", "columns"])
def test_strides_beyond_32_bits(backend, far, tmp_path, monkeypatch):
    """The entries lie 6 GiB apart in all, in a file that is nearly all holes, which the emulator takes for its own."""
    X, y, _ = problem((3,))
    axis, strides = ["models", "rows", "columns"].index(far), list(X.strides)
    strides[axis] = 6 * 2**30 // (X.shape[axis] - 1) // 8 * 8
    length = 6 * 2**27 + X.size
    if backend.name == "cuda":
        if backend.xp.cuda.Device().mem_info[0] < 7 * 2**30:
            pytest.skip("needs 7 GiB of free GPU memory")
        spread = backend.xp.lib.stride_tricks.as_strided(backend.xp.empty(length), X.shape, strides)
        spread[...] = backend.put(X)
    else:
        spread = np.ndarray(X.shape, float, file := np.memmap(tmp_path / "X", float, "w+", shape=length), 0, strides)
        spread[...] = X
    if backend.name == "emulated":
        owner, found = SimpleNamespace(device_id=0, nbytes=file.nbytes), memory.allocation_of
        monkeypatch.setattr(memory, "allocation_of", lambda a: owner if np.may_share_memory(a, file) else found(a))
        spread = backend.xp.ndarray(spread)
    with emulator.configured(sanitized=False):
        assert_matches_lapack(OnHost(backend, ga.lstsq(spread, backend.put(y))), X, y)
