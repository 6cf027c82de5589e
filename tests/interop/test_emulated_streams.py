"""The CUDA branches, with stand-ins for PyTorch's and JAX's GPU arrays. `test_streams.py` has the real ones."""

import pickle
import weakref

import pytest

import gpuaurora as ga
from gpuaurora._interop.boundary import any_library
from gpuaurora.optimization import lbfgs
from tests.checks import assert_close
from tests.fitting import REAL_GPU, problem
from tests.interop.libraries import Torch, address

if REAL_GPU:
    pytest.skip("the stand-ins need the emulator", allow_module_level=True)

from tests.emulator import cupy
from tests.interop.standins import CudaJax, CudaTorch, Order

X, Y, _ = problem()


@pytest.fixture
def order(monkeypatch):
    ga.lstsq(cupy.array(X), Y)  # opening the device launches a probe
    return Order(monkeypatch)


@pytest.fixture
def tensors(monkeypatch):
    """On a stream of their own."""
    library = CudaTorch(monkeypatch)
    library.stream = cupy.cuda.Stream(non_blocking=True)
    return library


@pytest.fixture
def arrays(monkeypatch):
    return CudaJax(monkeypatch)


@pytest.fixture(params=["tensors", "arrays"])
def library(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("design", [X, X[0], X[:0, None]], ids=["stack", "shared", "empty"])
def test_results_return_to_the_gpu(library, design):
    fit, want = ga.lstsq(library.put(design), Y), ga.lstsq(library.own(design), Y)
    library.check_fit(fit, want)
    for part in (slice(None, None, -1), slice(1, None)):
        library.check_fit(fit[..., part], want[..., part])
    library.check_fit(fit[..., library.put([3, 1])], want[..., [3, 1]])
    library.check(fit.conf_int(), want.conf_int())


def test_nothing_is_copied(library):
    given, seen = library.put(X), []
    result = any_library(lambda x: seen.extend([x, 2 * x]) or seen[1])(given)
    assert list(map(address, seen)) == [library.address(given), library.address(result)]


def test_a_gpu_array_decides_among_host_tensors_and_cupy(arrays):
    want = ga.lstsq(cupy.array(X), Y)
    arrays.check_fit(ga.lstsq(Torch("cpu").put(X), arrays.put(Y)), want)
    arrays.check_fit(ga.lstsq(cupy.array(X), arrays.put(Y)), want)


def test_results_go_to_the_inputs_device_wherever_they_are_computed(monkeypatch):
    tensors = CudaTorch(monkeypatch, number=1)
    for device in (None, "cpu", "cuda:0"):
        fit = ga.lstsq(tensors.put(X), Y, device=device)
        assert fit.device == (device or "cuda:1")
        tensors.check_fit(fit, ga.lstsq(tensors.own(X), Y, device=device))
    assert tensors.get(ga.lstsq(X, Y).predict(tensors.put(X))).shape == Y.shape
    with pytest.raises(ValueError, match="different GPUs"):
        ga.lstsq(tensors.put(X), cupy.array(Y))
    assert cupy.cuda.Device().id == 0


def test_the_call_and_its_lazy_fields_run_on_pytorchs_stream_and_involve_no_other(tensors, order):
    default = cupy.cuda.get_current_stream()
    elsewhere, fit = order.work(default), ga.lstsq(tensors.put(X), tensors.put(Y))
    for use in (lambda: None, lambda: fit.pvalue, lambda: fit[1:].log10_pvalue, lambda: fit.predict(tensors.put(X))):
        use()
        assert {(work.stream, elsewhere in work.follows) for work in order.take_launches()} == {
            (tensors.stream.ptr, False)
        }
    assert cupy.cuda.get_current_stream().ptr == default.ptr
    assert order.before[default.ptr] == {elsewhere}


def test_a_fit_that_moves_to_another_stream_is_ordered_against_the_first(tensors, order):
    first, fit = tensors.stream, ga.lstsq(tensors.put(X), tensors.put(Y))
    tensors.stream = between = cupy.cuda.Stream(non_blocking=True)
    part, fitting = fit[1:], set(order.take_launches())
    tensors.stream = second = cupy.cuda.Stream(non_blocking=True)
    _ = part.pvalue
    (reading,) = order.take_launches()
    assert (reading.stream, fitting <= reading.follows) == (second.ptr, True)
    assert reading in order.work(between).follows
    assert reading in order.work(first).follows  # or the pool could reuse the fit's memory under it
    tensors.stream = cupy.cuda.Stream(non_blocking=True)
    _ = fit.pvalue
    assert reading in order.take_launches()[0].follows


def test_cupy_arrays_beside_tensors_are_ordered_both_ways(tensors, order):
    with cupy.cuda.Stream(non_blocking=True) as cupys:
        plain = ga.lstsq(cupy.array(X), Y)
        for mixed in (lambda: ga.lstsq(tensors.put(X), cupy.array(Y)), lambda: plain.predict(tensors.put(X))):
            filling, order.launches = order.work(cupys), []
            mixed()
            for work in order.take_launches():
                assert (work.stream, filling in work.follows) == (tensors.stream.ptr, True)
                assert work in order.work(cupys).follows


def test_a_minimiser_runs_on_pytorchs_stream(tensors, order):
    result = lbfgs(lambda x: ((x - 3) ** 2).sum(-1), tensors.put(Y[:, :2]), grad_fn=lambda x: 2 * (x - 3))
    assert_close(tensors.get(result.x), 3, 1e-6)
    assert {work.stream for work in order.take_launches()} == {tensors.stream.ptr}


def test_an_error_leaves_the_stream_as_it_was(tensors):
    with pytest.raises(ValueError, match="last axis of y"):
        ga.lstsq(tensors.put(X), tensors.put(Y.T))
    assert cupy.cuda.get_current_stream().ptr == 0


def test_pickling_waits_for_the_fit(tensors, order):
    fit = ga.lstsq(tensors.put(X), tensors.put(Y))
    last = order.work(tensors.stream)
    stored = pickle.dumps(fit)
    assert last in order.finished
    tensors.check_fit(pickle.loads(stored), ga.lstsq(tensors.own(X), Y))


def test_jax_may_free_an_input_as_soon_as_the_call_returns(arrays, order):
    filling = order.work(arrays.stream)
    ga.linalg.fsum(arrays.put(X))
    assert all(filling in work.follows and work in order.finished for work in order.take_launches())


def test_a_result_outlives_the_kernels_that_jax_has_queued_on_it(arrays, order):
    result = ga.linalg.fsum(arrays.put(X))
    block = weakref.ref(result.array._values.base)
    reading = order.work(arrays.stream)
    del result
    assert block() is not None
    ga.linalg.fsum(arrays.put(X))
    assert (reading in order.finished, block()) == (True, None)
