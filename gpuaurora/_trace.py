"""Runs scalar formulas on NumPy arrays, or prints them as CUDA.

A traced function is ordinary NumPy code that treats every entry alike: operators, the ufuncs in `_CUDA_FORMS`,
`np.where` and `iterate`. Called on `Symbol`s, it records a C++ statement for each operation.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

Value: TypeAlias = Any  # a number, a NumPy array or a Symbol

_CONDITIONS = {
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "bitwise_and": "{} && {}",
    "bitwise_or": "{} || {}",
    "invert": "!{}",
    "isfinite": "isfinite({})",
    "isnan": "isnan({})",
}
_CUDA_FORMS = {
    **_CONDITIONS,
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "absolute": "fabs({})",
    "fmin": "fmin({}, {})",
    "fmax": "fmax({}, {})",
    "gammaln": "lgamma({})",
    **{name: name + "({})" for name in ("sqrt", "exp", "expm1", "log", "log1p", "erfcx")},
}


class Symbol(NDArrayOperatorsMixin):
    """A double or a bool in the function that is being printed."""

    def __init__(self, name: str, kind: str, lines: list[str]) -> None:
        self.name, self.kind, self.lines = name, kind, lines

    def define(self, expression: str, kind: str = "double") -> "Symbol":
        """Add a variable to the same function."""
        name = f"v{len(self.lines)}"
        self.lines.append(f"{kind} {name} = {expression};")
        return Symbol(name, kind, self.lines)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Symbol":
        form = _CUDA_FORMS[ufunc.__name__]
        return self.define(form.format(*map(spell, inputs)), "bool" if ufunc.__name__ in _CONDITIONS else "double")

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> "Symbol":
        if function is not np.where:
            return NotImplemented
        return self.define("{} ? {} : {}".format(*map(spell, args)))

    def __bool__(self) -> bool:
        raise TypeError("a traced function cannot branch on its inputs: use np.where")


def spell(value: Value) -> str:
    """A symbol or a number as C++."""
    if isinstance(value, Symbol):
        return value.name
    number = float(value)
    if math.isnan(number):
        return "not_a_number()"
    return f"({number!r})".replace("inf", "infinity()")


def iterate(step: Callable[..., Sequence[Value]], state: Sequence[Value], limit: int) -> Sequence[Value]:
    """Repeat ``done, *state = step(k, *state)`` for k = 1, 2, ..., each entry until it is done or k is `limit`.

    `step` may use no values but its arguments, since finished entries leave the arrays.
    """
    symbol = next((value for value in state if isinstance(value, Symbol)), None)
    if symbol is not None:
        variables = [symbol.define(spell(value)) for value in state]
        counter = Symbol(f"k{len(symbol.lines)}", "double", symbol.lines)
        symbol.lines.append(f"for (double {counter.name} = 1; {counter.name} <= {limit}; ++{counter.name}) {{")
        done, *updated = step(counter, *variables)
        copies = [symbol.define(spell(value)) for value in updated]
        symbol.lines.extend(f"{old.name} = {new.name};" for old, new in zip(variables, copies, strict=True))
        symbol.lines.append(f"if ({spell(done)}) break; }}")
        return variables

    results = np.array(np.broadcast_arrays(*state), float)
    flat = results.reshape(len(state), -1)
    working, places, waiting = list(flat.copy()), np.arange(flat.shape[1]), np.ones(flat.shape[1], bool)
    for k in range(1, limit + 1):
        done, *working = step(float(k), *working)
        finished = np.flatnonzero(waiting & (done | (k == limit)))
        flat[:, places[finished]] = [values[finished] for values in working]
        waiting[finished] = False
        left = np.count_nonzero(waiting)
        if not left:
            break
        if 2 * left < len(places):
            working, places, waiting = [values[waiting] for values in working], places[waiting], waiting[waiting]
    return list(results)


def trace(function: Callable[..., Any], inputs: Sequence[str]) -> tuple[list[str], Any]:
    """The statements that compute `function` from doubles with these names, and what it returned."""
    lines: list[str] = []
    return lines, function(*(Symbol(name, "double", lines) for name in inputs))


def device_function(function: Callable[..., Any], name: str | None = None) -> str:
    """`function` as a CUDA function of doubles. A named tuple comes back as a struct with the same fields."""
    name = name or function.__name__
    parameters = [p.name for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    lines, result = trace(function, parameters)
    if isinstance(result, tuple):
        kind = f"{name}_result"
        declaration = f"struct {kind} {{ double {', '.join(result._fields)}; }};\n"  # type: ignore[attr-defined]
        lines.append(f"return {{{', '.join(f'double({spell(value)})' for value in result)}}};")
    else:
        kind, declaration = getattr(result, "kind", "double"), ""
        lines.append(f"return {spell(result)};")
    head = f"__device__ inline {kind} {name}({', '.join(f'double {parameter}' for parameter in parameters)}) {{"
    return declaration + "\n    ".join([head, *lines]) + "\n}\n"
