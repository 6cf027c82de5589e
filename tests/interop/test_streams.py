"""PyTorch's and JAX's GPU arrays behind slow kernels. These need a real GPU, and builds of both that can use it."""

import pickle

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora.optimization import lbfgs
from tests.checks import assert_close
from tests.conftest import GPU
from tests.fitting import REAL_GPU, problem
from tests.interop.libraries import Jax, Torch

pytestmark = pytest.mark.skipif(not REAL_GPU, reason="needs a real GPU")

X, Y, _ = problem((1000,))
CYCLES = 200_000_000
CALLS = {
    "lstsq": lambda X, y: ga.lstsq(X, y).pvalue,
    "robust": lambda X, y: ga.lstsq(X, y, cov_type="HC3").cov,
    "glm": lambda X, y: ga.glm(X, y).predict(X),
    "scan": lambda X, y: ga.lstsq(X[0], X[1, :, 1], over=ga.Scan(y)).coef,
    "groups": lambda X, y: ga.lstsq(X[0], y[0], over=ga.Groups(y[1] > 1)).coef,
    "smooth": lambda X, y: ga.smooth(X[0, :, 1], y).edf,
    "fsum": lambda X, y: ga.linalg.fsum(y),
    "link": lambda X, y: ga.links.Logit().inverse(y),
    "pickle": lambda X, y: pickle.loads(pickle.dumps(ga.linalg.qr(y.reshape(-1, 20, 2)))).r,
}


@pytest.fixture
def tensors():
    return Torch("cuda")


def late(tensors, values):
    """A tensor that holds zeros until a slow kernel on PyTorch's current stream has ended."""
    fresh = tensors.put(values)
    stale = tensors.module.zeros_like(fresh)
    tensors.module.cuda.synchronize()
    tensors.module.cuda._sleep(CYCLES)
    return stale.copy_(fresh)


@pytest.mark.parametrize("call", CALLS)
def test_a_side_stream_behind_a_slow_kernel(tensors, call):
    cuda, design = tensors.module.cuda, tensors.put(X)
    want = CALLS[call](GPU.put(X), GPU.put(Y))  # which compiles, so that the slow kernel outlasts the next call
    with cuda.stream(cuda.Stream()):
        tensors.check(CALLS[call](design, late(tensors, Y)).clone(), want)


def test_a_lazy_field_on_another_stream_outlives_its_fit(tensors):
    cuda, design, y = tensors.module.cuda, tensors.put(X), tensors.put(Y)
    want, first, second = ga.lstsq(GPU.put(X), GPU.put(Y)).pvalue, cuda.Stream(), cuda.Stream()
    cuda.synchronize()
    with cuda.stream(first):
        fit = ga.lstsq(design, y)
    with cuda.stream(second):
        cuda._sleep(CYCLES)
        pvalue = fit.pvalue
    del fit
    with cuda.stream(first):
        ga.lstsq(design, y + 1)  # takes the blocks that the first fit had
    cuda.synchronize()
    tensors.check(pvalue, want)


def test_a_cupy_array_that_is_still_being_filled(tensors):
    cuda, design, fresh = tensors.module.cuda, tensors.put(X), GPU.put(Y)
    want, stale = ga.lstsq(GPU.put(X), fresh).coef, GPU.xp.zeros(Y.shape)
    cuda.synchronize()
    with GPU.xp.cuda.Stream(non_blocking=True) as cupys:
        with cuda.stream(cuda.ExternalStream(cupys.ptr)):
            cuda._sleep(CYCLES)
        stale[...] = fresh
        with cuda.stream(cuda.Stream()):
            tensors.check(ga.lstsq(design, stale).coef, want)


def test_a_minimiser_on_a_side_stream(tensors):
    cuda = tensors.module.cuda
    with cuda.stream(cuda.Stream()):
        result = lbfgs(lambda x, y: ((x - y) ** 2).sum(-1), tensors.put(0 * Y), args=(late(tensors, Y),))
        assert_close(tensors.get(result.x), Y, atol=1e-5)


def test_tensors_on_a_gpu_that_is_not_current(tensors):
    if tensors.module.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    fit = ga.lstsq(tensors.put(X).to("cuda:1"), Y)
    assert (fit.device, str(fit.pvalue.device), tensors.module.cuda.current_device()) == ("cuda:1", "cuda:1", 0)
    assert_close(tensors.get(fit.coef), ga.lstsq(X, Y, device="cpu").coef, atol=1e-12)


def test_jax_arrays_behind_slow_kernels():
    arrays = Jax("cuda")
    jax, want = arrays.module, ga.linalg.fsum(GPU.put(Y))

    @jax.jit
    def slowly(values, ones):
        return values * jax.lax.fori_loop(0, 100, lambda _, m: m @ m / len(m), ones)[0, 0]

    ones, y, other = arrays.put(np.ones((2048, 2048), np.float32)), arrays.put(Y), GPU.put(-Y)
    for _ in range(2):  # the first round compiles
        with jax.enable_x64(True), GPU.xp.cuda.Stream(non_blocking=True):
            result = slowly(ga.linalg.fsum(slowly(y, ones)), ones)
            ga.linalg.fsum(other)  # would take the block of the result that JAX has yet to read
        arrays.check(result, want)
