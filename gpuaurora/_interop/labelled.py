"""Aligns a call's pandas and xarray arguments by their labels, so that the rest of the call can work by position."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import is_cupy
from gpuaurora._batch.axes import (
    Axis,
    along,
    are_equal,
    has_names,
    is_default,
    kind_of,
    labels_of,
    places,
    take_labelled,
    times_of,
)
from gpuaurora._batch.broadcasting import collapse
from gpuaurora._interop.precision import as_design
from gpuaurora._status import callers_level
from gpuaurora._types import Array, Shape

# The axes after the batch, for each name that a parameter has. The first argument with labels sets their order.
_INNER: dict[str, tuple[Axis, ...]] = {
    **dict.fromkeys(("X", "X_new"), (Axis.ROWS, Axis.TERMS)),
    **dict.fromkeys(("x", "x_new", "y", "counts", "weights", "offset"), (Axis.ROWS,)),
    **dict.fromkeys(("labels", "groups", "times", "cluster", "columns"), (Axis.ROWS,)),
    **dict.fromkeys(("start", "L"), (Axis.TERMS,)),
    **dict.fromkeys(("lam", "theta", "trend"), ()),
}
_RANK = {name: rank for rank, name in enumerate(_INNER)}


@dataclass(frozen=True)
class ModelKey:
    """One way to name a fit's models, such as by gene, or by variant."""

    labels: Any  # a pandas index, or None if the models are numbered
    places: Array  # of each model among the labels. It broadcasts to the batch shape
    dim: Hashable = None  # the name of the dimension, if xarray gave the labels

    def runs_along(self, axis: int, shape: Shape) -> bool:
        return self.labels is not None and self.places.shape[axis] == self.places.size == shape[axis]


@dataclass(frozen=True)
class Axes:
    """The labels that a fit keeps of its inputs, to match the arguments of its methods."""

    labels: dict[Hashable, Any]  # by `Axis` or dimension name. Rows have labels only under groups and rolling windows
    dims: tuple[Hashable, ...] = ()  # the names of the last batch axes
    scanned: bool = False  # whether a scanned term follows those that have labels
    keys: tuple[ModelKey, ...] = ()  # none, unless some axis of the batch has labels

    def select(self, shape: Shape, index: tuple[Any, ...]) -> "Axes":
        """The labels of the models that `index` chooses from a batch of this shape."""
        index = tuple(part.get() if is_cupy(part) else part for part in index)
        chosen = [np.asarray(np.broadcast_to(key.places, shape)[index]) for key in self.keys]
        keys = tuple(replace(key, places=collapse(at)) for key, at in zip(self.keys, chosen, strict=True))
        labels: dict[Hashable, Any] = {axis: own for axis, own in self.labels.items() if axis is Axis.TERMS}
        dims: tuple[Hashable, ...] = ()
        shape = chosen[0].shape if chosen else ()
        roles = (Axis.MODELS, Axis.TRAITS)[: 1 + (self.scanned and len(shape) == 2)]
        for axis, role in zip(range(len(shape))[::-1], roles, strict=False):
            if len(own := [key for key in keys if key.runs_along(axis, shape)]) == 1:
                dims += (own[0].dim,) * (role is Axis.MODELS and own[0].dim is not None)
                labels[dims[0] if dims and role is Axis.MODELS else role] = own[0].labels.take(own[0].places.ravel())
        return Axes(labels, dims, self.scanned, keys)

    def names(self, p: int) -> list[str]:
        """A unique name for each of the `p` terms, or an empty list if the terms have no labels."""
        terms = self.labels.get(Axis.TERMS)
        if terms is None or is_default(terms):
            return []
        names: dict[str, None] = {}
        for label in [*map(str, terms), "(scanned)"][:p]:
            name, repeats = label, 0
            while name in names:
                name = f"{label}.{(repeats := repeats + 1)}"
            names[name] = None
        return list(names)


@dataclass
class _Argument:
    name: str
    given: Any
    value: Any  # `given`, after the reordering so far
    axes: list[Hashable] = field(default_factory=list)  # what each axis indexes; None if it is matched by position

    @property
    def inner(self) -> tuple[Axis, ...]:
        return _INNER[self.name]


