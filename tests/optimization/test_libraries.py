"""Losses in JAX and PyTorch, with the real libraries: on the CPU, and on a GPU that they can use."""

import gc
import os
import subprocess
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import gpuaurora as ga
from gpuaurora.optimization import irls, lbfgs, modified_newton, optimize
from tests.checks import assert_close, assert_equal
from tests.conftest import GPU
from tests.optimization.problems import Counted, valley, valley_gradient

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or each test process takes most of the GPU
START = np.array([-1.25, 1])
PLACES = ["cpu", "cuda"] if GPU.name == "cuda" else ["cpu"]


def load(name, place):
    module = pytest.importorskip(name)
    if name == "torch":
        if place == "cuda" and not module.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        put, xp, compiled = (lambda a: module.tensor(np.asarray(a, np.float32), device=place)), module, lambda f: f
    else:
        if place == "cuda" and module.default_backend() != "gpu":
            pytest.skip("this JAX has no CUDA")
        device = module.devices(place)[0]
        put, xp, compiled = (lambda a: module.device_put(np.asarray(a, np.float32), device)), module.numpy, module.jit
    return SimpleNamespace(name=name, module=module, xp=xp, put=put, compiled=compiled)


@pytest.fixture(params=[(name, place) for name in ("jax", "torch") for place in PLACES], ids="-".join)
def library(request):
    """Its `put` makes float32 arrays, as both libraries do by default."""
    return load(*request.param)


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def host(array):
    return np.array(array.tolist())


COMPILED = {}


def test_derivatives_are_exact_and_results_stay_in_the_library(library, minimise):
    x0 = library.put(START)
    result = minimise(COMPILED.setdefault(library.name, library.compiled(valley)), x0, tol=1e-11)
    assert result.success
    for array in (result.x, result.grad):
        assert (type(array), array.device, str(array.dtype)[-7:]) == (type(x0), x0.device, "float64")
    assert_close(host(result.x), 1, atol=1e-10)
    assert result.nfev <= 1 + result.njev + result.nhev
    if minimise is not lbfgs:
        assert_close(host(result.hess), scipy.optimize.rosen_hess(host(result.x)), 1e-13)
    assert_equal(host(x0), START)


def test_a_batch_with_a_bad_problem(library, minimise):
    x0 = np.array([START, [np.nan, 0], -START, [0.5, 0.25]])
    result = minimise(COMPILED.setdefault(library.name, library.compiled(valley)), library.put(x0))
    assert_equal(host(result.success), [1, 0, 1, 1])
    assert type(result.nit) is type(result.fun) is type(result.x)
    assert_close(host(result.x)[[0, 2, 3]], 1, atol=1e-5)
    assert_equal(host(result.nit), minimise(valley, x0, grad_fn=valley_gradient).nit)


def test_the_backend_by_name_or_module_with_numpy_data(library):
    X, y = np.array([[1, 0], [1, 1], [1, 2]], np.float32), np.array([1, 3, 6])
    matrix = scipy.sparse.eye_array(2)

    def loss(b, X, label, sparse, nothing, y):
        assert (label, nothing) == ("text", None)
        assert sparse is matrix
        return library.xp.sum((X @ b - y) ** 2)

    for backend in (library.module, {"torch": "PyTorch", "jax": "jax"}[library.name]):
        result = lbfgs(loss, [0, 0], backend=backend, args=(X, "text", matrix, None), kwargs={"y": y}, tol=1e-10)
        assert type(result.x) is np.ndarray
        assert_close(result.x, [5 / 6, 2.5], 1e-9)


def test_the_arguments_decide_the_library_when_the_start_is_a_list(library):
    loss = Counted(lambda x, centre: library.xp.sum(library.xp.cosh(x - centre)))
    result = modified_newton(loss, [0, 0], args=(library.put([1, 2]),))
    assert_close(result.x, [1, 2], 1e-6)
    assert result.nfev == loss.calls == 1 + result.njev + result.nhev


def test_a_loss_may_branch_and_raise(library):
    error = KeyError("mine")

    def loss(x, fails):
        if x[0] <= 0 and fails:
            raise error
        return 100 * x[0] - library.xp.log(x[0])

    assert_close(host(lbfgs(loss, library.put([0.5]), args=(False,)).x), [0.01], 1e-7)
    with pytest.raises(KeyError) as caught:
        lbfgs(loss, library.put([0.5]), args=(True,))
    assert caught.value is error


