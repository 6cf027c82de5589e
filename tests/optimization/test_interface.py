"""Names, defaults, callbacks, counts and errors."""

import importlib
import inspect
import pickle

import numpy as np
import pytest
import scipy.optimize

from gpuaurora import optimization
from gpuaurora.optimization import OptimizationResult, Optimizer, irls, lbfgs, modified_newton, newton_raphson, optimize
from tests.checks import assert_close, assert_equal
from tests.optimization.problems import Counted, valley, valley_gradient

START = np.array([-1.2, 1])


def test_the_defaults_are_those_of_aurora():
    shared = {"backend": None, "args": (), "kwargs": None, "max_iter": 100, "tol": 1e-6, "callback": None}
    newton = {**shared, "grad_fn": None, "hess_fn": None}
    wanted = {
        newton_raphson: newton,
        modified_newton: newton | {"lambda_init": 1e-3, "lambda_factor": 10, "lambda_max": 1e8},
        lbfgs: shared | {"m": 10, "line_search": "strong-wolfe", "grad_fn": None},
        irls: shared | dict.fromkeys(["design_matrix", "response", "link", "variance_fn", "offset"]),
    }
    for function, defaults in wanted.items():
        assert function.__kwdefaults__ == defaults
        assert list(inspect.signature(function).parameters)[:2] == ["loss_fn", "init_params"]
    message = "Optimization terminated successfully"
    assert OptimizationResult(1, 2) == OptimizationResult(1, 2, None, None, True, message, 0, 0, 0, 0, 0, None)


@pytest.mark.parametrize(
    ("module", "name"),
    [("newton", "newton_raphson"), ("lbfgs", "lbfgs"), ("irls", "irls"), ("result", "OptimizationResult")],
)
def test_the_modules_can_be_imported(module, name):
    assert getattr(importlib.import_module(f"gpuaurora.optimization.{module}"), name) is getattr(optimization, name)


def test_auroras_examples():
    assert_close(modified_newton(lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, [-1.0, 1.0]).x, 1, 1e-5)
    assert_close(lbfgs(lambda x: ((x - 3) ** 2).sum(), np.zeros(5)).x, np.full(5, 3), 1e-7)


@pytest.mark.parametrize(
    ("names", "kind", "function"),
    [
        (["newton", "Newton_Raphson"], optimization.Newton, newton_raphson),
        (["modified_newton", "Levenberg-Marquardt"], optimization.ModifiedNewton, modified_newton),
        (["LBFGS", "l_bfgs"], optimization.LBFGS, lbfgs),
    ],
)
def test_methods_by_name_and_as_objects(names, kind, function):
    want = function(valley, START, max_iter=5).x
    for name in names:
        assert_equal(optimize(valley, START, name, max_iter=5).x, want)
    assert isinstance(kind(), Optimizer)
    assert_equal(kind().minimize(valley, START, max_iter=5).x, want)


def test_an_objects_options_give_way_to_those_of_the_call():
    short, long = (lbfgs(valley, START, m=m).nfev for m in (1, 5))
    assert short != long
    assert optimization.LBFGS(m=1).minimize(valley, START).nfev == short
    assert optimization.LBFGS(m=1).minimize(valley, START, m=5).nfev == long
    for make in (Optimizer, lambda: optimization.LBFGS(memory=1), lambda: optimization.LBFGS(tol=1)):
        with pytest.raises(TypeError, match=r"abstract|memory|to minimize"):
            make()


def test_the_fields_of_a_single_result(backend, minimise):
    result = pickle.loads(pickle.dumps(minimise(valley, backend.put(START), grad_fn=valley_gradient)))
    kinds = [type(getattr(result, name)) for name in ("fun", "success", "message", "nit", "backtrack_iterations")]
    assert kinds == [float, bool, str, int, int]
    x = backend.get(result.x)
    assert_close(backend.get(result.grad), valley_gradient(x), atol=1e-12)
    if minimise is lbfgs:
        assert result.hess is result.condition_number is None
    else:
        assert_close(backend.get(result.hess), scipy.optimize.rosen_hess(x), 1e-8)
        assert result.condition_number >= 0.999 * np.linalg.cond(scipy.optimize.rosen_hess(x))


