"""The plan of a fitting call: its checked arguments, and how to fit its models. Making one uses no device."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpuaurora._batch.arguments import one_of, whole_number
from gpuaurora._batch.broadcasting import collapse
from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.crossover import Workload
from gpuaurora._device.deferred import values_of
from gpuaurora._execution.chunk_size import ChunkSize
from gpuaurora._layouts.base import Layout
from gpuaurora._results.fields import Batch
from gpuaurora._results.fit import Fit
from gpuaurora._status import Status
from gpuaurora._types import Array, Shape

FitType = TypeVar("FitType", bound=Batch)
FitChunk = Callable[[Rows], Outcome]  # fits one batch chunk

_FEW_ENTRIES = 10_000  # of X. So small a call never repays starting a GPU, so its bytes need not be counted


class CommonOptions(NamedTuple):
    """The options that every fitting call takes, as `lstsq` documents them."""

    nan_policy: str
    keep: tuple[str, ...] | None
    on_status: str
    device: str | None
    progress: bool | None


def check_common_options(
    fit_type: type[Batch],
    nan_policy: str,
    keep: Iterable[str] | None,
    on_status: str,
    device: str | None,
    progress: bool | None,
) -> CommonOptions:
    """`keep` must name fields of `fit_type`. `device` is checked later, when it is chosen."""
    one_of("nan_policy", nan_policy, ("propagate", "omit", "raise"))
    one_of("on_status", on_status, ("warn", "ignore", "raise"))
    if not (progress is None or isinstance(progress, bool | np.bool_)):
        raise ValueError(f"progress must be None, True or False, not {progress!r}")
    if keep is not None:
        keep = tuple(dict.fromkeys([*([keep] if isinstance(keep, str) else keep), "status"]))
        for name in keep:
            one_of("each name in keep", name, fit_type.field_names())
    return CommonOptions(nan_policy, keep, on_status, device, None if progress is None else bool(progress))


def for_layout(options: CommonOptions, fit_type: type[Fit], over: Layout | None, *also: str) -> CommonOptions:
    """Check `over`. If it keeps only the last term, `keep` has a default, which `also` adds to."""
    if over is not None and not isinstance(over, Layout):
        raise TypeError(f"over must be ga.Groups(...), ga.Rolling(...) or ga.Scan(...), not {over!r:.60}")
    if over is None or not over.last_term_only:
        return options
    if "pivot" in (options.keep or ()):
        raise ValueError('pivot is the order of all the terms, so it cannot be kept with terms="scanned"')
    return options._replace(keep=options.keep or (*fit_type._scanned_fields, *also))


def check_min_rows(min_rows: int | None, over: Layout | None, p: int) -> int:
    """The usable rows that a model of `p` columns needs: `min_rows`, or else the layout's default."""
    given = None if min_rows is None else whole_number("min_rows", min_rows, 1)
    return (given or 1) if over is None else over.least_rows(given, p)


@dataclass(slots=True)
class Plan(Generic[FitType]):
    """What `run` needs to make a fit. Dask makes one plan to check a call, and one for each block."""

    fit_type: type[FitType]
    rows: Rows  # as given, before a layout makes models of them
    options: CommonOptions
    # ``prepare(backend, rows, shares_design)`` does the work that the models share, such as factoring a common design.
    prepare: Callable[[Backend, Rows, bool], FitChunk]
    facts: dict[str, Any]  # the fit's attributes that are the same for all models
    effort: float  # the CPU's time for an entry of X, relative to least squares
    over: Layout | None = None
    min_rows: int = 1  # for the layout
    shares_design: bool = False  # whether all models have the same X and weights. For a Dask block, in the whole batch
    rank_tol: float | None = None  # if it is not the default
    chunk_size: Callable[[Backend, Rows], ChunkSize] | None = None  # if it is not that of a regression
    # ``check_models(rows, batch, p)`` raises if the per-model inputs of `rows` do not suit the layout's models.
    check_models: Callable[[Rows, Shape, int], None] | None = None

    projects: bool = False  # whether models that share their other columns need scratch only for a projection
    takes_deferred: bool = False  # whether `prepare` takes deferred rows as they are
    is_final: bool = False  # whether it does, and also gives only the kept fields
    parameters: int | None = None  # of a curve, whose X holds its predictors and is no design
    advice: dict[Status, str] | None = None  # for a warning of these statuses, in place of the usual

    def arrays(self) -> list[Array]:
        """All input arrays, the layout's included."""
        arrays = [array for array, _ in self.rows.arrays()] + (self.over.arrays() if self.over else [])
        return arrays if self.rows.deferred is None else [*arrays, values_of(self.rows.deferred.y)]

    def entries(self) -> int:
        """About how many entries of X the models have in all."""
        rows = self.rows
        return self.over.work(rows) if self.over else rows.count * rows.n * rows.p

    def workload(self) -> Workload:
        entries = self.entries()
        stored = sum(collapse(array).nbytes for array in self.arrays()) if entries > _FEW_ENTRIES else None
        return Workload(entries, self.rows.p, self.rows.count, self.effort, stored)
