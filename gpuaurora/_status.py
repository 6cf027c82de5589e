"""The status of each model, and the package's warnings and errors."""

import operator
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any

_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"


def _by_value(name: str, reflected: bool = False) -> Callable[[IntEnum, Any], Any]:
    operation = getattr(operator, f"__{name}__")
    return lambda self, other: operation(other, int(self)) if reflected else operation(int(self), other)


class _Code(IntEnum):
    """An IntEnum that works with the operators of NumPy, CuPy and Dask arrays.

    CuPy refuses every subclass of `int`, but defers to an operand of higher `__array_priority__`, which here repeats
    the operation with a plain `int`. NumPy defers too, so arithmetic must be defined as well as comparisons. An
    `__array_ufunc__` would break Dask's operators.
    """

    __array_priority__ = 1000.0


for _name in _COMPARISONS + _ARITHMETIC:
    setattr(_Code, f"__{_name}__", _by_value(_name))
for _name in _ARITHMETIC:
    setattr(_Code, f"__r{_name}__", _by_value(_name, reflected=True))


class Status(_Code):
    """The outcome for one model. Where two apply, the larger is reported.

    Attributes
    ----------
    OK : 0
        The model was fitted, and its columns are independent.
    RANK_DEFICIENT : 1
        Some columns are aliased, and the fit is that of the others.
    TOO_FEW_ROWS : 2
        There are fewer usable rows than `min_rows`. Every estimate is NaN.
    INVALID_DATA : 3
        There is a NaN, an infinity, a negative weight, or a `y` outside the family's range. Every estimate is NaN.
    NOT_CONVERGED : 4
        The iteration reached its limit, or made no further progress. The fields describe the last iterate.
    SEPARATED : 5
        No finite estimate exists. `stderr` is NaN for the coefficients that diverge.
    """

    OK = 0
    RANK_DEFICIENT = 1
    TOO_FEW_ROWS = 2
    INVALID_DATA = 3
    NOT_CONVERGED = 4
    SEPARATED = 5


class Pending(IntEnum):
    """Internal codes for models that need more work. They share the status array, and never reach the caller."""

    REFINING = 8  # iterative refinement has not finished
    RESCALE = 9  # sums of squares overflow or underflow, so the data must be scaled
    RETRY = 10  # this route did not finish the model: least squares refits it by QR, and IRLS goes on


STATUS_CODES = 16  # exceeds every code of Status and Pending
NOT_OK_CODES = slice(1, len(Status))  # the codes of the statuses other than OK


class FitWarning(UserWarning):
    """Some models in a call have a status other than ``OK``."""


class FitError(RuntimeError):
    """Raised in place of `FitWarning` under ``on_status="raise"``."""


class DeviceError(RuntimeError):
    """The GPU that was asked for cannot be used."""


class DeviceWarning(UserWarning):
    """A GPU is present but cannot be used, or the CPU's compiler fails, so the work runs on a slower device."""


def callers_level() -> int:
    """The `stacklevel` that attributes a warning to the first frame outside this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    return level
