"""Launches the kernels that treat each entry or each row by itself."""

import math
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuaurora._device.structs import describe
from gpuaurora._device.structs import integers
from gpuaurora._device.kernel import Device
from gpuaurora._device.kernel import Kernel
from gpuaurora._device.kernel import Recipe
from gpuaurora._device.source import c_type
from gpuaurora._batch.rows import batch_of
from gpuaurora._trace.tracer import spell
from gpuaurora._trace.tracer import trace
from gpuaurora._types import Array


@cache
def _map_kernel(
    device: Device, function: Callable[..., Any], axes: int, dtypes: tuple[np.dtype | None, ...]
) -> tuple[Kernel, int | None, int]:
    """The kernel, the length of the tuple that `function` returns if it is one, and its number of operations."""
    reads = [
        f"inputs.number({which})" if dtype is None else f"inputs.array<{c_type(dtype)}>({which}, index)"
        for which, dtype in enumerate(dtypes)
    ]
    statements, result = trace(function, [f"in{which}" for which in range(len(reads))])
    results = result if isinstance(result, tuple) else (result,)
    lines = [
        "__device__ void apply(const Inputs& inputs, Index index, long long count, const Doubles& out) {",
        *(f"const Real in{which} = {read};" for which, read in enumerate(reads)),
        *statements,
        *(f"out.put({which} * count, {spell(value)});" for which, value in enumerate(results)),
    ]
    traced = "\n    ".join(lines) + "\n}\n"
    kernel = device.compile(Recipe("map", {"AXES": axes, "INPUTS": len(reads)}, 1, 128, traced=traced, packs=True))
    return kernel, len(result) if isinstance(result, tuple) else None, len(statements)


def apply(device: Device, function: Callable[..., Any], *inputs: Array | float) -> Any:
    operands = [(value if isinstance(value, device.xp.ndarray) else None, 0) for value in inputs]
    batch = batch_of(*operands)
    axes, fields = describe(device, batch, operands)
    for which, (array, _) in enumerate(operands):
        if array is None:
            fields[axes + which * (axes + 3)] = struct.unpack("q", struct.pack("d", inputs[which]))[0]
    dtypes = tuple(None if array is None else array.dtype for array, _ in operands)
    kernel, results, operations = _map_kernel(device, function, axes, dtypes)
    out = device.xp.empty(batch if results is None else (results, *batch))
    kernel(math.prod(batch), integers(*fields), math.prod(batch), out, size=2 + operations / 4)
    return out if results is None else tuple(out[which, ...] for which in range(results))


@cache
def _leverage_kernel(device: Device, p: int, axes: int, X: np.dtype, weights: np.dtype | None) -> Kernel:
    config: dict[str, object] = {"WIDTH": p, "AXES": axes, "XType": c_type(X), "WEIGHTED": weights is not None}
    config["WeightType"] = "double" if weights is None else c_type(weights)
    return device.compile(Recipe("leverage", config, 1, 128))


def leverage(device: Device, X: Array, weights: Array | None, root: Array) -> Array:
    operands = (X, 2), (weights, 1), (root, 2)
    batch, (n, p) = batch_of(*operands), X.shape[-2:]
    axes, fields = describe(device, batch, operands)
    out = device.xp.empty((*batch, n))
    kernel = _leverage_kernel(device, p, axes, X.dtype, None if weights is None else weights.dtype)
    kernel(out.size, integers(*fields, n, math.prod(batch)), out, size=2 + p / 8)
    return out
