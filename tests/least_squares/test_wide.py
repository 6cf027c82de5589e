"""Wide models, which the device's LAPACK factors. Most tests send narrow ones there, to compile no more kernels."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_digits, assert_equal, assert_same_fit
from tests.conftest import CPU, GPU
from tests.execution.helpers import assert_same_bits, awkward, capped, resident
from tests.fitting import assert_matches_lapack, conditioned, fit_on, problem
from tests.gpu import manners
from tests.gpu.recording import record
from tests.gpu.test_manners import compared
from tests.oracles import exact_fit


def use_library(monkeypatch, backend):
    monkeypatch.setattr(type(backend.engine), "prefers_library_qr", lambda *_: True)


def test_500_columns_match_lapack_whatever_the_batch(monkeypatch):
    monkeypatch.setenv("GPUAURORA_DEVICE", "cpu")
    X, y, _ = problem((2,), 1100, 500)
    X[1, :, 7], X[1, :, 300] = 0, X[1, :, 5] - X[1, :, 200]
    fit, kept = fit_on(CPU, X, y), np.delete(np.arange(500), [7, 300])
    assert_matches_lapack(fit[0], X[0], y[0])
    assert_equal(np.flatnonzero(fit.aliased[1]), [7, 300])
    assert_close(fit.coef[1, kept], np.linalg.lstsq(X[1][:, kept], y[1])[0], 1e-11)
    assert_same_fit(fit[1], fit_on(CPU, X[1], y[1]))


def test_refinement_reaches_the_exact_solution(kernels, monkeypatch):
    use_library(monkeypatch, kernels)
    rng = np.random.default_rng(0)
    X, y = conditioned(rng, 40, 3, 1e10), rng.normal(size=40)
    assert_digits(fit_on(kernels, X, y).coef, exact_fit(X, y).coef)


@pytest.mark.parametrize("n", [2, 40, 2100])
@pytest.mark.parametrize("options", [{"method": "qr"}, {"method": "svd", "pivoting": "norm"}], ids=str)
def test_awkward_models_agree_with_numpy(kernels, monkeypatch, n, options):
    use_library(monkeypatch, kernels)
    X, y, weights = awkward((8,), n)
    X[2, :, 1], X[3, 0, 1], weights[4, 0], weights[5, ::2] = 0, np.inf, -1, 0
    X[6] *= 1e-200
    options = {"nan_policy": "omit", "on_status": "ignore", **options}
    fit, want = fit_on(kernels, X, y, weights, **options), ga.lstsq(X, y, weights=weights, device="numpy", **options)
    for name in "status", "nobs", "rank", "coef", "stderr", "loglik":
        assert_close(getattr(fit, name), getattr(want, name), 1e-10)


def test_row_chunks_change_no_bit(kernels, monkeypatch):
    use_library(monkeypatch, kernels)
    X, y, _ = problem((2,), 9000)
    whole = resident(kernels, ga.lstsq, X, y, method="qr", refine=False)
    if kernels is GPU:
        with capped(kernels, 500_000):
            assert_same_bits(ga.lstsq(X, y, method="qr", refine=False), whole)
    else:
        monkeypatch.setattr(type(kernels.engine), "chunk_rows", lambda *_: 2048)
        assert_same_bits(ga.lstsq(X, y, method="qr", refine=False), whole)


def test_a_glm_finds_its_aliased_column(kernels, monkeypatch):
    use_library(monkeypatch, kernels)
    X, y, _ = problem(())
    X[:, 1] = 2
    fit, want = (ga.glm(X, abs(y), "poisson", on_status="ignore", device=name) for name in (None, "numpy"))
    assert_equal(fit.aliased, [False, True, False])
    assert_close(fit.coef, want.coef, 1e-8)


if GPU.name == "emulated":

    def test_the_real_cupy_takes_the_same_calls(gpu, monkeypatch):
        use_library(monkeypatch, gpu)
        X, y, weights = problem((2,))
        y[0, 3], weights[1, 5] = np.nan, 1e-40
        with monkeypatch.context() as patch:
            calls = record(patch)
            assert_equal(fit_on(gpu, X.astype("f4"), y, weights.astype("f4"), nan_policy="omit").nobs, [39, 40])
        assert any("qr" in expression for expression in calls.values())
        assert [case for case in compared(list(calls.values())) if not manners.agree(*case[1:])] == []
