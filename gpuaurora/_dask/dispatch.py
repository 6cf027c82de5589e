"""Routes a public call that has a lazy argument."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from gpuaurora._dask.call import DaskCall
from gpuaurora._dask.eager import fit_eagerly, stays_lazy
from gpuaurora._dask.lazy_fit import as_lazy, fit_in_blocks
from gpuaurora._dask.methods import lazy_lr_test


def dispatch_fit(function: Callable[..., Any], arguments: dict[str, Any], eager: bool) -> Any:
    """The result of the public `lstsq`, `glm` or `smooth`: a lazy fit if the chunking allows one, unless `eager`."""
    call = DaskCall.of(function, arguments)
    return fit_in_blocks(call) if stays_lazy(call) and not eager else fit_eagerly(call)


def dispatch_method(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The lazy result of a function under `accepts_dask`, which is a fit's method or `lr_test`."""
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    if "self" in arguments:
        return getattr(as_lazy(args[0]), function.__name__)(*args[1:], **kwargs)
    public = getattr(sys.modules[function.__module__], function.__name__)  # the one that pickle can find
    return lazy_lr_test(public, *map(_with_labels, arguments.values()))


def _with_labels(fit: Any) -> Any:
    """`as_lazy`, with the labels by which `lr_test` checks that two fits have their models in one order."""
    if (lazy := as_lazy(fit)) is not fit:
        lazy._axes = fit._axes
    return lazy
