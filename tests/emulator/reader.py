"""Runs a page of the manual, which is written for NumPy, as a reader whose arrays are CuPy's would.

The arrays that the page hands to a public call go to the device first, so its results are device arrays. The reader's
other arrays would be there too, so the page's own lines may mix the two kinds, and may hand a device array to a library
of the host. All else is refused as CuPy refuses it, and inside the package so is that.
"""

import inspect
import sys
from functools import wraps

import dask.array as da
import numpy as np

import gpuaurora

from . import arrays, cupyx


def _page_is_calling():
    """Whether the nearest caller that is either a page or the package is a page."""
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(".md"):
        if frame.f_globals.get("__name__", "").partition(".")[0] == gpuaurora.__name__:
            return False
        frame = frame.f_back
    return frame is not None


def _uploaded(value):
    if type(value) in (list, tuple):
        return type(value)(map(_uploaded, value))
    if isinstance(value, da.Array) and isinstance(value._meta, np.ndarray):
        return value.map_blocks(arrays.array, meta=arrays.array(value._meta))
    return arrays.array(value) if type(value) is np.ndarray and value.dtype.kind in "fiub" else value


def _is_foreign(value):
    return hasattr(value, "__array__") and not isinstance(value, np.ndarray | np.generic | da.Array | arrays.ndarray)


def _uploading(function):
    """A call that also has a frame or a tensor is left as it is."""

    @wraps(function)
    def call(*args, **kwargs):
        if _page_is_calling() and not any(map(_is_foreign, (*args, *kwargs.values()))):
            args, kwargs = _uploaded(args), {name: _uploaded(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)

    return call


def _public_functions(owner):
    """Pairs of a module or a class, and a name in it."""
    is_module = inspect.ismodule(owner)
    for name in owner.__all__ if is_module else ["__init__", *(name for name in dir(owner) if name[0] != "_")]:
        member = inspect.getattr_static(owner, name)
        if is_module and (inspect.ismodule(member) or (inspect.isclass(member) and not issubclass(member, int))):
            yield from _public_functions(member)
        elif inspect.isfunction(member):
            yield owner, name


def read_with_device_arrays(monkeypatch):
    """For code that was compiled under the name of a Markdown file."""
    for owner, name in set(_public_functions(gpuaurora)):
        monkeypatch.setattr(owner, name, _uploading(getattr(owner, name)))
    for name in "__array_ufunc__", "__array_function__", "__setitem__":
        monkeypatch.setattr(arrays.ndarray, name, _uploading(getattr(arrays.ndarray, name)))
    refuse = arrays.ndarray.__array__

    def to_numpy(array, dtype=None, copy=None):
        return np.asarray(array.get(), dtype) if _page_is_calling() else refuse(array)

    def not_emulated(matrix, name):
        if name.startswith("_") or not _page_is_calling():
            raise AttributeError(name)
        return getattr(matrix.get(), name)

    monkeypatch.setattr(arrays.ndarray, "__array__", to_numpy)
    monkeypatch.setattr(cupyx._Sparse, "__getattr__", not_emulated, raising=False)
