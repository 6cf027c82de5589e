"""Detects Dask arrays among a call's arguments, without importing Dask, and diverts such calls."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

MethodArguments = ParamSpec("MethodArguments")
Returned = TypeVar("Returned")

# The code that builds Dask graphs imports the fits, whose methods import this module. So the package's `__init__`
# supplies it, through `set_lazy_handler`.
_method_handler: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def set_lazy_handler(handler: Callable[..., Any]) -> None:
    """`accepts_dask` will call ``handler(function, args, kwargs)``."""
    global _method_handler  # noqa: PLW0603
    _method_handler = handler


def dask_array(value: Any) -> Any:
    """`value` if it is a Dask array, or the one that an xarray object wraps; otherwise None."""
    if not hasattr(type(value), "__dask_graph__"):
        return None
    kind = getattr(sys.modules.get("dask.array"), "Array", ())
    if hasattr(type(value), "dims") and value.chunks is not None:
        value = getattr(value, "data", None)
    return value if isinstance(value, kind) else None


def computed(value: Any) -> Any:
    """`value`, computed if it is a Dask array."""
    return value if (array := dask_array(value)) is None else array.compute()


def held_name(value: Any) -> str | None:
    """The attribute in which a layout or a family holds an input that may be lazy."""
    return getattr(type(value), "_lazy_input", None)


def is_lazy(value: Any) -> bool:
    """Whether `value` is or holds a Dask array, or is a lazy fit."""
    if name := held_name(value):
        value = getattr(value, name)
    return hasattr(type(value), "_lazy_fit") or dask_array(value) is not None


def any_lazy(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return "dask.array" in sys.modules and any(map(is_lazy, (*args, *kwargs.values())))


def accepts_dask(function: Callable[MethodArguments, Returned]) -> Callable[MethodArguments, Returned]:
    """For a fit's method, or a function of fits: a call with any lazy argument gives a lazy result."""

    @wraps(function)
    def dispatch(*args: MethodArguments.args, **kwargs: MethodArguments.kwargs) -> Returned:
        return _method_handler(function, args, kwargs) if any_lazy(args, kwargs) else function(*args, **kwargs)

    return dispatch
