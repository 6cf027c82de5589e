"""Scratch is bounded, a slow model costs only itself, and neither chunks nor threads change an answer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuaurora as ga
from tests import emulator
from tests.checks import assert_equal, assert_same_fit
from tests.execution.test_memory_and_chunks import limit_scratch, peak_device_bytes
from tests.fitting import REAL_GPU
from tests.glm.fitting import FIELDS, glm_on, problem
from tests.work import watch_passes


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
@pytest.mark.parametrize("case", ["plain", "robust", "estimated theta", "given theta and start"])
def test_chunked_host_inputs_give_the_same_bits(backend, monkeypatch, case, shared):
    X, y, _ = problem("negative_binomial", batch=(3, 5))
    X[1, 1, :, 2], y[1, 3, 0], y[2, 4] = 1, np.nan, 0
    X[2, 0, :, 1] += 1e5
    options = {
        "plain": {"family": "poisson"},
        "robust": {"family": "poisson", "cov_type": "HC3"},
        "estimated theta": {"family": "negative_binomial", "offset": np.linspace(0, 1, 200).reshape(5, 40)},
        "given theta and start": {"family": ga.families.NegativeBinomial([[1], [2], [3]]), "start": 2 * np.eye(5, 3)},
    }[case]
    X = X[0, 0] if shared else X
    whole = ga.glm(X, y, on_status="ignore", **options)
    limit_scratch(monkeypatch, backend, 700)
    assert_same_fit(ga.glm(X, y, on_status="ignore", **options), whole, FIELDS)


def test_calls_from_several_threads(backend):
    def fit(seed):
        X, y, _ = problem(batch=(10,), seed=seed)
        y[seed] = 0
        return glm_on(backend, X, y, ["poisson", "negative_binomial"][seed % 2])

    with ThreadPoolExecutor(4) as pool:
        for seed, result in enumerate(pool.map(fit, range(8))):
            assert_same_fit(result, fit(seed), FIELDS)


@pytest.mark.parametrize("case", ["own", "shared", "offset", "robust", "ill-conditioned"])
def test_nothing_of_size_models_by_rows_is_allocated(gpu, case):
    models, n = 20, 1000
    X, y, _ = problem(batch=(models,), n=n)
    X[..., 1] += 1e5 * (case == "ill-conditioned")
    X, y = gpu.put(X[0] if case == "shared" else X), gpu.put(y)
    options = {"offset": {"offset": gpu.xp.ones(n)}, "robust": {"cov_type": "HC3"}}.get(case, {})
    assert 0 < peak_device_bytes(gpu, lambda: ga.glm(X, y, "poisson", **options)) < models * n * 8 / 3


def test_host_inputs_stream_through_bounded_device_memory(gpu, monkeypatch):
    X, y, _ = problem(batch=(1000,))
    limit_scratch(monkeypatch, gpu, 2**13)
    assert 0 < peak_device_bytes(gpu, lambda: ga.glm(X, y, "poisson")) < 4 * 8 * 2**13 < X.nbytes / 3


def test_finished_models_leave_the_batch(backend, monkeypatch):
    """Long models take a pass at a time, so the models that each pass reads can be counted."""
    passes = watch_passes(backend, monkeypatch, ignoring=("tsqr",))
    X, y, _ = problem(batch=(12,), n=1100)
    y[5] = 0
    fit = glm_on(backend, X, y, "poisson")
    assert fit.n_iter[5] > 3 * np.delete(fit.n_iter, 5).max()
    assert fit.n_iter.sum() <= sum(rows.count for rows in passes) <= (fit.n_iter + 4).sum()


if not REAL_GPU:

    def test_launches_grow_with_neither_the_models_nor_the_steps_of_the_slowest(gpu):
        def launches(models, slow):
            X, y, _ = problem(batch=(models,))
            y[0] *= not slow
            with emulator.metered() as meter:
                fit = glm_on(gpu, X, y, "poisson")
            assert_equal(fit.status[0] == ga.Status.SEPARATED, slow)
            return meter.launches

        launches(1, False)  # the first call also probes the device
        assert launches(4, False) == launches(400, False) == ["irls"]
        assert launches(4, True) == launches(400, True)
        assert launches(4, True).count("irls") == 3  # normal equations, preconditioned, and the final pass
