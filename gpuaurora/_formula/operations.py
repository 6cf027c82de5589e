"""What operators and functions do in a term.

A column keeps its type until arithmetic needs numbers. Those are floats, with time in days, so that integers cannot
overflow and booleans add up as they do in R.
"""

import datetime
import numbers
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues
from formulaic.transforms import TRANSFORMS

from gpuaurora._batch.arguments import check_width
from gpuaurora._formula.table import in_days, sorted_levels

TermFunction = Callable[..., Any]

_ARITHMETIC = {
    "Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Div": operator.truediv, "Pow": operator.pow,
    "FloorDiv": operator.floordiv, "Mod": operator.mod, "MatMult": operator.matmul,
}  # fmt: skip
_BITWISE: dict[str, TermFunction] = {
    "BitAnd": operator.and_, "BitOr": operator.or_, "BitXor": operator.xor,
    "LShift": np.left_shift, "RShift": np.right_shift,
}  # fmt: skip
_COMPARISONS = {
    "Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt,
    "GtE": operator.ge, "Is": operator.is_, "IsNot": operator.is_not,
}  # fmt: skip
_SCALARS = (
    (bool, "b"), (numbers.Integral, "i"), (numbers.Real, "f"), (datetime.date, "M"), (datetime.timedelta, "m"),
)  # fmt: skip
_OPERATORS = ("add", "sub", "subtract", "mul", "multiply", "pow", "rpow")  # as methods of a series
_BASES = ("bs", "cc", "cr", "cs", "poly", "hashed")  # whose arguments say how many columns they make


@dataclass
class Levels:
    """The result of ``C()``. It is coded by contrasts later, once the rows with missing values are dropped."""

    values: pd.Categorical
    name: Any
    contrasts: Any = None
    declared: Any = None
    spans_intercept: bool = True


def categorical(data: Any, contrasts: Any = None, *, levels: Any = None, spans_intercept: bool = True) -> Levels:
    series = pd.Series(data.values if isinstance(data, Levels) else data)
    values = series.array if isinstance(series.array, pd.Categorical) else sorted_levels(np.asarray(series))
    return Levels(values, series.name, contrasts, None if levels is None else list(levels), spans_intercept)


FUNCTIONS = TRANSFORMS | {"C": categorical, "exp10": lambda x: 10.0**x}  # formulaic's exp10 is x to the power 10


def _is_array(value: Any) -> bool:
    return isinstance(value, pd.Series | np.ndarray) and not isinstance(value, FactorValues)


def _kind(value: Any) -> str:
    """The NumPy dtype kind of an array or a scalar, with "O" for all that is neither a number nor a time."""
    if _is_array(value) or isinstance(value, np.generic):
        return value.dtype.kind if value.dtype.kind in "biufMm" else "O"
    return next((letter for kind, letter in _SCALARS if isinstance(value, kind)), "O")


def as_numbers(value: Any) -> Any:
    """Arrays of integers or booleans as floats, and times as days. Anything else is returned unchanged."""
    kind = _kind(value)
    if kind not in "Mm":
        return value.astype(float) if kind in "biu" and _is_array(value) else value
    times = pd.Series(value if _is_array(value) else [value])
    times = pd.to_datetime(times, utc=True).dt.tz_localize(None) if kind == "M" else times
    days = in_days(times.to_numpy())
    return pd.Series(days, times.index) if _is_array(value) else days[0]


def _as_integers(value: Any) -> Any:
    """An array of whole numbers as int64. pandas holds an integer column as floats if a value is missing."""
    if _is_array(value) and _kind(value) in "iuf" and (value % 1 == 0).all() and (abs(value) < 2**63).all():
        return value.astype(np.int64)
    return value


def binary(name: str, left: Any, right: Any) -> Any:
    kinds = {_kind(left), _kind(right)}
    if name in ("In", "NotIn"):
        if _is_array(left) or _is_array(right):
            raise TypeError("`in` does not go row by row: write column.isin([...])")
        return (left in right) == (name == "In")
    if name in _BITWISE:
        if name == "BitXor" and kinds != {"b"}:
            raise TypeError("a power is written **, not ^")
        return _BITWISE[name](_as_integers(left), _as_integers(right))
    function: TermFunction = _COMPARISONS.get(name) or _ARITHMETIC[name]
    if name in _COMPARISONS and (kinds.isdisjoint("Mm") or "O" in kinds):
        # Text columns were trimmed as they were read, so trim the constant too.
        return function(*(side.strip() if isinstance(side, str) else side for side in (left, right)))
    if kinds <= set("Mm"):
        with suppress(TypeError):  # two dates have no sum, but their days do
            return function(left, right)
    if kinds == {"i"} and name in ("Sub", "FloorDiv", "Mod"):  # exact for identifiers and nanoseconds
        return function(*(pd.Series(side, dtype=np.int64) if _is_array(side) else side for side in (left, right)))
    if name == "Mult" and any(isinstance(side, pd.Series) and _kind(side) == "O" for side in (left, right)):
        raise TypeError("text cannot be multiplied")
    return function(as_numbers(left), as_numbers(right))


