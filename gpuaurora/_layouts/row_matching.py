"""Row matching: which model each row goes with in a fit's `predict`, `residuals` and `leverage`, for each layout."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from gpuaurora._batch.arguments import as_matrix, as_vector, broadcast_batch, whole_number
from gpuaurora._batch.broadcasting import batch_chunks, cut
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.lazy import accepts_dask
from gpuaurora._interop.boundary import any_library
from gpuaurora._layouts.labels import as_labels, find, group_of_rows
from gpuaurora._layouts.timeline import Timeline
from gpuaurora._status import callers_level
from gpuaurora._types import Array

MethodParams = ParamSpec("MethodParams")
MethodResult = TypeVar("MethodResult")
# ``method(fit, X, vectors)``, where `vectors` holds y, weights and offset by name.
Method = Callable[[Any, Array, dict[str, Array]], Array]
_LAYOUTS = {"groups": "Groups", "columns": "Scan", "lag": "Rolling"}  # by the argument that only their fits take


@dataclass(frozen=True)
class RowMatching:
    """The matching for a stack of models: rows and models broadcast. Other layouts have subclasses."""

    takes = ""  # the argument that only this layout's fits take

    def apply(self, fit: Any, method: Method, X: Array, vectors: dict[str, Array], own: Any) -> Array:
        """Evaluate `method` on each row with its model. `own` is the value of the argument that `takes` names."""
        return method(fit, X, vectors)

    def select(self, fit: Any, key: tuple[Any, ...], shape: tuple[int, ...]) -> "RowMatching":
        """The matching of ``fit[key]``, whose batch shape is `shape`."""
        return self


def _one_row_each(fit: Any, method: Method, X: Array, vectors: dict[str, Array]) -> Array:
    """Evaluate `method` with row i of X given to model i along the last batch axis."""
    return method(fit, X[..., None, :], {name: values[..., None] for name, values in vectors.items()})[..., 0]


def _warn_of_ties(times: Array, earlier: Array) -> None:
    """Warn if some row's `earlier` row has the same time, since its window is then not from the past."""
    if tied := int(((earlier >= 0) & (times[earlier] == times)).sum()):
        message = (
            f"lag= counts rows, and times are tied, so {tied:,} rows get a window that holds other rows of their own "
            "time. Give each series its own windows, with groups= or by=, or settle the ties in the times or order_by"
        )
        warnings.warn(message, UserWarning, stacklevel=callers_level())


@dataclass(frozen=True)
class ByWindow(RowMatching):
    """Row i goes with window i, or with the window `lag` rows earlier in its series."""

    timeline: Timeline | None = None  # None once indexing has dropped or reordered windows
    times: Array | None = None  # on the host: what the rows of each series were sorted by, if anything
    takes = "lag"

    def check(self, fit: Any, X: Array, lag: Any) -> None:
        if X.shape[-2] != fit.shape[-1]:
            raise ValueError(
                f"each row goes with its own window, so X needs {fit.shape[-1]:,} rows, but has shape {X.shape}; "
                "to apply the last window's model to new rows, use fit[..., -1]"
            )
        if lag is not None and whole_number("lag", lag, 0) and self.timeline is None:
            raise ValueError("lag= needs all the windows in order: pass it to the whole fit, and index the result")

    def apply(self, fit: Any, method: Method, X: Array, vectors: dict[str, Array], own: Any) -> Array:
        self.check(fit, X, own)
        if not own or self.timeline is None:
            return _one_row_each(fit, method, X, vectors)
        # Shift the rows and then shift the results back, which moves less data than shifting the fits.
        later, earlier = (self.timeline.shifted(fit._backend, steps) for steps in (int(own), -int(own)))
        if self.times is not None:
            _warn_of_ties(fit._backend.put(self.times), earlier)
        ahead = _one_row_each(fit, method, X[..., later, :], {name: each[..., later] for name, each in vectors.items()})
        return fit._xp.concatenate([ahead, ahead[..., :1] * np.nan], axis=-1)[..., earlier]

    def select(self, fit: Any, key: tuple[Any, ...], shape: tuple[int, ...]) -> RowMatching:
        """Rows still match windows if the window axis stays last: whole, sliced, masked or indexed by a list."""
        used = sum(part.ndim if getattr(part, "dtype", None) == "bool" else part is not None for part in key)
        indexes_windows = any(part is ... for part in key) or used >= len(fit.shape)
        if not shape or not indexes_windows or key[-1] is ...:
            return self if shape else RowMatching()
        if isinstance(key[-1], slice):
            return self if key[-1].indices(fit.shape[-1]) == (0, fit.shape[-1], 1) else ByWindow()
        # In NumPy, advanced indices that a slice separates move their axis to the front.
        is_advanced = [not (part is None or part is ... or isinstance(part, slice)) for part in key]
        return (
            ByWindow()
            if getattr(key[-1], "ndim", 0) and (len(shape) == 1 or is_advanced == sorted(is_advanced))
            else RowMatching()
        )


