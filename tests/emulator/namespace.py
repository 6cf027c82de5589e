"""Assembles the stand-in ``cupy`` module: NumPy's functions, under the names that the real CuPy has."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import cupy as real_cupy
import numpy as np

from . import arrays, cupyx, devices, memory, streams
from .kernel import RawKernel

_modules = {}


def _module(name, members, numpy_module=None, real_module=None):
    """A module of `members`, and of whatever else both `numpy_module` and `real_module` offer."""
    module = _modules[name] = ModuleType(name)

    def forward(attribute):
        if attribute.startswith("_") or not hasattr(real_module, attribute):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        value = getattr(numpy_module, attribute)
        if isinstance(value, ModuleType):
            raise AttributeError(f"{name}.{attribute} is not emulated")
        if callable(value) and not isinstance(value, type):
            value = arrays.on_device(value, getattr(real_module, attribute))
        setattr(module, attribute, value)
        return value

    vars(module).update(members, __getattr__=forward, __spec__=ModuleSpec(name, None), __path__=[])
    return module


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    return arrays.array(a, dtype, copy=copy, order=order or "K")


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return a.get(order=order, out=out) if isinstance(a, arrays.ndarray) else np.asarray(a, order=order)


def get_array_module(*args):
    return cupy if any(isinstance(value, arrays.ndarray) for value in args) else np


def _uninitialised(make_zeros):
    def make(*args, **kwargs):
        result = arrays.on_device(make_zeros, getattr(real_cupy, make_zeros.__name__))(*args, **kwargs)
        memory.poison(result._values)
        return result

    return make


_runtime = _module("cupy.cuda.runtime", devices.RUNTIME_API)
_streams = {name: getattr(streams, name) for name in ("Event", "Stream", "alloc_pinned_memory", "get_current_stream")}
_cuda = _module("cupy.cuda", {"Device": devices.Device, "runtime": _runtime, **_streams})
_stride_tricks = _module("cupy.lib.stride_tricks", {}, np.lib.stride_tricks, real_cupy.lib.stride_tricks)

cupy = _module(
    "cupy",
    {
        "__version__": real_cupy.__version__,
        "RawKernel": RawKernel,
        "array": arrays.array,
        "asanyarray": asarray,
        "asarray": asarray,
        "asnumpy": asnumpy,
        "cuda": _cuda,
        "empty": _uninitialised(np.zeros),
        "empty_like": _uninitialised(np.zeros_like),
        "get_array_module": get_array_module,
        "get_default_memory_pool": lambda: memory.pool,
        "lib": _module("cupy.lib", {"stride_tricks": _stride_tricks}),
        "linalg": _module("cupy.linalg", {}, np.linalg, real_cupy.linalg),
        "ndarray": arrays.ndarray,
    },
    np,
    real_cupy,
)


def install():
    """Make ``import cupy`` give the stand-in, for the rest of this process."""
    sys.modules.update(_modules)
    cupyx.install()
