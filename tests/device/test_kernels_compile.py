"""The kernels that real calls launch compile for every supported GPU, and the tuned ones stay in registers."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.curves.fitting import START, decay, decays
from tests.nvrtc import compile_report, kernels_launched_by

ENDS = ["sm_75", "sm_90", "sm_120"]  # without float64 tensor cores; the one tuned for; the newest
BETWEEN = ["sm_80", "sm_86", "sm_89", "sm_100"]


def problem(n, p):
    rng = np.random.default_rng(0)
    return rng.standard_normal((2, n, p)), rng.integers(0, 2, (2, n)).astype(float)


def every_least_squares_route(gpu):
    X, y = problem(1100, 3)
    dummy = np.where([0, 0, 1], np.arange(1100)[:, None] == 5, X)  # gives a row leverage 1
    ga.lstsq(dummy.astype(np.float32), y, weights=y + 1, nan_policy="omit", cov_type="HC3")
    ga.lstsq(gpu.put(X), gpu.put(y), method="cholesky", refine=False).leverage(gpu.put(X))
    ga.lstsq(X[0, :20], X[:, :20, 0] * [[1], [2]] + X[0, :20, 1])
    ga.lstsq(*problem(80, 70), refine=False)
    fit = ga.lstsq(gpu.put(X), gpu.put(y), method="cholesky", refine=False)
    fit.predict(X), fit.residuals(X, y)
    assert ga.linalg.qr(gpu.put(X[:, :20])).q.shape == (2, 20, 3)
    ga.linalg.qr(X, None)


def every_layout(gpu):
    (X, _), (y, other) = problem(300, 2)
    ga.lstsq(X, y, over=ga.Groups(other))
    ga.lstsq(X, y, weights=other + 1, over=ga.Rolling(280), nan_policy="omit", pivoting="norm")
    ga.lstsq(X, y, over=ga.Scan((np.arange(300)[None] % 50).astype(np.int8), missing=3), nan_policy="omit")


def every_glm_route(gpu):
    X, y = problem(1100, 11)
    ga.glm(X, y, "binomial", "probit", cov_type="HC0")
    ga.glm(X[:, :20, :2], [[0, 7] * 10, [3] * 20], "negative_binomial", on_status="ignore")


def every_curve_route(gpu):
    for n in 23, 1100:
        ga.curve_fit(decay, *decays(2, n)[:2], START)


@pytest.mark.parametrize("arch", ENDS)
@pytest.mark.parametrize(
    ("calls", "names"),
    [
        (
            every_least_squares_route,
            {
                "tsqr",
                "merge",
                "fit_projected",
                "gram",
                "solve",
                "gradient",
                "correction",
                "fit",
                "dot",
                "elementwise",
                "leverage",
                "sandwich",
                "finish_sandwich",
                "row_scores",
                "rows_times_coef",
                "qr",
                "apply_q",
            },
        ),
        (every_layout, {"fit", "span_cross", "project", "find_gaps", "fit_bordered", "factor_cross", "fit_cross"}),
        (every_glm_route, {"accumulate", "advance", "irls", "sandwich"}),
        (every_curve_route, {"descend", "linearise", "step"}),
    ],
)
@pytest.mark.sampled
def test_every_kernel_compiles(gpu, calls, names, arch):
    kernels = kernels_launched_by(lambda: calls(gpu))
    assert names <= {name for _, name, _ in kernels}
    for kernel in kernels:
        assert compile_report(*kernel, arch).registers > 0


@pytest.mark.parametrize(
    ("n", "p", "arch"),
    [(n, p, "sm_90") for n, p in [(64, 8), (32, 4), (256, 16), (64, 32), (80, 64)]]
    + [pytest.param(64, 8, arch, marks=pytest.mark.sampled) for arch in ENDS + BETWEEN if arch != "sm_90"],
)
def test_tuned_shapes_stay_in_registers(gpu, n, p, arch):
    X, y = problem(n, p)
    kernels = kernels_launched_by(lambda: (ga.lstsq(X, y), ga.lstsq(X, y, method="cholesky", refine=False)))
    assert len(kernels) >= 3
    for kernel in kernels:
        report = compile_report(*kernel, arch)
        assert (report.stack_bytes, report.spill_bytes) == (0, 0), kernel[1]


@pytest.mark.parametrize(("p", "arch"), [(3, "sm_90"), *[(8, arch) for arch in ENDS]])
def test_the_sandwich_stays_in_registers(gpu, p, arch):
    kernels = kernels_launched_by(lambda: ga.lstsq(*problem(64, p), cov_type="HC3"))
    (report,) = (compile_report(*kernel, arch) for kernel in kernels if kernel[1] == "sandwich")
    assert (report.stack_bytes, report.spill_bytes) == (0, 0)


@pytest.mark.parametrize("p", [3, 4])  # read singly, and in pairs
def test_subnormal_float32_is_not_read_as_zero(gpu, p):
    """CuPy compiles with flushing on, which only a real GPU or the assembly can show. Gaussian weights get so small."""
    X, y = (array.astype(np.float32) for array in problem(40, p))
    weights, fits = np.exp(-np.linspace(0, 100, 40)).astype(np.float32), []
    kernels = kernels_launched_by(lambda: fits.append(ga.lstsq(X, y, weights=weights)))
    assert fits[0].nobs.tolist() == [40, 40]
    for kernel in kernels:
        assert "cvt.ftz.f64.f32" not in compile_report(*kernel, "sm_90").ptx
