"""Finds the arguments of a call that have labels, also inside layouts and families, and says what their axes are."""

import inspect
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from gpuaurora._batch.axes import Axis, is_default, kind_of, labels_of, places
from gpuaurora._batch.predictors import predictor_names

TERM = "term"  # the dimension of the terms in a fit's dataset

# The axes after the batch, for each name that a parameter has. The first argument with labels sets their order.
INNER: dict[str, tuple[Axis, ...]] = {
    **dict.fromkeys(("X", "X_new"), (Axis.ROWS, Axis.TERMS)),
    **dict.fromkeys((*predictor_names("x"), *predictor_names("x_new")), (Axis.ROWS,)),
    **dict.fromkeys(("y", "counts", "weights", "offset"), (Axis.ROWS,)),
    **dict.fromkeys(("labels", "groups", "times", "cluster", "columns"), (Axis.ROWS,)),
    **dict.fromkeys(("start", "p0", "lower", "upper", "L"), (Axis.TERMS,)),
    **dict.fromkeys(("lam", "theta", "trend"), ()),
}
RANK = {name: rank for rank, name in enumerate(INNER)}


@dataclass
class Argument:
    name: str
    given: Any
    value: Any  # `given`, after the reordering so far
    axes: list[Hashable] = field(default_factory=list)  # what each axis indexes; None if it is matched by position

    @property
    def inner(self) -> tuple[Axis, ...]:
        return INNER[self.name]


def is_holder(value: Any) -> bool:
    return "_made_from" in getattr(value, "__dict__", ())


def _is_dataset(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("xarray"), "Dataset", ()))


def is_labelled(value: Any) -> bool:
    """Whether it has labels, or is a layout or a family that was made from something that had."""
    return kind_of(value) is not None or is_holder(value) or _is_dataset(value)


def parameters(function: Callable[..., Any]) -> list[str]:
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [name for name, parameter in inspect.signature(function).parameters.items() if parameter.kind in kinds]


def remember_labelled(initialise: Callable[..., None]) -> Callable[..., None]:
    """Wrap a constructor to keep its labelled arguments, so that a call can rebuild the object in its own order."""

    @wraps(initialise)
    def remembering(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if any(map(is_labelled, (*args, *kwargs.values()))):
            given = dict(zip(parameters(initialise)[1:], args, strict=False)) | kwargs
            if own := {each.name: each.value.copy(deep=False) for each in labelled_arguments(given)}:
                vars(self)["_made_from"] = given | own

    return remembering


def labelled_arguments(given: dict[str, Any]) -> list[Argument]:
    """The arguments whose labels can be aligned."""
    kinds = {name: kind_of(value) for name, value in given.items() if name in INNER}
    useful = [name for name, kind in kinds.items() if kind and (kind != "table" or Axis.TERMS in INNER[name])]
    return [Argument(name, given[name], given[name]) for name in useful]


def normalise_shapes(given: dict[str, Any], fit: Any) -> dict[str, Any]:
    """Make a series given as X one column, or one row of a fit's terms, and one-column y or weights a vector.

    The variables of a Dataset given as X become its columns. An index as `x` labels itself, if `y` has it reordered.
    """
    x: Any = given.get("x")
    rows = given["y"].axes[-1] if kind_of(given.get("y")) == "pandas" else None
    if rows is not None and hasattr(x, "get_indexer") and not is_default(rows) and places(x, rows) is not None:
        return given | {"x": x.to_series()}
    design = next((name for name in ("X", "X_new") if name in given), None)
    if design is None:
        return given
    X, meant = given[design], dict[str, Any]()
    if _is_dataset(X):
        for term in (term for term, values in X.data_vars.items() if values.dtype.kind in "mMSUT"):
            raise TypeError(
                f"{design} must hold real numbers, but its variable {term!r} holds {X[term].dtype}: convert it. For "
                'days, subtract an origin from dates, and divide by np.timedelta64(1, "D")'
            )
        X = meant[design] = X.to_dataarray(TERM).transpose(..., TERM)
    elif kind_of(X) == "xarray" and X.ndim == 1 and getattr(fit, "_p", 1) == 1 and TERM not in X.coords.keys() | X.dims:
        X = meant[design] = X.expand_dims(TERM if X.name is None else {TERM: [X.name]}, -1)
    elif kind_of(X) == "pandas" and X.ndim == 1:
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


def rebuilt(holder: Any, own: list[Argument]) -> Any:
    """A copy of a layout or a family, rebuilt if its arguments were reordered, and without `_made_from`."""
    if any(each.value is not each.given for each in own):
        holder = type(holder)(**holder._made_from | {each.name: each.value for each in own})
    plain = object.__new__(type(holder))
    vars(plain).update({name: value for name, value in vars(holder).items() if name != "_made_from"})
    return plain


def unlabelled(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that have a value for each row, and no row labels."""
    along_rows = {name: value for name, value in given.items() if Axis.ROWS in INNER.get(name, ())}
    found = {name: each for name, each in along_rows.items() if getattr(each, "shape", isinstance(each, list | tuple))}
    over = given.get("over")
    if over is not None and (not over.overlapping or over._labels is not None or not over.follows_rows):
        found["over"] = over
    return {name: value for name, value in found.items() if not is_labelled(value) or kind_of(value) == "table"}
