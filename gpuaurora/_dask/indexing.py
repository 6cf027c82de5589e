"""``fit[index]`` for a grid of fits. Only the blocks that hold a chosen model are ever fitted."""

import itertools
import math
import operator
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import List, TaskRef

from gpuaurora._batch.arguments import is_cupy
from gpuaurora._batch.lazy import computed
from gpuaurora._dask.arrays import Chunks, blocks_of, edges
from gpuaurora._dask.blocks import BlockGrid, Unfused, join
from gpuaurora._results.fields import Batch
from gpuaurora._types import Array, Shape

_ALL = slice(None)


def as_key(index: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    """`index` with its arrays as NumPy's. Raises as NumPy would for an array of this shape."""

    def on_host(part: Any) -> Any:
        part = computed(part)
        part = part.get() if is_cupy(part) else part
        if part is None or part is ... or isinstance(part, slice):
            return part
        numbers = np.array(part)
        if numbers.dtype == bool and not numbers.ndim:
            raise IndexError("a lazy fit cannot be indexed by a single True or False: compute it first")
        return part if not numbers.ndim else numbers if numbers.size or numbers.dtype == bool else numbers.astype(int)

    key = tuple(map(on_host, index))
    np.broadcast_to(False, shape)[key]
    return key


def _expanded(key: tuple[Any, ...], axes: int) -> list[Any]:
    """`key` without ellipsis or masks: a slice, a number or an integer array for each axis, and None for a new one."""
    parts: list[Any] = []
    for part in key:
        parts += np.nonzero(part) if getattr(part, "dtype", None) == np.dtype(bool) else [part]
    place = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    named = sum(part is not None and part is not ... for part in parts)
    return [*parts[:place], *[_ALL] * (axes - named), *parts[place + 1 :]]


def _along(sizes: tuple[int, ...], part: Any) -> list[tuple[int, Any, int]]:
    """For a number or a slice: each block that it meets, in its order, with the local index and that one's length."""
    starts = edges(sizes)
    if not isinstance(part, slice):
        place = operator.index(part) % starts[-1]
        number = int(np.searchsorted(starts, place, "right")) - 1
        return [(number, place - starts[number], 1)]
    chosen = range(starts[-1])[part]
    rising, found = chosen if chosen.step > 0 else chosen[::-1], []
    for number, (start, stop) in enumerate(itertools.pairwise(starts)):
        first, last = (max(-((rising.start - edge) // rising.step), 0) for edge in (start, stop))
        if own := rising[first:last][:: 1 if chosen.step > 0 else -1]:
            end = own[-1] - start + own.step
            found.append((number, slice(own[0] - start, end if end >= 0 else None, own.step), len(own)))
    return (found if chosen.step > 0 else found[::-1]) or [(0, slice(0, 0), 0)]


def _sliced(fits: BlockGrid, parts: list[Any]) -> BlockGrid:
    """Basic indexing, by numbers, slices and None."""
    sizes = iter(fits.chunks)
    choices: list[Any] = [[(None, None, 1)] if part is None else _along(next(sizes), part) for part in parts]
    stays = [part is None or isinstance(part, slice) for part in parts]
    chunks = tuple(tuple(length for _, _, length in along) for along in itertools.compress(choices, stays))
    name = f"getitem-{tokenize(fits.name, parts)}"
    tasks = []
    for (index, _), picks in zip(blocks_of(chunks), itertools.product(*choices), strict=True):
        source = fits.key([number for number, _, _ in picks if number is not None])
        tasks.append(Unfused((name, *index), operator.getitem, TaskRef(source), tuple(at for _, at, _ in picks)))
    return BlockGrid.of(name, tasks, chunks, [fits])


def _in_order(fits: list[Batch], chunks: Chunks, axis: int, order: Array) -> Batch:
    return join(fits, chunks)[(*[_ALL] * axis, order)]


def _picked(fits: BlockGrid, points: dict[int, Array]) -> BlockGrid:
    """Advanced indexing: the models at the integer arrays `points`, by axis.

    For each block of the result, a task takes the chosen models from each source block, and another puts them in order.
    """
    axes, shape = list(points), np.broadcast_shapes(*(places.shape for places in points.values()))
    position = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0  # NumPy's rule
    others = tuple(sizes for axis, sizes in enumerate(fits.chunks) if axis not in points)
    longest = max(math.prod(max(fits.chunks[axis]) for axis in axes) // max(math.prod(shape[1:]), 1), 1)
    lengths = tuple(min(longest, shape[0] - start) for start in range(0, shape[0], longest)) or (0,)
    chunks = (*others[:position], lengths, *((size,) for size in shape[1:]), *others[position:])
    name = f"take-{tokenize(fits.name, {axis: np.ascontiguousarray(places) for axis, places in points.items()})}"
    starts, counts = [np.array(edges(fits.chunks[axis])) for axis in axes], [len(fits.chunks[axis]) for axis in axes]
    whole = [np.broadcast_to(points[axis] % max(fits.shape[axis], 1), shape) for axis in axes]
    tasks = []
    for number, (start, stop) in enumerate(itertools.pairwise(edges(lengths))):
        places = [along[start:stop].ravel() for along in whole]
        block_numbers = [np.searchsorted(cuts, at, "right") - 1 for cuts, at in zip(starts, places, strict=True)]
        flat = np.ravel_multi_index(block_numbers, counts)
        by_block = np.argsort(flat, kind="stable")
        groups = np.split(by_block, np.flatnonzero(np.diff(flat[by_block])) + 1)
        order = np.argsort(by_block).reshape(stop - start, *shape[1:])
        for index, spans in blocks_of(others):
            shares: list[Unfused] = []
            for group in groups:
                source, key = list(index), [_ALL] * len(fits.chunks)
                for axis, cuts, numbers, at in zip(axes, starts, block_numbers, places, strict=True):
                    source.insert(axis, int(numbers[group[0]]) if len(group) else 0)
                    key[axis] = at[group] - cuts[source[axis]]
                share = (f"share-{name}", number, len(shares), *index)
                shares.append(Unfused(share, operator.getitem, TaskRef(fits.key(source)), tuple(key)))
            sizes: list[tuple[int, ...]] = [(part.stop - part.start,) for part in spans]
            sizes.insert(position, tuple(map(len, groups)))
            own = (name, *index[:position], number, *(0,) * (len(shape) - 1), *index[position:])
            parts = List(*(share.ref() for share in shares))
            tasks += [*shares, Unfused(own, _in_order, parts, tuple(sizes), position, order)]
    return BlockGrid.of(name, tasks, chunks, [fits])


def select(fits: BlockGrid, key: tuple[Any, ...]) -> BlockGrid:
    """The models that `key`, from `as_key`, would choose from an array of the batch shape."""
    parts = _expanded(key, len(fits.chunks))
    if not any(isinstance(part, np.ndarray) and part.ndim for part in parts):
        return _sliced(fits, parts)
    points = {at: np.asarray(part, int) for at, part in enumerate(parts) if not isinstance(part, slice | None)}
    return _picked(_sliced(fits, [_ALL if at in points else part for at, part in enumerate(parts)]), points)