def _is_holder(value: Any) -> bool:
    return "_made_from" in getattr(value, "__dict__", ())


def is_labelled(value: Any) -> bool:
    """Whether it has labels, or is a layout or a family that was made from something that had."""
    return kind_of(value) is not None or _is_holder(value)


def _parameters(function: Callable[..., Any]) -> list[str]:
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [name for name, parameter in inspect.signature(function).parameters.items() if parameter.kind in kinds]


def remember_labelled(initialise: Callable[..., None]) -> Callable[..., None]:
    """Wrap a constructor to keep its labelled arguments, so that a call can rebuild the object in its own order."""

    @wraps(initialise)
    def remembering(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if any(map(is_labelled, (*args, *kwargs.values()))):
            given = dict(zip(_parameters(initialise)[1:], args, strict=False)) | kwargs
            if own := {each.name: each.value.copy(deep=False) for each in _arguments(given)}:
                vars(self)["_made_from"] = given | own

    return remembering


def _arguments(given: dict[str, Any]) -> list[_Argument]:
    """The arguments whose labels can be aligned."""
    kinds = {name: kind_of(value) for name, value in given.items() if name in _INNER}
    useful = [name for name, kind in kinds.items() if kind and (kind != "table" or Axis.TERMS in _INNER[name])]
    return [_Argument(name, given[name], given[name]) for name in useful]


def _normalise_shapes(given: dict[str, Any], fit: Any) -> dict[str, Any]:
    """Make a series given as X one column, or one row of a fit's terms, and one-column y or weights a vector."""
    design = next((name for name in ("X", "X_new") if name in given), None)
    if design is None:
        return given
    X, meant = given[design], dict[str, Any]()
    if kind_of(X) == "pandas" and X.ndim == 1:
        shape: Any = getattr(given.get("y"), "shape", ())
        if fit is None and len(shape) == 2 and shape[0] == len(X) > shape[1] > 1:
            raise ValueError(
                f"X is one series and y has shape {shape}: X comes first, and for several responses pass y.T"
            )
        terms = getattr(getattr(fit, "_axes", None), "labels", {}).get(Axis.TERMS)
        if terms is not None and not is_default(terms) and places(terms, X.index) is not None:
            X = X.to_frame().T.infer_objects()
        elif getattr(fit, "_p", 1) == 1 and not getattr(fit, "_caption", None):
            X = X.to_frame()
        meant[design] = X
    rows = getattr(X, "shape", ())[-2:-1]
    for name in ("y", "weights", "offset"):
        kind = kind_of(value := given.get(name))
        if value is not None and kind in ("pandas", "table") and tuple(value.shape) == (*rows, 1) != (1, 1) and rows:
            meant[name] = value.iloc[:, 0] if kind == "pandas" else value[labels_of(value)[1][0]]
    return given | meant


def _match_dimensions(named: list[_Argument], known: tuple[Hashable, ...]) -> tuple[Hashable, ...]:
    """Transposes xarray's arrays to one order of the batch's dimensions, which it returns. It ends with `known`."""
    inner: dict[Axis, tuple[Hashable, str]] = {}
    for each in named:
        dims = each.value.dims
        for axis, dim in zip(each.inner[::-1], dims[::-1], strict=False):
            own, source = inner.setdefault(axis, (dim, each.name))
            if own not in dims:
                raise ValueError(
                    f"{source} has its {axis.value} along {own!r}, but the dimensions of {each.name} are {dims}: "
                    "rename or transpose one of them, or pass its .data to pair them by position"
                )
    tails = [[inner[axis][0] for axis in each.inner] for each in named]
    batches = [[dim for dim in each.value.dims if dim not in tail] for each, tail in zip(named, tails, strict=True)]
    widest = max([list(known), *batches], key=len)
    order = (*(dim for dim in widest if dim not in known), *known)
    for each, batch, tail in zip(named, batches, tails, strict=True):
        if not set(batch) <= set(widest) or (batch is widest and not set(known) <= set(batch)):
            raise ValueError(
                f"the models of {each.name} lie along {tuple(batch)}, and the others along "
                f"{known if batch is widest else tuple(widest)}: rename or broadcast the dimensions, or pass its .data "
                "to pair them by position"
            )
        dims = (*order, *tail)
        each.value = along(each.value, dims)
        each.axes = [*order, *each.inner][len(dims) - each.value.ndim :]
    return order


def _label_mismatch(axis: Hashable, source: str, wanted: Any, each: _Argument, given: Any) -> ValueError:
    what = f"{axis.value} of {each.name}" if isinstance(axis, Axis) else f"coordinates of {each.name} along {axis!r}"
    lacking = next((f"it lacks {label!r:.60}" for label in wanted if label not in given), None)
    repeats = any(len(set(labels)) < len(labels) for labels in (() if lacking else (wanted, given)))
    cause = lacking or ("some occur twice, and the order differs" if repeats else "they are of another type")
    if each.axes in ([Axis.MODELS, axis], [Axis.TRAITS, axis]):
        cause += f" (the rows of a two-dimensional {each.name} are its columns)"
    return ValueError(
        f"the {what} are not labelled as those of {source}: {cause}. Give them the same labels, or pass "
        f"np.asarray({each.name}) to pair them by position"
    )


class _AxisOrder:
    """The labels of one axis in a call: the first that were seen, and any others that match those by position."""

    def __init__(self, axis: Hashable, of_fit: Any = None) -> None:
        self.axis = axis
        self.known: list[tuple[str, Any]] = [] if of_fit is None else [("the fit", of_fit)]

    def places(self, each: _Argument, given: Any) -> Array | None:
        """The permutation that aligns an argument with the `given` labels, or None if it needs none."""
        candidates = [(source, labels) for source, labels in self.known if len(labels) == len(given)]
        for _, labels in candidates:
            if are_equal(labels, given):
                return None
            if (order := places(labels, given)) is not None:
                return order
        for source, labels in () if is_default(given) else candidates:
            if not is_default(labels):
                raise _label_mismatch(self.axis, source, labels, each, given)
        self.known.append((each.name, given))  # a length that differs is left to the checks of shapes
        return None

    @property
    def labels(self) -> Any:
        return next((labels for _, labels in self.known if not is_default(labels)), self.known[0][1])


def _has_axes(value: Any) -> bool:
    return bool(getattr(value, "shape", isinstance(value, list | tuple)))


def _unlabelled(given: dict[str, Any]) -> list[str]:
    """The names of the arguments that have a value for each row, and no row labels."""
    names = [name for name, value in given.items() if Axis.ROWS in _INNER.get(name, ()) and _has_axes(value)]
    over = given.get("over")
    names += ["over"] * (
        over is not None and (not over.overlapping or over._labels is not None or not over.follows_rows)
    )
    return [name for name in names if not is_labelled(given[name]) or kind_of(given[name]) == "table"]


def _align(arguments: list[_Argument], of_fit: dict[Hashable, Any], given: dict[str, Any]) -> dict[Hashable, Any]:
    """Reorders the arguments, and returns the labels that each axis then has."""
    orders: dict[Hashable, _AxisOrder] = {}
    for each in arguments:
        for place, (axis, labels) in enumerate(zip(each.axes, labels_of(each.value), strict=True)):
            if axis is None or labels is None:
                continue
            order = orders.setdefault(axis, _AxisOrder(axis, None if axis is Axis.ROWS else of_fit.get(axis)))
            if (moved := order.places(each, labels)) is not None:
                if axis is Axis.ROWS and each.name in ("y", "counts") and (bare := _unlabelled(given)):
                    raise ValueError(
                        f"the rows of {each.name} are in another order than those of {order.known[0][0]}, and "
                        f"{bare[0]} has no labels to say which it follows: give it the index of one of them"
                    )
                each.value = take_labelled(each.value, moved, place)
    return {axis: order.labels for axis, order in orders.items()}


def _choose_terms(each: _Argument, axes: Axes, with_scanned: bool) -> None:
    """Select a fit's terms, by label, from a new design that has more columns."""
    terms, given = axes.labels.get(Axis.TERMS), labels_of(each.value)[-1]
    if terms is None or given is None or len(given) == len(terms) or is_default(terms) or is_default(given):
        return
    if (order := places(terms, given)) is None:
        raise _label_mismatch(Axis.TERMS, "the fit", terms, each, given)
    if axes.scanned and with_scanned and len(given) == len(terms) + 1:
        order = np.append(order, np.setdiff1d(np.arange(len(given)), order))
    each.value = take_labelled(each.value, order, len(each.axes) - 1)


def _label_axes(
    arguments: list[_Argument], known: tuple[Hashable, ...], ragged: bool, scanned: bool
) -> tuple[Hashable, ...]:
    """Set what each axis of each argument indexes, and return the names of the batch's dimensions."""

    def is_trait(each: _Argument) -> bool:
        """In a scan, the traits and the columns have an axis each."""
        return scanned and each.name in ("y", "weights", "offset") and len(labels_of(each.value)) == 2

    def has_batch(each: _Argument) -> bool:
        """Whether its leading axes are the rows' batch axes. Under groups and windows, per-model inputs' are not."""
        return each.name != "L" and (Axis.ROWS in each.inner or not ragged)

    for each in arguments:
        leading = len(labels_of(each.value)) - len(each.inner)
        batch = Axis.MODELS if kind_of(each.value) == "pandas" and has_batch(each) else None
        batch = Axis.TRAITS if batch and is_trait(each) else batch
        each.axes = [*[batch] * leading, *each.inner] if leading >= 0 else [None] * each.value.ndim
        if scanned and each.name == "theta" and leading == 2 and batch:  # an axis of length 1 broadcasts
            each.axes = [
                axis if size > 1 else None for axis, size in zip((Axis.TRAITS, batch), each.value.shape, strict=True)
            ]
    named = [each for each in arguments if has_names(each.value) and each.value.ndim >= len(each.inner)]
    named = list(filter(has_batch, named))
    if traits := list(filter(is_trait, named)):
        _match_dimensions([*(each for each in named if each.name in ("X", "X_new")), *traits], ())
        for each in traits:
            each.axes[0] = Axis.TRAITS
    return _match_dimensions([each for each in named if not is_trait(each)], known)


def _rebuilt(holder: Any, own: list[_Argument]) -> Any:
    """A copy of a layout or a family, rebuilt if its arguments were reordered, and without `_made_from`."""
    if any(each.value is not each.given for each in own):
        holder = type(holder)(**holder._made_from | {each.name: each.value for each in own})
    plain = object.__new__(type(holder))
    vars(plain).update({name: value for name, value in vars(holder).items() if name != "_made_from"})
    return plain


def _in_order(value: Any, name: str, order: Array) -> Any:
    """Any argument of a method, with its rows in this order."""
    if value is None or Axis.ROWS not in _INNER.get(name, ()):
        return value
    after = len(_INNER[name]) - 1
    value = value if hasattr(value, "ndim") else np.asarray(value)
    if value.ndim <= after or value.shape[-1 - after] != len(order):
        return value
    if kind_of(value):
        return take_labelled(value, order, value.ndim - 1 - after)
    return value[(..., order, *[slice(None)] * after)]


def _model_keys(
    shape: Shape, labels: dict[Hashable, Any], dims: tuple[Hashable, ...], over: Any
) -> tuple[ModelKey, ...]:
    """A key for each axis of the batch, or for the traits and the columns of a scan's pairs, if any has labels."""
    pairs, windows = getattr(over, "_pairs", None), [None] * getattr(over, "overlapping", False)
    numbers = np.indices(shape, sparse=True) if pairs is None else pairs
    roles = [*[None] * len(numbers), Axis.TRAITS, *(dims or [Axis.MODELS]), *windows][-len(numbers) :]
    keys = []
    for role, at in zip(roles, numbers, strict=False):
        own = labels.get(role)
        is_named = own is not None and not is_default(own) and (pairs is not None or len(own) == at.size)
        keys.append(ModelKey(own if is_named else None, at, role if is_named and role in dims else None))
    return tuple(keys) if any(key.labels is not None for key in keys) else ()


def _keep_labels(fit: Any, labels: dict[Hashable, Any], dims: tuple[Hashable, ...], over: Any) -> None:
    ragged, keys = over is not None and over.ragged, _model_keys(fit.shape, labels, dims, over)
    labels = {axis: own for axis, own in labels.items() if ragged or axis is not Axis.ROWS}
    if getattr(over, "_pairs", None) is not None:  # the models are not those of any argument
        labels, dims = {axis: own for axis, own in labels.items() if axis is Axis.TERMS}, ()
    tie = getattr(fit, "_wrapping", None)
    for each in (fit, tie.plain) if tie else (fit,):
        each._axes = Axes(labels, dims, over is not None and not ragged, keys)


def is_serial(options: dict[str, Any]) -> bool:
    """Whether a call's options make its errors depend on the order of the rows."""
    return options.get("cov_type") == "HAC" or options.get("errors") == "ar1"


def warn_unless_in_time_order(index: Any, mend: str) -> None:
    """Warn if `index` has dates, and none of its levels of them steadily rises or falls."""
    steps = [np.diff(times[times >= 0]) for times in (() if index is None else times_of(index))]
    if steps and not any((each > 0).all() or (each < 0).all() for each in steps):
        message = "the rows are taken as one series in time, but the index has dates out of order, or repeats them"
        warnings.warn(
            f"{message}: {mend}, or reset the index if this is meant", UserWarning, stacklevel=callers_level()
        )


def by_labels(function: Callable[..., Any], run: Callable[..., Any], args: tuple, kwargs: dict, fit: Any) -> Any:
    """Align the arguments of `function`, with each other and with `fit` for a method, and call `run` on them."""
    positions = _parameters(function)[: len(args)]
    if "data" in (given := dict(zip(positions, args, strict=False)) | kwargs):  # a formula has yet to make X of it
        return run(*args, **kwargs)
    given = _normalise_shapes(given, fit)
    args, kwargs = (*map(given.get, positions), *args[len(positions) :]), {name: given[name] for name in kwargs}
    direct = _arguments(given)
    held = {name: _arguments(value._made_from) for name, value in given.items() if _is_holder(value)}
    arguments = sorted(itertools.chain(direct, *held.values()), key=lambda each: _RANK[each.name])
    if not arguments or ("self" in given and fit is None):
        return run(*args, **kwargs)

    axes: Axes = getattr(fit, "_axes", None) or Axes({})
    over = given.get("over")
    ragged = getattr(over, "ragged", False)
    dims = _label_axes(
        arguments, axes.dims, ragged, len(fit.shape) == 2 and axes.scanned if fit else bool(over) and not ragged
    )
    first, of_fit = arguments[0], axes.labels
    if first.name in ("X", "X_new") and first.axes[-1:] == [Axis.TERMS]:
        _choose_terms(first, axes, given.get("columns") is None)
    if first.name == "L" and getattr(fit, "_caption", None):  # a formula named the terms
        of_fit = {Axis.TERMS: tuple(fit.names)}
    labels = _align(arguments, of_fit, given)
    if first.name == "X" and hasattr(type(first.value), "columns") and "over" in inspect.signature(function).parameters:
        first.value = as_design(first.value)
    given |= {each.name: each.value for each in direct} | {
        name: _rebuilt(given[name], own) for name, own in held.items()
    }

    # Groups and windows identify rows by position. So put the rows in the fit's order, and the result back in the
    # caller's.
    order = None
    if Axis.ROWS in of_fit and Axis.ROWS in labels and given.get("groups") is None:
        order = _AxisOrder(Axis.ROWS, of_fit[Axis.ROWS]).places(first, labels[Axis.ROWS])
    if order is not None:
        given = {name: _in_order(value, name, order) for name, value in given.items()}
    result = run(*map(given.get, positions), *args[len(positions) :], **{name: given[name] for name in kwargs})
    if fit is None and hasattr(result, "_axes"):
        own = {axis: own for axis, own in labels.items() if axis is not Axis.TERMS or first.name == "X"}
        _keep_labels(result, own, dims, given.get("over"))
        if getattr(given.get("over"), "overlapping", False) and Axis.ROWS in labels:
            given["over"]._warn_of_disorder(labels[Axis.ROWS])
        elif is_serial(given) and not ragged and "order" not in given:
            warn_unless_in_time_order(labels.get(Axis.ROWS), "sort the rows")
    return result if order is None else result[..., np.argsort(order)]
