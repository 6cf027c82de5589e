"""An assembled system, and the tests that every method's answer must pass."""

import math
from functools import cached_property
from typing import NamedTuple

from gpuaurora._backend.protocol import Backend
from gpuaurora._backend.sparse_protocol import Product
from gpuaurora._rules import EPS
from gpuaurora._sparse.assembly import Normal
from gpuaurora._sparse.formats import main_diagonal
from gpuaurora._types import Array

NOT_DEFINITE = (
    "B'WB + lambda_ S is singular or indefinite to working precision: the data and the penalty leave some combination "
    "of coefficients undetermined, or the penalty is not positive semidefinite, or lambda_ is so large that the data "
    "are lost in its rounding"
)


class UnsolvableError(Exception):
    """The matrix is not positive definite. It becomes the message of a result, and never reaches the caller."""


class Answer(NamedTuple):
    """For m right-hand sides. All but `beta` is on the host."""

    method: str
    beta: Array
    success: Array
    iterations: Array
    residual: Array
    message: str  # why the first of those that failed did


def least_eigenvalue(backend: Backend, probe: Array, solution: Array) -> float:
    """Rayleigh's quotient after one step of inverse iteration: an estimate from above."""
    square, product = backend.sparse.dots(solution, probe).tolist()
    return product / square if square else math.nan


class System:
    """A symmetric matrix C with a positive diagonal. Definiteness is judged on ``diag(scale) C diag(scale)``."""

    def __init__(self, backend: Backend, normal: Normal, terms: float) -> None:
        """`terms` is the number of products that were summed into a typical entry."""
        self.backend, self.normal, self.matrix = backend, normal, normal.matrix
        diagonal = main_diagonal(backend, self.matrix)
        least, most = backend.sparse.extremes(diagonal)[:, 0].tolist()
        if not math.isfinite(least + most):
            raise ValueError("B contains NaN or infinity, or B'WB + lambda_ S overflows")
        if least <= 0:
            cause = (
                "singular: no data and no penalty bear on" if least == 0 else "indefinite: its diagonal is negative at"
            )
            raise UnsolvableError(f"B'WB + lambda_ S is {cause} coefficient {int(diagonal.argmin())}")
        self.k, self.scale = len(diagonal), diagonal**-0.5
        self.noise = EPS * (16 + math.sqrt(terms))  # an eigenvalue below this cannot be told from 0

    @cached_property
    def times(self) -> Product:
        return self.backend.sparse.product(self.matrix)

    def probe(self) -> Array:
        """A fixed vector that favours no direction, so that it has a part in any null space.

        ``B'Wz`` has none: the normal equations of a singular system have solutions, and a small residual is no proof.
        """
        index = self.backend.xp.arange(1.0, self.k + 1)
        return self.backend.xp.sin(index * index * 0.7548776662466927)
