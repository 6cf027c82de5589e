"""The stand-in for ``cupy.ndarray``, and the way NumPy's functions are applied to it."""

import functools
from types import SimpleNamespace

import cupy as real_cupy
import numpy as np

from . import devices, memory, refusals, streams, subnormals

# CuPy returns new arrays in C order, except from these.
KEEP_LAYOUT = {"asfortranarray", "astype", "copy", "empty", "full", "ones", "zeros"}
KEEP_LAYOUT |= {"empty_like", "full_like", "ones_like", "zeros_like"}
# NumPy answers these with a Python scalar, and CuPy with a 0-d array.
SCALAR_RESULTS = {"allclose", "array_equal", "array_equiv", "count_nonzero"}
# These take host arrays too.
CONVERTING = {"allclose", "isclose"}
# Operators that also have a reflected and an in-place form.
ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "pow": np.power}
ARITHMETIC |= {"floordiv": np.floor_divide, "mod": np.remainder, "divmod": np.divmod, "matmul": np.matmul}
ARITHMETIC |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
ARITHMETIC |= {"lshift": np.left_shift, "rshift": np.right_shift}
COMPARISONS = {"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal}
COMPARISONS |= {"ge": np.greater_equal, "gt": np.greater}
UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
# Methods that return Python objects.
HOST_METHODS = ("__bool__", "__int__", "__float__", "__complex__", "__len__", "__repr__", "__str__", "__format__")
HOST_METHODS += ("tolist", "tobytes")


class Flags(SimpleNamespace):
    def __getitem__(self, name):
        return getattr(self, name.lower())


class ndarray(refusals.OnDevice):
    """A device array. It wraps a NumPy array, since a subclass would be accepted wherever NumPy's own are."""

    __slots__ = ("__weakref__", "_values")
    __hash__ = None
    __array_priority__ = real_cupy.ndarray.__array_priority__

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
        return Flags(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def __cuda_array_interface__(self):
        return {**self._values.__array_interface__, "data": (self.data.ptr, False), "stream": 1}

    def item(self):
        return self._values.item()

    def get(self, stream=None, order="C", out=None, blocking=True):
        if out is None:
            return self._values.copy(order)
        if not (out.flags.c_contiguous or out.flags.f_contiguous):
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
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
        others = [value for value in inputs if not isinstance(value, ndarray | np.ndarray)]
        if not hasattr(real_cupy, ufunc.__name__) or any(hasattr(other, "__array_ufunc__") for other in others):
            return NotImplemented
        if ufunc in COMPARISONS.values():  # a NumPy scalar on the left arrives as an array
            inputs = map(_scalar_if_single, inputs)
        return apply_ufunc(ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        module = real_cupy.linalg if function.__module__ == "numpy.linalg" else real_cupy
        if not hasattr(module, function.__name__):
            return NotImplemented
        return on_device(function, getattr(module, function.__name__))(*args, **kwargs)

    def __getitem__(self, index):
        index = _host_index(index)
        if not any(part is Ellipsis for part in index):
            index = (*index, ...)  # one element is then a 0-d view, not a scalar
        return apply(_index(np.ndarray.__getitem__, index), self)

    def __setitem__(self, index, value):
        if isinstance(value, list | tuple | range):
            raise TypeError(f"Unsupported type {type(value)}")
        apply(_index(np.ndarray.__setitem__, _host_index(index)), self, _as_assigned(value, self))

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __reduce__(self):
        return array, (self.get(order="A"),)


def array(obj, dtype=None, copy=True, order="K", *, ndmin=0, blocking=False):
    """``cupy.array``: the one way from the host, or from another device, to the current device."""
    if isinstance(obj, ndarray) and obj.device.id == devices.current_id():
        values = np.array(obj._values, dtype, copy=copy, order=order, ndmin=ndmin)
        if values is obj._values:
            return obj
        if subnormals.converts(obj.dtype, values.dtype):
            values[...] = subnormals.cast(obj._values, values.dtype)
    else:
        order = "A" if order == "K" else order  # a transfer keeps only plain C or Fortran order
        host = _unwrap(obj, found := [], allow_host=True)
        if found and not all(isinstance(leaf, ndarray) for leaf in _leaves(obj)):
            raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")
        values = np.array(host, dtype, order=order, ndmin=ndmin)
        if any(subnormals.converts(part.dtype, values.dtype) for part in found):
            values[...] = subnormals.flushed(np.array(_unwrap(obj, [], flush=True), dtype))
    return ndarray(values if memory.allocation_of(values) else memory.upload(values, keep_layout=True))


def apply(function, /, *args, **kwargs):
    """Call a NumPy function on device arrays and scalars, and return its arrays as device arrays."""
    if unsupported := {"where", "initial"} & kwargs.keys():
        raise TypeError(f"CuPy does not take {unsupported}")
    name, operands = function.__name__, []

    def run(flush):
        operands.clear()
        values = _unwrap(args, operands, flush=flush)
        options = {key: _unwrap(value, operands, flush=flush and key != "out") for key, value in kwargs.items()}
        with np.errstate(all="ignore"):  # a GPU raises no floating-point warnings
            result = function(*values, **options)
        if not flush or (clean := subnormals.flushed(result)) is result:
            return result
        if isinstance(result, np.generic):
            return clean
        result[...] = clean
        return result

    result = run(flush=name not in subnormals.MOVES and name not in subnormals.UNTOUCHED)
    is_move = name in subnormals.MOVES and hasattr(result, "dtype")
    if is_move and any(subnormals.converts(operand.dtype, result.dtype) for operand in operands):
        result = run(flush=True)
    if result is None:  # it worked in place
        _require_current_device(operands)
    return _wrap(result, operands, name)


def apply_ufunc(ufunc, method, /, *operands, **kwargs):
    if method == "__call__" and len(operands) > ufunc.nin:
        operands, kwargs = operands[: ufunc.nin], {"out": operands[ufunc.nin :], **kwargs}
    refusals.check_ufunc(ufunc, method, operands, kwargs)
    _require_current_device(operand for operand in operands if isinstance(operand, ndarray))
    return apply(ufunc if method == "__call__" else getattr(ufunc, method), *operands, **kwargs)


class Ufunc:
    def __init__(self, ufunc):
        self._ufunc, self.__name__ = ufunc, ufunc.__name__
        for method in (*refusals.UFUNC_METHODS, "outer"):
            setattr(self, method, functools.partial(apply_ufunc, ufunc, method))

    def __call__(self, *operands, **kwargs):
        return apply_ufunc(self._ufunc, "__call__", *operands, **kwargs)


@functools.cache
def on_device(function, real_function):
    """A NumPy function or method as CuPy offers it: for device arrays, and with the parameters of `real_function`."""
    if isinstance(function, np.ufunc):
        return Ufunc(function)
    name, signature = function.__name__, refusals.signature_of(real_function)

    def call(*args, **kwargs):
        if name in CONVERTING:
            args = (*(value if refusals.is_operand(value) else array(value) for value in args[:2]), *args[2:])
        elif signature:
            refusals.check_call(name, signature, args, kwargs)
        if name == "copyto":
            args = (args[0], _as_assigned(args[1], args[0]), *args[2:])
        result = apply(function, *args, **kwargs)
        if name == "unravel_index":
            return tuple(part.astype(args[0].dtype, copy=False) for part in result)
        return result

    return call


def _index(method, index):
    def call(values, *new):
        return method(values, index, *new)

    call.__name__ = method.__name__
    return call


def _scalar_if_single(value):
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


def _as_assigned(value, target):
    """`value`, with zeros for what the cast to the dtype of `target` loses."""
    if not isinstance(value, ndarray) or not subnormals.converts(value.dtype, target.dtype):
        return _scalar_if_single(value)
    devices.require_current(value.device.id)
    return _Borrowed(subnormals.cast(value._values, target.dtype))


class _Borrowed(ndarray):
    """Values on their way into an array, which take no memory on the device."""

    __slots__ = ()
    device = property(lambda self: devices.Device())


def _leaves(value):
    return [leaf for item in value for leaf in _leaves(item)] if type(value) in (list, tuple) else [value]


def _unwrap(value, found, *, allow_host=False, flush=False):
    """Replace device arrays, however nested, by their values, and add them to `found`."""
    if isinstance(value, ndarray):
        found.append(value)
        return subnormals.flushed(value._values) if flush else value._values
    if type(value) in (list, tuple):
        return type(value)(_unwrap(item, found, allow_host=allow_host, flush=flush) for item in value)
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError(f"Unsupported type {type(value)}")
    return value


def _wrap(result, operands, function_name):
    if isinstance(result, tuple | list):
        return tuple(_wrap(item, operands, function_name) for item in result)
    if not isinstance(result, np.ndarray | np.generic) and function_name not in SCALAR_RESULTS:
        return result
    is_view = memory.allocation_of(result) is not None
    if is_view and not result.size and function_name in ("diagonal", "ravel", "reshape"):
        result = np.lib.stride_tricks.as_strided(result, strides=(0,) * result.ndim)  # as in a new empty array
    if is_view:  # which may be taken from any device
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


def _operator(ufunc):
    def call(self, other):
        if refusals.defers(other, self.__array_priority__):
            return NotImplemented
        return ufunc(self, other)

    return call


def _reflected(ufunc):
    return lambda self, other: ufunc(other, self)


def _in_place(ufunc):
    return lambda self, other: apply_ufunc(ufunc, "__call__", self, other, out=self)


def _unary(ufunc):
    return lambda self: apply_ufunc(ufunc, "__call__", self)


def _host_method(function):
    return lambda self, *args: function(self._values, *args)


def _add_methods():
    for form, ufuncs, method in (
        ("__{}__", ARITHMETIC | COMPARISONS, _operator),
        ("__r{}__", ARITHMETIC, _reflected),
        ("__i{}__", ARITHMETIC, _in_place),
        ("__{}__", UNARY, _unary),
    ):
        for name, ufunc in ufuncs.items():
            setattr(ndarray, form.format(name), method(ufunc))
    for name in HOST_METHODS:
        setattr(ndarray, name, _host_method(getattr(np.ndarray, name)))
    for name in dir(real_cupy.ndarray):
        function = getattr(np.ndarray, name, None)
        if callable(function) and not name.startswith("_") and not hasattr(ndarray, name):
            setattr(ndarray, name, on_device(function, getattr(real_cupy.ndarray, name)))


_add_methods()
