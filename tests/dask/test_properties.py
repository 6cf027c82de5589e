"""The hard random problems of the property tests, cut at random."""

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora._dask import eager
from tests.conftest import CPU
from tests.dask.helpers import assert_same, cut, uneven
from tests.drawing import draw_glm, draw_lstsq, seeds
from tests.fitting import OnHost
from tests.judging import assert_same_answers, judge, naming
from tests.layouts.test_properties import draw_groups


def fit_both_ways(stack, seed, along_rows):
    rng, lazy = np.random.default_rng(seed), {}
    for name, array in stack.arrays.items():
        *batch, n = array.shape[: array.ndim - (name == "X")]
        lazy[name] = cut(array, *(uneven(rng, size) for size in batch), uneven(rng, n) if along_rows else -1)
    options = stack.options | {"on_status": "ignore", "device": "cpu"}
    if hasattr(stack, "labels"):
        options["over"] = ga.Groups(stack.labels)
    return stack.call(**lazy, **options), stack.call(**stack.arrays, **options)


@pytest.mark.parametrize("draw", [draw_lstsq, draw_glm], ids=["lstsq", "glm"])
@pytest.mark.parametrize("seed", seeds(2))
def test_chunks_of_a_batch_change_no_bit(draw, seed):
    stack = draw(seed)
    with naming(stack):
        assert_same(*fit_both_ways(stack, seed, along_rows=False))


@pytest.mark.parametrize("draw", [draw_lstsq, draw_glm, draw_groups], ids=["lstsq", "glm", "groups"])
@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.sampled
def test_chunks_of_rows_give_the_right_answers(draw, seed, monkeypatch):
    monkeypatch.setattr(eager, "_rows_are_smaller_than_factors", lambda call: False)
    stack = draw(seed)
    got, want = fit_both_ways(stack, seed, along_rows=True)
    got = OnHost(CPU, got.compute() if hasattr(got, "compute") else got)  # the cuts may all have missed
    assert_same_answers(got, OnHost(CPU, want), stack)
    judge(got, stack, stack.models(), most=2)
