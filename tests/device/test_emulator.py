"""The emulator must compute what a GPU computes, and object to what a GPU or CuPy would not forgive."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from tests import emulator
from tests.emulator import KernelError
from tests.emulator import cupy as cp
from tests.nvrtc import compile_report


def kernel(parameters, body, preamble="", xp=cp):
    code = f'{preamble}\nextern "C" __global__ void probe({parameters}) {{\nconst int t = threadIdx.x;\n{body}\n}}'
    return xp.RawKernel(code, "probe")


def run(body, threads=32, xp=cp, **launch):
    out = xp.empty(threads)
    kernel("double* __restrict__ out", body, xp=xp)((1,), (threads,), (out,), **launch)
    return out.get()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl_sync(~0u, t, 3, 8)", lambda t: t // 8 * 8 + 3),
        ("__shfl_xor_sync(~0u, 0.5 * t, 5)", lambda t: 0.5 * (t ^ 5)),
        ("__popc(__ballot_sync(~0u, t < 40))", lambda t: np.clip(40 - t // 32 * 32, 0, 32)),
        ("__any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t < 40)", lambda t: (t // 32 == 1) + 2 * (t < 32)),
        ("__syncthreads_or(t == 700) != 0", np.ones_like),
        ("__hiloint2double(__double2hiint(-t / 3.0), __double2loint(-t / 3.0))", lambda t: -t / 3),
        ("erfcx(t / 16.0 - 4)", lambda t: special.erfcx(t / 16 - 4)),
        ("normcdfinv(t / 1023.0)", lambda t: special.ndtri(t / 1023)),
        ("normcdfinv(ldexp(1.0, -t))", lambda t: special.ndtri(2.0**-t)),
    ],
)
def test_intrinsics(gpu, expression, expected):
    assert_allclose(run(f"out[t] = {expression};", 1024, gpu.xp), expected(np.arange(1024)), rtol=1e-14)


@pytest.mark.parametrize("declaration", ["__shared__ double tile[64];", "extern __shared__ double tile[];"])
def test_a_missing_barrier_shows_as_nan(declaration):
    def read_first(barrier):
        return run(f"{declaration} tile[t] = t + 1; {barrier} out[t] = tile[0];", 64, shared_mem=512)

    for order in emulator.LANE_ORDERS:
        with emulator.configured(lane_order=order):
            assert_array_equal(read_first("__syncthreads();"), 1)
            assert np.isnan(read_first("")).any() == (order != "forward")


def test_dynamic_shared_arrays_are_one_buffer_in_any_scope():
    preamble = """
        namespace outer {\nextern __shared__ double shared[];\nextern __shared__ double shared[]; }
        namespace inner {
        template <typename T> __device__ T first() { extern __shared__ double tile[]; return tile[0]; }
        }"""
    out = cp.empty(1)
    probe = kernel("double* out", "outer::shared[0] = 7; out[0] = inner::first<double>();", preamble)
    probe((1,), (1,), (out,), shared_mem=8)
    assert out.item() == 7


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (t < 16) __syncwarp(); else __syncthreads();", "lanes of a warp wait at different"),
        ("if (t < 16) __syncthreads();\nelse __syncthreads();", "threads of a block wait at different"),
        ("out[t + 1] = 0;", "outside an array"),
        ("out[t - 1] = 0;", "outside an array"),
        ("extern __shared__ double tile[]; tile[t] = 0;", "past the end of dynamic shared memory"),
        ("*(double*)__builtin_assume_aligned(out + t, 16) = 0;", "alignment"),
    ],
)
def test_undefined_behaviour_raises_and_later_launches_work(body, message):
    with pytest.raises(KernelError, match=message):
        run(body, shared_mem=8)
    assert_array_equal(run("out[t] = t;"), np.arange(32))


def test_arguments_are_checked_against_the_signature():
    scale = kernel(
        "const __grid_constant__ View view, const double* shift, long long n, double factor",
        "if (t < n) view.data[t * view.stride] = t * factor + (shift ? *shift : 0);",
        preamble="struct View { double* data; long long stride; };",
    )
    out = cp.zeros(6)
    view = np.array([out.data.ptr, 2]).view("V16")
    good = (view, None, 3, 2.0)
    scale((1,), (32,), good)
    assert_array_equal(out.get(), [0, 0, 2, 0, 4, 0])

    for i, bad in [(0, np.zeros(1, "V8")), (1, cp.zeros(1, "f4")), (1, np.zeros(1)), (2, np.int32(3)), (3, 2)]:
        with pytest.raises(TypeError, match=f"argument {i} of probe"):
            scale((1,), (32,), (*good[:i], bad, *good[i + 1 :]))


def test_large_shared_memory_needs_opting_in():
    idle = kernel("", "")
    with pytest.raises(KernelError, match="max_dynamic_shared_size_bytes"):
        idle((1,), (1,), (), shared_mem=50_000)
    idle.max_dynamic_shared_size_bytes = 50_000
    idle((1,), (1,), (), shared_mem=50_000)
    with pytest.raises(KernelError, match="exceed the device's"):
        idle.max_dynamic_shared_size_bytes = 70_000
    with emulator.configured(shared_memory_limit=100_000):
        idle.max_dynamic_shared_size_bytes = 70_000


def test_the_fused_build_contracts_plain_arithmetic_only():
    square = kernel("double* out, double x, double y", "out[0] = x * x - 1; out[1] = __dmul_rn(y, y) - 1;")
    out = cp.empty(2)
    for fused in (False, True):
        with emulator.configured(fused=fused):
            square((1,), (1,), (out, 1 + 2.0**-30, 1 + 2.0**-30))
        assert_array_equal(out.get(), [2.0**-29 + fused * 2.0**-60, 2.0**-29])


def test_threads_can_launch_at_once():
    body = "__shared__ double tile[64]; tile[t] = t; __syncthreads(); out[t] = tile[63 - t];"
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: run(body, 64), range(40)):
            assert_array_equal(result, np.arange(64)[::-1])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, x: x + np.ones(3),
        lambda xp, x: np.ones(3) * x,
        lambda xp, x: x + [1, 2, 3],  # noqa: RUF005
        lambda xp, x: xp.where(x > 0, x, np.ones(3)),
        lambda xp, x: xp.concatenate([x, np.ones(3)]),
        lambda xp, x: xp.sum([1, 2]),
        lambda xp, x: x.__setitem__(slice(None), np.ones(3)),
        lambda xp, x: np.asarray(x),
        lambda xp, x: xp.divide(x, x, where=x > 0),
        lambda xp, x: x.max(initial=0),
        lambda xp, x: xp.asarray(["text"]),
        lambda xp, x: x.ctypes,
        lambda xp, x: xp.errstate,
    ],
)
def test_arrays_refuse_what_cupy_refuses(gpu, misuse):
    with pytest.raises((TypeError, ValueError, AttributeError)):
        misuse(gpu.xp, gpu.xp.ones(3))


def test_results_stay_on_the_device(gpu):
    host = np.arange(6.0).reshape(2, 3)
    x = gpu.put(host)
    for compute in (
        lambda a: a.sum(),
        lambda a: a[1, 2],
        lambda a: a[:, [2, 0]],
        lambda a: a[a > 2],
        lambda a: a[:0] + 1,
        lambda a: np.float64(2) * np.sqrt(a) @ a.T,
        lambda a: np.where(a > 2, a, 0),
        lambda a: np.broadcast_to(a, (2, 2, 3)).astype("f4"),
        lambda a: np.linalg.svd(a)[1],
        lambda a: pickle.loads(pickle.dumps(a)),
    ):
        assert_allclose(gpu.get(compute(x)), compute(host))
    x[0, 1:] += 1
    assert_array_equal(gpu.get(x)[0], [0, 2, 3])
    assert host[0, 1] == 1


def test_arrays_belong_to_one_device():
    with cp.cuda.Device(1):
        x = cp.ones(32)
    assert x[1:].device == cp.cuda.Device(1)
    assert cp.asarray(x).device.id == 0
    for misuse in (x.sum, lambda: x + 1, lambda: x.fill(0), lambda: kernel("double* x", "")((1,), (1,), (x,))):
        with pytest.raises(ValueError, match="current device"):
            misuse()


def test_launches_and_peak_memory_are_metered():
    with emulator.metered() as meter:
        run("out[t] = t;")
        cp.zeros(10)[2:].reshape(2, 4)
    assert (meter.launches, meter.peak_bytes, meter.live_bytes) == (["probe"], 256, 0)


def test_nvrtc_reports_an_array_that_left_the_registers():
    indexed = kernel("double* x, int k", "double a[64]; for (int i = 0; i < 64; i++) a[i] = x[i] * t; x[t] = a[k];")
    source = (indexed.code, "probe", ())
    assert source in emulator.kernels_seen()
    report = compile_report(*source, "sm_75")
    assert report.registers > 0
    assert (report.stack_bytes, report.spill_bytes) == (512, 0)
    with pytest.raises(RuntimeError, match="undefined"):
        compile_report(kernel("", "missing();").code, "probe", (), "sm_75")
