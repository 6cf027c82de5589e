"""Runs scalar formulas on NumPy arrays, or prints them for the kernels.

A traced function is ordinary NumPy code that treats every entry alike: operators, the ufuncs in `_CUDA_FORMS`,
`np.where`, `branch` and `iterate`. Called on `Symbol`s, it records a C++ statement for each operation.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

Value: TypeAlias = Any  # a number, a NumPy array or a Symbol

LOGICAL = {"bitwise_and": "{} && {}", "bitwise_or": "{} || {}", "invert": "!{}"}
CONDITIONS = {
    **LOGICAL,
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "isfinite": "isfinite({})",
    "isnan": "isnan({})",
}
_CUDA_FORMS = {
    **CONDITIONS,
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "absolute": "fabs({})",
    "fmin": "fmin({}, {})",
    "fmax": "fmax({}, {})",
    "gammaln": "lgamma({})",
    "ndtri": "normcdfinv({})",
    "arctan2": "atan2({}, {})",
    "copysign": "copysign({}, {})",
    **{name: name + "({})" for name in ("sqrt", "exp", "expm1", "log", "log1p", "floor")},
    **{name: name + "({})" for name in ("sin", "cos", "tan", "erf", "erfc", "erfcx")},
}


class Body(list[str]):
    """The statements of the function that is being printed."""

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[str, Symbol] = {}  # the expressions that have a variable in the present scope

    @contextmanager
    def scope(self, opening: str) -> Iterator[None]:
        outer, self.known = self.known, dict(self.known)
        self.append(opening + " {")
        yield
        self.append("}")
        self.known = outer

    def variable(self, expression: str, kind: str = "Real") -> "Symbol":
        name = f"v{len(self)}"
        self.append(f"{kind} {name} = {expression};")
        return Symbol(name, kind, self)


class Symbol(NDArrayOperatorsMixin):
    """A variable of the C++ function being printed: a Real or a Flag (see kernels/common/real.cuh)."""

    def __init__(self, name: str, kind: str, lines: Body) -> None:
        self.name, self.kind, self.lines = name, kind, lines

    def define(self, expression: str, kind: str = "Real") -> "Symbol":
        """The variable that holds `expression`, reused if it is already in scope."""
        if expression not in self.lines.known:
            self.lines.known[expression] = self.lines.variable(expression, kind)
        return self.lines.known[expression]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Symbol":
        form = _CUDA_FORMS[ufunc.__name__]
        operands = map(_spell_flag if ufunc.__name__ in LOGICAL else spell, inputs)
        return self.define(form.format(*operands), "Flag" if ufunc.__name__ in CONDITIONS else "Real")

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> "Symbol":
        if function is not np.where:
            return NotImplemented
        return self.define("{} ? {} : {}".format(_spell_flag(args[0]), *map(spell, args[1:])))

    def select(self, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        """`branch`, with this as its condition."""
        result = self.lines.variable("0")
        for flag, side in ((_spell_flag(self), then), (f"!{_spell_flag(self)}", otherwise)):
            with self.lines.scope(f"if (any({flag}))"):
                value = spell(side())
                self.lines.append(f"set({flag}, {result.name}, {value});")
        return result

    def __bool__(self) -> bool:
        raise TypeError("a traced function cannot branch on its inputs: use np.where")


def spell(value: Value) -> str:
    """A symbol or a number as C++. A condition counts as 0 or 1."""
    if isinstance(value, Symbol):
        return value.name if value.kind == "Real" else f"one_if({value.name})"
    number = float(value)
    if math.isnan(number):
        return "not_a_number()"
    return f"({number!r})".replace("inf", "infinity()")


def constants(**values: float) -> str:
    """C++ declarations: floats become doubles, and all else ints."""
    return "".join(
        f"constexpr double {name} = {spell(value)};\n"
        if isinstance(value, float)
        else f"constexpr int {name} = {int(value)};\n"
        for name, value in values.items()
    )


def _spell_flag(value: Value) -> str:
    if isinstance(value, Symbol):
        return value.name if value.kind == "Flag" else f"({value.name} != 0)"
    return f"Flag({str(bool(value)).lower()})"


class lazy:  # noqa: N801
    """A property that is computed once for arrays. A Symbol is traced anew, as its variable may be out of scope."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        value = self.compute(instance)
        if not isinstance(value, Symbol):
            instance.__dict__[self.compute.__name__] = value
        return value


