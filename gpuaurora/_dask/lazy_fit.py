"""The result of a call on Dask arrays that are chunked along the batch."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, wraps
from operator import attrgetter
from typing import Any

import dask.array as da
import numpy as np
from dask.base import DaskMethodsMixin, tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode

from gpuaurora._dask import methods
from gpuaurora._dask.arrays import Chunks
from gpuaurora._dask.blocks import BlockGrid, join, map_blocks
from gpuaurora._dask.call import DaskCall
from gpuaurora._dask.indexing import as_key, select
from gpuaurora._interop.boundary import any_library
from gpuaurora._interop.labelled import Axes, by_labels
from gpuaurora._layouts.row_matching import RowMatching
from gpuaurora._results import datasets
from gpuaurora._results.curve import CurveFit
from gpuaurora._results.fields import Batch
from gpuaurora._results.summary import count_models
from gpuaurora._types import Array, Shape

_FACTS = ("names", "cov_type", "errors", "family", "link", "degree", "order", "origin")  # the same for every model
_OWN_METHODS = ("moderate", "summary", "to_frame", "to_dataset")


def _gather(fits: Sequence[Batch], chunks: Chunks, matching: RowMatching, axes: Axes | None) -> Batch:
    fit = join(fits, chunks)
    fit._matching, fit._axes = matching, axes
    return fit


class LazyFit(DaskMethodsMixin):
    """A `LinearFit`, `GLMFit`, `CurveFit` or `SmoothFit` whose fields and methods give Dask arrays.

    It has the fields and methods of the fit that it stands for. `summary` and `to_frame` compute the whole fit,
    and `to_dataset` computes nothing.

    It is a Dask collection: ``compute()`` gives the ordinary fit, and ``persist()`` a lazy one that keeps each block's
    fit on the worker that made it.

    Attributes
    ----------
    shape : tuple of int
        The batch shape.
    device : str
        ``"dask"``, since each worker has its own.
    """

    _lazy_fit = True
    device = "dask"

    def __init__(self, blocks: BlockGrid, prototype: Any, matching: RowMatching, sample: Array) -> None:
        """`prototype` is an ordinary fit of no models with the same options. `sample` is of the blocks' library."""
        self._blocks, self._prototype, self._matching, self._sample = blocks, prototype, matching, sample

    @property
    def shape(self) -> Shape:
        return self._blocks.shape

    @property
    def chunks(self) -> Chunks:
        """The sizes of the blocks along each batch axis."""
        return self._blocks.chunks

    @property
    def _axes(self) -> Axes | None:
        return self._prototype._axes

    @_axes.setter
    def _axes(self, axes: Axes | None) -> None:
        self._prototype = copy.copy(self._prototype)
        self._prototype._axes = axes

    def _offered(self) -> list[str]:
        kind = type(self._prototype)
        shared = [name for name in (*methods.METHODS, *_OWN_METHODS) if callable(getattr(kind, name, None))]
        return [*kind.field_names(), *shared, *(name for name in _FACTS if hasattr(self._prototype, name))]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._offered()]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        sample = getattr(self._prototype, name)  # or the error that names `keep`
        if name in self._prototype.field_names():
            return self.__dict__.setdefault(name, self._field(name, attrgetter(name), self._sample))
        if name in methods.ROW_METHODS and isinstance(self._prototype, CurveFit):
            curve = copy.copy(self._prototype)  # it aligns and joins the predictors, and then comes back for the rest
            vars(curve)["_of_columns"] = self._of_columns
            return getattr(curve, name)
        if name in methods.METHODS:
            method = methods.bound(self, name)
            return wraps(method)(lambda *args, **kwargs: by_labels(method, method, args, kwargs, self))
        if name in _OWN_METHODS:
            own: dict[str, Any] = {"moderate": self._moderate, "to_dataset": self._to_dataset}
            return own.get(name, partial(self._once_computed, name))
        return sample

    def _of_columns(self, *args: Any, **kwargs: Any) -> da.Array:
        return methods.bound(self, "_of_columns")(*args, **kwargs)

    def _field(self, name: str, read: Callable[[Any], Array], library: Array) -> da.Array:
        """A field, which `read` takes from each block as an array like `library`."""
        sample = getattr(self._prototype, name)
        tail = sample.shape[len(self._prototype.shape) :]
        return map_blocks(name, read, [self._blocks], padding=len(tail)).as_array(tail, sample.dtype, [library])

    def _to_dataset(self, *args: Any, **kwargs: Any) -> Any:
        def read(name: str) -> da.Array:
            values = self._field(name, partial(datasets.on_host, name=name), np.empty(0))
            return values.rechunk(tuple(max(*sizes, 1) for sizes in values.chunks))  # Zarr needs equal chunks

        return datasets.to_dataset(self, self._prototype, self._prototype._dataset_terms(*args, **kwargs), read)

    def _moderate(self, trend: Any = None) -> "LazyFit":
        @any_library
        def by_position(trend: Any) -> LazyFit:
            return LazyFit(*methods.moderated(self, trend), self._matching, self._sample)

        return by_labels(by_position, by_position, (trend,), {}, self)

    def _once_computed(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.compute(), method)(*args, **kwargs)

    def __getitem__(self, index: Any) -> "LazyFit":
        """The lazy fit of the models that `index` chooses, as in an ordinary fit. A lazy index is computed first."""
        return self._select(*index) if isinstance(index, tuple) else self._select(index)

    @any_library
    def _select(self, *index: Any) -> "LazyFit":
        key = as_key(index, self.shape)
        blocks = select(self._blocks, key)
        part = LazyFit(blocks, self._prototype, self._matching.select(self, key, blocks.shape), self._sample)
        part._axes = self._axes and self._axes.select(self.shape, key)
        return part

    def __len__(self) -> int:
        return Batch.__len__(self)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["LazyFit"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        models = count_models(self.shape)
        blocks = math.prod(map(len, self.chunks))
        return f"<lazy {type(self._prototype).__name__}: {models} in {blocks:,} block{'s' * (blocks != 1)}>"

    def __dask_graph__(self) -> HighLevelGraph:
        return self._blocks.graph

    def __dask_layers__(self) -> tuple[str]:
        return self._blocks.__dask_layers__()

    def __dask_keys__(self) -> list[Any]:
        return self._blocks.__dask_keys__()

    def __dask_tokenize__(self) -> str:
        return self._blocks.name

    # The same as a Dask array's, so that a fit and arrays that are computed together are optimised as one graph.
    __dask_optimize__ = property(lambda self: da.Array.__dask_optimize__)
    __dask_scheduler__ = staticmethod(da.Array.__dask_scheduler__)

    def __dask_postcompute__(self) -> tuple[Callable[..., Batch], tuple[Any, ...]]:
        return _gather, (self.chunks, self._matching, self._axes)

    def __dask_postpersist__(self) -> tuple[Callable[..., "LazyFit"], tuple[Any, ...]]:
        return self._rebuild, ()

    def _rebuild(self, graph: Any, *, rename: Mapping[str, str] | None = None) -> "LazyFit":
        name = (rename or {}).get(self._blocks.name, self._blocks.name)
        graph = graph if isinstance(graph, HighLevelGraph) else HighLevelGraph.from_collections(name, graph)
        return LazyFit(replace(self._blocks, graph=graph, name=name), self._prototype, self._matching, self._sample)


def fit_in_blocks(call: DaskCall) -> LazyFit:
    return LazyFit(call.blocks(), call.prototype(), call.matching, call.destination.xp.empty(0))


def as_lazy(fit: Any) -> Any:
    """An ordinary fit as a lazy one of a single block. Anything else is returned as it is, for the caller to check."""
    if not isinstance(fit, Batch):
        return fit
    models = copy.copy(fit)
    if hasattr(fit, "_origin"):  # a formula's fit has already turned its method's frame into arrays
        models.__class__ = type(fit).__bases__[-1]
        del models._origin  # type: ignore[attr-defined]
    models._matching = RowMatching()  # so that a table's order of rows is not sent to workers
    models._axes = None  # the arguments of a method have been matched to them by now
    name, chunks = f"fit-{tokenize(models)}", tuple((size,) for size in fit.shape)
    blocks = BlockGrid.of(name, [DataNode((name, *(0,) * len(chunks)), models)], chunks, [])
    return LazyFit(blocks, models[None][([],) * (len(chunks) + 1)], fit._matching, fit._xp.empty(0))
