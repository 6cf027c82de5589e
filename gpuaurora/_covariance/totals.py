"""Meats for dependent errors, which sum the outer products of totals of the rows' score vectors.

A total is that of a cluster, or a moving one of ``lags + 1`` rows: their squares give Bartlett's weights. Each has a
time, which is the cluster's number or the last row's place. A segment of a model's rows sums the totals that lie within
it. Those that may reach into other segments are open: the first `reach` are its heads, from the time `start` on, and
the last `reach` its tails, from the time `stop` on. The reach is the lags, or 1 for clusters.

A segment's record is a triangle record of its meat, then `start`, `stop`, the heads and the tails. Moving totals count
time from the segment's first row. Each total has p entries, and then the number of a cluster's rows that were used.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpuaurora._batch.row_chunks import ViewReader
from gpuaurora._batch.rows import Rows
from gpuaurora._batch.sorting import stable_order
from gpuaurora._covariance.scores import Estimator
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of
from gpuaurora._least_squares.records import packed_places, schemas
from gpuaurora._linalg.products import add_up
from gpuaurora._linalg.stacks import transposed
from gpuaurora._types import Array


def _sorting(backend: Backend, keys: Array) -> Array | None:
    """None if the keys are sorted already."""
    if (keys[1:] >= keys[:-1]).all():
        return None
    return stable_order(keys)[0] if backend.on_host else backend.xp.argsort(keys, kind="stable")


def by_cluster(backend: Backend, rows: Rows) -> Iterator[Rows]:
    """The selected models, some at a time, with the rows of each in the order of their clusters."""
    if rows.cluster is None or not (rows.reader is None or isinstance(rows.reader, ViewReader)):
        yield rows  # Dask's rows have been sorted
        return
    holder, clusters = destination_of([rows.cluster]), rows.cluster.reshape(-1)
    xp = holder.xp
    if rows.height is None:
        order = _sorting(holder, clusters)
        in_place = (
            order is not None and not backend.copies_rows and all(backend.holds(each) for each, _ in rows.arrays())
        )
        yield replace(rows, order=order, reader=None if in_place else rows.reader)  # a row chunk would be a copy
        return
    models, begin = rows.numbers(xp), rows.per_model(xp, rows.begin)[:, 0]
    lengths = rows.per_model(xp, rows.end)[:, 0] - begin
    ends = xp.cumsum(lengths)
    new_begin, new_end = xp.zeros((2, *rows.batch, 1), np.int64)
    cuts = holder.get(xp.flatnonzero(xp.diff(ends // (4 * holder.scratch_size)))) + 1
    for first, stop in zip([0, *cuts.tolist()], [*cuts.tolist(), rows.count], strict=True):
        own, own_ends = lengths[first:stop], ends[first:stop] - (ends[first] - lengths[first])
        model = xp.searchsorted(own_ends, xp.arange(int(own_ends[-1])), side="right")
        places = xp.arange(len(model)) + (begin[first:stop] + own - own_ends)[model]
        places = places if rows.order is None else rows.order.reshape(-1)[places]
        keys = clusters[places]
        order = _sorting(holder, model * (keys.max() + 1) + keys) if len(keys) else None
        if order is None:
            yield rows.only(models[first:stop])
            continue
        new_begin.ravel()[models[first:stop]], new_end.ravel()[models[first:stop]] = own_ends - own, own_ends
        yield replace(rows, models=models[first:stop], begin=new_begin, end=new_end, order=places[order])


def _plus_outer_products(xp: Any, meats: Array, totals: Array) -> Array:
    """Triangle records, with ``totals (models, k, p + 1)`` added to their meats, and clusters to their count."""
    p, upper = totals.shape[-1] - 1, np.triu_indices(totals.shape[-1] - 1)
    products = transposed(totals[..., :p]) @ totals[..., :p]
    meats = meats.copy()
    meats[:, xp.asarray(packed_places(p + 2)[upper])] += products[:, xp.asarray(upper[0]), xp.asarray(upper[1])]
    meats[:, schemas(p).triangle.nobs] += (totals[..., p] > 0).sum(axis=1)
    return meats


def joined(backend: Backend, records: Array, p: int, estimator: Estimator) -> Array:
    """The ``(models, 1, size)`` record of consecutive segments as one. Only the last of them may be empty."""
    xp, size, reach = backend.xp, schemas(p).triangle.size, estimator.reach
    count, parts = records.shape[:2]
    if parts == 1:
        return records
    start, stop = records[..., size], records[..., size + 1]
    # Renumber the times from 0, and skip those between a segment's heads and its tails, which hold no open total.
    advance = xp.zeros((count, parts, 2))
    advance[..., 1] = xp.minimum(stop - start, reach)
    if estimator.is_clustered:
        advance[:, 1:, 0] = start[:, 1:] > stop[:, :-1]
    times = advance.reshape(count, -1).cumsum(axis=1).astype(np.int64)
    span = (2 * parts + 1) * reach
    places = (times + span * xp.arange(count)[:, None])[..., None] + xp.arange(reach)
    line = xp.zeros((count, span, p + 1))
    entries = places[..., None] * (p + 1) + xp.arange(p + 1)
    xp.add.at(line.ravel(), entries.ravel(), records[..., size + 2 :].ravel())

    tails = line.reshape(-1, p + 1)[places[:, -1]]
    line *= (xp.arange(span) < times[:, -1:])[..., None]
    meats = _plus_outer_products(xp, add_up(backend, records[..., :size]), line[:, reach:])
    last = stop.max(axis=1) if estimator.is_clustered else stop.sum(axis=1)
    ends = line[:, :reach].reshape(count, -1), tails.reshape(count, -1)
    return xp.concatenate([meats, start[:, :1], last[:, None], *ends], axis=1)[:, None]


def closed(backend: Backend, records: Array, p: int, estimator: Estimator) -> Array:
    """The meats of whole models, from the records of their segments."""
    size, whole = schemas(p).triangle.size, joined(backend, records, p, estimator)[:, 0]
    return _plus_outer_products(backend.xp, whole[:, :size], whole[:, size + 2 :].reshape(len(whole), -1, p + 1))
