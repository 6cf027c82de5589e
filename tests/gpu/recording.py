"""Writes down the calls that the package makes of the emulated CuPy, as expressions that the real one can repeat."""

import sys
from functools import wraps

import numpy as np

from gpuaurora import Status
from tests.emulator import arrays, cupy

LARGEST = 2**16  # entries; calls with larger arrays are left out
# These check or count on the host what a kernel computes, so they need kernels that run.
NOT_REPEATABLE = {"percentile", "quantile", "unique"}
METHODS = {"__getitem__", "__setitem__", "__bool__", "__int__", "__float__"}
METHODS |= {f"__{form}{name}__" for name in arrays.ARITHMETIC for form in ("", "r", "i")}
METHODS |= {f"__{name}__" for name in arrays.COMPARISONS | arrays.UNARY}


class NoExpressionError(Exception):
    pass


def spelled(value):
    if isinstance(value, arrays.ndarray | np.ndarray):
        if value.size > LARGEST or value.dtype.kind not in "fiub":
            raise NoExpressionError
        if isinstance(value, np.ndarray):
            return f"np.zeros({value.shape}, {value.dtype.str!r})"
        return f"laid({value.dtype.name!r}, {value.shape}, {value.strides})"
    if isinstance(value, tuple | list):
        items = "".join(f"{spelled(item)}, " for item in value)
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    if isinstance(value, slice):
        return f"slice(*{spelled((value.start, value.stop, value.step))})"
    if isinstance(value, type | np.dtype):
        return f"np.dtype({np.dtype(value).str!r})"
    if isinstance(value, int) and type(value) not in (int, bool):
        return "Status.OK" if isinstance(value, Status) else "Code.ONE"
    if value is None or isinstance(value, int | float | str | np.generic | range | type(...)):
        return repr(value)
    raise NoExpressionError


def record(monkeypatch):
    """A dictionary that gains an expression for each line of the package, function and kind of arguments."""
    calls = {}

    def recorded(function, name):
        @wraps(function)
        def call(*args, **kwargs):
            result, caller = function(*args, **kwargs), sys._getframe(1)
            if result is NotImplemented or not caller.f_globals.get("__name__", "").startswith("gpuaurora."):
                return result
            kinds = [
                (type(one), getattr(one, "dtype", None), getattr(one, "ndim", None), getattr(one, "size", 1) == 0)
                for one in (*args, *kwargs.values())
                if not isinstance(one, type)
            ]
            key = f"{caller.f_globals['__name__']}:{caller.f_lineno}", name, repr(kinds)
            if key not in calls:
                try:
                    options = ", ".join(f"{option}={spelled(value)}" for option, value in kwargs.items())
                    calls[key] = f"{name}(*{spelled(args)}, {options})"
                except NoExpressionError:
                    pass
            return result

        return call

    for name, method in list(vars(arrays.ndarray).items()):
        if callable(method) and (name in METHODS or not name.startswith("_")):
            monkeypatch.setattr(arrays.ndarray, name, recorded(method, f"xp.ndarray.{name}"))
    for module, numpy_module in (cupy, np), (cupy.linalg, np.linalg):
        for name in set(dir(numpy_module)) - NOT_REPEATABLE:
            function = getattr(module, name, None) if not name.startswith("_") else None
            if callable(function) and not isinstance(function, type):
                monkeypatch.setattr(module, name, recorded(function, f"{module.__name__.replace('cupy', 'xp')}.{name}"))
    return calls
