"""What must hold of any `lstsq` or `glm` of a stack of models."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.checks import assert_equal
from tests.conftest import NUMPY
from tests.drawing import draw_glm, draw_lstsq, draw_powers, on_each_backend, pick, scaled, seeds
from tests.judging import assert_same_answers, judge, naming

pytestmark = pytest.mark.parametrize("draw", [draw_lstsq, draw_glm], ids=["lstsq", "glm"])
NUMPY_SEEDS, KERNEL_SEEDS = 12, 2


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
@pytest.mark.sampled
def test_every_status_and_estimate_is_right(backend, seed, draw):
    stack = draw(seed)
    judge(stack.fit(backend), stack, stack.models(), most=8 if draw is draw_lstsq and stack.X.shape[-1] < 12 else 2)


@pytest.mark.parametrize("seed", seeds(KERNEL_SEEDS))
@pytest.mark.sampled
def test_the_backends_agree(kernels, seed, draw):
    stack = draw(seed)
    assert_same_answers(stack.fit(kernels), stack.fit(NUMPY, device="numpy"), stack)


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_rescaling_a_column_rescales_its_coefficient(backend, seed, draw):
    stack, rng = draw(seed), np.random.default_rng(seed)
    powers = draw_powers(rng, stack.X, stack.X.shape[-1], 450)
    rescaled = replace(stack, X=scaled(stack.X, powers))
    assert_same_answers(rescaled.fit(backend), stack.fit(backend), stack, units=np.ldexp(1.0, powers))


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_the_order_of_the_rows_does_not_matter(backend, seed, draw):
    stack = draw(seed)
    shuffled = stack.with_rows(np.random.default_rng(seed).permutation(stack.y.shape[-1]))
    assert_same_answers(shuffled.fit(backend), stack.fit(backend), stack)


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_a_model_has_the_same_bits_among_any_others(backend, seed, draw):
    stack, rng = draw(seed), np.random.default_rng(seed)
    many = 20 if backend.name == "emulated" else max(2**19 // (math.prod(stack.X.shape[-2:]) + 200), 3)
    order = rng.integers(stack.batch[-1], size=rng.integers(2, pick(rng, 20, many)))
    extras = [{}, {}, {"cov_type": "HC3"}]
    extras += [{"refine": False}, {"pivoting": "norm"}, {"method": "svd"}] if draw is draw_lstsq else []
    stack = replace(stack, options=stack.options | extras[seed % len(extras)])
    whole, chosen = stack.fit(backend), stack.with_models(order).fit(backend)
    for name in whole.raw.field_names():
        with naming(stack, name):
            assert_equal(getattr(chosen, name), getattr(whole, name).take(order, axis=len(stack.batch) - 1))
