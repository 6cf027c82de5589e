"""Launches the minimisers' kernels, and prints the decisions that they share with NumPy."""

from collections.abc import Callable
from functools import cache
from typing import Any

import cupy

from gpuaurora import _descent_rules as rules
from gpuaurora._backend.cuda.launch import Kernel, address, by_value, integers, shared_doubles
from gpuaurora._descent_rules import Limits, Problems, TrialRule
from gpuaurora._trace import device_function
from gpuaurora._types import Array

_STOPPING_RULES = (rules.is_far, rules.is_level, rules.is_stationary)
_NEWTON_RULES = (rules.margin, rules.least_shift, rules.first_shift, rules.next_shift, rules.safe_shift)


def _header(*functions: Callable[..., Any], **renamed: Callable[..., Any]) -> str:
    named = {function.__name__: function for function in functions} | renamed
    constants = f"constexpr double TURNING = {rules.TURNING};\nconstexpr int MOST_SHIFTS = {rules.MOST_SHIFTS};\n"
    return constants + "".join(device_function(rule, name) for name, rule in named.items())


def _vector_kernel(name: str, p: int, m: int, header: str) -> Kernel:
    """About three entries a lane, up to a warp; a block for long vectors."""
    lanes = min(1 << ((p - 1) // 3).bit_length(), 32) if p <= 256 else 256 if p <= 2**14 else 512
    config = {"WIDTH": p, "MEMORY": m, "VectorTeam": f"Team<1, {lanes}>"}
    return Kernel(name, config, lanes, max(lanes, 128), traced=header)


@cache
def _line_search_kernel(device: int, p: int, m: int, rule: TrialRule) -> Kernel:
    return _vector_kernel("line_search", p, m, _header(judge_trial=rule))


@cache
def _two_loop_kernel(device: int, p: int, m: int) -> Kernel:
    return _vector_kernel("two_loop", p, m, _header(*_STOPPING_RULES, rules.first_scale, rules.lbfgs_turn))


@cache
def _newton_kernel(device: int, p: int) -> Kernel:
    lanes, threads = (1, 32) if p <= 12 else (32, 64) if p <= 48 else (256, 256)
    doubles = p * (p + 2)
    fits = threads // lanes * (doubles | 1) <= shared_doubles(device)
    config = {"WIDTH": p, "MEMORY": 0, "VectorTeam": f"Team<1, {lanes}>"}
    header = _header(*_STOPPING_RULES, *_NEWTON_RULES, rules.detour, rules.newton_turn)
    return Kernel("newton_step", config, lanes, threads, doubles, header, fits)


def _describe(problems: Problems, limits: Limits) -> tuple[int, int, int, tuple[Array, Array]]:
    """The numbers of problems, parameters and pairs, and the arguments that every kernel begins with."""
    p, history = problems.x.shape[-1], problems.history
    count = problems.x.size // p
    arrays = (
        problems.table,
        problems.x,
        problems.gradient,
        problems.direction,
        problems.extent,
        problems.metric,
        history,
    )
    arguments = integers(*map(address, arrays), count), by_value(f"{len(limits)}d", *limits)
    return count, p, history.shape[-3], arguments


def line_search(problems: Problems, rule: TrialRule, limits: Limits, value: Array, gradient: Array) -> None:
    count, p, m, arguments = _describe(problems, limits)
    _line_search_kernel(problems.x.device.id, p, m, rule)(count, *arguments, value, gradient)


def two_loop(problems: Problems, limits: Limits) -> Array:
    count, p, m, arguments = _describe(problems, limits)
    trials = cupy.empty(problems.x.shape)
    _two_loop_kernel(trials.device.id, p, m)(count, *arguments, trials)
    return trials


def newton_step(problems: Problems, limits: Limits, hessian: Array) -> Array:
    count, p, _, arguments = _describe(problems, limits)
    kernel, trials = _newton_kernel(problems.x.device.id, p), cupy.empty(problems.x.shape)
    kernel(count, *arguments, hessian, trials, kernel.overflow(count))
    return trials
