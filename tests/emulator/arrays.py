"""The stand-in for ``cupy.ndarray``, and the way NumPy's functions are applied to it."""

import functools
import inspect
import operator
from types import SimpleNamespace

import cupy as real_cupy
import numpy as np

from . import devices, memory, streams

# CuPy returns new arrays in C order, except from these.
KEEP_LAYOUT = {"asfortranarray", "astype", "copy", "empty", "full", "ones", "zeros"}
KEEP_LAYOUT |= {"empty_like", "full_like", "ones_like", "zeros_like"}
# NumPy answers these with a Python scalar, and CuPy with a 0-d array.
SCALAR_RESULTS = {"allclose", "array_equal", "array_equiv", "count_nonzero"}
# CuPy's names for parameters that take arrays, and so refuse lists of numbers.
ARRAY_PARAMETERS = {"A", "a", "arr", "array", "arrays", "b", "condition", "m", "src", "tup", "v", "x", "x1", "x2", "y"}
# Operators that also have a reflected and an in-place form.
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
ARITHMETIC += ("lshift", "rshift")
# Methods that return Python objects.
HOST_METHODS = ("__bool__", "__int__", "__float__", "__complex__", "__len__", "__repr__", "__str__", "__format__")
HOST_METHODS += ("item", "tolist", "tobytes")


