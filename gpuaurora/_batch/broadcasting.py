"""Arrays whose leading axes broadcast to a batch: what the models share, and views of a chunk of them."""

import math
from collections.abc import Iterator

import numpy as np

from gpuaurora._types import Array, Shape

BatchChunk = tuple[slice, ...]  # a slice for each batch axis


def take(table: Array, places: Array, axis: int) -> Array:
    """``table.take(places, axis)``, or fancy indexing where the faster `take` would first copy the whole table."""
    if table.flags.c_contiguous and table.dtype.isnative:
        return table.take(places, axis=axis)
    return table[(*[slice(None)] * (axis % table.ndim), places)]


def is_shared(array: Array, inner: int) -> bool:
    """Whether every model reads the same memory of `array`."""
    leading = array.ndim - inner
    return all(size == 1 or (size > 1 and step == 0) for size, step in zip(array.shape[:leading], array.strides))  # noqa: B905


def collapse(array: Array, inner: int = 0) -> Array:
    """A view in which each broadcast batch axis has length 1."""
    steps = array.strides[: array.ndim - inner]
    return array[tuple(slice(None) if step else slice(0, 1) for step in steps)] if 0 in steps else array


def cut(array: Array, inner: int, chunk: BatchChunk) -> Array:
    """The part of `array` that the models in `chunk` read. Broadcast axes stay as they are."""
    leading = array.ndim - inner
    parts = chunk[len(chunk) - leading :]
    return array[(*(slice(None) if size == 1 else part for size, part in zip(array.shape, parts, strict=False)), ...)]


def chunk_shape(chunk: BatchChunk) -> Shape:
    return tuple(part.stop - part.start for part in chunk)


def batch_chunks(batch: Shape, limit: int) -> Iterator[tuple[slice, BatchChunk]]:
    """Split a batch into chunks of at most `limit` models. Yields each one's flat range and its slice per axis."""
    start = 0
    while True:
        stop, chunk = chunk_at(batch, start, limit)
        yield slice(start, stop), chunk
        if (start := stop) == math.prod(batch):
            return


def chunk_at(batch: Shape, start: int, limit: int) -> tuple[int, BatchChunk]:
    """The flat end and the slices of the largest batch chunk of at most `limit` models that begins at `start`.

    A batch chunk is both contiguous in C order and rectangular, so that slicing gives a view of it.
    """
    limit = max(limit, 1)
    if not start and math.prod(batch) <= limit:
        return math.prod(batch), tuple(slice(0, size) for size in batch)
    index = [start // math.prod(batch[a + 1 :]) % size for a, size in enumerate(batch)]
    axis = next(a for a in range(len(batch)) if math.prod(batch[a + 1 :]) <= limit and not any(index[a + 1 :]))
    inner = math.prod(batch[axis + 1 :])
    extent = min(limit // inner, batch[axis] - index[axis])
    lengths = (*[1] * axis, extent, *batch[axis + 1 :])
    return start + extent * inner, tuple(slice(i, i + length) for i, length in zip(index, lengths, strict=True))


def batch_of(*operands: tuple[Array | None, int]) -> Shape:
    """The batch shape of ``(array, inner)`` pairs."""
    shapes = {array.shape[: array.ndim - inner] for array, inner in operands if array is not None}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
