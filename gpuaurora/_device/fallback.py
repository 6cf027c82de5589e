"""Plain NumPy twins of the kernels, vectorised over models. A model's arithmetic is the same alone as in a batch."""

import math

from gpuaurora._device.host import Host
from gpuaurora._pspline import twins as bands
from gpuaurora._least_squares.twins import cross
from gpuaurora.optimization import _twins as descent
from gpuaurora._linalg.twins import elementwise
from gpuaurora._linalg.twins import householder
from gpuaurora._glm.twins import advance as irls
from gpuaurora._linalg.twins import products
from gpuaurora._least_squares.twins import refine
from gpuaurora._least_squares.twins import solver
from gpuaurora._sparse import twins as sparse
from gpuaurora._glm.twins import accumulate as sweeps
from gpuaurora._least_squares.twins import tsqr as triangles
from gpuaurora._least_squares.records import Solution
from gpuaurora._batch.rows import Rows
from gpuaurora._least_squares.rules import Level
from gpuaurora._status import Pending


class NumpyBackend(Host):
    name = "numpy"
    size_classes = (8, 2)
    scratch_size = 2**19
    widest_gram = math.inf
    bands = bands
    descent = descent
    sparse = sparse

    def piece_rows(self, n: int, p: int) -> int | None:
        """The last bits of a tall model's answer depend on this."""
        piece = max(self.scratch_size // (p + 2), 16 * (p + 2))
        return piece if n >= 2 * piece else None

    def step(self, rows: Rows, solution: Solution, level: Level) -> None:
        """An exact pass costs more than the rest of a fit, so only the models that it can change take it."""
        numbers = rows.numbers(self.xp)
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
    fit_cross = staticmethod(cross.fit_cross)
    sweep_parts = staticmethod(sweeps.sweep)
    advance = staticmethod(irls.advance)
    cholesky = staticmethod(solver.cholesky_factors)
    dot = staticmethod(products.dot)
    leverage = staticmethod(elementwise.leverage)
    map = staticmethod(elementwise.apply)
    apply_q = staticmethod(householder.apply_q)
    qr = staticmethod(householder.qr)


NUMPY = NumpyBackend()
