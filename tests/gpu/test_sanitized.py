"""No kernel reads or writes where it should not, or lacks a barrier. On a real GPU, `make sanitize` decides that."""

from pathlib import Path

import pytest

from tests import emulator
from tests.device.test_emulator import run
from tests.emulator import KernelError
from tests.gpu.every_kernel import ROUTES
from tests.nvrtc import kernels_launched_by


def test_the_routes_launch_every_kernel_and_none_is_at_fault(gpu):
    with emulator.configured(sanitized=True):
        launched = kernels_launched_by(lambda: [route(gpu, **options) for route, options in ROUTES])
    written = {path.stem for path in (Path(__file__).parents[2] / "kernels").rglob("*.cu")}
    assert {name for _, name, _ in launched} == written - {"sum_cross", "walk_windows"}  # which are for the CPU


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[t] += 1;", "nothing has written"),
        ("if (t == 0) out[0] = out[32];", "a read outside any array"),
        ("out[t + (1LL << 40)] = 0;", "a write outside any array"),
        ("tile[t] = t; out[t] = __shfl_sync(~0u, t, 0); out[t] += tile[0];", r"(?s)another thread.*tile\[t\] = t"),
        ("tile[t] = t; __syncwarp(); out[t] = tile[31 - t]; __any_sync(~0u, t); tile[t] = 0;", "another thread read"),
        ("out[t] = tile[t + 1];", "a read outside any array"),
        ("double held[4] = {}; out[t] = held[t % 5];", "an index outside its array"),
        ("out[t] = t * 100000000;", "overflows its integer"),
    ],
)
def test_the_sanitizer_objects(body, message):
    with emulator.configured(sanitized=True), pytest.raises(KernelError, match=message):
        run(f" extern __shared__ double tile[]; {body}", shared_mem=256)
