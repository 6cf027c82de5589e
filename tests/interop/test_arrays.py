"""What is shared and what is copied, odd tensors and arrays, and libraries that meet in one call."""

import os
import pickle
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from gpuaurora._interop.boundary import any_library
from tests.checks import assert_close, assert_equal
from tests.dask.helpers import assert_lazy, cut
from tests.fitting import problem
from tests.interop.libraries import Jax, Torch, address

X, Y, W = problem()


def run(program, **environment):
    command = [sys.executable, "-W", "error", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def rows_seen(monkeypatch):
    """The arrays that `lstsq` hands on to be fitted."""
    seen, as_rows = [], ga._api.lstsq.as_rows
    monkeypatch.setattr(ga._api.lstsq, "as_rows", lambda *args: seen.append(rows := as_rows(*args)) or rows)
    return seen


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8, np.uint16, np.int64, bool])
def test_inputs_are_read_where_they_are(library, rows_seen, dtype):
    given = [library.put(values.astype(dtype)) for values in (abs(X) * 3, abs(Y), W)]
    ga.lstsq(*given[:2], weights=given[2], on_status="ignore")
    (rows,) = rows_seen
    assert [address(array) for array in (rows.X, rows.y, rows.weights)] == list(map(library.address, given))
    assert rows.X.dtype == dtype


def test_strided_tensors_are_read_where_they_are(tensors, rows_seen):
    design = tensors.put(np.stack([X[0].T] * 2, axis=-1))[..., 1].T.expand(5, 40, 3)
    fit = ga.lstsq(design, tensors.put(Y))
    assert address(rows_seen[0].X) == design.data_ptr()
    assert rows_seen[0].X.strides == tuple(8 * step for step in design.stride())
    tensors.check_fit(fit, ga.lstsq(tensors.own(X[0]), tensors.own(Y)))


def test_a_layout_reads_its_columns_where_they_are(library):
    columns = library.put(np.ones((4, 40), np.int8))
    assert address(ga.Scan(columns).arrays()[0]) == library.address(columns)


def test_a_tensor_that_is_changed_in_place_changes_nothing_else(tensors):
    fit, want = ga.lstsq(tensors.put(X), tensors.put(Y)), ga.lstsq(tensors.own(X), tensors.own(Y))
    fit.coef.mul_(100)
    fit.stderr.zero_()
    tensors.check(fit.coef, 100 * want.coef)
    tensors.check(fit.pvalue, want.pvalue)
    tensors.check(fit[1].coef, want[1].coef)
    tensors.check(fit.predict(tensors.put(X)), want.predict(tensors.own(X)))


def test_a_frame_beside_another_librarys_arrays_keeps_its_labels(library):
    frame = pd.DataFrame(X[0], columns=list("abc"))
    fit = ga.lstsq(frame, library.put(Y))
    assert fit.names == pickle.loads(pickle.dumps(fit[0])).names == list(fit[0].to_frame().term) == list("abc")
    assert_equal(library.get(fit.predict(frame[list("cab")])), library.get(fit.predict(X[0])))


