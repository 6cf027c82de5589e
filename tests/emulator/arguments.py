"""Checks a launch's arguments against the kernel's signature. CuPy does not, and a mismatch silently gives garbage."""

import ctypes

import numpy as np

from . import devices
from .arrays import ndarray

PYTHON_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64}


class Parameter(ctypes.Structure):
    """One parameter of a kernel, as export.h describes it."""

    _fields_ = (("kind", ctypes.c_char), ("is_pointer", ctypes.c_bool), ("bytes", ctypes.c_int))

    def matches(self, dtype):
        kind = "i" if dtype.kind in "biu" else dtype.kind
        return (kind.encode(), dtype.itemsize) == (self.kind, self.bytes)

    def __str__(self):
        kind = {b"f": "float", b"i": "integer", b"V": "struct"}[self.kind]
        return f"a {'pointer to a ' * self.is_pointer}{self.bytes}-byte {kind}"


def pack(argument, parameter, label):
    """A NumPy array that holds the bytes the kernel receives for `argument`."""
    if parameter.is_pointer:
        if argument is None:
            return np.array(0, np.uintp)
        if isinstance(argument, ndarray) and (parameter.kind == b"V" or parameter.matches(argument.dtype)):
            devices.require_current(argument.device.id)
            return np.array(argument.data.ptr, np.uintp)
    else:
        value = _by_value(argument)
        if value is not None and parameter.matches(value.dtype):
            return value
    given = f"{type(argument).__module__}.{type(argument).__name__} {getattr(argument, 'dtype', '')}"
    raise TypeError(f"{label} must be {parameter}, not {given.strip()}")


def _by_value(argument):
    if isinstance(argument, np.number | np.bool_) or (isinstance(argument, np.ndarray) and argument.size == 1):
        return np.array(argument)
    for python_type, dtype in PYTHON_SCALARS.items():
        if isinstance(argument, python_type):
            return np.array(argument, dtype)
    return None
