"""Notices Dask arrays among a call's arguments, without importing Dask."""

import importlib
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def dask_array(value: Any) -> Any:
    """`value` if it is a Dask array, or the one that an xarray object wraps; otherwise None."""
    if not hasattr(type(value), "__dask_graph__"):
        return None
    kind = getattr(sys.modules.get("dask.array"), "Array", ())
    if hasattr(type(value), "dims") and value.chunks is not None:
        value = getattr(value, "data", None)
    return value if isinstance(value, kind) else None


def computed(value: Any) -> Any:
    """`value`, or its contents if it is lazy."""
    return value if (array := dask_array(value)) is None else array.compute()


def held_name(value: Any) -> str | None:
    """The attribute in which a layout or a family holds an input that may be lazy."""
    return getattr(type(value), "_lazy_input", None)


def is_lazy(value: Any) -> bool:
    """Whether `value` is or holds a Dask array, or is a fit that waits on some."""
    if name := held_name(value):
        value = getattr(value, name)
    return hasattr(type(value), "_lazy_fit") or dask_array(value) is not None


def accepts_dask(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Hands a call with any lazy argument to `gpuaurora._dask`."""

    @wraps(function)
    def dispatch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if "dask.array" in sys.modules and any(map(is_lazy, (*args, *kwargs.values()))):
            return importlib.import_module("gpuaurora._dask").call(function, args, kwargs)
        return function(*args, **kwargs)

    return dispatch


def at_once(function: Callable[..., Result], **arguments: Any) -> Result:
    """A fitting call that gives an ordinary fit, however its arguments are chunked."""
    if any(map(is_lazy, arguments.values())):
        return importlib.import_module("gpuaurora._dask").call(function, (), arguments, now=True)
    return function(**arguments)
