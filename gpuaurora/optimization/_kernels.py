"""Launches the minimisers' kernels, and prints the decisions that they share with NumPy."""

from collections.abc import Callable
from functools import cache
from typing import Any

from gpuaurora._device.backend import primitive
from gpuaurora._device.kernel import Kernel, KernelBackend, KernelSpec
from gpuaurora._device.structs import by_value, integers
from gpuaurora._trace.tracer import constants, device_function
from gpuaurora._types import Array
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization import _twins as twins
from gpuaurora.optimization._rules import Problems, SearchOptions, TrialRule

_STOPPING_RULES = (rules.is_far, rules.has_small_gradient, rules.is_stationary)
_NEWTON_RULES = (rules.margin, rules.least_shift, rules.first_shift, rules.next_shift, rules.safe_shift)


def _header(*functions: Callable[..., Any], **renamed: Callable[..., Any]) -> str:
    named = {function.__name__: function for function in functions} | renamed
    shared = constants(NEEDS_DIRECTION=rules.NEEDS_DIRECTION, MOST_SHIFTS=rules.MOST_SHIFTS)
    return shared + "".join(device_function(rule, name) for name, rule in named.items())


def _vector_kernel(backend: KernelBackend, name: str, p: int, m: int, header: str) -> Kernel:
    """A kernel with one team for each problem: about three entries a lane, up to a warp; a block for long vectors."""
    lanes = min(1 << ((p - 1) // 3).bit_length(), 32) if p <= 256 else 256 if p <= 2**14 else 512
    lanes = backend.teams.lanes(lanes)
    config = {"WIDTH": p, "MEMORY": m, "VectorTeam": f"Team<1, {lanes}>"}
    return backend.compile(
        KernelSpec(f"optimization/{name}", config, lanes, max(lanes, 128), headers={"traced.h": header})
    )


@cache
def _line_search_kernel(backend: KernelBackend, p: int, m: int, rule: TrialRule) -> Kernel:
    return _vector_kernel(backend, "line_search", p, m, _header(trial_rule=rule))


@cache
def _two_loop_kernel(backend: KernelBackend, p: int, m: int) -> Kernel:
    return _vector_kernel(
        backend, "two_loop", p, m, _header(*_STOPPING_RULES, rules.first_scale, rules.lbfgs_next_search)
    )


@cache
def _newton_kernel(backend: KernelBackend, p: int) -> Kernel:
    lanes, threads = (1, 32) if p <= 12 else (32, 64) if p <= 48 else (256, 256)
    lanes, doubles = backend.teams.lanes(lanes), p * (p + 2)
    fits = threads // lanes * (doubles | 1) <= backend.shared_doubles
    config = {"WIDTH": p, "MEMORY": 0, "VectorTeam": f"Team<1, {lanes}>"}
    header = _header(*_STOPPING_RULES, *_NEWTON_RULES, rules.negative_curvature_share, rules.newton_next_search)
    return backend.compile(
        KernelSpec("optimization/newton_step", config, lanes, threads, doubles, {"traced.h": header}, fits)
    )


def _describe(
    backend: KernelBackend, problems: Problems, options: SearchOptions
) -> tuple[int, int, int, tuple[Array, Array]]:
    """The numbers of problems, parameters and pairs, and the arguments that every kernel begins with."""
    p, history = problems.x.shape[-1], problems.history
    count = problems.x.size // p
    vectors = problems.x, problems.gradient, problems.direction, problems.extent, problems.metric
    arrays = problems.table, *vectors, history
    arguments = integers(*map(backend.address, arrays), count), by_value(f"{len(options)}d", *options)
    return count, p, history.shape[-3], arguments


@primitive(twins.line_search)
def line_search(
    backend: KernelBackend, problems: Problems, rule: TrialRule, options: SearchOptions, value: Array, gradient: Array
) -> None:
    """Test the trial points by their loss and gradient. A problem that accepts its point moves, and stores (s, y)."""
    count, p, m, arguments = _describe(backend, problems, options)
    _line_search_kernel(backend, p, m, rule)(count, *arguments, value, gradient, size=4)


@primitive(twins.two_loop)
def two_loop(backend: KernelBackend, problems: Problems, options: SearchOptions) -> Array:
    """Stop each problem that needs a direction, or give it L-BFGS's. Returns all the next trial points."""
    count, p, m, arguments = _describe(backend, problems, options)
    trials = backend.xp.empty(problems.x.shape)
    _two_loop_kernel(backend, p, m)(count, *arguments, trials, size=4 + 4 * m)
    return trials


@primitive(twins.newton_step)
def newton_step(backend: KernelBackend, problems: Problems, options: SearchOptions, hessian: Array) -> Array:
    """As `two_loop`, with Newton's direction, shifted until its matrix is positive definite."""
    count, p, _, arguments = _describe(backend, problems, options)
    kernel, trials = _newton_kernel(backend, p), backend.xp.empty(problems.x.shape)
    kernel(count, *arguments, hessian, trials, kernel.overflow(count), size=10 + p * p / 4)
    return trials
