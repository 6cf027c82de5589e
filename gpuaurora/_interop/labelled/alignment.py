"""Puts labelled arguments in one order along each axis."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from gpuaurora._batch.axes import Axis, are_equal, is_default, kind_of, labels_of, places, take_labelled
from gpuaurora._interop.labelled.arguments import INNER, Argument, unlabelled
from gpuaurora._interop.labelled.kept import Axes
from gpuaurora._types import Array


def _label_mismatch(axis: Hashable, source: str, wanted: Any, each: Argument, given: Any) -> ValueError:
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


class AxisOrder:
    """The labels of one axis in a call: the first that were seen, and any others that match those by position."""

    def __init__(self, axis: Hashable, of_fit: Any = None) -> None:
        self.axis = axis
        self.known: list[tuple[str, Any]] = [] if of_fit is None else [("the fit", of_fit)]

    def places(self, each: Argument, given: Any) -> Array | None:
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


def _could_follow_either(given: dict[str, Any]) -> list[str]:
    """The inputs without row labels, but for a curve's predictors that are the same in every row."""
    return [name for name, each in unlabelled(given).items() if "[" not in name or np.shape(each)[-1] != 1]


def align(arguments: list[Argument], of_fit: dict[Hashable, Any], given: dict[str, Any]) -> dict[Hashable, Any]:
    """Reorders the arguments, and returns the labels that each axis then has."""
    orders: dict[Hashable, AxisOrder] = {}
    for each in arguments:
        for place, (axis, labels) in enumerate(zip(each.axes, labels_of(each.value), strict=True)):
            if axis is None or labels is None:
                continue
            order = orders.setdefault(axis, AxisOrder(axis, None if axis is Axis.ROWS else of_fit.get(axis)))
            if (moved := order.places(each, labels)) is not None:
                if axis is Axis.ROWS and each.name in ("y", "counts") and (bare := _could_follow_either(given)):
                    raise ValueError(
                        f"the rows of {each.name} are in another order than those of {order.known[0][0]}, and "
                        f"{bare[0]} has no labels to say which it follows: give it the index of one of them"
                    )
                each.value = take_labelled(each.value, moved, place)
    return {axis: order.labels for axis, order in orders.items()}


def choose_terms(each: Argument, axes: Axes, with_scanned: bool) -> None:
    """Select a fit's terms, by label, from a new design that has more columns."""
    terms, given = axes.labels.get(Axis.TERMS), labels_of(each.value)[-1]
    if terms is None or given is None or len(given) == len(terms) or is_default(terms) or is_default(given):
        return
    if (order := places(terms, given)) is None:
        raise _label_mismatch(Axis.TERMS, "the fit", terms, each, given)
    if axes.scanned and with_scanned and len(given) == len(terms) + 1:
        order = np.append(order, np.setdiff1d(np.arange(len(given)), order))
    each.value = take_labelled(each.value, order, len(each.axes) - 1)


def in_order(value: Any, name: str, order: Array) -> Any:
    """Any argument of a method, with its rows in this order."""
    if value is None or Axis.ROWS not in INNER.get(name, ()):
        return value
    after = len(INNER[name]) - 1
    value = value if hasattr(value, "ndim") else np.asarray(value)
    if value.ndim <= after or value.shape[-1 - after] != len(order):
        return value
    if kind_of(value):
        return take_labelled(value, order, value.ndim - 1 - after)
    return value[(..., order, *[slice(None)] * after)]
