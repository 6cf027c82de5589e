"""Launches the minimisers' kernels, and prints the decisions that they share with NumPy."""

from collections.abc import Callable
from functools import cache
from typing import Any

from gpuaurora.optimization import _rules as rules
from gpuaurora._device.structs import by_value
from gpuaurora._device.structs import integers
from gpuaurora._device.kernel import Device
from gpuaurora._device.kernel import Kernel
from gpuaurora._device.kernel import Recipe
from gpuaurora.optimization._rules import Limits
from gpuaurora.optimization._rules import Problems
from gpuaurora.optimization._rules import TrialRule
from gpuaurora._trace.tracer import device_function
from gpuaurora._types import Array

__all__ = ["line_search", "newton_step", "two_loop"]

_STOPPING_RULES = (rules.is_far, rules.is_level, rules.is_stationary)
_NEWTON_RULES = (rules.margin, rules.least_shift, rules.first_shift, rules.next_shift, rules.safe_shift)


def _header(*functions: Callable[..., Any], **renamed: Callable[..., Any]) -> str:
    named = {function.__name__: function for function in functions} | renamed
    constants = f"constexpr double TURNING = {rules.TURNING};\nconstexpr int MOST_SHIFTS = {rules.MOST_SHIFTS};\n"
    return constants + "".join(device_function(rule, name) for name, rule in named.items())


def _vector_kernel(device: Device, name: str, p: int, m: int, header: str) -> Kernel:
    """About three entries a lane, up to a warp; a block for long vectors."""
    lanes = min(1 << ((p - 1) // 3).bit_length(), 32) if p <= 256 else 256 if p <= 2**14 else 512
    lanes = device.teams.lanes(lanes)
    config = {"WIDTH": p, "MEMORY": m, "VectorTeam": f"Team<1, {lanes}>"}
    return device.compile(Recipe(name, config, lanes, max(lanes, 128), traced=header))


@cache
def _line_search_kernel(device: Device, p: int, m: int, rule: TrialRule) -> Kernel:
    return _vector_kernel(device, "line_search", p, m, _header(judge_trial=rule))


@cache
def _two_loop_kernel(device: Device, p: int, m: int) -> Kernel:
    return _vector_kernel(device, "two_loop", p, m, _header(*_STOPPING_RULES, rules.first_scale, rules.lbfgs_turn))


@cache
def _newton_kernel(device: Device, p: int) -> Kernel:
    lanes, threads = (1, 32) if p <= 12 else (32, 64) if p <= 48 else (256, 256)
    lanes, doubles = device.teams.lanes(lanes), p * (p + 2)
    fits = threads // lanes * (doubles | 1) <= device.shared_doubles
    config = {"WIDTH": p, "MEMORY": 0, "VectorTeam": f"Team<1, {lanes}>"}
    header = _header(*_STOPPING_RULES, *_NEWTON_RULES, rules.detour, rules.newton_turn)
    return device.compile(Recipe("newton_step", config, lanes, threads, doubles, header, fits))


def _describe(device: Device, problems: Problems, limits: Limits) -> tuple[int, int, int, tuple[Array, Array]]:
    """The numbers of problems, parameters and pairs, and the arguments that every kernel begins with."""
    p, history = problems.x.shape[-1], problems.history
    count = problems.x.size // p
    vectors = problems.x, problems.gradient, problems.direction, problems.extent, problems.metric
    arrays = problems.table, *vectors, history
    arguments = integers(*map(device.address, arrays), count), by_value(f"{len(limits)}d", *limits)
    return count, p, history.shape[-3], arguments


def line_search(
    device: Device, problems: Problems, rule: TrialRule, limits: Limits, value: Array, gradient: Array
) -> None:
    count, p, m, arguments = _describe(device, problems, limits)
    _line_search_kernel(device, p, m, rule)(count, *arguments, value, gradient, size=4)


def two_loop(device: Device, problems: Problems, limits: Limits) -> Array:
    count, p, m, arguments = _describe(device, problems, limits)
    trials = device.xp.empty(problems.x.shape)
    _two_loop_kernel(device, p, m)(count, *arguments, trials, size=4 + 4 * m)
    return trials


def newton_step(device: Device, problems: Problems, limits: Limits, hessian: Array) -> Array:
    count, p, _, arguments = _describe(device, problems, limits)
    kernel, trials = _newton_kernel(device, p), device.xp.empty(problems.x.shape)
    kernel(count, *arguments, hessian, trials, kernel.overflow(count), size=10 + p * p / 4)
    return trials
