"""Applies a traced function to each entry of some arrays."""

import math
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gpuaurora._batch.broadcasting import batch_chunks, batch_of, cut
from gpuaurora._device.backend import primitive
from gpuaurora._device.kernel import Kernel, KernelBackend, KernelSpec
from gpuaurora._device.source import c_type
from gpuaurora._device.structs import integers, operand_fields
from gpuaurora._trace.tracer import spell, trace
from gpuaurora._types import Array


def _in_numpy(function: Callable[..., Any], *inputs: Array | float) -> Any:
    arrays = [np.asarray(value) for value in inputs]
    batch = np.broadcast(*arrays).shape
    out: Array = None
    for _, chunk in batch_chunks(batch, 2**14):  # chunks bound the memory of the formula's temporaries
        result = function(*(cut(array, 0, chunk).astype(float) for array in arrays))
        parts = result if isinstance(result, tuple) else (result,)
        out = np.empty((len(parts), *batch)) if out is None else out
        for index, part in enumerate(parts):
            out[(index, *chunk)] = part
    return tuple(out[index, ...] for index in range(len(out))) if isinstance(result, tuple) else out[0, ...]


@cache
def _map_kernel(
    backend: KernelBackend, function: Callable[..., Any], axes: int, dtypes: tuple[np.dtype | None, ...]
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
    kernel = backend.compile(
        KernelSpec(
            "common/elementwise", {"AXES": axes, "INPUTS": len(reads)}, 1, 128, headers={"traced.h": traced}, packs=True
        )
    )
    return kernel, len(result) if isinstance(result, tuple) else None, len(statements)


@primitive(_in_numpy)
def elementwise(backend: KernelBackend, function: Callable[..., Any], *inputs: Array | float) -> Any:
    """Apply a traced function to inputs that broadcast. Returns a float64 array, or a tuple of them."""
    operands = [(value if isinstance(value, backend.xp.ndarray) else None, 0) for value in inputs]
    batch = batch_of(*operands)
    axes, fields = operand_fields(backend, batch, operands)
    for which, (array, _) in enumerate(operands):
        if array is None:  # pass a scalar's bits in the operand's address field
            fields[axes + which * (axes + 3)] = struct.unpack("q", struct.pack("d", inputs[which]))[0]
    dtypes = tuple(None if array is None else array.dtype for array, _ in operands)
    kernel, results, operations = _map_kernel(backend, function, axes, dtypes)
    out = backend.xp.empty(batch if results is None else (results, *batch))
    kernel(math.prod(batch), integers(*fields), math.prod(batch), out, size=2 + operations / 4)
    return out if results is None else tuple(out[which, ...] for which in range(results))
