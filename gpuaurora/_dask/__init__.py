"""Calls on Dask arrays. This package builds graphs of ordinary calls and primitives, for the caller's scheduler."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from gpuaurora._dask import methods
from gpuaurora._dask.job import Job
from gpuaurora._dask.lazy_fit import as_lazy, fit_in_blocks
from gpuaurora._dask.rows import fit_now, stays_lazy


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], now: bool = False) -> Any:
    """What a function under `accepts_dask` gives for these arguments, of which some are lazy."""
    arguments = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    if "self" in arguments:
        return getattr(as_lazy(args[0]), function.__name__)(*args[1:], **kwargs)
    function = getattr(sys.modules[function.__module__], function.__name__)  # the one that pickle can find
    if function.__name__ == "lr_test":
        return methods.lr_test(function, *map(as_lazy, arguments.values()))
    job = Job.of(function, arguments)
    return fit_in_blocks(job) if stays_lazy(job) and not now else fit_now(job)
