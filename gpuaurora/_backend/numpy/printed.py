"""Prints traced functions as Python, which gives the same bits as calling them and takes far less time.

What a compiler does for the kernels is done here for NumPy: equal expressions are computed once, unused ones never,
and each temporary is freed while it is still in cache. For one model, the same function is printed for scalars.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.special import gammaln

from gpuaurora._trace import Symbol, Value
from gpuaurora._types import Array

_OPERATORS = {
    np.add: "{} + {}",
    np.subtract: "{} - {}",
    np.multiply: "{} * {}",
    np.divide: "{} / {}",
    np.negative: "-{}",
    np.absolute: "abs({})",
    np.less: "{} < {}",
    np.less_equal: "{} <= {}",
    np.greater: "{} > {}",
    np.greater_equal: "{} >= {}",
    np.equal: "{} == {}",
    np.not_equal: "{} != {}",
    np.bitwise_and: "{} & {}",
    np.bitwise_or: "{} | {}",
    np.invert: "~{}",
}
_FOR_SCALARS = {
    np.fmin: "{0} if {0} < {1} or {1} != {1} else {1}",
    np.fmax: "{0} if {0} > {1} or {1} != {1} else {1}",
    np.isnan: "{0} != {0}",
    np.isfinite: "abs({}) < inf",
}
_NEUTRAL: dict[Any, float] = {np.add: 0, np.multiply: 1, np.bitwise_and: 1, np.bitwise_or: 0}  # on either side
_NEUTRAL_AFTER: dict[Any, float] = {np.subtract: 0, np.divide: 1}
_LOG_FACTORIALS = gammaln(np.arange(1024.0))
_MANY = 4096  # entries; from here, mispredicted jumps cost np.where more than three passes over the bits do


def flag_bits(flags: Array) -> Array:
    """Integers with every bit set where `flags` is, and else none."""
    return np.negative(flags.view(np.int8), dtype=np.int64)


def masked(values: Array, bits: Array) -> Array:
    """Float64 `values` where the `flag_bits` are set, and elsewhere 0, even for NaN."""
    return (values.view(np.int64) & bits).view(float)


def selector(condition: Array) -> Array:
    """`condition` as `pick` takes it: True or False if it is the same throughout."""
    count = np.count_nonzero(condition)
    if count in (0, condition.size):
        return bool(count)
    return condition if condition.size < _MANY else flag_bits(condition)


def pick(chosen: Array, a: Array, b: Array) -> Array:
    """``np.where`` for float64, but one side itself, not broadcast or copied, if the other is nowhere chosen."""
    if chosen is True or chosen is False:
        return a if chosen else b
    if chosen.itemsize == 1 or a.itemsize == 1 or b.itemsize == 1:
        return np.where(chosen, a, b)
    bits = (a.view(np.int64) ^ b.view(np.int64)) & chosen
    bits ^= b.view(np.int64)
    return bits.view(float)


def _log_gamma(x: Array) -> Array:
    """Counts are looked up."""
    if x.size >= _MANY:
        places = x.astype(np.intp) & (len(_LOG_FACTORIALS) - 1)
        if (places == x).all():
            return _LOG_FACTORIALS.take(places)
    return gammaln(x)


class _Term(Symbol):
    """An operation on earlier terms and numbers, or an input."""

    def __init__(self, graph: dict[Any, "_Term"], operation: Any, operands: tuple[Value, ...]) -> None:
        self.graph, self.operation, self.operands, self.number = graph, operation, operands, len(graph)

    def _make(self, operation: Any, *operands: Value) -> "_Term":
        keys = [f"v{value.number}" if isinstance(value, _Term) else repr(float(value)) for value in operands]
        key = operation, *(sorted(keys) if operation in _NEUTRAL else keys)
        return self.graph.setdefault(key, _Term(self.graph, operation, operands))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Value:
        for kept, other, neutral in ((0, -1, _NEUTRAL), (-1, 0, _NEUTRAL), (0, -1, _NEUTRAL_AFTER)):
            if ufunc in neutral and not isinstance(inputs[other], _Term) and inputs[other] == neutral[ufunc]:
                return inputs[kept]
        return self._make(ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Value:
        if function is not np.where:
            return NotImplemented
        condition, a, b = args
        if not isinstance(condition, _Term):
            return a if condition else b
        return self._make("where", self._make("selector", condition), a, b)

    def select(self, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        return self._make("branch", self._make("selector", self), then(), otherwise())


def _reached(values: Iterable[Value], known: set[int], into_branches: bool) -> list[_Term]:
    """The terms that `values` need and that are not `known`, in an order in which they can be computed."""
    found: dict[int, _Term] = {}
    waiting = list(values)
    while waiting:
        term = waiting.pop()
        if isinstance(term, _Term) and term.number not in known and term.number not in found:
            found[term.number] = term
            waiting += term.operands if into_branches or term.operation != "branch" else term.operands[:1]
    return [found[number] for number in sorted(found)]


class _Printer:
    def __init__(self, scalars: bool) -> None:
        self.scalars = scalars
        self.names: dict[str, Any] = {"selector": selector, "pick": pick, "inf": np.inf}

    def spell(self, value: Value) -> str:
        if isinstance(value, _Term):
            return f"v{value.number}"
        name = f"c{len(self.names)}"
        if isinstance(value, tuple):
            self.names[name] = partial(tuple.__new__, type(value))
            return f"{name}(({', '.join(map(self.spell, value))},))"
        self.names[name] = np.bool_(value) if isinstance(value, bool | np.bool_) else np.float64(value)
        return name

    def expression(self, term: _Term) -> str:
        operation, operands = term.operation, [self.spell(value) for value in term.operands]
        if not operands:
            return operation
        if operation == "selector":
            return operands[0] if self.scalars else f"selector({operands[0]})"
        if operation == "where":
            return ("{1} if {0} else {2}" if self.scalars else "pick({}, {}, {})").format(*operands)
        if form := (self.scalars and _FOR_SCALARS.get(operation)) or _OPERATORS.get(operation):
            return form.format(*operands)
        self.names[operation.__name__] = _log_gamma if operation is gammaln else operation
        return f"{operation.__name__}({', '.join(operands)})"

    def branch(self, term: _Term, known: set[int]) -> Iterator[str]:
        name, chosen = self.spell(term), self.spell(term.operands[0])
        yield f"{name}a = {name}b = None"
        tests = (chosen, f"not {chosen}") if self.scalars else (f"{chosen} is not False", f"{chosen} is not True")
        for letter, test, side in zip("ab", tests, term.operands[1:], strict=True):
            yield f"if {test}:"
            yield from ("    " + line for line in self.block([side], known))
            yield f"    {name}{letter} = {self.spell(side)}"
        yield f"{name} = " + (
            f"{name}a if {chosen} else {name}b" if self.scalars else f"pick({chosen}, {name}a, {name}b)"
        )
        yield f"del {name}a, {name}b"

    def block(self, results: list[Value], known: set[int]) -> Iterator[str]:
        """The statements that compute `results`, given the `known` terms."""
        terms = _reached(results, known, into_branches=False)
        own = {term.number for term in terms}
        last_reader = {}
        for term in terms:
            inner = _reached(term.operands, known | own, True) if term.operation == "branch" else []
            for value in itertools.chain(term.operands, *(each.operands for each in inner)):
                if isinstance(value, _Term) and value.number in own:
                    last_reader[value.number] = term.number
        for value in results:
            if isinstance(value, _Term):
                last_reader.pop(value.number, None)
        spent: dict[int, list[str]] = {}
        for number, reader in last_reader.items():
            spent.setdefault(reader, []).append(f"v{number}")
        for term in terms:
            if term.operation == "branch":
                yield from self.branch(term, known | own)
            else:
                yield f"v{term.number} = {self.expression(term)}"
            if term.number in spent and not self.scalars:
                yield f"del {', '.join(spent[term.number])}"


def _leaves(value: Value) -> list[Value]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, tuple) else [value]


@cache
def printed(
    function: Callable[..., Any],
    *fixed: Any,
    scalars: bool = False,
    known: tuple[tuple[str, float], ...] = (),
    count: int | None = None,
) -> Callable[..., Any]:
    """``partial(function, *fixed)`` for float64 arrays, or for ``np.float64`` if `scalars`. It may not `iterate`.

    Parameters that are annotated as named tuples take those. `known` gives values, such as ``("row.prior", 1.0)``, that
    are built in. A function of ``*inputs`` needs their `count`.

    A result may be an input itself, and need not have the inputs' whole shape.
    """
    graph: dict[Any, _Term] = {}

    def read(name: str) -> Value:
        return dict(known)[name] if name in dict(known) else graph.setdefault(name, _Term(graph, name, ()))

    parameters = list(inspect.signature(function).parameters.values())[len(fixed) :]
    if count is not None:
        parameters = [inspect.Parameter(f"input{k}", inspect.Parameter.POSITIONAL_ONLY) for k in range(count)]
    arguments = [
        each.annotation(*(read(f"{each.name}.{field}") for field in each.annotation._fields))
        if hasattr(each.annotation, "_fields")
        else read(each.name)
        for each in parameters
    ]
    result, printer = function(*fixed, *arguments), _Printer(scalars)
    lines = [*printer.block(_leaves(result), set()), f"return {printer.spell(result)}"]
    source = "\n    ".join([f"def function({', '.join(each.name for each in parameters)}):", *lines])
    exec(compile(source, f"<{function.__name__}>", "exec"), printer.names)
    return printer.names["function"]
