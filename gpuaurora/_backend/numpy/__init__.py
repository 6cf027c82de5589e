"""The primitives in NumPy, vectorised over models. Each model's arithmetic is the same alone as in a batch."""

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
    gram_fit,
    householder,
    irls,
    products,
    refine,
    solver,
    sparse,
    triangles,
)
from gpuaurora._backend.protocol import Backend
from gpuaurora._irls.state import Limits, Phase, Scheme
from gpuaurora._records import Settings, Solution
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
    passes_over_aliased = True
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

    def fold_parts(self, rows: Rows) -> Array:
        return triangles.fold(rows)[:, None]

    def gram_parts(self, rows: Rows) -> Array:
        return triangles.gram(rows)[:, None]

    def sweep_parts(self, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits, phase: Phase) -> Array:
        return irls.sweep(rows, solution, scheme, limits, phase)[:, None]

    def iterate(self, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits) -> None:
        (irls.iterate_at_once if irls.can_hold(rows) else super().iterate)(rows, solution, scheme, limits)

    def _steps(self, rows: Rows, solution: Solution, models: Array, *levels: Level) -> None:
        """Passes over the rows of these models, of which they copy a few at a time."""
        width = 4 if len(solution.factor) < len(solution.coef) else 2 * (rows.p + 2)
        run = max(self.scratch_size // (width * rows.n + 1) if rows.pieces is None else rows.count, 1)
        for first in range(0, len(models), run):
            part = rows if rows.count <= min(run, len(models)) else rows.only(models[first : first + run])
            for level in levels:
                self.step(part, solution, level)
        solution.seen[solution.status[rows.numbers(np)]] = 1  # each step has cleared what the others left REFINING

    def _polish(self, rows: Rows, solution: Solution) -> None:
        if solution.seen[Pending.REFINING]:
            self._steps(rows, solution, refine.worth_a_coarse_pass(solution, rows.numbers(np)), Level.COARSE)

    def fit_by_gram(self, rows: Rows, solution: Solution, settings: Settings, shares_design: bool) -> None:
        if gram_fit.is_faster(rows):
            gram_fit.fit(self, rows, solution, settings, shares_design)
            self._polish(rows, solution)
        else:
            self.fit(rows, solution, settings)

    def fit_shared(self, rows: Rows, solution: Solution) -> None:
        if gram_fit.takes_shared(rows, solution.factor[0]):
            gram_fit.fit_shared(rows, solution)
            self._polish(rows, solution)
        else:
            self._steps(rows, solution, rows.numbers(np), Level.PLAIN, Level.COARSE)

    merge = staticmethod(triangles.merge)
    solve = staticmethod(solver.solve)
    gradient_parts = staticmethod(refine.gradient)
    correct = staticmethod(refine.correct)
    span_cross = staticmethod(cross.span_cross)
    scan_cross = staticmethod(cross.scan_cross)
    factor_cross = staticmethod(cross.factor_cross)
    cross_gradient = staticmethod(cross.cross_gradient)
    advance = staticmethod(irls.advance)
    cholesky = staticmethod(solver.cholesky_factors)
    dot = staticmethod(products.dot)
    leverage = staticmethod(elementwise.leverage)
    map = staticmethod(elementwise.apply)
    t_tails = staticmethod(elementwise.t_tails)
    apply_q = staticmethod(householder.apply_q)
    qr = staticmethod(householder.qr)


CPU = NumpyBackend()

# glibc hands freed memory back to the system, to be faulted in again, until it has seen a block this large come and go.
# For a run's temporaries that can take as long as the arithmetic. The block is never touched.
np.empty(30 * 2**20, np.uint8)
