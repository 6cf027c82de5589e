"""Least squares by CuPy and cuBLAS."""

import ctypes
from functools import cache, partial

import cupy as cp

bind = partial


def normal(X, y):
    Xt = X.transpose(0, 2, 1)
    return (cp.linalg.solve(Xt @ X, Xt @ y[..., None])[..., 0],)


@cache
def _cublas():
    """The library and CuPy's handle to it. CuPy does not wrap gelsBatched."""
    handle = cp.cuda.device.get_cublas_handle()  # loads the library, so that its name finds the same copy
    return ctypes.CDLL(f"libcublas.so.{cp.cuda.runtime.runtimeGetVersion() // 1000}"), ctypes.c_void_p(handle)


def _pointers(stack):
    return stack.data.ptr + cp.arange(len(stack), dtype=cp.uint64) * stack.strides[0]


def gels(X, y):
    """cuBLAS wants column-major matrices and overwrites its inputs, so the copies are part of the job."""
    models, n, p = X.shape
    library, handle = _cublas()
    routine = library.cublasDgelsBatched if X.dtype == cp.float64 else library.cublasSgelsBatched
    designs, solutions = cp.ascontiguousarray(X.transpose(0, 2, 1)), y.copy()
    design_pointers, solution_pointers = _pointers(designs), _pointers(solutions)
    A, C = ctypes.c_void_p(design_pointers.data.ptr), ctypes.c_void_p(solution_pointers.data.ptr)
    no_transpose, info = 0, ctypes.c_int(0)
    status = routine(handle, no_transpose, n, p, 1, A, n, C, n, ctypes.byref(info), None, models)
    if status or info.value:
        raise RuntimeError(f"gelsBatched returned status {status} and info {info.value}")
    return (solutions[:, :p],)
