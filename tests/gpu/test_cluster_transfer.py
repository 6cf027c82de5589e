"""With the declared extras, `distributed` can send the real CuPy's arrays. The emulator's would just be pickled."""

import ctypes
import tomllib

import numpy as np
from numpy.testing import assert_array_equal

from tests.gpu.driverless import on_real_cupy
from tests.pages import ROOT


def sent(chunks):
    import cupy
    import rmm
    from distributed.protocol import deserialize, serialize

    messages = [serialize(cupy.asarray(chunk), on_error="raise") for chunk in chunks]
    # RMM's own allocation needs a driver.
    rmm.DeviceBuffer = lambda ptr, size: cupy.asarray(np.frombuffer(ctypes.string_at(ptr, size), np.uint8))
    return [deserialize(*message).get(order="A") for message in messages]


def test_chunks_arrive_whole():
    values = np.arange(24.0).reshape(2, 3, 4)
    chunks = values, values.T, values.astype(np.int8), values[:0]
    for got, want in zip(on_real_cupy(sent, chunks), chunks, strict=True):
        assert_array_equal(got, want, strict=True)


def test_each_extra_that_brings_cupy_brings_rmm():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra, version in ("cuda12", 12), ("cuda13", 13), ("emulator", 13):
        assert any(requirement.startswith(f"rmm-cu{version}") for requirement in extras[extra])
