"""Records a caller's model as a list of basic operations, which can be differentiated, evaluated and pickled.

The record holds none of the caller's text. Its numbers are kept apart from it and reach a kernel as arguments, so one
kernel serves whatever values the model takes from its surroundings.
"""

import math
import re
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpuaurora._trace.operations import BASIC, COMPOSED, PARTIALS
from gpuaurora._trace.tracer import CONDITIONS, LOGICAL, Value

_MOST_NUMBERS = 200  # that are passed as arguments, whose size a GPU limits
_LINEAR = {"add", "subtract", "negative", "multiply", "absolute", "where", *CONDITIONS}  # in each operand, piecewise
_SMOOTH = {"exp", "expm1", "sin", "cos", "erf", "erfc"}  # everywhere
_MAKE_ARRAYS = {"where", "select", "zeros_like", "ones_like", "full_like"}  # even of numbers
_WITH_WHERE = "write np.where(condition, a, b), with & and | to join conditions, or np.maximum and np.minimum"
_ROW_BY_ROW = "a model gives each row's value from that row's x alone, so work out anything else before the fit"
_IN_NUMPY = "write out the formula in the functions of NumPy and scipy.special, for any device or array library"
_AS_TUPLE = "pass several predictors as a tuple, x=(x0, x1), and choose among rows with np.where"


class Step(NamedTuple):
    """An operation on earlier steps. A "constant" holds its value, and an "input" its place among the inputs."""

    name: str
    operands: tuple[Any, ...]

    @property
    def needs(self) -> tuple[int, ...]:
        return () if self.name in ("constant", "input") else self.operands


def _refusing(what: str, advice: str, fails_on_a_number: bool = False) -> Callable[..., NoReturn]:
    def method(term: "Term", *args: Any, **options: Any) -> NoReturn:
        term._tape.refuse(what, advice, may_be_caught=fails_on_a_number and not term._ndim)

    return method


def _ndim(value: Any) -> int:
    if isinstance(value, list | tuple):
        return max(map(_ndim, value), default=0)
    return (value._ndim or 0) if isinstance(value, Term) else getattr(value, "ndim", 0)


