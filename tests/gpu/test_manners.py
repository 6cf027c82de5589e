"""The emulator refuses whatever the real CuPy refuses, and lays out its results as CuPy does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import emulator
from tests.conftest import GPU
from tests.gpu import manners
from tests.gpu.calls import CALLS
from tests.gpu.driverless import on_real_cupy
from tests.gpu.expressions import EXPRESSIONS
from tests.gpu.recording import record

TINY = np.float32(1e-40)


def compared(expressions):
    real = on_real_cupy(manners.outcomes, expressions)
    return list(zip(expressions, real, manners.outcomes(expressions, emulator.cupy), strict=True))


def test_operators_functions_and_their_arguments():
    cases = compared(EXPRESSIONS)
    accepted = [case for case in cases if not manners.is_refusal(case[2])]
    assert [(expression, *both) for expression, *both in accepted if not manners.agree(*both)] == []
    # It may refuse a few oddities that CuPy takes, such as a float for an index.
    assert len(accepted) > 0.97 * sum(not manners.is_refusal(real) for _, real, _ in cases) > 3000


if GPU.name == "emulated":

    def test_the_calls_that_the_package_makes(gpu, monkeypatch):
        with monkeypatch.context() as patch:
            calls = record(patch)
            for call in CALLS:
                call(gpu, 1)
        assert len(calls) > 300
        places = {expression: place for (place, *_), expression in calls.items()}
        assert [(places[case[0]], *case) for case in compared(list(places)) if not manners.agree(*case[1:])] == []


def _assigned(xp, x, dtype):
    target = xp.ones(x.shape, dtype)
    target[:] = x
    return target


def _copied(xp, x, dtype):
    xp.copyto(target := xp.ones(x.shape, dtype), x)
    return target


@pytest.mark.parametrize(
    ("compute", "kept"),
    [
        (lambda xp, x: x.astype(float), False),
        (lambda xp, x: xp.asarray(x, dtype=float), False),
        (lambda xp, x: xp.asarray(np.full(2, float(TINY))).astype("f4"), False),
        (lambda xp, x: _assigned(xp, x, float), False),
        (lambda xp, x: _copied(xp, x, float), False),
        (lambda xp, x: xp.where(xp.ones(2, bool), x, xp.ones(2)), False),
        (lambda xp, x: xp.concatenate([x, xp.ones(1)])[:2], False),
        (lambda xp, x: x + xp.zeros(2), False),
        (lambda xp, x: x > 0, False),
        (lambda xp, x: abs(x), False),
        (lambda xp, x: x.max(), False),
        (lambda xp, x: xp.full(2, 1e-20, "f4") * 1e-20, False),
        (lambda xp, x: x.astype("f4"), True),
        (lambda xp, x: x[::-1].copy(), True),
        (lambda xp, x: x[xp.arange(2)], True),
        (lambda xp, x: _assigned(xp, x, "f4"), True),
        (lambda xp, x: xp.where(xp.ones(2, bool), x, 1.0), True),
        (lambda xp, x: xp.concatenate([x, x]), True),
        (lambda xp, x: xp.asarray(x.get(), dtype=float), True),
    ],
)
def test_only_a_plain_move_keeps_a_subnormal_float32(gpu, compute, kept):
    x = gpu.put(np.full(2, TINY))
    assert_array_equal(gpu.get(compute(gpu.xp, x)), TINY * kept)
    assert_array_equal(gpu.get(x), TINY)
