"""The methods of a lazy fit. Each checks its options on a fit of no models, and then maps over the blocks."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from functools import partial, wraps
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import dask.array as da
import numpy as np

from gpuaurora._batch.arguments import as_matrix, as_vector, broadcast_batch
from gpuaurora._batch.lazy import computed
from gpuaurora._dask.arrays import Operand, at_once, backend_like
from gpuaurora._dask.blocks import BlockGrid, map_blocks
from gpuaurora._interop.boundary import any_library
from gpuaurora._layouts.row_matching import ByColumn, ByGroup, ByWindow, RowMatching, own_argument
from gpuaurora._results import moderation
from gpuaurora._results.dates import in_units_of_x
from gpuaurora._results.fit import Fit
from gpuaurora._results.prior import estimate_prior
from gpuaurora._results.wald import from_names
from gpuaurora._types import Array

ROW_METHODS = ("predict", "predict_stderr", "predict_interval", "residuals", "leverage")
METHODS = (*ROW_METHODS, "stderr", "conf_int", "wald_test")


def _call(name: str, options: dict[str, Any], matching: RowMatching, fit: Any, **arrays: Array) -> Any:
    fit = copy.copy(fit)  # other tasks may use the same block with another row matching
    fit._matching = matching
    return getattr(fit, name)(**arrays, **options)


def _map(
    fit: Any, name: str, options: dict[str, Any], operands: dict[str, Operand], matching: RowMatching, **grid: Any
) -> BlockGrid:
    return map_blocks(name, partial(_call, name, options, matching), [fit._blocks], operands, **grid)


def _models(fit: Any) -> tuple[Array, int]:
    """The fit's batch shape, as an operand of `broadcast_batch`."""
    return np.broadcast_to(0, fit.shape), 0


def _along_rows(
    fit: Any, name: str, options: dict[str, Any], operands: dict[str, Operand], matching: RowMatching
) -> da.Array:
    samples = [fit._sample, *(operand.sample for operand in operands.values())]
    return _map(fit, name, options, operands, matching, along_rows=True).as_array((), float, samples)


def _with_whole_rows(operand: Operand) -> Operand:
    return operand._replace(array=operand.array.rechunk({len(operand.leading) - 1: -1})) if operand.lazy else operand


def _on_rows(fit: Any, name: str, given: dict[str, Any]) -> da.Array:
    """`predict`, `residuals` or `leverage` of a regression, or a curve's method of a matrix."""
    design, matching, p = next(iter(given)), fit._matching, fit._prototype._width
    fit._prototype._need_all_terms(name)
    X = Operand.of(given.pop(design), design, 1)
    shown = as_matrix(X.stand_in(design), design)
    own = own_argument(matching, given)
    along = [role for role in ("y", "weights", "offset") if given.get(role) is not None]
    vectors = {role: Operand.of(given.pop(role), role) for role in along}
    for role, vector in vectors.items():
        as_vector(vector.stand_in(role), role, shown)
    getattr(fit._prototype, name)(np.ones((1, p)), **{role: np.ones(1) for role in vectors}, **given)

    def as_stack(_: Any, X: Array, vectors: dict[str, Array]) -> da.Array:
        if X.shape[-1] != p:
            raise ValueError(f"{design} must have shape (..., n, {p}), but has shape {shown.shape}")
        broadcast_batch(**{design: (X, 2), "the fit": _models(fit)}, **{k: (v, 1) for k, v in vectors.items()})
        operands = {design: Operand(X, 1)} | {role: Operand(values) for role, values in vectors.items()}
        return _along_rows(fit, name, given, operands, RowMatching())

    arrays, outline = {role: vector.array for role, vector in vectors.items()}, SimpleNamespace(shape=fit.shape, _p=p)
    if isinstance(matching, ByWindow) and own is not None:  # every block has all the windows, and gets all the rows
        matching.check(outline, shown, own)
        broadcast_batch(**{design: (shown, 1), "the fit": _models(fit)}, **{k: (v, 0) for k, v in arrays.items()})
        operands = {role: _with_whole_rows(operand) for role, operand in ({design: X} | vectors).items()}
        samples = [fit._sample, *(operand.sample for operand in operands.values())]
        return _map(fit, name, given | {"lag": own}, operands, matching).as_array((), float, samples)
    if isinstance(matching, ByColumn) and own is not None:
        vectors = {role: Operand(matching.by_trait(fit.shape, each.array)) for role, each in vectors.items()}
        vectors["columns"] = columns = Operand.of(own, "columns")
        matching.check(outline, shown, as_vector(columns.stand_in("columns"), "columns", shown))
        return _along_rows(fit, name, given, {design: X} | vectors, matching)
    if isinstance(matching, ByGroup) and (fit.shape or own is not None):
        matching.check(shown, arrays)
        backend = backend_like([fit._sample])
        with backend.activate():
            numbers = matching._models(SimpleNamespace(_backend=backend, _xp=backend.xp), len(shown), own)
        return _by_group(fit, name, given, {design: X, "groups": Operand(numbers)} | vectors)
    if isinstance(matching, ByGroup):
        return as_stack(fit, X.array, arrays)
    return matching.apply(outline, as_stack, X.array, arrays, None)


