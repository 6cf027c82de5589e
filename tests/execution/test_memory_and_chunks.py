"""Scratch is bounded, inputs are not copied, and neither chunks nor threads change an answer."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuaurora as ga
from tests import emulator
from tests.checks import FIELDS, assert_same_fit
from tests.conftest import CPU
from tests.fitting import REAL_GPU, fit_on, problem

OPTIONS = [{}, {"method": "cholesky"}, {"method": "svd"}, {"pivoting": "norm"}, {"cov_type": "HC3"}]


def limit_scratch(monkeypatch, backend, doubles):
    monkeypatch.setattr(backend.engine, "scratch_size", doubles)


@pytest.mark.parametrize("options", [*OPTIONS, {"nan_policy": "omit"}, {"method": "svd", "tol": 1e-9}], ids=str)
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_chunked_host_inputs_give_the_same_bits(backend, monkeypatch, options, shared):
    X, y, _ = problem((3, 5))
    X[1, 1, :, 2], y[1, 3, 0] = 1, np.nan
    y[2, 4] *= 1e200
    X = X[0, 0] if shared else X
    whole = ga.lstsq(X, y, on_status="ignore", **options)
    limit_scratch(monkeypatch, backend, 700)
    assert_same_fit(ga.lstsq(X, y, on_status="ignore", **options), whole)


def test_chunks_of_kept_fields_and_one_warning_for_all(backend, monkeypatch):
    X, y, _ = problem((30,))
    y[[17, 29], 0] = np.nan
    whole = fit_on(backend, X, y)
    limit_scratch(monkeypatch, backend, 50)
    with pytest.warns(ga.FitWarning, match=r"2 of 30.*fit\[17\]") as caught:
        assert_same_fit(fit_on(backend, X, y, keep=FIELDS, on_status="warn"), whole)
    assert len(caught) == 1


def test_calls_from_several_threads(backend):
    def fit(seed):
        X, y, _ = problem((20,), seed=seed)
        y[seed, 0] = np.nan
        return fit_on(backend, X, y, **OPTIONS[seed % len(OPTIONS)])

    with ThreadPoolExecutor(4) as pool:
        for seed, result in enumerate(pool.map(fit, range(12))):
            assert_same_fit(result, fit(seed))


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_cpu_scratch_does_not_grow_with_the_models(monkeypatch, shared):
    monkeypatch.setattr("gpuaurora._device.threads.ALLOWED", 1)  # the peak of several depends on their timing
    limit_scratch(monkeypatch, CPU, 2**16)

    def scratch(models):
        X, y, _ = problem((models,))
        tracemalloc.start()
        fit = ga.lstsq(X[0] if shared else X, y, device="cpu")
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert held >= fit.coef.nbytes
        return peak - held

    scratch(10)  # compiles
    assert scratch(80_000) - scratch(20_000) < 60_000 * 20  # a number and a flag a model, where y has hundreds of bytes


def peak_device_bytes(gpu, work):
    if not REAL_GPU:
        with emulator.metered() as meter:
            work()
        return meter.peak_bytes
    pool = gpu.xp.cuda.MemoryPool()
    with gpu.xp.cuda.using_allocator(pool.malloc):
        work()
    return pool.total_bytes()


@pytest.mark.parametrize("layout", ["contiguous", "float32", "strided", "broadcast", "bootstrap"])
def test_device_inputs_are_not_copied(gpu, layout):
    """One copy of even y would be 8,000 bytes a model."""
    models, factor = 100, 5 * 5 * 8
    X, y, weights = map(gpu.put, problem((models,), n=1000))
    X, y, weights = {
        "contiguous": (X, y, None),
        "float32": (X.astype(np.float32), y, None),
        "strided": (X[:, ::-1], y, None),
        "broadcast": (gpu.xp.broadcast_to(X[0], X.shape), y, None),
        "bootstrap": (X[0], y[0], weights),
    }[layout]
    design = 4 * 1000 * 5 * 8 if layout == "broadcast" else 0  # a shared one is copied in tiles
    assert 0 < peak_device_bytes(gpu, lambda: ga.lstsq(X, y, weights=weights)) < 4 * factor * models + design


def test_host_inputs_stream_through_bounded_device_memory(gpu, monkeypatch):
    X, y, _ = problem((1000,))
    limit_scratch(monkeypatch, gpu, 2**13)
    assert 0 < peak_device_bytes(gpu, lambda: ga.lstsq(X, y)) < 4 * 8 * 2**13 < X.nbytes / 3
