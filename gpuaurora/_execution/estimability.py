"""Masks what a call's models cannot estimate, where a layout or gaps leave them a lower rank than their design has."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.row_chunks import ViewReader
from gpuaurora._batch.rows import Rows, batch_chunks, collapse, is_shared
from gpuaurora._device.backend import Backend
from gpuaurora._execution.gather import move
from gpuaurora._layouts.base import Layout
from gpuaurora._least_squares.estimable import aliased_in_design, cannot_estimate, lost_columns, null_vectors
from gpuaurora._least_squares.rank import default_tol
from gpuaurora._least_squares.records import schemas
from gpuaurora._least_squares.size_classes import in_copies
from gpuaurora._results.fields import RECORD
from gpuaurora._status import Status
from gpuaurora._types import Array


def _room(backend: Any) -> int:
    """The entries of a table to read at a time, in the midst of a job that may have filled most of a GPU."""
    usual = backend.scratch_size // 4
    return usual if backend.on_host else min(usual, backend.free_bytes() // 256)


class _Slices(ViewReader):
    """Reads a table from either device, a bounded piece at a time."""

    def each(self, backend: Any, rows: Rows, work: Callable[[slice, Rows], Any]) -> list[Any]:
        length = max(_room(backend) // (rows.count * rows.p), 16 * rows.p)
        spans = [slice(start, start + length) for start in range(0, rows.n, length)]
        reader = (replace(rows.between(span.start, span.stop), reader=None) for span in spans)
        placed = (row_chunk.apply(lambda array, _: backend.put(array), row_chunk.batch) for row_chunk in reader)
        return list(map(work, spans, placed))


class Estimability:
    """Follows one call. Only models that dropped a column cost it any work, and only those that lost one a record."""

    def __init__(self, rows: Rows, over: Layout | None, home: Backend, tol: float | None) -> None:
        self.rows, self.home, self.tol = rows, home, tol
        self.ragged = over is not None and over.ragged
        if self.ragged and not is_shared(rows.X, 2):
            tables = collapse(rows.X, 2).shape[:-2]
            with home.activate():
                numbers = home.xp.arange(math.prod(tables)).reshape(*tables, 1, 1)
            self.rows = replace(rows, table=numbers)
        self._aliased: Array | None = None  # (tables, p)
        self._records: list[Array] = []
        self._count = 0
        self._lock = threading.Lock()

    @staticmethod
    def is_needed(rows: Rows, over: Layout | None) -> bool:
        return rows.omit or rows.weights is not None or (over is not None and over.ragged)

    def _tables(self, backend: Backend) -> Iterator[Rows]:
        rows = self.rows
        if rows.reader is not None:
            yield rows
            return
        X = collapse(rows.X, 2)
        tables = Rows(X, np.broadcast_to(0.0, rows.n), None, X.shape[:-2], reader=_Slices())
        for _, chunk in batch_chunks(tables.batch, _room(backend) // ((rows.n + rows.p) * rows.p)):
            yield tables.within(chunk)

    def _aliased_in_designs(self, backend: Backend, rows: Rows, any_full: bool) -> Array:
        """For the models meant, or one row for all. `any_full` says that another model of the run has full rank."""
        xp, usual = backend.xp, default_tol(rows.X, rows.column)

        def aliased(designs: Iterator[Rows]) -> Iterator[Array]:
            tol = usual if self.tol is None else self.tol
            return (aliased_in_design(backend, design, tol, usual > default_tol()) for design in designs)

        # The X of rows that are not at hand may be a stand-in, whose strides say nothing.
        shared = rows.plain and rows.reader is None and is_shared(rows.X, 2)
        one_design = rows.table is None if self.ragged else shared
        if one_design and any_full:
            return xp.zeros((1, rows.p), bool)
        if not self.ragged:
            designs = rows.only(rows.numbers(xp)[:1]) if one_design else rows
            return xp.concatenate(list(aliased(in_copies(backend, designs))))
        with self._lock:
            if self._aliased is None:
                self._aliased = xp.concatenate(list(aliased(self._tables(backend))))
        return self._aliased if one_design else self._aliased[rows.per_model(xp, rows.table)[:, 0]]

    def _find(self, backend: Backend, rows: Rows, outcome: Outcome) -> tuple[Array, Array] | None:
        """The numbers of the designs that lost a column, and their records."""
        xp, p, F = backend.xp, rows.p, schemas(rows.p).factor
        stored = outcome.own | outcome.common
        if not outcome.flagged or "projector" in stored:  # the solution of least norm marks what it cannot estimate
            return None
        status = stored["status"]
        if not ((status == Status.RANK_DEFICIENT.value) | (status > Status.INVALID_DATA.value)).any():
            return None  # from one byte a model, where the factors would take a line of the cache each
        factor = stored["factor"]
        status, is_short = factor[:, F.status], factor[:, F.rank] < p
        has_fit = (status != Status.TOO_FEW_ROWS.value) & (status != Status.INVALID_DATA.value)
        suspect = is_short & has_fit if self.ragged else is_short & has_fit & (factor[:, F.nobs] < rows.n)
        if not len(models := xp.flatnonzero(suspect)):
            return None
        dropped, any_full = factor[models, F.scale] == 0, bool((has_fit & ~is_short).any())
        lost = lost_columns(xp, dropped, self._aliased_in_designs(backend, rows.only(models), any_full))
        if not len(short := xp.flatnonzero(lost.any(axis=1))):
            return None
        single, run = default_tol(rows.X, rows.column) > default_tol(), backend.scratch_size // (2 * (p + 2) ** 2) + 1
        records = []
        for first in range(0, len(short), run):
            at = short[first : first + run]
            own = models[at]
            records.append(null_vectors(backend, rows.only(own), dropped[at], lost[at], factor[own, F.nobs], single))
        return models[short], xp.concatenate(records)

    def mask(self, backend: Backend, rows: Rows, outcome: Outcome, finish: Callable[..., Outcome]) -> Outcome:
        """A run's results, with the number of each model's record. `finish` takes them masked, and more facts."""
        xp, own = backend.xp, outcome.own
        numbers = xp.zeros(rows.count, np.int32)
        if (found := self._find(backend, rows, outcome)) is None:
            outcome = finish(rows, outcome)
        else:
            models, records = found
            numbers[models if "factor" in own else slice(None)] = xp.arange(1, len(records) + 1, dtype=np.int32)
            if self.ragged:
                records = xp.concatenate([records, own["coef"][models, None]], axis=1)
            table = xp.concatenate([xp.zeros_like(records[:1]), records])
            blind = cannot_estimate(table)[numbers]
            for name in ("coef", "stderr") if self.ragged else ("stderr",):
                own[name] = xp.where(blind, np.nan, own[name])
            own[RECORD] = numbers
            outcome = finish(rows, outcome, _records=table)
            if "coef" in outcome.own:
                numbers = xp.where(numbers > 0, numbers + self._file(move(records, backend, self.home)), 0)
        if "coef" in outcome.own:  # without it, no method reads a record
            outcome.own[RECORD] = numbers
        return outcome

    def _file(self, records: Array) -> int:
        """Returns how many came before them."""
        with self._lock:
            self._records.append(records)
            self._count += len(records)
            return self._count - len(records)

    def conclude(self, outcome: Outcome) -> dict[str, Array]:
        """What the fit of the whole call holds beside `outcome`."""
        if not self._records:
            outcome.own.pop(RECORD, None)
            return {}
        with self.home.activate():
            xp = self.home.xp
            return {"_records": xp.concatenate([xp.zeros_like(self._records[0][:1]), *self._records])}
