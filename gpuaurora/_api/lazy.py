"""The entry points for calls with Dask arguments. Each imports `_dask` on use, since that imports Dask."""

from collections.abc import Callable
from typing import Any

from gpuaurora._batch.lazy import any_lazy


def fit_lazy_arguments(function: Callable[..., Any], arguments: dict[str, Any], eager: bool = False) -> Any:
    """`lstsq`, `glm` or `smooth`. The fit is lazy if the chunking allows that, unless `eager`."""
    from gpuaurora._dask.dispatch import dispatch_fit

    return dispatch_fit(function, arguments, eager)


def fit_now(function: Callable[..., Any], **arguments: Any) -> Any:
    """Call `lstsq` or `glm`, and get an ordinary fit, however the arguments are chunked."""
    return fit_lazy_arguments(function, arguments, True) if any_lazy((), arguments) else function(**arguments)


def call_lazy_method(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A fit's method, or `lr_test`."""
    from gpuaurora._dask.dispatch import dispatch_method

    return dispatch_method(function, args, kwargs)
