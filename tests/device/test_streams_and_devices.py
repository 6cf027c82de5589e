"""Work runs on the current stream, and on the device that holds the inputs. Importing leaves CUDA alone."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.conftest import GPU
from tests.fitting import REAL_GPU, OnHost, assert_matches_lapack, fit_on, problem
from tests.nvrtc import kernels_launched_by

FORK = """
import os, sys
import gpuaurora as ga

assert "cupy" not in sys.modules
if os.fork() == 0:
    if sys.argv[1] == "emulated":
        from tests import emulator
        emulator.install()
    fit = ga.lstsq([[1.0, 0], [1, 1], [1, 2]], [1.0, 3, 5], device=sys.argv[1].replace("emulated", "cuda"))
    print(fit.coef.tolist(), flush=True)
    os._exit(0)
os.wait()
"""

STALL = """
extern "C" __global__ void stall() {
    const long long start = clock64();
    while (clock64() - start < 200000000) {}
}
"""


def test_import_then_fork_then_fit(backend):
    command = [sys.executable, "-c", FORK, backend.name]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.stdout == "[1.0, 2.0]\n", result.stderr


if REAL_GPU:

    @pytest.mark.parametrize("options", [{}, {"method": "cholesky"}, {"method": "svd"}, {"cov_type": "HC3"}], ids=str)
    def test_a_non_blocking_stream_behind_a_slow_kernel(gpu, options):
        X, y, _ = problem((1000,))
        want = fit_on(gpu, X, y, **options)
        coef, pvalue = want.coef, want.pvalue
        fresh, stale = gpu.put(y), gpu.xp.zeros(y.shape)
        gpu.xp.cuda.Device().synchronize()
        with gpu.xp.cuda.Stream(non_blocking=True):
            design = gpu.put(X)
            gpu.xp.RawKernel(STALL, "stall")((1,), (1,), ())
            stale[...] = fresh
            fit = OnHost(gpu, ga.lstsq(design, stale, **options))
            assert_equal(fit.coef, coef)
            assert_equal(fit.pvalue, pvalue)


if GPU.xp.cuda.runtime.getDeviceCount() > 1:

    @pytest.mark.parametrize("options", [{}, {"method": "svd"}, {"cov_type": "HC3"}], ids=str)
    def test_a_fit_runs_and_returns_where_its_inputs_are(gpu, options):
        X, y, _ = problem()
        want = fit_on(gpu, X, y, **options)
        with gpu.xp.cuda.Device(1):
            there = gpu.put(X), gpu.put(y)
        fit = ga.lstsq(*there, **options)
        assert (want.device, fit.device) == ("cuda:0", "cuda:1")
        for name in fit.field_names():
            assert getattr(fit, name).device.id == 1
            with gpu.xp.cuda.Device(1):
                assert_equal(gpu.get(getattr(fit, name)), getattr(want, name))
        results = fit.predict(X), fit.leverage(X), fit.conf_int(), fit[1:].coef, fit.wald_test([0, 1, 0]).pvalue
        assert {result.device.id for result in results} == {1}

    def test_a_named_device_computes_and_the_results_go_home(gpu):
        X, y, _ = problem()
        fit = fit_on(gpu, X, y, device="cuda:1")
        assert (fit.device, fit.raw.coef.device.id) == ("cuda:1", 0)
        assert_matches_lapack(fit, X, y)

    def test_arrays_on_two_devices_are_refused(gpu):
        X, y, _ = problem()
        with gpu.xp.cuda.Device(1):
            y = gpu.put(y)
        with pytest.raises(ValueError, match="different GPUs"):
            ga.lstsq(gpu.put(X), y)

    def test_host_inputs_use_the_current_device(gpu):
        X, y, _ = problem()
        fits = []
        with gpu.xp.cuda.Device(1):
            assert kernels_launched_by(lambda: fits.append(ga.lstsq(X, y)))
        (fit,) = fits
        assert fit.device == "cuda:1"
        assert_close(fit.coef[0], np.linalg.lstsq(X[0], y[0])[0])