def test_an_aligned_result_is_not_copied(library):
    room = library.own(np.arange(40.0))
    result = room[-address(room) % 64 // 8 :][:16] if library.place == "cpu" else room
    assert library.address(any_library(lambda _: result)(library.put(0))) == address(result)


def test_a_matrix_that_all_models_share_stays_one_tensor(tensors):
    shared = ga.lstsq(tensors.put(X[0]), tensors.put(Y)).cov_unscaled
    assert (shared.shape, shared.stride(0)) == ((5, 3, 3), 0)


def test_a_read_only_result_is_copied_for_pytorch():
    tensors, result = Torch("cpu"), np.arange(3.0)
    result.flags.writeable = False
    any_library(lambda _: result)(tensors.put(0)).zero_()
    assert_equal(result, [0, 1, 2])


def test_a_field_holds_none_of_the_fits_other_memory(tensors):
    for fit in ga.lstsq(tensors.put(X), tensors.put(Y)), ga.smooth(np.arange(40), tensors.put(Y)):
        for name in fit.field_names():
            tensor = getattr(fit[::2], name)
            assert tensor.untyped_storage().nbytes() <= tensor.nbytes, name


def test_a_fit_frees_the_inputs_and_its_fields_outlive_it(library):
    design = library.put(X)
    reference, fit = weakref.ref(design), ga.lstsq(design, Y)
    del design
    assert reference() is None
    coef = fit.coef
    del fit
    ga.lstsq(library.put(X), -Y)
    library.check(coef, ga.lstsq(library.own(X), Y).coef)


def test_gradients_do_not_flow_and_the_graph_is_unharmed(tensors):
    design = tensors.put(X).requires_grad_()
    loss = (design**2).sum()
    tensors.check_fit(ga.lstsq(design, tensors.module.nn.Parameter(tensors.put(Y))), ga.lstsq(tensors.own(X), Y))
    loss.backward()
    assert_equal(tensors.get(design.grad), 2 * X)


def test_a_field_first_read_in_inference_mode_can_join_a_graph_later(tensors):
    with tensors.module.inference_mode():
        coef = ga.lstsq(tensors.put(X), tensors.put(Y)).coef
    scale = tensors.put(1.0).requires_grad_()
    (scale * coef).sum().backward()
    assert_close(scale.grad.item(), coef.sum().item())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_are_read_exactly(library, dtype):
    values = np.random.default_rng(0).integers(-8, 8, (40, 3)).astype(np.float32) / 4
    given = library.put(values)
    narrow = given.to(getattr(library.module, dtype)) if library.name == "torch" else given.astype(dtype)
    library.check_fit(ga.lstsq(narrow, Y[0]), ga.lstsq(library.own(values), Y[0]))


def test_tensors_whose_memory_does_not_hold_their_values(tensors):
    negated = tensors.put(1j * Y).conj().imag
    assert negated.is_neg()
    tensors.check_fit(ga.lstsq(X, negated), ga.lstsq(X, tensors.own(-Y)))
    zeros = tensors.module._efficientzerotensor(5, 40, device=tensors.place)
    assert_equal(tensors.get(ga.lstsq(X, zeros).coef), 0)


def test_complex_numbers_are_refused_by_name(library):
    with pytest.raises(TypeError, match="y must hold real numbers, but is complex"):
        ga.lstsq(X, library.put(Y.astype(np.complex64)).conj())


@pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC) tensor support is in beta")
def test_a_sparse_design_is_refused_with_its_mend(library):
    with pytest.raises(TypeError, match=r"X must be dense, .*: pass X.to_?dense\(\)"):
        ga.lstsq(library.sparse_forms(X[0])[0], Y)


def test_tensors_without_values_are_refused():
    torch = Torch("cpu").module
    with pytest.raises(TypeError, match="weights is a meta tensor"):
        ga.lstsq(X, Y, weights=torch.ones(40, device="meta"))
    with pytest.raises(TypeError, match="columns is a nested tensor"):
        ga.Scan(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged))
    with warnings.catch_warnings(action="ignore"):  # of a prototype
        masked = torch.masked.masked_tensor(torch.ones(40), torch.arange(40) > 0)
    with pytest.raises(TypeError, match="y is a MaskedTensor"):
        ga.lstsq(X, masked)
    for transform in (torch.vmap, torch.func.grad, torch.func.functionalize):
        with pytest.raises(TypeError, match=r"y has no memory .* torch.vmap"):
            transform(lambda y: ga.lstsq(X, y).rss.sum())(torch.tensor(Y))


def test_labels_that_are_separate_tensors_are_refused(library):
    labels = library.put([0, 0, 1])
    for separate in (list(labels), list(zip("aab", labels, strict=True))):
        with pytest.raises(TypeError, match="labels is a list of separate arrays"):
            ga.Groups(separate)


def test_torch_compile_steps_around_a_call(tensors):
    def tests_of(design, y):
        fit = ga.lstsq(2 * design[0], y[0], over=ga.Groups(y[1] > 1))
        return fit.pvalue + fit[0].conf_int()[:, 0]

    given = tensors.put(X), tensors.put(Y)
    compiled = tensors.module.compile(tests_of, backend="eager")
    assert_equal(tensors.get(compiled(*given)), tensors.get(tests_of(*given)))


