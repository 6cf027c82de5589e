"""Fits models that share every column of ``[X | y | 1]`` but one: many responses with one design, or a scan.

The Gram matrix of the shared columns is summed once, in two doubles. One read of a model's own vector v then gives
the rest of its Gram matrix, ``[X | y | 1]' W v``, to the same precision, so that the fit needs no second pass.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpuaurora._batch.row_chunks import map_row_chunks
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.deferred import stored_entries
from gpuaurora._device.teams import segments
from gpuaurora._least_squares.basis import Basis, own_place, sparse_parts
from gpuaurora._least_squares.exact import FirstPass
from gpuaurora._least_squares.kernels.cross import span_cross
from gpuaurora._least_squares.kernels.projection import find_gaps, fit_bordered, fit_projected, project, project_entries
from gpuaurora._least_squares.records import NO_TREE, Settings, Solution, schemas, upper_places
from gpuaurora._least_squares.size_classes import by_size
from gpuaurora._linalg.products import added
from gpuaurora._status import Pending
from gpuaurora._types import Array

# Up to this share of a model's rows, it is faster to subtract the products of the missing ones than to sum the others.
# Chosen by timing on the CPU.
_FEW_GAPS = 1 / 8


def _project_rows(backend: Backend, rows: Rows) -> Array:
    return project(backend, rows, Basis.of(backend.xp, rows))


def _known_parts(backend: Backend, rows: Rows, basis: Basis | None = None) -> Array:
    """The projections of the shared columns themselves, and then their tallies, as ``(1, 2, size)`` parts."""
    xp, basis = backend.xp, basis or Basis.of(backend.xp, rows)
    vectors = {"y" if rows.column is None else "column": basis.table.T}
    columns = replace(rows, batch=(rows.p + 2,), models=None, missing=math.nan, **vectors)
    parts = project(backend, columns, basis)
    parts = parts if parts.shape[1] == 2 else added(backend, parts)
    tallies = xp.stack([basis.tallies(xp), xp.zeros(4)])
    return xp.concatenate([parts[..., : rows.p + 2].transpose(1, 0, 2).reshape(2, -1), tallies], axis=1)[None]


@dataclass(frozen=True)
class Projector:
    basis: Basis | None  # None if the rows are read in chunks, each of which has its own
    known: Array  # the cross record of the shared columns, with zeros for the models' own

    @classmethod
    def of(cls, backend: Backend, rows: Rows) -> "Projector":
        """For the shared columns of the first of these models."""
        xp, width = backend.xp, rows.p + 2
        first = rows.within(tuple(slice(0, 1) for _ in rows.batch))
        if rows.reader is None:
            basis = Basis.of(xp, first)
            hi, lo = _known_parts(backend, first, basis)[0]
        else:
            basis, (hi, lo) = None, added(backend, map_row_chunks(backend, first, _known_parts, added))[0]
        # Each column's product with itself came in the place of the models' own column.
        shared = np.arange(width) != own_place(rows)
        places = upper_places(width)
        is_shared, places = backend.put(np.outer(shared, shared).ravel()[places]), backend.put(places)
        words = [xp.where(is_shared, word[places], 0.0) for word in (hi, lo)]
        return cls(basis, xp.concatenate([words[0], hi[width * width :], words[1]]))

    def project(self, backend: Backend, rows: Rows) -> Array:
        if self.basis is None:
            return added(backend, map_row_chunks(backend, rows, _project_rows, added))
        if rows.deferred is not None:
            return project_entries(backend, stored_entries(backend, rows), self.basis)
        return project(backend, rows, self.basis)

    def fit(self, backend: Backend, rows: Rows, solution: Solution, settings: Settings, own_rows: FirstPass) -> None:
        """A `FirstPass`. Responses start from the factor in `solution`. Models with many gaps go by `own_rows`."""
        xp, numbers = backend.xp, rows.numbers(backend.xp)
        parts = segments(rows.n)[1] if rows.deferred is None else sparse_parts(rows.n)
        doubles = 2 * parts * schemas(rows.p).projection.size
        chunk_size, gappy = max(backend.scratch_size // doubles, 1), []
        for first in range(0, rows.count, chunk_size):
            models = numbers[first : first + chunk_size]
            projections = self.project(backend, rows if len(models) == rows.count else rows.only(models))
            if rows.column is None:
                fit_projected(backend, projections, self.known, solution, models)
                if not len(left := xp.flatnonzero(solution.status[models] == Pending.RETRY.value)):
                    continue
                solution.unshare(xp)
                projections, models = projections[left], models[left]
            gappy.append(self._fit_bordered(backend, rows.only(models), projections, solution, settings))
        if gappy and len(models := xp.concatenate(gappy)):
            for part in by_size(backend, rows if len(models) == rows.count else rows.only(models), copies=True):
                own_rows(backend, part, solution, settings)
            solution.seen[Pending.REFINING.value] = (solution.status == Pending.REFINING.value).any()

    def _fit_bordered(
        self, backend: Backend, rows: Rows, projections: Array, solution: Solution, settings: Settings
    ) -> Array:
        """Give each model a factor of its own. Returns the numbers of those that have too many gaps for this."""
        xp, models, own = backend.xp, rows.numbers(backend.xp), own_place(rows)
        gaps = projections[..., schemas(rows.p).projection.gaps].sum(axis=1) if rows.omit else None
        if gaps is None or not gaps.any():
            fit_bordered(backend, projections, self.known, None, own, solution, models, settings)
            return models[:0]
        is_few = gaps <= (0 if self.basis is None else _FEW_GAPS * rows.n)
        few = xp.flatnonzero(is_few)
        chunk_size = max(backend.scratch_size // (schemas(rows.p).cross.size + rows.n // 8), 1)
        for first in range(0, len(few), chunk_size):
            at = few[first : first + chunk_size]
            omitted = None if self.basis is None else _omitted(backend, rows.only(models[at]), self.basis, gaps[at])
            fit_bordered(backend, projections[at], self.known, omitted, own, solution, models[at], settings)
        return models[~is_few]


def _omitted(backend: Backend, rows: Rows, basis: Basis, gaps: Array) -> Array:
    """The cross record of the shared columns, over the `gaps` rows in which each model's own vector is missing."""
    xp = backend.xp
    bounds = xp.concatenate([xp.zeros(1), gaps]).cumsum().astype(np.int64)
    spans = {
        "begin": bounds[:-1, None],
        "end": bounds[1:, None],
        "order": find_gaps(backend, rows, basis, bounds),
        "tree": xp.zeros((1, schemas(rows.p).cross.size)),
    }
    return span_cross(backend, basis.as_rows((rows.count,), height=rows.n, **spans), NO_TREE)


