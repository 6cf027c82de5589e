"""Launches the kernels that treat each entry or each row by itself."""

import math
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import cupy
import numpy as np

from gpuaurora._backend.cuda.launch import Kernel, describe, integers
from gpuaurora._backend.cuda.source import c_type
from gpuaurora._rows import as_float64, batch_of
from gpuaurora._trace import Value, spell, trace
from gpuaurora._types import Array


@cache
def _map_kernel(
    device: int, function: Callable[..., Any], axes: int, dtypes: tuple[np.dtype | None, ...]
) -> tuple[Kernel, int | None]:
    """The kernel, and the length of the tuple that `function` returns, if it is one."""
    reads = [
        f"inputs.number({which})" if dtype is None else f"inputs.array<{c_type(dtype)}>({which}, index)"
        for which, dtype in enumerate(dtypes)
    ]
    statements, result = trace(function, [f"in{which}" for which in range(len(reads))])
    results = result if isinstance(result, tuple) else (result,)
    lines = [
        "__device__ void apply(const Inputs& inputs, long long index, long long count, double* out) {",
        *(f"const double in{which} = {read};" for which, read in enumerate(reads)),
        *statements,
        *(f"out[{which} * count] = {spell(value)};" for which, value in enumerate(results)),
    ]
    kernel = Kernel("map", {"AXES": axes, "INPUTS": len(reads)}, 1, 128, traced="\n    ".join(lines) + "\n}\n")
    return kernel, len(result) if isinstance(result, tuple) else None


def apply(function: Callable[..., Any], *inputs: Array | float) -> Any:
    operands = [(value if isinstance(value, cupy.ndarray) else None, 0) for value in inputs]
    batch = batch_of(*operands)
    axes, fields = describe(batch, operands)
    for which, (array, _) in enumerate(operands):
        if array is None:
            fields[axes + which * (axes + 3)] = struct.unpack("q", struct.pack("d", inputs[which]))[0]
    dtypes = tuple(None if array is None else array.dtype for array, _ in operands)
    kernel, results = _map_kernel(cupy.cuda.runtime.getDevice(), function, axes, dtypes)
    out = cupy.empty(batch if results is None else (results, *batch))
    kernel(math.prod(batch), integers(*fields), math.prod(batch), out)
    return out if results is None else tuple(out[which] for which in range(results))


def _same(value: Value) -> Value:
    return value


@as_float64.register(cupy.ndarray)
def _widen(array: Array) -> Array:
    with array.device:
        return apply(_same, array) if array.dtype == np.float32 else array.astype(float, copy=False)


@cache
def _leverage_kernel(device: int, p: int, axes: int, X: np.dtype, weights: np.dtype | None) -> Kernel:
    config = {"WIDTH": p, "AXES": axes, "XType": c_type(X), "WEIGHTED": weights is not None}
    return Kernel("leverage", config | {"WeightType": "double" if weights is None else c_type(weights)}, 1, 128)


def leverage(X: Array, weights: Array | None, root: Array) -> Array:
    operands = (X, 2), (weights, 1), (root, 2)
    batch, (n, p) = batch_of(*operands), X.shape[-2:]
    axes, fields = describe(batch, operands)
    out = cupy.empty((*batch, n))
    kernel = _leverage_kernel(X.device.id, p, axes, X.dtype, None if weights is None else weights.dtype)
    kernel(out.size, integers(*fields, n, math.prod(batch)), out)
    return out