class Term(NDArrayOperatorsMixin):
    """What a model receives in place of x or of a parameter, and what it computes from those.

    It stands for an array of `ndim` axes, which ``*=`` changes under all of its names, or else for a number.
    """

    __pandas_priority__ = 5000  # so that a series leaves the operation to this class, which refuses it clearly

    def __init__(self, tape: "Tape", place: int, ndim: int | None = None) -> None:
        self._tape, self._place, self._ndim = tape, place, ndim

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a model's ``isinstance`` takes the branch that it takes for real values."""
        return np.float64 if self._ndim is None else np.ndarray

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Term":
        tape, (out, *_) = self._tape, options.pop("out", [None])
        if method != "__call__":
            tape.refuse(f"{ufunc.__name__}.{method}", _ROW_BY_ROW)
        if options or not isinstance(out, Term | None):
            tape.refuse(
                f"{ufunc.__name__} into an array, or with options", "write y = y + ..., and use np.where for a mask"
            )
        place = tape.apply(ufunc.__name__, *inputs)._place
        if out is None or out._ndim is None:
            return Term(tape, place, _ndim(inputs) or None)
        tape.term(out)._place = place
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> "Term":
        tape, name, ndim = self._tape, function.__name__, _ndim([*args, *options.values()])
        if name == "piecewise" or (name == "where" and len(args) != 3):
            tape.refuse(f"np.{name} in this form", _WITH_WHERE)
        if name != "where" and name not in COMPOSED:
            tape.refuse(f"np.{name}", f"use operators and elementwise functions; {_ROW_BY_ROW}")
        return Term(tape, tape.apply(name, *args, **options)._place, ndim if name in _MAKE_ARRAYS else ndim or None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._tape.refuse(f"the attribute .{name}", f"use operators and NumPy's functions; {_ROW_BY_ROW}")

    def copy(self, _: Any = None) -> "Term":
        return Term(self._tape, self._place, self._ndim)

    def ravel(self) -> "Term":
        return self

    flatten = __copy__ = __deepcopy__ = copy
    __bool__ = _refusing("if, and, or, max or min on x or a parameter", _WITH_WHERE)
    __float__ = __int__ = _refusing("float() or the math module", "write np.exp for math.exp, and so on")
    __round__ = _refusing("round", _IN_NUMPY)
    __array__ = _refusing("np.asarray, or a library that calls it, such as scipy.stats", _IN_NUMPY)
    __len__ = _refusing("len", _ROW_BY_ROW, True)
    __getitem__ = __iter__ = _refusing("an index or a loop on x or a parameter", _AS_TUPLE, True)
    __setitem__ = _refusing("assignment to an index", _WITH_WHERE)


class Tape:
    """The steps so far, each once. While it has a list of `numbers`, it makes an input of any but the plainest."""

    def __init__(self, steps: Iterable[Step], predictors: int, numbers: list[float] | None = None) -> None:
        self.steps, self.numbers = list(steps), numbers
        self.places = {step: place for place, step in enumerate(self.steps)}
        self.first_number = len(self.steps)
        self.refusal: TypeError | None = None
        self.varies = set(range(predictors))  # the steps that depend on x
        for place, step in enumerate(self.steps):
            self.varies.update([place] if self.varies.intersection(step.needs) else ())

    def refuse(self, what: str, advice: str, may_be_caught: bool = False) -> NoReturn:
        """The error is kept, since a model that catches it goes on along a branch that real values would not take."""
        error = TypeError(f"the model uses {what}, which cannot be traced: {advice}")
        self.refusal = self.refusal or (None if may_be_caught else error)
        raise error

    def _add(self, name: str, *operands: Any) -> Term:
        step = Step(name, operands)
        if self.places.setdefault(step, len(self.steps)) == len(self.steps):
            self.varies.update([len(self.steps)] if self.varies.intersection(step.needs) else ())
            self.steps.append(step)
        return Term(self, self.places[step])

    def term(self, value: Any) -> Term:
        if isinstance(value, Term):
            if value._tape is not self:
                self.refuse("a value that it kept from an earlier call", "compute everything from its arguments")
            return value
        if isinstance(value, list | tuple):
            self.refuse(
                f"a {type(value).__name__} of values", "it must compute with, and return, one value for each row"
            )
        if np.size(value) != 1:
            self.refuse(
                f"an array of shape {np.shape(value)}", "pass what varies by row or by model in a tuple, x=(x0, x1)"
            )
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, complex | str | None):
            self.refuse(f"the value {number!r:.40}", "it must compute and return real numbers")
        number, numbers = float(number), self.numbers
        is_plain = not math.isfinite(number) or (abs(number) <= 8 and 2 * number % 1 == 0)
        if numbers is None or is_plain or len(numbers) == _MOST_NUMBERS:
            return self._add("constant", math.nan if math.isnan(number) else number)
        if number not in numbers:
            numbers.append(number)
        return self._add("input", self.first_number + numbers.index(number))

    def constant_of(self, term: Term) -> float | None:
        step = self.steps[term._place]
        return step.operands[0] if step.name == "constant" else None

    def _is_condition(self, term: Term) -> bool:
        return self.steps[term._place].name in CONDITIONS

    def real(self, value: Any) -> Term:
        """A condition counts as 0 or 1."""
        term = self.term(value)
        return self.apply("where", term, 1, 0) if self._is_condition(term) else term

    def _power(self, base: Term, exponent: float) -> Term:
        """A whole power, by products, which are exact for a negative base and at 0."""
        if exponent < 0:
            return 1 / self._power(base, -exponent)
        if exponent < 2:
            return self.term(1 if exponent == 0 else base)
        half = self._power(base, exponent // 2)
        return half * half * self._power(base, exponent % 2)

    def apply(self, name: str, *inputs: Any, **options: Any) -> Term:
        if name in COMPOSED:
            inputs = tuple(each if each is None or isinstance(each, Iterable) else self.real(each) for each in inputs)
            return self.term(COMPOSED[name](*inputs, **options))
        if name not in BASIC:
            self.refuse(name, "write it in the functions that the manual lists, or apply it to x before the fit")
        terms = [self.term(each) for each in inputs]
        if name in ("add", "multiply") and all(map(self._is_condition, terms)):
            name = "bitwise_or" if name == "add" else "bitwise_and"  # as in NumPy
        conditions = len(terms) if name in LOGICAL else int(name == "where")
        terms[:conditions] = [each if self._is_condition(each) else each != 0 for each in terms[:conditions]]
        terms[conditions:] = map(self.real, terms[conditions:])
        values = [self.constant_of(each) for each in terms]
        if name == "power" and values[1] == 0.5:
            return self.apply("sqrt", terms[0])
        if name == "power" and values[1] is not None and values[1] % 1 == 0:
            return self._power(terms[0], values[1])
        if name in ("multiply", "chain"):
            for value, other in zip(values, terms[::-1], strict=True):
                if value in (1, -1):
                    return other if value == 1 else -other
            name = name if values == [None, None] else "multiply"
        if name in ("add", "multiply", "chain"):
            terms.sort(key=lambda term: term._place)
        return self._add(name, *(term._place for term in terms))

    def slopes(self, outputs: Sequence[int | None], wrt: int, is_tame: bool) -> list[int | None]:
        """The steps that hold the derivatives of these steps in input `wrt`. None stands for 0.

        In a formula that `is_tame`, the steps that vary by row can do with plain products.
        """
        found: dict[int | None, Any] = {}
        for place in _needed(self.steps, outputs):
            step = self.steps[place]
            operands, inner = [Term(self, at) for at in step.needs], [found.get(at) for at in step.needs]
            if step == ("input", (wrt,)):
                found[place] = self.term(1)
            elif step.name in CONDITIONS or all(slope is None for slope in inner):
                continue
            elif step.name == "where":  # the side that is not taken has no effect, even if it is NaN
                found[place] = self.apply("where", operands[0], *(0 if each is None else each for each in inner[1:]))
            else:
                partials = map(self.term, PARTIALS[step.name](Term(self, place), *operands))
                parts = [
                    self.apply("multiply" if is_tame and place in self.varies else "chain", partial, slope)
                    for partial, slope in zip(partials, inner, strict=True)
                    if slope is not None and self.constant_of(partial) != 0
                ]
                found[place] = sum(parts[1:], parts[0]) if parts else None
        return [None if found.get(place) is None else found[place]._place for place in outputs]


def _needed(steps: Sequence[Step], outputs: Iterable[int | None], known: Iterable[int] = ()) -> list[int]:
    """The steps that these outputs are computed from, in order, back to those that are `known`."""
    needed, known = {place for place in outputs if place is not None}, set(known)
    for place in range(len(steps))[::-1]:
        if place in needed and place not in known:
            needed.update(steps[place].needs)
    return sorted(needed)


@dataclass(frozen=True)
class Formula:
    """Some `outputs` as functions of `predictors` values of x, then `p` parameters, and then `numbers` numbers."""

    steps: tuple[Step, ...]
    outputs: tuple[int | None, ...]  # None is an output that is always 0
    predictors: int
    p: int
    numbers: int

    def _with(self, steps: Iterable[Step], outputs: Iterable[int | None]) -> "Formula":
        return Formula(tuple(steps), tuple(outputs), self.predictors, self.p, self.numbers)

    def _is_tame(self) -> bool:
        """Whether a row's derivatives are products of finite factors wherever its value is finite.

        That is so for sums of exponentials and for Gaussians, but not for ``x ** b`` or ``exp(-exp(b * x))``.
        """
        varies, may_overflow = Tape(self.steps, self.predictors).varies, set[int]()
        for place in _needed(self.steps, self.outputs):
            name, needs = self.steps[place].name, self.steps[place].needs
            if varies.intersection(needs):
                is_large = bool(may_overflow.intersection(needs))
                is_linear = name in _LINEAR or (name == "divide" and needs[1] not in varies)
                if not is_linear and (is_large or name not in _SMOOTH):
                    return False
                if is_large or name in ("exp", "expm1"):
                    may_overflow.add(place)
        return True

    def with_derivatives(self, order: int) -> "Formula":
        """The value and the gradient; and for an `order` of 2, the upper triangle of the Hessian too, by rows."""
        tape, parameters = Tape(self.steps, self.predictors), range(self.predictors, self.predictors + self.p)
        is_tame = self._is_tame()
        gradient = [tape.slopes(self.outputs, wrt, is_tame)[0] for wrt in parameters]
        hessian = [
            each for j in range(self.p * (order > 1)) for each in tape.slopes(gradient[j:], parameters[j], is_tame)
        ]
        return self._with(tape.steps, (*self.outputs, *gradient, *hessian))

    def same_in_every_row(self) -> list[int]:
        """The steps that do not depend on x, and whose numbers the outputs, or steps that do, read."""
        varies: set[int] = set()
        for place in _needed(self.steps, self.outputs):
            step = self.steps[place]
            if place < self.predictors or step.name in CONDITIONS or varies.intersection(step.needs):
                varies.add(place)
        read = {at for place in varies for at in self.steps[place].needs}.union(self.outputs) - varies
        return sorted(place for place in read if place is not None and self.steps[place].name != "constant")

    def evaluate(self, inputs: Sequence[Value], outputs: Any = None, known: Any = ()) -> tuple[Value, ...]:
        """The formula's outputs, or these steps, for arrays or the tracer's symbols. `known` maps steps to values."""
        outputs, values = self.outputs if outputs is None else outputs, {None: 0.0, **dict(known)}
        for place in _needed(self.steps, outputs, known):
            name, operands = self.steps[place]
            if name in ("input", "constant") and place not in values:
                values[place] = inputs[operands[0]] if name == "input" else np.float64(operands[0])
            elif place not in values:
                values[place] = BASIC[name](*(values[at] for at in operands))
        return tuple(values[place] for place in outputs)

    def __call__(self, *inputs: Value) -> tuple[Value, ...]:
        return self.evaluate(inputs)


def record(
    model: Callable[..., Any], predictors: int | None, p: int, scalars: Container[int] = ()
) -> tuple[Formula, tuple[float, ...]]:
    """Call ``model(x, *parameters)`` once, and return its formula and numbers.

    x is a tuple if `predictors` is a number, and `scalars` has the places of those in it that are not arrays.
    """
    k, numbers = predictors or 1, list[float]()
    tape = Tape([Step("input", (place,)) for place in range(k + p)], k, numbers)
    inputs = [Term(tape, place, 1 if place < k and place not in scalars else None) for place in range(k + p)]
    try:
        output = tape.real(model(tuple(inputs[:k]) if predictors else inputs[0], *inputs[k:]))
    except TypeError as error:
        if re.search(r"\bTerm\b", str(error)):  # another library has refused a term
            tape.refuse(f"a function that said {str(error)!r:.200}", _IN_NUMPY)
        raise
    if tape.refusal:
        raise TypeError(f"{tape.refusal}. It catches that error, so it would be fitted along another branch") from None
    return Formula(tuple(tape.steps), (output._place,), k, p, len(numbers)), tuple(numbers)