def test_the_callback_follows_each_update(backend, minimise):
    seen = []
    result = minimise(valley, backend.put(START), grad_fn=valley_gradient, callback=lambda *found: seen.append(found))
    iterations, points, losses = zip(*seen, strict=True)
    assert iterations == tuple(range(result.nit))
    assert_close(losses, [valley(backend.get(x)) for x in points])
    assert (np.diff([valley(START), *losses]) < 0).all()
    assert_equal(backend.get(points[-1]), backend.get(result.x))


def test_the_callback_of_a_batch_sees_every_row(backend):
    seen, x0 = [], backend.put(np.array([START, -START]))
    result = lbfgs(valley, x0, grad_fn=valley_gradient, callback=lambda *found: seen.append(found))
    assert [iteration for iteration, _, _ in seen] == list(range(len(seen)))
    assert_equal(backend.get(seen[-1][1]), backend.get(result.x))
    assert_equal(backend.get(seen[-1][2]), backend.get(result.fun))


def test_counts_are_of_real_calls(backend, minimise, given):
    loss, gradient = Counted(valley), Counted(valley_gradient)
    result = minimise(loss, backend.put(START), grad_fn=given(gradient))
    assert result.nfev == loss.calls
    assert result.njev == gradient.calls or not given(gradient)


def test_hessians_and_halvings_are_counted(newton):
    loss, hessian = Counted(valley), Counted(scipy.optimize.rosen_hess)
    result = newton(loss, START, grad_fn=valley_gradient, hess_fn=hessian)
    assert result.nhev == hessian.calls == result.nit + 1
    assert result.backtrack_iterations == loss.calls - result.nit - 4 > 0  # less the start and the last probes


def test_newtons_steps_are_the_textbook_ones(backend):
    H, x0 = np.array([[4.0, 1], [1, 3]]), np.array([1.0, -2])
    A = backend.put(H)
    problem = {"loss_fn": lambda x: x @ A @ x / 2, "grad_fn": lambda x: A @ x, "hess_fn": lambda x: A}
    plain = newton_raphson(init_params=backend.put(x0), **problem)
    assert (plain.nit, plain.success) == (1, True)
    assert_close(plain.condition_number, np.linalg.cond(H))
    damped = modified_newton(init_params=backend.put(x0), lambda_init=8, lambda_factor=4, max_iter=2, **problem)
    for damping in (8, 2):
        x0 = x0 - np.linalg.solve(H + damping * np.eye(2), H @ x0)
    assert_close(backend.get(damped.x), x0)


def test_the_steps_of_lbfgs_meet_the_strong_wolfe_conditions(backend):
    path = [np.array([-1.2, 1, 0.3])]
    lbfgs(valley, backend.put(path[0]), grad_fn=valley_gradient, callback=lambda _, x, __: path.append(backend.get(x)))
    before, after = np.array(path[:-1]), np.array(path[1:])
    slopes = [np.vecdot(valley_gradient(x), after - before) for x in (before, after)]
    assert len(path) > 20
    assert (valley(after) <= valley(before) + 1e-4 * slopes[0]).all()
    assert (abs(slopes[1]) <= -0.9 * slopes[0]).all()


def test_the_two_loop_recursion_is_bfgs_on_the_last_pairs(backend):
    m, trials, path = 2, [], [np.array([-1.2, 1, 0.3])]

    def loss(x):
        trials.append((len(path), backend.get(x)))
        return valley(x)

    options = {"m": m, "max_iter": 8, "callback": lambda _, x, __: path.append(backend.get(x))}
    lbfgs(loss, backend.put(path[0]), grad_fn=valley_gradient, **options)
    moves, changes = np.diff(path, axis=0), np.diff(valley_gradient(np.array(path)), axis=0)
    for k in range(1, 8):
        inverse = np.eye(3) * (moves[k - 1] @ changes[k - 1]) / (changes[k - 1] @ changes[k - 1])
        for s, y in zip(moves[max(k - m, 0) : k], changes[max(k - m, 0) : k], strict=True):
            projection = np.eye(3) - np.outer(s, y) / (s @ y)
            inverse = projection @ inverse @ projection.T + np.outer(s, s) / (s @ y)
        first_trial = next(x for updates, x in trials if updates == k + 1)
        assert_close(first_trial, path[k] - inverse @ valley_gradient(path[k]), rtol=1e-9)


