"""The caller's functions, as the minimisers see them: counted, checked, and in the arrays of one device."""

import math
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.choice import destination_of
from gpuaurora._interop.base import Library
from gpuaurora._interop.library import library_of, name_of, plain
from gpuaurora._interop.streams import on_stream_of
from gpuaurora._types import Array, ArrayLike, Shape
from gpuaurora.optimization._library import as_argument, open_for_loss, requested

UserFunction = Callable[..., Any]


def number(name: str, value: Any, least: float, strict: bool = False) -> float:
    """A finite number of at least `least`, or if `strict` above it."""
    if not isinstance(value, numbers.Real) or not least <= float(value) < math.inf or (strict and value == least):
        raise ValueError(
            f"{name} must be a finite number {'above' if strict else 'of at least'} {least}, not {value!r}"
        )
    return float(value)


def check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function) and (function is not None or name == "loss_fn"):
            raise TypeError(f"{name} must be a function, not {function!r}")


def _start(init_params: ArrayLike) -> Array:
    start = plain(init_params, "init_params")
    if start.ndim > 2 or start.shape[-1:] == (0,):
        raise ValueError(f"init_params must have shape (p,), or (B, p) for a batch, with p > 0; not {start.shape}")
    return start if start.ndim else start[None]


class Objective:
    """A loss with its extra arguments. Its methods must be called within `activate`."""

    def __init__(self, loss_fn: UserFunction, init_params: ArrayLike, backend: object, args: Any, kwargs: Any) -> None:
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, not {type(args).__name__}: for one argument, pass args=(value,)")
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
        self.loss_fn, self._given = loss_fn, (tuple(args), dict(kwargs or {}))
        self.start_library, self._start = library_of(init_params, "init_params"), _start(init_params)
        self.batch: Shape = self._start.shape[:-1]
        self.nfev = 0
        self.first_value: Array | None = None  # the loss at the start, if finding its library took a call

        known = (init_params, *args, *self._given[1].values())
        name = requested(backend)
        # NumPy parameters could not meet data from another library, so those decide the first call.
        first = name or next((found for found in map(name_of, known) if found not in (None, "numpy")), "numpy")
        self._bind(open_for_loss(first, *known))
        if name is None:
            with self.activate():
                value = self.call(loss_fn, self.start())
                self.nfev += 1
                if (name := name_of(value) or first) == first:
                    self.first_value = self.as_value(value)
            if name != first:
                self._bind(open_for_loss(name, value))

    def _bind(self, library: Library) -> None:
        self.backend = destination_of([]) if library.backend.on_host else library.backend
        self.library, self.xp = library, self.backend.xp
        with self.activate():
            self.args = tuple(as_argument(library, value) for value in self._given[0])
            self.kwargs = {key: as_argument(library, value) for key, value in self._given[1].items()}

    @contextmanager
    def activate(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.backend.activate())
            if self.library.is_foreign and not self.backend.on_host:  # the start and the data may be CuPy's
                stack.enter_context(on_stream_of(self.library, [self.xp.cuda.get_current_stream()]))
            stack.enter_context(self.library.context())
            # A loss may use JAX whatever it is given, and one float32 trace of a compiled loss breaks later ones.
            if sys.modules.get("jax") is not None:
                stack.enter_context(sys.modules["jax"].enable_x64(True))
            yield

    def start(self) -> Array:
        """A new copy of the starting point."""
        return self.xp.array(as_float64(self.backend.put(self._start)), order="C")

    def call(self, function: UserFunction, x: Array) -> Any:
        """Call one of the caller's functions, which may keep `x` or write to it."""
        return function(self.library.give(x), *self.args, **self.kwargs)

    def receive(self, returned: Any, name: str, shape: Shape) -> Array:
        """What the function `name` returned, as a C-contiguous array of doubles on this device."""
        if returned is None:
            raise TypeError(f"{name} returned None")
        array = returned if type(returned) is np.ndarray and returned.dtype == float else plain(returned, name)
        if array.shape != shape:
            if self.batch or array.size != math.prod(shape):
                mend = "; a 2-D start is a batch, so for one problem pass a 1-D start" if self.batch else ""
                if name == "loss_fn" and array.ndim == len(shape) + 1:
                    mend += ". If these are residuals, sum their squares, or fit the model with ga.curve_fit"
                raise ValueError(
                    f"{name} must return shape {shape} for init_params of shape {self._start.shape}, "
                    f"but returned shape {array.shape}{mend}"
                )
            array = array.reshape(shape)
        return self.xp.asarray(as_float64(self.backend.put(array)), order="C")

    def as_value(self, returned: Any) -> Array:
        if isinstance(returned, float) and self.backend.on_host and not self.batch:  # checks can outlast a loss
            return np.array(returned)
        if isinstance(returned, tuple):
            raise TypeError("loss_fn must return the loss alone, not a tuple: pass a gradient as grad_fn")
        return self.receive(returned, "loss_fn", self.batch)

    def value(self, x: Array) -> Array:
        self.nfev += 1
        return self.as_value(self.call(self.loss_fn, x))

    def deliver(self, array: Array) -> Any:
        """An array for the caller, in the library of the start; or a Python number, if it is a single problem's."""
        return self.start_library.adopt(array) if array.ndim else array.item()