def scan_pass(backend: Backend, rows: Rows, own_rows: FirstPass) -> FirstPass:
    """The first pass of a scan, whose last batch axis has the columns, and any before it the traits."""

    def at_hand(rows: Rows) -> Rows:
        return (
            rows
            if rows.reader is None
            else replace(rows.apply(lambda array, _: backend.put(array), rows.batch), reader=None, models=rows.models)
        )

    def projector_of(rows: Rows, trait: int) -> Projector:
        chunk = (*[slice(trait, trait + 1)] * (len(rows.batch) - 1), slice(0, 1))
        return Projector.of(backend, at_hand(rows.within(chunk)))

    only = projector_of(rows, 0) if rows.count == rows.batch[-1] and rows.y_row is None else None

    def first_pass(backend: Backend, rows: Rows, solution: Solution, settings: Settings) -> None:
        rows, xp = at_hand(rows), backend.xp
        if only is not None:
            return only.fit(backend, rows, solution, settings, own_rows)
        numbers, traits, columns = rows.numbers(xp), math.prod(rows.batch[:-1]), rows.batch[-1]
        bounds = backend.get(xp.searchsorted(numbers, xp.arange(traits + 1) * columns))
        for trait in np.flatnonzero(np.diff(bounds)).tolist():
            part = rows.only(numbers[bounds[trait] : bounds[trait + 1]])
            projector_of(rows, trait).fit(backend, part, solution, settings, own_rows)
        return None

    return first_pass