@pytest.mark.parametrize("kind", [KeyError, ZeroDivisionError, np.linalg.LinAlgError, StopIteration])
@pytest.mark.parametrize("culprit", ["loss_fn", "grad_fn", "callback"])
def test_the_callers_exception_arrives_unchanged(minimise, culprit, kind):
    error, functions = kind("mine"), {"loss_fn": valley, "grad_fn": valley_gradient, "callback": lambda *_: None}

    @Counted
    def failing(*args):
        if failing.calls == 4:
            raise error
        return functions[culprit](*args)

    with pytest.raises(kind) as caught:
        minimise(init_params=START, **functions | {culprit: failing})
    assert caught.value is error


def test_functions_may_overwrite_their_argument_and_reuse_their_result(backend, minimise, given):
    x0 = backend.put(np.array([START, -START]))
    values, gradients = backend.put(np.zeros(2)), backend.put(np.zeros((2, 2)))

    def careless(function, out):
        def wrapped(x):
            out[...] = function(x)
            x[...] = np.nan
            return out

        return wrapped

    got = minimise(careless(valley, values), x0, grad_fn=given(careless(valley_gradient, gradients)))
    assert_equal(backend.get(got.x), backend.get(minimise(valley, x0, grad_fn=given(valley_gradient)).x))
    assert_equal(backend.get(x0), [START, -START])


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"method": "bfgs"}, ValueError, "method must be one of"),
        ({"backend": "tensorflow"}, ValueError, "backend must be"),
        ({"line_search": "exact"}, ValueError, "line_search must be one of"),
        ({"m": 0}, ValueError, "m must be a whole number"),
        ({"m": 5000, "max_iter": 5000}, ValueError, "m must be at most"),
        ({"max_iter": -1}, ValueError, "max_iter must be"),
        ({"tol": np.nan}, ValueError, "tol must be"),
        ({"method": "modified-newton", "lambda_factor": 1}, ValueError, "lambda_factor must be"),
        ({"method": "newton", "init_params": np.zeros(3000)}, ValueError, "at most 2048 parameters"),
        ({"method": "newton", "hess_fn": valley_gradient}, ValueError, r"hess_fn must return shape \(2, 2\)"),
        ({"init_params": []}, ValueError, "init_params must have shape"),
        ({"init_params": np.zeros((2, 2, 2))}, ValueError, "init_params must have shape"),
        ({"init_params": [1j, 0]}, TypeError, "init_params must hold real numbers"),
        ({"loss_fn": None}, TypeError, "loss_fn must be a function"),
        ({"loss_fn": lambda x: None}, TypeError, "loss_fn returned None"),
        ({"loss_fn": lambda x: x}, ValueError, r"loss_fn must return shape \(\)"),
        ({"loss_fn": lambda x: 1j * x.sum()}, TypeError, "loss_fn must hold real numbers"),
        ({"grad_fn": valley}, ValueError, r"grad_fn must return shape \(2,\)"),
        ({"args": np.ones(2)}, TypeError, "args must be a tuple"),
    ],
)
def test_bad_arguments_are_named(change, kind, message):
    with pytest.raises(kind, match=message):
        optimize(**{"loss_fn": valley, "init_params": START} | change)


def test_a_float32_loss_is_no_success_away_from_the_minimum(minimise):
    result = minimise(lambda x: np.float32(1000 + ((x - 3) ** 2).sum()), [2.5, 2.5])
    assert not result.success or abs(result.x - 3).max() < 1e-3


def test_a_loss_that_also_returns_its_gradient_is_told_of_grad_fn(minimise):
    with pytest.raises(TypeError, match="not a tuple: pass a gradient as grad_fn"):
        minimise(lambda x: (x @ x, 2 * x), START)
