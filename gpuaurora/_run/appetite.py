"""How many models, and how many of their rows, a device takes at a time."""

from typing import NamedTuple, cast

from gpuaurora._backend.gpu_protocol import Gpu
from gpuaurora._backend.numpy import CPU
from gpuaurora._backend.protocol import Backend
from gpuaurora._layouts.base import Layout
from gpuaurora._rows import Rows

PIECE = 2**19  # entries of a tall model that a thread reads at a time. The last bits of its answer depend on this.


class Appetite(NamedTuple):
    """How a kind of fit uses a device's memory."""

    doubles: int  # of scratch and results, for each model
    at_once: int  # the most models to fit at a time
    piece: int | None = None  # the rows that a model is always read by, if it is too tall to be read whole
    divisible: bool = False  # whether a model can be read by segments instead, when memory is short


def piece_rows(p: int) -> int:
    """The rows that a thread reads at a time of a tall model, which is one with twice as many."""
    return max(PIECE // (p + 2), 16 * (p + 2))


def of_regression(backend: Backend, rows: Rows, over: Layout | None, keeps_all: bool) -> Appetite:
    width = rows.p + 2
    doubles = 2 * width * width
    if backend is not CPU:
        # A plain fit's scratch is its result, so there is nothing to gain from runs.
        at_once = rows.count if keeps_all and over is None else 4 * backend.scratch_size // doubles
        return Appetite(doubles + 64, at_once, None, cast(Gpu, backend).segment_rows(rows.n) < rows.n)
    if rows.height is not None:
        # Primitives take ragged rows in bounded pieces of their own, and in classes, which longer runs fill better.
        mean = 0 if over is not None and over.overlapping else rows.X.shape[-2] // max(rows.count, 1)
        return Appetite(doubles, backend.scratch_size // (doubles + mean * width // 4))
    piece = piece_rows(rows.p)
    tall = rows.n >= 2 * piece
    read = 1 if rows.column is not None else 4 if rows.shares_design and not rows.omit else width
    at_once = backend.scratch_size // ((piece if tall else rows.n) * read + doubles)
    return Appetite(doubles, max(at_once, 1), piece if tall else None)
