"""Plain NumPy twins of the kernels, vectorised over models. A model's arithmetic is the same alone as in a batch."""

import math
import platform
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gpuaurora._backend.numpy import (
    bands,
    cross,
    descent,
    elementwise,
    householder,
    irls,
    products,
    refine,
    solver,
    sparse,
    sweeps,
    triangles,
)
from gpuaurora._backend.protocol import Backend
from gpuaurora._records import Solution
from gpuaurora._rows import Rows, collapse
from gpuaurora._rules import Level
from gpuaurora._status import Pending
from gpuaurora._types import Array


class NumpyBackend(Backend):
    name = "cpu"
    model = platform.machine()
    xp = np
    size_classes = (8, 2)
    scratch_size = 2**19
    widest_gram = math.inf
    bands = bands
    descent = descent
    sparse = sparse

    def activate(self) -> AbstractContextManager[Any]:
        # A bad model's NaN and overflow are reported through its status.
        return np.errstate(all="ignore")

    def holds(self, array: Array) -> bool:
        return isinstance(array, np.ndarray | np.generic)

    def put(self, array: Array) -> Array:
        if self.holds(array):
            return array
        with array.device:
            return np.broadcast_to(collapse(array).get(), array.shape)

    def get(self, array: Array) -> Array:
        return array

    def step(self, rows: Rows, solution: Solution, level: Level) -> None:
        """An exact pass costs more than the rest of a fit, so only the models that it can change take it."""
        numbers = rows.numbers(np)
        due = numbers if level == Level.PLAIN else numbers[solution.status[numbers] == Pending.REFINING]
        solution.seen[Pending.REFINING] = 0
        if len(due):
            super().step(rows if len(due) == rows.count else rows.only(due), solution, level)

    fold_parts = staticmethod(triangles.fold)
    gram_parts = staticmethod(triangles.gram)
    merge = staticmethod(triangles.merge)
    solve = staticmethod(solver.solve)
    gradient_parts = staticmethod(refine.gradient)
    correct = staticmethod(refine.correct)
    span_cross = staticmethod(cross.span_cross)
    scan_cross = staticmethod(cross.scan_cross)
    factor_cross = staticmethod(cross.factor_cross)
    cross_gradient = staticmethod(cross.cross_gradient)
    sweep_parts = staticmethod(sweeps.sweep)
    advance = staticmethod(irls.advance)
    cholesky = staticmethod(solver.cholesky_factors)
    dot = staticmethod(products.dot)
    leverage = staticmethod(elementwise.leverage)
    map = staticmethod(elementwise.apply)
    apply_q = staticmethod(householder.apply_q)
    qr = staticmethod(householder.qr)


CPU = NumpyBackend()
