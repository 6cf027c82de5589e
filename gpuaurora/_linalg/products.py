"""Launches the kernel for exact sums and inner products."""

import math
from functools import cache

import numpy as np

from gpuaurora._device.structs import describe
from gpuaurora._device.structs import integers
from gpuaurora._device.kernel import Device
from gpuaurora._device.kernel import Kernel
from gpuaurora._device.kernel import Recipe
from gpuaurora._device.source import c_type
from gpuaurora._batch.rows import batch_of
from gpuaurora._types import Array

_TERMS_PER_LANE, _TERMS_ON_HOST = 64, 1000  # of a segment


@cache
def _kernel(device: Device, axes: int, lanes: int, dtypes: tuple[np.dtype | None, ...]) -> Kernel:
    a, b, b_low, start = (None if dtype is None else c_type(dtype) for dtype in dtypes)
    config = {"AXES": axes, "DotTeam": f"Team<1, {lanes}>", "SIGN": 1 if start is None else -1, "AType": a}
    config |= {"HAS_B": b is not None, "BType": b or "double", "HAS_B_LOW": b_low is not None}
    config |= {"HAS_START": start is not None, "StartType": start or "double"}
    return device.compile(Recipe("dot", config, lanes, 128, packs=True))


def dot(
    device: Device,
    a: Array,
    b: Array | None = None,
    *,
    b_low: Array | None = None,
    minus_from: Array | None = None,
    exact: bool = True,
) -> Array:
    # Reading the terms takes longer than summing them exactly, so there is no other kernel for `exact=False`.
    operands = (a, 1), (b, 1), (b_low, 1), (minus_from, 0)
    batch, length = batch_of(*operands), a.shape[-1]
    count = math.prod(batch)
    # Lanes share a sum when its terms are adjacent; otherwise neighbouring sums are.
    lanes = device.teams.lanes(1 if a.strides[-1] != a.itemsize or length <= 12 else 4 if length <= 96 else 32)
    segment_length = (
        (_TERMS_ON_HOST if device.on_host else lanes * _TERMS_PER_LANE)
        if count < 2**16 or device.on_host
        else max(length, 1)
    )
    segments = max(-(-length // segment_length), 1)
    axes, fields = describe(device, batch, operands)
    out = device.xp.empty(batch if segments == 1 else (3 * segments, count))
    kernel = _kernel(device, axes, lanes, tuple(None if array is None else array.dtype for array, _ in operands))
    kernel(
        count * segments,
        integers(*fields, length, segment_length, segments, count),
        out,
        size=min(length, segment_length) + 4,
    )
    return out if segments == 1 else dot(device, out.T).reshape(batch)