@dataclass(frozen=True)
class ByGroup(RowMatching):
    """Each row goes with the model of its label."""

    labels: Array
    rows: int | None = None  # the length of the fitted table; None once the fit has been indexed
    order: Array | None = None
    bounds: Array | None = None
    takes = "groups"

    def _models(self, fit: Any, rows: int, groups: Any) -> Array:
        if groups is not None:
            labels = as_labels(groups, "groups")
            if len(labels.keys) != rows:
                raise ValueError(f"groups has {len(labels.keys):,} labels, but X has {rows:,} rows")
            return find(fit._backend, self.labels, labels)
        if self.rows is None:
            raise ValueError("this fit does not know the rows of its groups, so pass their labels as groups=")
        if rows != self.rows:
            raise ValueError("these are not the rows that were fitted, so pass their labels as groups=")
        return group_of_rows(fit._xp, rows, self.order, self.bounds)

    def check(self, X: Array, vectors: dict[str, Array]) -> None:
        if X.ndim != 2 or any(values.ndim != 1 for values in vectors.values()):
            raise ValueError(f"a grouped fit takes one long table, X (N, p), but X has shape {X.shape}")

    def apply(self, fit: Any, method: Method, X: Array, vectors: dict[str, Array], own: Any) -> Array:
        if not fit.shape and own is None:
            return method(fit, X, vectors)
        self.check(X, vectors)
        fit, xp = fit if fit.shape else fit._take(None), fit._xp
        models, result = self._models(fit, len(X), own), xp.full(len(X), np.nan)
        chunk_size = max(fit._backend.scratch_size // (fit._p + 4) ** 2, 1)
        for first in range(0, len(X) if len(fit) else 0, chunk_size):
            at = slice(first, first + chunk_size)
            values = _one_row_each(fit._take(models[at]), method, X[at], {k: v[at] for k, v in vectors.items()})
            result[at] = xp.where(models[at] < 0, np.nan, values)
        return result

    def select(self, fit: Any, key: tuple[Any, ...], shape: tuple[int, ...]) -> RowMatching:
        if len(shape) > 1:
            return RowMatching()
        on_host = isinstance(self.labels, np.ndarray)
        key = tuple(part.get() if on_host and hasattr(part, "get") else part for part in key)
        return ByGroup(self.labels.reshape(*fit.shape, 1)[(*key, slice(None))].reshape(-1))


@dataclass(frozen=True)
class ByColumn(RowMatching):
    """Every row goes with every model of a scan, whose design is ``[X, columns[b]]``."""

    missing: float
    of_pairs: bool = False
    takes = "columns"

    def check(self, fit: Any, X: Array, columns: Array) -> None:
        if self.of_pairs:
            raise ValueError("a scan of pairs takes no columns=: pass each pair's whole design, as X (K, m, p + 1)")
        if X.shape != (X.shape[-2], fit._p - 1) or columns.shape[:-1] not in (fit.shape[-1:], fit.shape):
            wanted = f"X (m, {fit._p - 1}) and columns {(*fit.shape[-1:], X.shape[-2])}"
            raise ValueError(f"a scan takes {wanted}, not {X.shape} and {columns.shape}")

    @staticmethod
    def by_trait(shape: tuple[int, ...], vectors: Array) -> Array:
        """In a fit of shape ``(T, B)``, vectors ``(T, m)`` go with the traits."""
        return vectors[:, None] if len(shape) == 2 == vectors.ndim else vectors

    def apply(self, fit: Any, method: Method, X: Array, vectors: dict[str, Array], own: Any) -> Array:
        vectors = {name: self.by_trait(fit.shape, values) for name, values in vectors.items()}
        if own is None:
            if X.shape[-1] == fit._p - 1:
                raise ValueError("X holds only the covariates, so pass the scanned terms as columns=")
            return method(fit, X, vectors)
        backend, xp = fit._backend, fit._xp
        columns = as_vector(own, "columns", X)
        self.check(fit, X, columns)
        broadcast_batch(**{"the fit": (np.broadcast_to(0, fit.shape), 0)}, **{k: (v, 1) for k, v in vectors.items()})
        models, result = fit if fit.shape else fit[None], xp.empty((*(fit.shape or (1,)), len(X)))
        for _, chunk in batch_chunks(models.shape, backend.scratch_size // (X.shape[0] * fit._p + 1)):
            part = as_float64(backend.put(cut(columns, 1, chunk)))
            design = xp.empty((*part.shape, fit._p))
            design[..., :-1], design[..., -1] = as_float64(X), xp.where(part == self.missing, np.nan, part)
            result[chunk] = method(models[chunk], design, {name: cut(each, 1, chunk) for name, each in vectors.items()})
        return result.reshape(*fit.shape, len(X))


def own_argument(matching: RowMatching, given: dict[str, Any]) -> Any:
    """Remove `groups`, `columns` and `lag` from `given`, and return the one that `matching` takes. Others raise."""
    own = {name: given.pop(name, None) for name in _LAYOUTS}
    for name, value in own.items():
        if value is not None and name != matching.takes:
            raise ValueError(f"{name}= is for fits made with over=ga.{_LAYOUTS[name]}")
    return own.get(matching.takes)


def matches_rows(method: Callable[MethodParams, MethodResult]) -> Callable[MethodParams, MethodResult]:
    """Decorate a fit's method, written for a stack, to match rows by the fit's layout. Its first argument is X."""
    signature = inspect.signature(method)

    @accepts_dask
    @wraps(method)
    def by_layout(*args: MethodParams.args, **kwargs: MethodParams.kwargs) -> MethodResult:
        given = dict(signature.bind(*args, **kwargs).arguments)
        fit, design = given.pop("self"), next(iter(given))
        fit._need_all_terms(method.__name__)
        matching = fit._matching
        own = own_argument(matching, given)
        if type(matching) is RowMatching:
            return method(*args, **kwargs)
        with fit._backend.activate():
            X = fit._backend.put(as_matrix(given.pop(design), design))
            along = [name for name in ("y", "weights", "offset") if given.get(name) is not None]
            vectors = {name: fit._backend.put(as_vector(given.pop(name), name, X)) for name in along}
            call: Any = method
            return matching.apply(fit, lambda fit, X, vectors: call(fit, X, **given, **vectors), X, vectors, own)

    return any_library(by_layout)
