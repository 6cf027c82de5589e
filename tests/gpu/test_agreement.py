"""The GPU gives the CPU's answers. A real one is also given enough models to fill it."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.conftest import CPU, GPU
from tests.gpu.calls import CALLS

SIZE = 4_000_000 if GPU.name == "cuda" else 1


def assert_agree(got, want, tolerance):
    assert np.isfinite(want).any()
    np.testing.assert_allclose(got, want, tolerance, tolerance * np.nanmax(abs(want)))


@pytest.mark.parametrize("p", [4, 8, 19, 40] if GPU.name == "cuda" else [4])
def test_least_squares_and_logits(gpu, p):
    rng, n = np.random.default_rng(p), 6 * p + 61
    X = rng.normal(size=(SIZE // (n * p) + 2, n, p))
    X[0, :, 1] = X[0, :, 0]
    y = rng.normal(size=X.shape[:2])
    for call, arguments, tolerance in ((ga.lstsq, (X, y), 1e-12), (ga.glm, (X, y > 0, "binomial"), 1e-6)):
        got, want = (call(*arguments, device=device, on_status="ignore") for device in (gpu.device, "cpu"))
        np.testing.assert_array_equal(got.status, want.status)
        for field in "coef", "stderr":
            assert_agree(getattr(got, field), getattr(want, field), tolerance)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_each_kind_of_call(gpu, call, monkeypatch):
    got = gpu.get(call(gpu, 0))
    monkeypatch.setenv("GPUAURORA_DEVICE", "cpu")
    assert_agree(got, call(CPU, 0), 1e-6)
