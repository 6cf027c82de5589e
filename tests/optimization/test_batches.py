"""Many problems at once: independence, cost and memory."""

import functools
import tracemalloc

import numpy as np
import pytest

from gpuaurora.optimization import lbfgs, modified_newton
from tests import emulator
from tests.checks import assert_close, assert_equal
from tests.optimization.problems import Counted, valley, valley_gradient


def starts(count, p):
    return np.random.default_rng(p).uniform(-1, 1, (count, p))


def test_each_answer_is_the_same_alone(backend, minimise, given):
    """The scales send the problems different ways: to tol, to rounding, and through recalibration."""
    x0, scale = starts(5, 3), np.array([1, 1e14, 1e-3, 1e7, 1])

    def solve(x0, scale):
        gradient = given(lambda x, scale: scale[..., None] * valley_gradient(x - 0.1))
        extra = (backend.put(scale),)
        return minimise(lambda x, scale: scale * (valley(x - 0.1) + 1), backend.put(x0), args=extra, grad_fn=gradient)

    batch = solve(x0, scale)
    assert backend.get(batch.success).all()
    assert len(set(backend.get(batch.nit))) > 1
    for i in range(len(x0)):
        alone = solve(x0[i], scale[i])
        for field in ("x", "grad"):
            assert_equal(backend.get(getattr(batch, field))[i], backend.get(getattr(alone, field)))
        assert (batch.fun[i], batch.nit[i], batch.message[i]) == (alone.fun, alone.nit, alone.message)


def test_bad_problems_harm_no_other(backend, minimise, given):
    x0, scale = starts(37, 3), np.ones(37)
    x0[3, 1], scale[[10, 20, 30]] = np.nan, (np.nan, np.inf, -1)
    good = np.setdiff1d(np.arange(37), [3, 10, 20, 30])

    def solve(x0, scale):
        gradient = given(lambda x: scale[:, None] * valley_gradient(x))
        return minimise(lambda x: scale * valley(x), x0, grad_fn=gradient, max_iter=60)

    mixed, clean = solve(backend.put(x0), backend.put(scale)), solve(backend.put(x0[good]), backend.put(scale[good]))
    assert_equal(np.flatnonzero(backend.get(mixed.success)), good)
    assert_equal(backend.get(mixed.x)[good], backend.get(clean.x))
    assert all("not finite" in message for message in mixed.message[[3, 10, 20]])


@pytest.mark.parametrize("lanes", emulator.LANE_ORDERS)
@pytest.mark.parametrize(
    ("method", "p", "options"),
    [
        (lbfgs, 10, {}),
        (lbfgs, 70, {"m": 3, "line_search": "backtracking"}),
        (lbfgs, 2100, {"m": 2}),
        (modified_newton, 13, {}),
        (modified_newton, 100, {}),
    ],
)
def test_the_kernels_take_the_steps_of_their_twins(gpu, method, p, options, lanes):
    x0 = starts(9 if p < 100 else 2, p)
    options = {"grad_fn": valley_gradient, "max_iter": 12 if p < 100 else 4, **options}
    if method is modified_newton:
        hessians = np.random.default_rng(0).standard_normal((len(x0), p, p))  # indefinite, so that shifts are needed
        options |= {"hess_fn": lambda x: 100 * (hessians + hessians.mT), "max_iter": 2, "lambda_init": 100}
    want = method(valley, x0, **options)
    with emulator.configured(lane_order=lanes):
        got = method(valley, gpu.put(x0), **options)
    assert_close(gpu.get(got.x), want.x, rtol=1e-8, atol=1e-9)
    assert got.backtrack_iterations == want.backtrack_iterations
    assert (want.fun < valley(x0)).all()


@pytest.mark.parametrize("seed", range(4))
def test_random_quadratics_are_solved(backend, minimise, seed):
    rng = np.random.default_rng(seed)
    roots, b = rng.standard_normal((20, 5, 3)) * 10.0 ** rng.uniform(-1, 2, (20, 1, 3)), rng.standard_normal((20, 3))
    H, g = backend.put(roots.mT @ roots), backend.put(b)

    def product(x):
        return (H * x[:, None]).sum(-1)

    x0 = backend.put(rng.standard_normal((20, 3)))
    result = minimise(lambda x: (x * (product(x) / 2 - g)).sum(-1), x0, grad_fn=lambda x: product(x) - g, tol=1e-9)
    assert backend.get(result.success).all()
    assert_close(backend.get(result.x), np.linalg.solve(roots.mT @ roots, b[..., None])[..., 0], atol=1e-6)


@pytest.mark.parametrize("count", [0, 1])
def test_the_smallest_batches_keep_their_axis(backend, minimise, count):
    result = minimise(valley, backend.put(starts(count, 2)))
    assert result.x.shape == result.grad.shape == (count, 2)
    assert result.fun.shape == result.success.shape == result.nit.shape == result.message.shape == (count,)
    assert backend.get(result.success).sum() == count


def test_a_batch_with_a_scalar_loss_is_refused(backend, minimise):
    with pytest.raises(ValueError, match=r"must return shape \(4,\).*2-D start is a batch"):
        minimise(lambda x: (x * x).sum(), backend.put(np.ones((4, 2))))


def test_ten_times_the_problems_take_at_most_twice_the_calls(minimise):
    def loss(x):
        assert x.shape == (count, 4)
        return valley(x)

    calls = []
    for count in (50, 500):
        counted = Counted(loss)
        assert minimise(counted, starts(count, 4), grad_fn=valley_gradient, max_iter=300).success.all()
        calls.append(counted.calls)
    assert calls[1] <= 2 * calls[0]


def test_lbfgs_holds_its_history_and_a_few_vectors():
    count, p, m = 2000, 100, 10
    x0, curvature = starts(count, p), np.linspace(1, 100, p)
    tracemalloc.start()
    lbfgs(lambda x: np.vecdot(x * curvature, x) / 2, x0, grad_fn=lambda x: x * curvature, m=m, max_iter=15)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2 * m < peak / x0.nbytes < 2 * m + 22


def test_a_round_is_two_launches_and_the_host_seldom_waits(gpu, monkeypatch):
    if gpu.name != "emulated":
        pytest.skip("only the emulator counts launches")
    waits = Counted(gpu.xp.ndarray.__bool__)
    monkeypatch.setattr(gpu.xp.ndarray, "__bool__", functools.partialmethod(waits))
    x0 = gpu.put(starts(50, 10))
    with emulator.metered() as meter:
        result = lbfgs(valley, x0, grad_fn=valley_gradient, max_iter=30)
    assert meter.launches == ["line_search", "two_loop"] * result.nfev
    assert waits.calls <= result.njev / 4 + 5
    assert meter.peak_bytes < (2 * 10 + 20) * x0.nbytes


def test_the_look_for_a_saddle_holds_only_a_few_vectors():
    x0, curvature = starts(2000, 100), np.linspace(1, 2, 100)
    tracemalloc.start()
    result = lbfgs(lambda x: np.vecdot(x * curvature, x) / 2, x0, grad_fn=lambda x: x * curvature, m=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.success.all()
    assert peak / x0.nbytes < 2 * 10 + 22
