"""The arguments that NumPy takes and CuPy does not. tests/gpu/test_manners.py holds these rules to the real CuPy."""

import inspect

import numpy as np

from .memory import DEVICE_DTYPES

# These types exactly, so that an IntEnum is none of them.
SCALARS = {bool, int, float, complex, *(np.dtype(code).type for code in DEVICE_DTYPES)}
UFUNC_OPTIONS = {"out", "dtype", "casting"}
UFUNC_METHODS = {"reduce": "add multiply", "accumulate": "add multiply", "reduceat": "add"}
UFUNC_METHODS["at"] = "add subtract maximum minimum bitwise_and bitwise_or bitwise_xor"


class OnDevice:
    """The base of the stand-in array."""

    __slots__ = ()


def is_operand(value):
    return isinstance(value, OnDevice) or type(value) in SCALARS


def _is_device_array(value):
    return isinstance(value, OnDevice)


def _is_device_arrays(value):
    return _is_device_array(value) or (isinstance(value, list | tuple) and all(map(_is_device_array, value)))


def _is_optional_operand(value):
    return value is None or is_operand(value)


def _is_counts(value):
    return all(map(_is_counts, value)) if isinstance(value, list | tuple) else isinstance(value, int | np.integer)


# What a parameter takes, by CuPy's name for it
TAKES = {
    **dict.fromkeys(["A", "a", "a1", "a2", "arr", "array", "ary", "condition", "dst", "m"], _is_device_array),
    **dict.fromkeys(["element", "test_elements", "prototype"], _is_device_array),
    **dict.fromkeys(["arrays", "tup"], _is_device_arrays),
    **dict.fromkeys(["a_max", "a_min", "b", "fill_value", "max", "min", "src"], _is_optional_operand),
    **dict.fromkeys(["x", "x1", "x2", "y"], _is_optional_operand),
    "indices": lambda value: is_operand(value) or isinstance(value, list | tuple | range),
    "kind": lambda value: value in (None, "stable"),
    "repeats": lambda value: _is_device_array(value) or _is_counts(value),
    "shape": lambda value: not isinstance(value, OnDevice),
    "v": lambda value: isinstance(value, OnDevice | int | float),
}


def signature_of(real_function):
    """That of a compiled function is the first line of its docstring. None if it has neither."""
    if inspect.isfunction(real_function):
        return inspect.signature(real_function)
    parameters = (real_function.__doc__ or "").partition("\n")[0].partition("(")[2].rpartition(")")[0]
    try:
        return inspect.signature(eval(f"lambda {parameters}: None", {})) if parameters else None
    except (SyntaxError, NameError):  # it has C types
        return None


def check_call(name, signature, args, kwargs):
    given = signature.bind(*args, **kwargs).arguments
    for parameter, value in given.items():
        if parameter in TAKES and not TAKES[parameter](value):
            raise TypeError(f"Unsupported type {type(value)} for {parameter} of {name}")
    if given.get("dtype") is not None and not np.dtype(given["dtype"]).isnative:
        raise ValueError("CuPy has only the machine's own byte order")
    is_single = bool(args) and _is_device_array(args[0]) and not args[0].ndim
    if is_single and given.get("axis") is not None and name != "expand_dims":
        raise np.exceptions.AxisError(given["axis"], 0)


def check_ufunc(ufunc, method, operands, kwargs):
    if ufunc.__name__ not in UFUNC_METHODS.get(method, ufunc.__name__).split():
        raise NotImplementedError(f"`cupy_{ufunc.__name__}.{method}` is not supported yet")
    if method != "__call__":
        return
    if unknown := kwargs.keys() - UFUNC_OPTIONS:
        raise TypeError(f"Wrong arguments {unknown}")
    for operand in operands:
        if not (is_operand(operand) or (operand is None and ufunc in (np.equal, np.not_equal))):
            raise TypeError(f"Unsupported type {type(operand)}")
    is_unsigned = any(getattr(operand, "dtype", None) == np.uint64 for operand in operands)
    if any(type(operand) is int and not -(2**63) <= operand < 2 ** (63 + is_unsigned) for operand in operands):
        raise OverflowError("Python int too large to convert to C long")


def defers(other, priority):
    """Whether an operator leaves the work to the reflected one of `other`."""
    if hasattr(other, "__array_ufunc__"):
        return other.__array_ufunc__ is None
    return getattr(other, "__array_priority__", 0) > priority
