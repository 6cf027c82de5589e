"""The kernels compile for other processors and systems, and narrower vectors give the same bits."""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse

import gpuaurora as ga
from gpuaurora._device import choice
from gpuaurora._device.cpu import compiler, launch
from gpuaurora._device.cpu.backend import CpuBackend
from gpuaurora._device.cpu.target import NATIVE, Target
from gpuaurora.optimization import lbfgs, modified_newton
from tests.conftest import EVERY_CASE
from tests.curves.fitting import START, decay, decays
from tests.device.cpu.processes import ROOT, run

# With the first bytes of a library on each system.
TARGETS = {
    Target("aarch64", "linux-none", "baseline", 4): b"\x7fELF",
    Target("aarch64", "macos", "baseline", 4): b"\xcf\xfa\xed\xfe",
    Target("x86_64", "windows-gnu", "x86_64_v3", 4): b"MZ",
}
RARER_TARGETS = {
    Target("x86_64", "macos", "x86_64_v3", 4): b"\xcf\xfa\xed\xfe",
    Target("aarch64", "windows-gnu", "baseline", 4): b"MZ",
    Target("x86_64", "windows-gnu", "baseline", 4): b"MZ",
}
GPU_ONLY = {
    "band_factor",
    "gram",
    "band_substitute",
    "moments",
    "sparse_diagonals",
    "sparse_product",
    "stencil_gram",
    "reductions",
}


def results():
    """Of calls that launch every kernel."""
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(11, 1100, 3)), rng.normal(size=(11, 1100)), rng.random((11, 1100))
    short, labels = (X[:, :37], y[:, :37]), rng.integers(0, 13, 1100)
    fits = [
        ga.lstsq(*short, cov_type="HC3"),
        ga.lstsq(*short, errors="ar1"),
        ga.lstsq(X, y),
        ga.lstsq(X[0], y),
        ga.lstsq(X[0], scipy.sparse.csr_array(y * (y > 1))),
        ga.lstsq(np.where([0, 0, 1], np.arange(1100)[:, None] == 5, X), y, cov_type="HC3"),  # a row of leverage 1
        ga.lstsq(X, y, method="qr"),
        ga.lstsq(X[0] + [0, 1e9, 1e9], y[0] + 1e12, over=ga.Rolling(None), on_status="ignore"),
        ga.lstsq(*short, method="qr"),
        ga.lstsq(X[0], y[0], weights=weights[0], over=ga.Groups(labels)),
        ga.lstsq(X[0], y[0], over=ga.Rolling(halflife=30, groups=labels % 2), on_status="ignore"),
        ga.lstsq(X[0], y[0], over=ga.Scan(labels[None] * y[1:])),
        ga.lstsq(X[0], y[0], over=ga.Scan(labels[None].astype(np.int8), missing=0), nan_policy="omit"),
        ga.glm(short[0], short[1] > 0, "binomial", "cauchit", cov_type="HC0"),
        ga.glm(X, abs(y), "poisson"),
        ga.glm(short[0], short[0][..., 1] > 0, "binomial", firth="fallback"),
        # NumPy's exp differs between processors, so its last digits are rounded away.
        *(ga.curve_fit(decay, t, signal.round(6), START) for t, signal, _ in (decays(11, n) for n in (23, 1100))),
    ]
    exact = [np.stack([fit.coef, fit.stderr]) for fit in fits] + [ga.smooth(np.arange(37), short[1]).fitted]
    exact += [fits[0].predict(X), fits[0].residuals(*short)]
    rounded = [fit.pvalue for fit in fits] + [ga.linalg.qr(short[0]).q, fits[0].leverage(short[0])]
    pairs = ga.Scan(y[4:] > 0, terms="scanned", pairs=np.divmod(np.arange(28), 7))
    rounded.append(ga.lstsq(X[0], y[:4], over=pairs).coef)
    return exact, rounded + [way(lambda b: (b**4 + b).sum(), y[0, :3]).x for way in (lbfgs, modified_newton)]


@pytest.fixture(scope="module")
def recipes():
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch.object(launch, "prepare", side_effect=launch.prepare) as prepare,
    ):
        patch.setenv("GPUAURORA_DEVICE", "cpu")
        patch.setattr(choice, "CPU", CpuBackend())
        results()
    return {call.args[0].name.rpartition("/")[2]: call.args[0] for call in reversed(prepare.call_args_list)}


def test_every_kernel_runs_on_the_cpu_but_those_for_sparse_systems_and_tensor_cores(recipes):
    assert recipes.keys() == {path.stem for path in (ROOT / "kernels").rglob("*.cu")} - GPU_ONLY


@pytest.mark.parametrize(("target", "magic"), (TARGETS | RARER_TARGETS).items(), ids=lambda value: str(value[:3]))
def test_the_kernels_compile_for_other_machines(recipes, tmp_path, target, magic):
    """By default, the commoner targets share the kernels out among them."""
    shared = list(recipes)[[*TARGETS, target].index(target) :: len(TARGETS)]
    for name in recipes if EVERY_CASE else shared if target in TARGETS else ["leverage"]:
        assert compiler.build(launch.prepare(recipes[name], target)[0], tmp_path, target).read_bytes().startswith(magic)


@pytest.mark.skipif(NATIVE.level != "x86_64_v4", reason="needs AVX-512, to compare with")
def test_avx2_gives_the_bits_of_avx512(tmp_path, monkeypatch):
    """The other process optimises every kernel, which this one may not."""
    program = """
import sys, numpy as np
from tests.device.cpu.test_targets import NATIVE, results
np.savez(sys.argv[1], *sum(results(), []))
print(NATIVE.level, NATIVE.pack)
"""
    monkeypatch.setenv("GPUAURORA_DEVICE", "cpu")
    narrowed = "X86_V4 AVX512_ICL AVX512_SPR" if np.lib.NumpyVersion(np.__version__) >= "2.4.0" else "AVX512_SKX"
    assert run(program, tmp_path / "avx2.npz", NPY_DISABLE_CPU_FEATURES=narrowed) == "x86_64_v3 4"
    with np.load(tmp_path / "avx2.npz") as stored:
        narrow = list(stored.values())
    exact, rounded = results()
    for got, want in zip(narrow[: len(exact)], exact, strict=True):
        np.testing.assert_array_equal(got, want)
        assert np.isfinite(want).any()
    for got, want in zip(narrow[len(exact) :], rounded, strict=True):  # NumPy's own functions have a part in these
        np.testing.assert_allclose(got, want, 1e-9, 1e-12)
        assert np.isfinite(want).any()
