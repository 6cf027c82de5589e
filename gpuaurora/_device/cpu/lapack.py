"""LAPACK's QR update, called through SciPy's Cython table because ``scipy.linalg.lapack.dtpqrt`` holds the GIL."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuaurora._device.cpu.launch import address, cython_function
from gpuaurora._types import Array

PANEL = 32  # the reflections that are applied as one block; chosen by timing


@cache
def _dtpqrt() -> Callable[..., None]:
    from scipy.linalg import cython_lapack

    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 12)(cython_function(cython_lapack, "dtpqrt"))


def update_r(R: Array, blocks: tuple[Array, ...]) -> Array:
    """`Backend.update_r` by dtpqrt, which does no work on the zeros of R. Column-major arrays are overwritten."""
    R, width = np.asfortranarray(R, float), len(R)
    reflectors, work = np.empty((2, PANEL * width))
    for block in blocks:
        rows = np.asfortranarray(block, float)
        m, n, zero, panel, info = (
            ctypes.byref(ctypes.c_int64(value))  # on a little-endian machine, also a valid 32-bit integer
            for value in (len(rows), width, 0, min(PANEL, width), 0)
        )
        _dtpqrt()(m, n, zero, panel, address(R), n, address(rows), m, address(reflectors), panel, address(work), info)
    return R
