"""The parts of the tracer that families and links rest on: branches, lazy properties and struct parameters."""

from typing import NamedTuple

import numpy as np

from gpuaurora._device.source import read
from gpuaurora._trace.tracer import branch, device_function, lazy
from tests.checks import assert_close, assert_equal
from tests.mapping import map_on


def nested(x):
    """Each scope needs ``x * x``, which an inner one computes first."""
    inner = branch(x > 0, lambda: branch(x > 2, lambda: x * x, lambda: 7.0), lambda: -(x * x))
    return inner + x * x


def test_nested_branches_and_expressions_that_outlive_them(backend):
    assert_equal(map_on(backend, nested, np.array([-3, 1, 3, np.nan])), [0, 8, 18, np.nan])
    assert_equal(map_on(backend, nested, np.array([1, 2])), [8, 11])


def test_a_side_that_no_entry_takes_is_not_run():
    def never():
        raise AssertionError("this side was run")

    assert branch(np.array([True, True]), lambda: 1.0, never) == 1
    assert branch(np.array([False, False]), never, lambda: 2.0) == 2


class Growth:
    def __init__(self, x):
        self.x, self.calls = x, 0

    @lazy
    def size(self):
        self.calls += 1
        return np.exp(self.x)


def first_used_in_a_branch(x):
    growth = Growth(x)
    return branch(x > 0, lambda: growth.size, lambda: 0.0) + growth.size


def test_a_lazy_property_is_still_in_scope_after_a_branch(backend):
    assert_close(map_on(backend, first_used_in_a_branch, np.array([-1, 1])), [1 / np.e, 2 * np.e], 1e-15)


def test_a_lazy_property_is_computed_once():
    growth = Growth(np.zeros(2))
    assert_equal(growth.size + growth.size, [2, 2])
    assert growth.calls == 1
    assert device_function(lambda x: Growth(x).size * Growth(x).size, "square").count("exp(") == 1


class Span(NamedTuple):
    low: float
    high: float


class Widened(NamedTuple):
    span: Span
    width: float


def widen(span: Span, by):
    return Widened(span._replace(high=span.high + by), span.high + by - span.low)


def middle(span: Span):
    return (span.low + span.high) / 2


def test_structs_as_parameters_and_within_results(gpu):
    source = f"""{read("common/real.cuh")}{device_function(widen)}{device_function(middle)}
    extern "C" __global__ void call(double* out) {{
        const Widened wide = widen(Span{{1, 4}}, 2);
        out[0] = wide.span.low, out[1] = wide.span.high, out[2] = wide.width, out[3] = middle(wide.span);
    }}"""
    out = gpu.xp.empty(4)
    gpu.xp.RawKernel(source, "call")((1,), (1,), (out,))
    assert_equal(gpu.get(out), [1, 6, 5, 3.5])
