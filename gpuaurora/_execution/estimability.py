"""Masks the coefficients that a model cannot estimate, because its own rows have a lower rank than its design.

A group, a window, zero weights or omitted rows can leave a model unable to separate columns that the whole design
separates. Such a model gets a null-vector record (see `_least_squares/estimable.py`), which the fit's methods consult.
"""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpuaurora._batch.broadcasting import batch_chunks, collapse, is_shared
from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.row_chunks import ViewReader
from gpuaurora._batch.rows import Rows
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


def _entries_at_a_time(backend: Any) -> int:
    """The entries of a table to read at a time. On a GPU, the call may already have filled most of the memory."""
    usual = backend.scratch_size // 4
    return usual if backend.on_host else min(usual, backend.free_bytes() // 256)


class _TableReader(ViewReader):
    """Reads a table from either device in row chunks of bounded size."""

    def each(self, backend: Any, rows: Rows, work: Callable[[slice, Rows], Any]) -> list[Any]:
        length = max(_entries_at_a_time(backend) // (rows.count * rows.p), 16 * rows.p)
        spans = [slice(start, start + length) for start in range(0, rows.n, length)]
        views = (replace(rows.between(span.start, span.stop), reader=None) for span in spans)
        placed = (row_chunk.apply(lambda array, _: backend.put(array), row_chunk.batch) for row_chunk in views)
        return list(map(work, spans, placed))


class Estimability:
    """Collects the records of one call, from any thread.

    Only models that dropped a column are examined, and only those whose rank is below their design's get a record.
    """

    def __init__(self, rows: Rows, over: Layout | None, destination: Backend, tol: float | None) -> None:
        self.rows, self.destination, self.tol = rows, destination, tol
        self.ragged = over is not None and over.ragged
        if self.ragged and not is_shared(rows.X, 2):
            tables = collapse(rows.X, 2).shape[:-2]
            with destination.activate():
                numbers = destination.xp.arange(math.prod(tables)).reshape(*tables, 1, 1)
            self.rows = replace(rows, table=numbers)
        self._aliased: Array | None = None  # (tables, p), computed on first use
        self._records: list[Array] = []
        self._count = 0
        self._lock = threading.Lock()

    @staticmethod
    def is_needed(rows: Rows, over: Layout | None) -> bool:
        return rows.omit or rows.weights is not None or (over is not None and over.ragged)

    def _tables(self, backend: Backend) -> Iterator[Rows]:
        """The whole tables that ragged models take their rows from, as batch chunks of designs."""
        rows = self.rows
        if rows.reader is not None:
            yield rows
            return
        X = collapse(rows.X, 2)
        tables = Rows(X, np.broadcast_to(0.0, rows.n), None, X.shape[:-2], reader=_TableReader())
        for _, chunk in batch_chunks(tables.batch, _entries_at_a_time(backend) // ((rows.n + rows.p) * rows.p)):
            yield tables.within(chunk)

    def _aliased_in_designs(self, backend: Backend, rows: Rows, any_full: bool) -> Array:
        """Flags for the columns that are aliased in each selected model's whole design, or one row of them for all.

        `any_full` says that another model of the batch chunk has full rank, so that a shared design has too.
        """
        xp, usual = backend.xp, default_tol(rows.X)

        def aliased(designs: Iterator[Rows]) -> Iterator[Array]:
            tol = usual if self.tol is None else self.tol
            return (aliased_in_design(backend, design, tol, usual > default_tol()) for design in designs)

        # With a reader, X may be a placeholder, whose strides do not tell whether the design is shared.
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
        """The numbers of the factors whose rank is below their design's, and their records. None if there are none."""
        xp, p, F = backend.xp, rows.p, schemas(rows.p).factor
        stored = outcome.own | outcome.common
        if not outcome.flagged or "projector" in stored:  # the solution of least norm marks what it cannot estimate
            return None
        status = stored["status"]
        if not ((status == Status.RANK_DEFICIENT.value) | (status > Status.INVALID_DATA.value)).any():
            return None  # decided from one byte a model, where reading the factors would take a cache line each
        factor = stored["factor"]
        status, is_deficient = factor[:, F.status], factor[:, F.rank] < p
        has_fit = (status != Status.TOO_FEW_ROWS.value) & (status != Status.INVALID_DATA.value)
        candidates = is_deficient & has_fit if self.ragged else is_deficient & has_fit & (factor[:, F.nobs] < rows.n)
        if not len(models := xp.flatnonzero(candidates)):
            return None
        dropped, any_full = factor[models, F.scale] == 0, bool((has_fit & ~is_deficient).any())
        lost = lost_columns(xp, dropped, self._aliased_in_designs(backend, rows.only(models), any_full))
        if not len(short := xp.flatnonzero(lost.any(axis=1))):
            return None
        single, step = default_tol(rows.X) > default_tol(), backend.scratch_size // (2 * (p + 2) ** 2) + 1
        records = []
        for first in range(0, len(short), step):
            at = short[first : first + step]
            own = models[at]
            records.append(null_vectors(backend, rows.only(own), dropped[at], lost[at], factor[own, F.nobs], single))
        return models[short], xp.concatenate(records)

    def mask(self, backend: Backend, rows: Rows, outcome: Outcome, finish: Callable[..., Outcome]) -> Outcome:
        """The results of a batch chunk, with NaN for what is not estimable, and the number of each model's record.

        ``finish(rows, outcome, **facts)`` is applied after masking, so that the fields which it computes are masked.
        """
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
            not_estimable = cannot_estimate(table)[numbers]
            for name in ("coef", "stderr") if self.ragged else ("stderr",):
                own[name] = xp.where(not_estimable, np.nan, own[name])
            own[RECORD] = numbers
            outcome = finish(rows, outcome, _records=table)
            if "coef" in outcome.own:
                numbers = xp.where(numbers > 0, numbers + self._append(move(records, backend, self.destination)), 0)
        if "coef" in outcome.own:  # without it, no method reads a record
            outcome.own[RECORD] = numbers
        return outcome

    def _append(self, records: Array) -> int:
        """Append these records to the call's. Returns how many it had before."""
        with self._lock:
            self._records.append(records)
            self._count += len(records)
            return self._count - len(records)

    def fit_attributes(self, outcome: Outcome) -> dict[str, Array]:
        """The fit's table of records, as one of its attributes. If there are none, their numbers leave `outcome`."""
        if not self._records:
            outcome.own.pop(RECORD, None)
            return {}
        with self.destination.activate():
            xp = self.destination.xp
            return {"_records": xp.concatenate([xp.zeros_like(self._records[0][:1]), *self._records])}