def unary(name: str, value: Any) -> Any:
    if name == "Invert" and _is_array(value) and _kind(value) != "b":
        if not np.isin(value, (0, 1)).all():
            raise TypeError("~ takes booleans, or 0 and 1")
        return value == 0
    function: Any = {"Invert": operator.invert, "Not": operator.not_, "USub": operator.neg, "UAdd": operator.pos}[name]
    return function(as_numbers(value) if name in ("USub", "UAdd") else value)


def _check_basis(function: TermFunction, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    for name in (name for name in _BASES if function is FUNCTIONS[name]):
        sizes = [*args[1:2], *(options.get(size) for size in ("df", "degree", "levels"))]
        sizes.append(np.size(options.get("knots", ())))
        check_width(max(size for size in sizes if isinstance(size, numbers.Real)), f"{name}()")  # type: ignore[arg-type]


def _transform(function: TermFunction, state: dict[str, Any], x: Any, *args: Any, **options: Any) -> Any:
    """Apply one of formulaic's stateful transforms. NaN and infinity pass through, and do not affect the state."""
    if not _is_array(x) or x.ndim != 1 or _kind(x) != "f" or (finite := np.isfinite(np.asarray(x))).all():
        return function(x, *args, _state=state, **options)
    x = np.asarray(x)
    if not finite.any():
        return x
    if not state:
        function(x[finite], *args, _state=state, **options)
    result = function(np.where(finite, x, x[finite.argmax()]), *args, _state=state, **options)
    for columns in result.values() if isinstance(result, dict) else [result]:
        np.asarray(columns).T[..., ~finite] = x[~finite]
    return result


def _is_numerical(function: TermFunction) -> bool:
    """Whether `function` is one of NumPy, SciPy or formulaic that takes numbers."""
    if isinstance(function, np.ufunc) or any(function is known for known in FUNCTIONS.values()):
        return True
    return function is not np.isin and str(getattr(function, "__module__", "")).startswith(("numpy", "scipy"))


def _unless_rounded(value: Any) -> Any:
    is_small = _is_array(value) and (_kind(value) == "b" or (_kind(value) in "iu" and (abs(value) < 2**53).all()))
    return as_numbers(value) if is_small else value


def _with_suitable_types(function: TermFunction, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Call `function` on floats, which cannot wrap around. If it raises, retry with the original types, then days."""
    first = as_numbers if _is_numerical(function) else _unless_rounded
    errors: dict[tuple[str, ...], Exception] = {}
    for convert in (first, lambda value: value, as_numbers):
        converted = list(map(convert, args))
        if (kinds := tuple(map(_kind, converted))) not in errors:
            try:
                return function(*converted, **options)
            except (TypeError, IndexError, ValueError) as error:
                errors[kinds] = error
    raise next(iter(errors.values()))


def call_in_term(
    state: dict[int, Any], rows: int, number: int, function: TermFunction, /, *args: Any, **options: Any
) -> Any:
    """Run call `number` of a term. ``state[number]`` keeps what it learnt from the fitted rows, such as a mean."""
    if function is categorical:
        return categorical(*args, **options)
    _check_basis(function, args, options)
    if getattr(function, "__is_stateful_transform__", False):
        return _transform(function, state.setdefault(number, {}), *map(as_numbers, args), **options)
    if number in state:
        return state[number]
    owner = getattr(function, "__self__", None)
    if isinstance(owner, pd.Series) and function.__name__ in _OPERATORS and _kind(owner) in "biu":
        function = getattr(as_numbers(owner), function.__name__)
    result = _with_suitable_types(function, args, options)
    inputs: tuple[Any, ...] = (owner, *args)
    if pd.api.types.is_scalar(result) and any(_is_array(each) and each.shape[:1] == (rows,) for each in inputs):
        state[number] = result  # such as a mean, which new rows must not change
    return result
