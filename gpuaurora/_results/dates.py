"""Lets `smooth` and its fit's methods take dates and durations, which they count in days."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from gpuaurora._batch.lazy import dask_array
from gpuaurora._interop.labelled import Axes
from gpuaurora._layouts.times import DURATIONS, MISSING, NAIVE, ZONED, Times, as_times, kind_of_times
from gpuaurora._types import Array

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_DAY = 86400  # seconds


def _times(values: Any, name: str) -> Times:
    """`as_times`, for any shape."""
    if np.ndim(values) == 1:
        return as_times(values, name)
    array = np.asanyarray(values)
    times = as_times(array.ravel(), name)
    return times._replace(ticks=times.ticks.reshape(array.shape))


class Calendar(NamedTuple):
    """How a fit counts time in days."""

    kind: str
    second: int = 0  # the one at which the count starts, from 1970 in UTC

    @classmethod
    def of(cls, x: Any, kind: str) -> "Calendar":
        """Days since 1970 resolve a microsecond. Times within one day may need more, so count from their start."""
        if dask_array(x) is not None:
            return cls(kind)
        ticks, tick = _times(x, "x")
        known = ticks[ticks != MISSING]
        is_brief = known.size and (int(known.max()) - int(known.min())) * tick < _DAY
        return cls(kind, int(known.min()) * tick // 1 if is_brief else 0)

    @property
    def origin(self) -> Any:
        return np.timedelta64(self.second, "s") if self.kind == DURATIONS else np.datetime64(self.second, "s")

    def days(self, values: Any, name: str) -> Array:
        """The days since `origin`, with NaN for a missing time."""
        if (kind := kind_of_times(values, name)) != self.kind and np.size(values):
            mend = "give both a time zone, or neither" if {kind, self.kind} == {NAIVE, ZONED} else "pass the same kind"
            raise TypeError(f"x holds {self.kind}, but {name} holds {kind or 'no times'}: {mend}")
        if (lazy := dask_array(values)) is not None:
            return lazy.map_blocks(self.days, name, meta=np.empty((0,) * lazy.ndim))
        ticks, tick = _times(values, name)
        start, rest = divmod(self.second, tick)
        return np.where(ticks == MISSING, np.nan, (ticks - start - float(rest / tick)) / float(_DAY / tick))


def counts_days(smooth: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Makes `smooth` take dates as `x` and `knots`, and its fit remember how it counted them."""
    signature = inspect.signature(smooth)

    @wraps(smooth)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if (kind := kind_of_times(args[0] if args else kwargs.get("x"))) is None:
            return smooth(*args, **kwargs)
        given: Any = signature.bind(*args, **kwargs).arguments
        calendar = Calendar.of(given["x"], kind)
        days = {
            name: calendar.days(given[name], name) for name in ("x", "knots") if kind_of_times(given.get(name), name)
        }
        fit: Any = smooth(**given | days)  # type: ignore[call-arg]
        fit._axes = Axes({}, calendar=calendar)
        return fit

    return call


def in_units_of_x(fit: Any, x_new: Any) -> Any:
    """New points as numbers. They must be times if, and only if, the fit's were."""
    if calendar := fit._axes and fit._axes.calendar:
        return calendar.days(x_new, "x_new")
    if kind := kind_of_times(x_new, "x_new"):
        raise TypeError(f"x holds numbers, but x_new holds {kind}: pass the same kind")
    return x_new


def takes_dates(method: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """For a spline's method, whose first argument is `x_new`."""

    @wraps(method)
    def call(self: Any, x_new: Any, *args: Any, **kwargs: Any) -> Returned:
        return method(self, in_units_of_x(self, x_new), *args, **kwargs)  # type: ignore[arg-type]

    return call  # type: ignore[return-value]