def test_tracers_and_keys_are_refused(jax_arrays):
    jax, y = jax_arrays.module, jax_arrays.put(Y.astype(np.float32))
    for transform in (jax.jit, jax.vmap, jax.grad):
        with pytest.raises(TypeError, match=r"y is a JAX tracer.*jax.pure_callback"):
            transform(lambda y: ga.lstsq(X, y).rss.sum())(y)
    with pytest.raises(TypeError, match="x must hold real numbers, but is of another kind"):
        ga.linalg.fsum(jax.random.key(0))


def test_a_field_first_read_under_jit_is_no_tracer(jax_arrays):
    fit = ga.lstsq(jax_arrays.put(X), Y)
    assert jax_arrays.module.jit(lambda: fit.pvalue.ndim)() == 2
    jax_arrays.check(fit.pvalue, ga.lstsq(jax_arrays.own(X), Y).pvalue)
    assert not jax_arrays.module.config.jax_enable_x64


def test_results_return_to_a_jax_device_and_sharded_arrays_are_refused():
    pytest.importorskip("jax")
    program = """
import pickle, sys, jax, numpy as np, pytest, gpuaurora as ga
devices = jax.devices("cpu")
fit = ga.lstsq(jax.device_put(np.eye(2), devices[1]), [1, 2])
assert fit.coef.device == pickle.loads(pickle.dumps(fit)).rss.device == devices[1]
sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "rows"), jax.sharding.PartitionSpec("rows"))
with pytest.raises(ValueError, match="X is spread over 2 devices"):
    ga.lstsq(jax.device_put(np.eye(2), sharding), [1, 2])
assert "torch" not in sys.modules
"""
    run(program, XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")


def test_neither_library_is_imported_for_other_arrays():
    program = """
import pickle, sys, gpuaurora as ga
fit = ga.lstsq([[1], [1]], [1, 2], over=ga.Groups([0, 0]))
assert pickle.loads(pickle.dumps(fit))[0].predict([[2]]) == 3
assert not {"jax", "torch", "cupy"} & set(sys.modules)
"""
    run(program)


def test_on_one_device_pytorch_comes_before_jax_in_any_order(tensors):
    arrays, want = Jax(tensors.place), ga.lstsq(tensors.own(X), Y)
    tensors.check_fit(ga.lstsq(tensors.put(X), arrays.put(Y)), want)
    tensors.check_fit(ga.lstsq(arrays.put(X), tensors.put(Y)), want)


@pytest.mark.parametrize("kind", [Torch, Jax])
def test_a_gpu_array_comes_before_any_on_the_host(gpu, kind):
    host, want = kind("cpu"), ga.lstsq(gpu.put(X), Y)
    assert_equal(gpu.get(ga.lstsq(gpu.put(X), host.put(Y)).coef), gpu.get(want.coef))
    assert_equal(gpu.get(want.predict(host.put(X))), gpu.get(want.predict(X)))
    assert_close(gpu.get(ga.lstsq(host.put(X), Y).predict(gpu.put(X))), gpu.get(want.predict(X)))


def test_a_fit_on_the_host_answers_cupy_arrays_in_kind(gpu):
    fit = ga.lstsq(X, Y)
    assert_equal(gpu.get(fit.residuals(X, y=gpu.put(Y))), fit.residuals(X, Y))
    assert_equal(gpu.get(fit.wald_test(gpu.put(np.eye(3))).pvalue), fit.wald_test(np.eye(3)).pvalue)


@pytest.mark.parametrize("kind", [Torch, Jax])
def test_host_arrays_that_a_gpu_fits_come_back_to_the_host(gpu, kind):
    host = kind("cpu")
    fit = ga.lstsq(host.put(X), host.put(Y), device="cuda")
    assert fit.device == "cuda:0"
    host.check_fit(fit, ga.lstsq(X, Y, device="cuda"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("index", [[3, 0], [True, False, True, False, False]], ids=["numbers", "mask"])
def test_a_lazy_fit_takes_any_library_as_its_index(library, index):
    lazy = ga.lstsq(cut(X, 2), Y, device="cpu")
    assert_lazy(lazy[library.put(np.array(index))].coef, ga.lstsq(X, Y, device="cpu").coef[index])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int4"])
def test_the_narrow_dtypes_that_jax_leaves_in_numpy(dtype):
    y = Y.astype(getattr(pytest.importorskip("jax.numpy"), dtype))
    assert_equal(ga.lstsq(X, y, device="cpu").coef, ga.lstsq(X, y.astype(np.float32), device="cpu").coef)
