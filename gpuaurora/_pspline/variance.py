"""Pointwise standard errors of P-splines, from square roots of the diagonal blocks of the coefficients' covariance.

The covariance itself would lose accuracy: over a gap in the data its entries are of order 1 / lambda, and they cancel
in the variance at the data.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._pspline.kernels import evaluate_splines
from gpuaurora._pspline.records import Basis
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array


def _upper(size: int) -> list[tuple[int, int]]:
    return [(i, m) for i in range(size) for m in range(i, size)]


@cache
def _step(size: int) -> Callable[..., tuple[Value, ...]]:
    def step(d: Value, *inputs: Value) -> tuple[Value, ...]:
        """One step of the backward recurrence on upper triangular L, where L L' is the covariance of a block.

        From row j of the R factor, ``d, u``, and L for `size` coefficients from j + 1, it gives L for those from j.
        """
        u, last = inputs[: size - 1], size - 1
        root = dict(zip(_upper(size), inputs[size - 1 :], strict=True))
        # Drop the last coefficient: Givens rotations move its column of L into the others.
        for i in reversed(range(last)):
            a, b = root[i, i], root[i, last]
            length = np.sqrt(a * a + b * b)
            cos, sin = np.where(length > 0, a / length, 1), np.where(length > 0, b / length, 0)
            for row in range(i + 1):
                a, b = root[row, i], root[row, last]
                root[row, i], root[row, last] = cos * a + sin * b, cos * b - sin * a
        # b[j] = e / sqrt(d) - u'b[j + 1:], where e has variance 1 and is independent of the later b.
        new: list[Value] = [np.where(d == 0, 0, 1 / np.sqrt(d))]
        new += [-sum(u[i] * root[i, m] for i in range(m + 1)) for m in range(last)]
        return (*new, *(root[place] for place in _upper(last)))

    return step


def unscaled_stderr(backend: Backend, factor: Array, basis: Basis) -> Array:
    """``(count, n)``: ``sqrt(b'(B'WB + lambda D'D)^-1 b)`` for each row b of `basis`, from the penalised R factor."""
    xp, (count, k, fields), width = backend.xp, factor.shape, len(basis.values)
    size = fields - 1
    roots = xp.zeros((size, k, width, count))  # by column, first coefficient, and row
    rows, columns = np.array(_upper(size)).T
    used = int(np.count_nonzero(rows < width))
    rows, columns = backend.put(rows[:used]), backend.put(columns[:used])
    root = (xp.zeros(count),) * len(_upper(size))
    for j in reversed(range(k)):
        root = elementwise(backend, _step(size), *(factor[:, j, field] for field in range(size)), *root)
        roots[:, j][columns, rows] = xp.stack(root[:used])
    strided = Basis(basis.first * width, basis.values)
    squares = xp.zeros((count, basis.first.shape[1]))
    for column in range(size):
        squares += evaluate_splines(backend, strided, roots[column].reshape(k * width, count).T) ** 2
    return xp.sqrt(squares)