def branch(condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """``np.where(condition, then(), otherwise())``, without the work of a side that is not needed."""
    if isinstance(condition, Symbol):
        return condition.select(then, otherwise)
    if np.all(condition):
        return then()
    return np.where(condition, then(), otherwise()) if np.any(condition) else otherwise()


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """``a * b + c``, printed as one expression, which the CPU's compiler then fuses as a GPU's does."""
    symbol = next((value for value in (a, b, c) if isinstance(value, Symbol)), None)
    return a * b + c if symbol is None else symbol.define(f"{spell(a)} * {spell(b)} + {spell(c)}")


def iterate(step: Callable[..., Sequence[Value]], state: Sequence[Value], limit: int) -> Sequence[Value]:
    """Repeat ``done, *state = step(k, *state)`` for k = 1, 2, ..., each entry until it is done or k is `limit`.

    `step` may use no values but its arguments, since finished entries leave the arrays.
    """
    symbol = next((value for value in state if isinstance(value, Symbol)), None)
    if symbol is not None:
        body = symbol.lines
        variables = [body.variable(spell(value)) for value in state]
        going, counter = body.variable("true", "Flag").name, f"k{len(body)}"
        with body.scope(f"for (double {counter} = 1; {counter} <= {limit} && any({going}); ++{counter})"):
            done, *updated = step(body.variable(counter), *variables)
            copies = [body.variable(spell(value)) for value in updated]
            body.extend(f"set({going}, {old.name}, {new.name});" for old, new in zip(variables, copies, strict=True))
            body.append(f"{going} = {going} && !{_spell_flag(done)};")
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
    """The statements that compute `function` from Reals with these names, and what it returned."""
    lines = Body()
    return lines, function(*(Symbol(name, "Real", lines) for name in inputs))


def struct(kind: Any) -> str:
    """The C++ struct of a NamedTuple class, whose fields are Reals or NamedTuples, inside an include guard."""
    members = {name: member for name, member in kind.__annotations__.items() if hasattr(member, "_fields")}
    fields = " ".join(f"{members[name].__name__ if name in members else 'Real'} {name};" for name in kind._fields)
    name = kind.__name__
    guarded = f"#ifndef HAS_STRUCT_{name}\n#define HAS_STRUCT_{name}\nstruct {name} {{ {fields} }};\n#endif\n"
    return "".join(map(struct, members.values())) + guarded


def _initialiser(value: Value) -> str:
    return f"{{{', '.join(map(_initialiser, value))}}}" if isinstance(value, tuple) else f"Real({spell(value)})"


def traced_parts(function: Callable[..., Any]) -> tuple[str, list[str], list[str], str, str]:
    """The C++ of `function`: its structs, its parameters, its statements, and the type and the value of its result."""
    body, declarations, parameters, arguments = Body(), [], [], []
    for parameter in inspect.signature(function).parameters.values():
        kind = parameter.annotation
        if hasattr(kind, "_fields"):
            declarations.append(struct(kind))
            parameters.append(f"const {kind.__name__}& {parameter.name}")
            arguments.append(kind(*(Symbol(f"{parameter.name}.{field}", "Real", body) for field in kind._fields)))
        elif parameter.default is parameter.empty:
            parameters.append(f"Real {parameter.name}")
            arguments.append(Symbol(parameter.name, "Real", body))
    result = function(*arguments)
    if isinstance(result, tuple):
        declarations.append(struct(type(result)))
        returns, value = type(result).__name__, _initialiser(result)
    else:
        returns = getattr(result, "kind", "Real")
        value = _spell_flag(result) if returns == "Flag" else spell(result)
    return "".join(declarations), parameters, body, returns, value


def device_function(function: Callable[..., Any], name: str | None = None) -> str:
    """`function` as a device function of Reals. Named tuples, as results or as annotated parameters, are structs."""
    declarations, parameters, body, returns, value = traced_parts(function)
    head = f"__device__ __forceinline__ {returns} {name or function.__name__}({', '.join(parameters)}) {{"
    return declarations + "\n    ".join([head, *body, f"return {value};"]) + "\n}\n"