def _of_groups(name: str, options: dict[str, Any], fit: Any, **arrays: Array) -> Array:
    return _call(name, options, ByGroup(np.arange(len(fit) if fit.shape else 1)), fit, **arrays)


def _by_group(fit: Any, name: str, options: dict[str, Any], operands: dict[str, Operand]) -> da.Array:
    """Each block of rows gets the whole fit, since it may hold any group. A fit by groups is always one block."""
    whole = dataclasses.replace(fit._blocks, chunks=(), padding=len(fit.shape))
    blocks = map_blocks(name, partial(_of_groups, name, options), [whole], operands, along_rows=True)
    return blocks.as_array((), float, [fit._sample, *(operand.sample for operand in operands.values())])


def _at_points(fit: Any, name: str, given: dict[str, Any]) -> da.Array:
    """`predict` or `stderr` of a spline."""
    x = Operand.of(in_units_of_x(fit, given.pop("x_new")), "x_new")
    getattr(fit._prototype, name)(np.empty(0), **given)
    points = x.array if x.stand_in("x_new").ndim else x.array[None]
    broadcast_batch(x_new=(points, 1), fit=_models(fit))
    values = _along_rows(fit, name, given, {"x_new": Operand(points)}, RowMatching())
    return values if x.array.ndim else values[..., 0]


def _conf_int(fit: Any, given: dict[str, Any]) -> da.Array:
    tail = fit._prototype.conf_int(**given).shape[-2:]
    return _map(fit, "conf_int", given, {}, RowMatching(), padding=2).as_array(tail, float, [fit._sample])


def _with_lazy_fields(tests: BlockGrid, sample: Any, axes: int, samples: list[Array]) -> Any:
    """A test's result with lazy fields. `sample` is an ordinary result, whose batch has `axes` axes."""
    fields = {}
    for field in dataclasses.fields(sample):
        values = getattr(sample, field.name)
        blocks = map_blocks(field.name, attrgetter(field.name), [tests], padding=values.ndim - axes)
        fields[field.name] = blocks.as_array(values.shape[axes:], values.dtype, samples)
    return type(sample)(**fields)


def _wald_test(fit: Any, given: dict[str, Any]) -> Any:
    L = Operand.of(from_names(fit._prototype, given["L"]), "L")
    value = Operand.of(given.get("value", 0.0), "value")
    shown = L.stand_in("L")
    one = shown[(0,) * (shown.ndim - 2)] if shown.size else np.ones(shown.shape[-2:])
    sample = fit._prototype.wald_test(one)
    joint = shown.ndim > 1
    shape = broadcast_batch(L=(shown, 1 + joint), coef=_models(fit)) + shown.shape[-2:-1]
    if broadcast_batch(value=(value.stand_in("value"), 0), estimate=(np.broadcast_to(0, shape), 0)) != shape:
        raise ValueError(
            f"value must be a number, or have an entry for each contrast; it has shape {value.array.shape}"
        )
    operands = {"L": Operand(L.array, 1 + joint), "value": Operand(value.array, int(joint))}
    return _with_lazy_fields(
        _map(fit, "wald_test", {}, operands, RowMatching()), sample, len(fit._prototype.shape), [fit._sample]
    )


def moderated(fit: Any, trend: Any) -> tuple[BlockGrid, Fit]:
    """The blocks and the prototype of ``fit.moderate(trend)``. One task gets three numbers a model, for the prior."""
    prototype = fit._prototype
    moderation.check(prototype)
    arrays = [
        map_blocks("evidence", moderation.evidence, [fit._blocks], padding=1).as_array((3,), float, [fit._sample])
    ]
    if trend is not None:
        given = Operand.of(trend, "trend")
        moderation.as_trend(given.stand_in("trend"), fit.shape)
        arrays.append(given.on_grid(fit.chunks))
    prior = at_once(estimate_prior, arrays, (*fit.shape, 3))
    blocks = map_blocks("moderate", moderation.with_prior, [fit._blocks], {"prior": Operand(prior, 1)})
    with prototype._backend.activate():
        return blocks, moderation.with_prior(prototype, prototype._xp.ones((*prototype.shape, 3)))


def bound(fit: Any, name: str) -> Callable[..., Any]:
    """The lazy version of the method `name` of `fit._prototype`."""
    ordinary = getattr(fit._prototype, name)

    @wraps(ordinary)
    @any_library
    def method(*args: Any, **kwargs: Any) -> Any:
        given = dict(inspect.signature(ordinary).bind(*args, **kwargs).arguments)
        if name == "conf_int":
            return _conf_int(fit, {option: computed(value) for option, value in given.items()})
        if name == "wald_test":
            return _wald_test(fit, given)
        return (_on_rows if isinstance(fit._prototype, Fit) else _at_points)(fit, name, given)

    return method


def lazy_lr_test(ordinary: Callable[..., Any], full: Any, reduced: Any) -> Any:
    sample = inspect.unwrap(ordinary)(*(getattr(fit, "_prototype", fit) for fit in (full, reduced)))
    broadcast_batch(full=_models(full), reduced=_models(reduced))
    tests = map_blocks("lr_test", ordinary, [full._blocks, reduced._blocks])
    return _with_lazy_fields(tests, sample, sample.df.ndim, [full._sample, reduced._sample])
