"""A traced function means the same as a kernel as it does in NumPy."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import erfcx, gammaln

from gpuaurora._device.source import read
from gpuaurora._trace.tracer import device_function, iterate, trace
from tests.checks import assert_close, assert_equal
from tests.mapping import map_on


def every_operation(a, b):
    size = abs(a)
    return (
        *(a + b, 1 - a, a - -2.0, a * b, 1 / a, -a, np.fmin(a, b), np.fmax(a, b)),
        *(np.sqrt(a), np.exp(a), np.expm1(a), np.log(a), np.log1p(a), erfcx(size), gammaln(size)),
        *(a < b, a <= b, a > b, a >= b, a == b, a != b, np.isfinite(a), np.isnan(a)),
        *((a < b) & ~(a < 0), (a < b) | (b < 0), np.where(a < b, -np.inf, np.nan), np.where(a < b, a, 0.1)),
    )


def test_every_operation_with_broadcast_inputs(backend):
    b = np.array([-np.inf, -2.5, 0, 1e-9, 0.5, 30, np.inf, np.nan])
    with np.errstate(all="ignore"):
        want = np.broadcast_arrays(*every_operation(b[:, None], b))
    assert_close(map_on(backend, every_operation, b[:, None], b), want, 1e-14)


def ratio(a, b, c):
    return a / b + c


def test_integers_and_numbers_are_read_as_doubles(backend):
    assert_equal(map_on(backend, ratio, np.array([1, 7], np.int8), np.array([2, -4]), 3), [3.5, 1.25])
    assert map_on(backend, ratio, np.ones(0, np.int8), np.array([2]), 3).shape == (0,)


def fibonacci(ceiling):
    def step(k, low, high, ceiling, _):
        return high >= ceiling, high, low + high, ceiling, k + 0 * high

    low, _, _, steps = iterate(step, (0.0, 1.0, ceiling, 0.0), 10)
    return low, steps


def test_each_entry_iterates_until_it_is_done_or_at_the_limit(backend):
    found, steps = map_on(backend, fibonacci, np.array([4, 1, 1e9, 20, 2]))
    assert_equal(found, [5, 1, 55, 21, 2])
    assert_equal(steps, [5, 1, 10, 8, 3])


def test_branching_on_an_input_is_refused():
    with pytest.raises(TypeError, match=r"np\.where"):
        trace(lambda x: x if x > 0 else -x, ["x"])


class Halves(NamedTuple):
    half: float
    positive: bool


def halve(x):
    return Halves(x / 2, x > 0)


def test_a_named_tuple_becomes_a_struct(gpu):
    source = f"""{read("common/real.cuh")}{device_function(halve)}
    extern "C" __global__ void call(double* out) {{ out[0] = halve(5).half; out[1] = halve(5).positive; }}"""
    out = gpu.xp.empty(2)
    gpu.xp.RawKernel(source, "call")((1,), (1,), (out,))
    assert_equal(gpu.get(out), [2.5, 1])