class ndarray:
    """A device array. It wraps a NumPy array, since a subclass would be accepted wherever NumPy's own are."""

    __slots__ = ("__weakref__", "_values")
    __hash__ = None

    def __init__(self, values):
        self._values = values

    shape = property(lambda self: self._values.shape)
    strides = property(lambda self: self._values.strides)
    dtype = property(lambda self: self._values.dtype)
    ndim = property(lambda self: self._values.ndim)
    size = property(lambda self: self._values.size)
    itemsize = property(lambda self: self._values.itemsize)
    nbytes = property(lambda self: self._values.nbytes)
    T = property(lambda self: ndarray(self._values.T))
    mT = property(lambda self: ndarray(self._values.mT))
    real = property(lambda self: apply(np.real, self))
    imag = property(lambda self: apply(np.imag, self))

    @property
    def device(self):
        return devices.Device(memory.allocation_of(self._values).device_id)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data if memory.allocation_of(self._values).nbytes else 0)

    @property
    def flags(self):
        flags = self._values.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def __cuda_array_interface__(self):
        return {**self._values.__array_interface__, "data": (self.data.ptr, False), "stream": 1}

    def get(self, stream=None, order="C", out=None, blocking=True):
        if out is None:
            return self._values.copy(order)
        stream = self._transfer(out, self._values, stream)
        if blocking:
            stream.synchronize()
        return out

    def set(self, arr, stream=None):
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        self._transfer(self._values, arr, stream)

    def _transfer(self, target, source, stream):
        if (target.shape, target.dtype) != (source.shape, source.dtype):
            raise ValueError(f"cannot copy {source.shape} of {source.dtype} to {target.shape} of {target.dtype}")
        stream = stream or streams.get_current_stream()
        stream._copy(lambda: np.copyto(target, source), self.device.id)
        return stream

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if not hasattr(real_cupy, ufunc.__name__):
            return NotImplemented
        return apply_ufunc(getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        module = real_cupy.linalg if function.__module__ == "numpy.linalg" else real_cupy
        if not hasattr(module, function.__name__):
            return NotImplemented
        return on_device(function, getattr(module, function.__name__))(*args, **kwargs)

    def __getitem__(self, index):
        index = _host_index(index)
        if not any(part is Ellipsis for part in index):
            index = (*index, ...)  # one element is then a 0-d view, not a scalar
        return apply(lambda values: values[index], self)

    def __setitem__(self, index, value):
        _refuse_list(value)
        index = _host_index(index)
        apply(lambda values, new: values.__setitem__(index, new), self, value)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __reduce__(self):
        return array, (self.get(order="A"),)


def array(obj, dtype=None, copy=True, order="K", *, ndmin=0, blocking=False):
    """``cupy.array``: the one way from the host, or from another device, to the current device."""
    if isinstance(obj, ndarray) and obj.device.id == devices.current_id():
        values = np.array(obj._values, dtype, copy=copy or None, order=order, ndmin=ndmin)
        if values is obj._values:
            return obj
    else:
        order = "A" if order == "K" else order  # a transfer keeps only plain C or Fortran order
        values = np.array(_unwrap(obj, [], allow_host=True), dtype, order=order, ndmin=ndmin)
    return ndarray(values if memory.allocation_of(values) else memory.upload(values, keep_layout=True))


def apply(function, /, *args, **kwargs):
    """Call a NumPy function on device arrays and scalars, and return its arrays as device arrays."""
    if unsupported := {"where", "initial"} & kwargs.keys():
        raise TypeError(f"CuPy does not take {unsupported}")
    operands = []
    args = _unwrap(args, operands)
    kwargs = {key: _unwrap(value, operands) for key, value in kwargs.items()}
    with np.errstate(all="ignore"):  # a GPU raises no floating-point warnings
        result = function(*args, **kwargs)
    if result is None:  # it worked in place
        _require_current_device(operands)
    return _wrap(result, operands, function.__name__)


def apply_ufunc(function, /, *operands, **kwargs):
    """`apply`, for a function whose positional arguments are all arrays or scalars."""
    for operand in operands:
        _refuse_list(operand)
    _require_current_device(operand for operand in operands if isinstance(operand, ndarray))
    return apply(function, *operands, **kwargs)


@functools.cache
def on_device(function, real_function):
    """A NumPy function as CuPy offers it: for device arrays, and with the parameters of `real_function` only."""
    if isinstance(function, np.ufunc):
        return functools.partial(apply_ufunc, function)
    signature = inspect.signature(real_function) if inspect.isfunction(real_function) else None

    def call(*args, **kwargs):
        if signature:
            for name, value in signature.bind(*args, **kwargs).arguments.items():
                if name in ARRAY_PARAMETERS:
                    _refuse_list(value, unless_of_arrays=True)
        return apply(function, *args, **kwargs)

    return call


def _refuse_list(value, *, unless_of_arrays=False):
    if isinstance(value, list | tuple | range) and not (
        unless_of_arrays and all(isinstance(item, ndarray) for item in value)
    ):
        raise TypeError(f"Unsupported type {type(value)}")


def _unwrap(value, found, *, allow_host=False):
    """Replace device arrays, however nested, by their values, and add them to `found`."""
    if isinstance(value, ndarray):
        found.append(value)
        return value._values
    if type(value) in (list, tuple):
        return type(value)(_unwrap(item, found, allow_host=allow_host) for item in value)
    if isinstance(value, np.ndarray) and not allow_host:
        if value.ndim:
            raise TypeError(f"Unsupported type {type(value)}")
        return value[()]
    return value


def _wrap(result, operands, function_name):
    if isinstance(result, tuple | list):
        return tuple(_wrap(item, operands, function_name) for item in result)
    if not isinstance(result, np.ndarray | np.generic) and function_name not in SCALAR_RESULTS:
        return result
    if memory.allocation_of(result) is not None:  # a view, which may be taken from any device
        return next((operand for operand in operands if operand._values is result), ndarray(result))
    _require_current_device(operands)
    return ndarray(memory.upload(np.asarray(result), keep_layout=function_name in KEEP_LAYOUT))


def _require_current_device(operands):
    for operand in operands:
        devices.require_current(operand.device.id)


def _host_index(index):
    """An index as a tuple that NumPy takes. CuPy accepts lists and NumPy arrays here, unlike anywhere else."""
    found = []
    index = _unwrap(index if isinstance(index, tuple) else (index,), found, allow_host=True)
    _require_current_device(found)
    return index


def _method(applier, function):
    return lambda self, *args, **kwargs: applier(function, self, *args, **kwargs)


def _reflected(function):
    return lambda self, other: apply_ufunc(function, other, self)


def _host_method(function):
    return lambda self, *args: function(self._values, *args)


def _add_methods():
    for name in ARITHMETIC:
        function = getattr(operator, f"__{name}__")
        setattr(ndarray, f"__{name}__", _method(apply_ufunc, function))
        setattr(ndarray, f"__r{name}__", _reflected(function))
        setattr(ndarray, f"__i{name}__", _method(apply_ufunc, getattr(operator, f"__i{name}__")))
    for name in ("lt", "le", "eq", "ne", "ge", "gt", "neg", "pos", "abs", "invert"):
        setattr(ndarray, f"__{name}__", _method(apply_ufunc, getattr(operator, f"__{name}__")))
    for name in HOST_METHODS:
        setattr(ndarray, name, _host_method(getattr(np.ndarray, name)))
    for name in dir(real_cupy.ndarray):
        function = getattr(np.ndarray, name, None)
        if callable(function) and not name.startswith("_") and not hasattr(ndarray, name):
            setattr(ndarray, name, _method(apply, function))


_add_methods()