def test_a_given_gradient_is_used(library, minimise):
    gradient = Counted(lambda x: 2 * (x - 3))
    result = minimise(lambda x: float(((x - 3) ** 2).sum()), library.put([0, 1]), grad_fn=gradient)
    assert_close(host(result.x), 3, 1e-6)
    assert result.njev == gradient.calls


@pytest.mark.parametrize("ours", [False, True])
def test_irls_hands_each_link_the_arrays_that_it_takes(library, ours):
    xp, X, y = library.xp, library.put([[1, 0], [1, 1], [1, 2]]), library.put([1, 2, 4])
    result = irls(
        lambda b, X: xp.sum(xp.exp(X @ b) - y * (X @ b)),
        library.put([0, 0]),
        args=(X,),
        design_matrix=X,
        response=y,
        link=ga.links.Log() if ours else SimpleNamespace(inverse=xp.exp, derivative=xp.reciprocal),
        variance_fn=xp.abs,
    )
    assert_close(host(result.x), [0, np.log(2)], atol=1e-12)


def test_jax_is_found_from_the_value_and_its_mode_is_left_alone(jax):
    before, loss = jax.config.jax_enable_x64, jax.jit(lambda x: ((x - 0.1) ** 2).sum())
    for _ in range(2):
        result = optimize(loss, [0, 0], tol=1e-13)
        assert_close(result.x, 0.1, 1e-13)
        assert result.nfev == 1 + result.njev
    assert jax.config.jax_enable_x64 == before


def test_a_compiled_loss_is_traced_once_and_sees_new_arguments(jax):
    traced = Counted(lambda x, centre, power: ((x - centre) ** {"square": 2}[power]).sum())
    loss, counts = jax.jit(lambda x, centre, power: traced(x, centre, power=power), static_argnums=2), []
    for centre in (1.0, 2.0):
        assert_close(lbfgs(loss, [0, 0], args=(np.full(2, centre), "square")).x, centre, 1e-7)
        counts.append(traced.calls)
    assert counts[0] == counts[1]
    reference = weakref.ref(loss)
    del loss
    gc.collect()
    assert reference() is None


def test_a_plain_jax_loss_is_never_stale(jax):
    centre = [0.0]

    def loss(x):
        return jax.numpy.sum((x - centre[0]) ** 2)

    for centre[0] in (1.0, 2.0):
        assert_close(lbfgs(loss, [0, 0]).x, centre[0], 1e-7)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("held", ["number", "array", "within jit"])
def test_a_large_batch_is_compiled_and_never_stale(jax, place, held):
    x0, calls = load("jax", place).put(np.zeros((1000, 2))), []
    for centre in (1.0, 1 + 1e-9):
        data = centre if held == "number" else np.full((1000, 2), centre)
        shift = partial(lambda data, x: x - data, data)
        shift = jax.jit(shift) if held == "within jit" else shift
        loss = Counted(partial(lambda shift, x: jax.numpy.cosh(shift(x)).sum(1), shift))
        assert_close(host(modified_newton(loss, x0, tol=1e-13).x), centre, 1e-12)
        calls.append(loss.calls)
    assert calls == [3, 3]  # to find the library, and to trace the gradient and the Hessian


def test_a_large_batch_may_still_branch(jax):
    def loss(x):
        return ((x - 1) ** 2).sum(1) if x[0, 0] > -5 else x.sum(1)

    assert_close(lbfgs(loss, np.zeros((1000, 2)), backend="jax").x, 1, 1e-7)


def test_pytorchs_settings_are_left_alone_and_do_no_harm(torch):
    centre, x0 = torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(host(modified_newton(lambda x: ((x - centre) ** 2).sum(), x0).x), 1, 1e-6)
            assert not torch.is_grad_enabled()
    assert centre.grad is x0.grad is None
    assert torch.get_default_dtype() == torch.float32


def test_a_loss_that_pytorch_cannot_differentiate_is_refused(torch):
    with pytest.raises(ValueError, match="cannot differentiate"):
        lbfgs(lambda x: (x.detach() ** 2).sum(), torch.ones(2))


def test_neither_library_is_needed_or_imported():
    program = """
import sys
from gpuaurora.optimization import optimize
assert abs(optimize(lambda x: ((x - 0.1) ** 2).sum(), [0], tol=1e-12).x[0] - 0.1) < 1e-12
assert not {"jax", "torch", "cupy"} & set(sys.modules)
sys.modules["jax"] = None
assert optimize(lambda x: x @ x, [1]).success
optimize(lambda x: x @ x, [1], backend="jax")
"""
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False).stderr
    assert errors.splitlines()[-1].startswith('ImportError: backend "jax" needs the package jax')
