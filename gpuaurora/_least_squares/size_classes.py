"""Sorts ragged models into classes by their number of rows, so that short ones do not wait for tall ones."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from gpuaurora._batch.row_chunks import HostReader
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.host import NUMPY
from gpuaurora._types import Array


def _classes(backend: Backend, rows: Rows, smallest: int, to_a_doubling: int) -> Iterator[Rows]:
    """Split ragged models by length. The class limits rise geometrically from `smallest`, `to_a_doubling` per octave.

    A model's class, and so the order of its arithmetic, depends on its own length alone.
    """
    xp = backend.xp
    if rows.height is None or rows.height <= smallest:
        yield rows
        return
    lengths = (rows.per_model(xp, rows.end) - rows.per_model(xp, rows.begin))[:, 0]
    steps = math.ceil(math.log2(rows.height / smallest) * to_a_doubling)
    heights = [min(math.ceil(smallest * 2 ** (step / to_a_doubling)), rows.height) for step in range(steps)]
    heights.append(rows.height)
    classes = xp.searchsorted(xp.asarray(heights), lengths)
    for number in backend.get(xp.flatnonzero(xp.bincount(classes))) if rows.count else ():
        yield replace(rows, models=rows.numbers(xp)[classes == int(number)], height=heights[number])


def in_copies(backend: Backend, rows: Rows) -> Iterator[Rows]:
    """Batch chunks whose `flat` copies fit in scratch. A model too tall for that is read in row chunks."""
    for alike in _classes(backend, rows, *NUMPY.size_classes):
        if rows.reader is None and (length := backend.chunk_rows(alike.n, rows.p)):
            for model in alike.numbers(backend.xp)[:, None]:
                yield replace(alike, models=model, reader=HostReader(length))
            continue
        models, chunk_size = alike.numbers(backend.xp), max(backend.scratch_size // (2 * alike.n * (rows.p + 2) + 1), 1)
        chunk_size = chunk_size if rows.reader is None else len(models) + 1  # a reader copies only a row chunk
        for first in range(0, len(models), chunk_size):
            yield alike.only(models[first : first + chunk_size])


def by_size(backend: Backend, rows: Rows, copies: bool = False) -> Iterator[Rows]:
    """The subsets that a primitive should take one at a time.

    A backend that `copies_rows` needs subsets small enough to copy, unless the rows are `plain`. `copies` says that
    this work copies even plain rows, which the batch chunk was not sized for.
    """
    if backend.copies_rows and (copies or not rows.plain) and rows.reader is None:
        return in_copies(backend, rows)
    return _classes(backend, rows, *backend.size_classes)


def collect(backend: Backend, rows: Rows, size: int, records_of: Callable[[Backend, Rows], Array]) -> Array:
    """Apply `records_of` to each size class, and return its ``(models, size)`` records in the order of `rows`."""
    records = None
    for part in by_size(backend, rows):
        if part is rows:
            return records_of(backend, rows)
        records = backend.xp.empty((rows.count, size)) if records is None else records
        places = part.models if rows.models is None else backend.xp.searchsorted(rows.models, part.models)
        records[places] = records_of(backend, part)
    return backend.xp.empty((0, size)) if records is None else records
