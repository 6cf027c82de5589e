"""An assembled system, and the tests that every method's answer must pass."""

import math
from functools import cached_property
from typing import Any, NamedTuple

from gpuaurora._device.backend import Backend
from gpuaurora._linalg.products import dot
from gpuaurora._linalg.rules import EPS
from gpuaurora._sparse.assembly import Responses, SparseNormalEquations
from gpuaurora._sparse.formats import main_diagonal, max_norms, padded_rows, to_library
from gpuaurora._sparse.primitives import Product, sparse_primitives
from gpuaurora._types import Array

NOT_DEFINITE = (
    "B'WB + lambda_ S is singular or indefinite to working precision: the data and the penalty leave some combination "
    "of coefficients undetermined, or the penalty is not positive semidefinite, or lambda_ or a few weights are so "
    "large that the other data are lost in their rounding"
)
_USUAL_IMBALANCE = 1e3  # the largest scale over the least, which the ends of a basis alone can reach


class UnsolvableError(Exception):
    """The matrix is not positive definite. It becomes the message of a result, and never reaches the caller."""


class SparseSolution(NamedTuple):
    """For m right-hand sides. All but `beta` is on the host."""

    method: str
    beta: Array
    success: Array
    iterations: Array
    residual: Array
    message: str  # why the first of those that failed did


def least_eigenvalue(backend: Backend, probe: Array, solution: Array) -> float:
    """Rayleigh's quotient after one step of inverse iteration: an estimate from above."""
    square, product = sparse_primitives(backend).dots(solution, probe).tolist()
    return product / square if square else math.nan


class System:
    """A symmetric matrix C with a positive diagonal. Definiteness is judged on ``diag(scale) C diag(scale)``."""

    def __init__(self, backend: Backend, normal: SparseNormalEquations, terms: float) -> None:
        """`terms` is the number of products that were summed into a typical entry."""
        self.backend, self.normal, self.matrix = backend, normal, normal.matrix
        diagonal = main_diagonal(backend, self.matrix)
        least, most = sparse_primitives(backend).extremes(diagonal)[:, 0].tolist()
        if not math.isfinite(least + most):
            raise ValueError("B contains NaN or infinity, or B'WB + lambda_ S overflows")
        if least <= 0:
            cause = (
                "singular: no data and no penalty bear on" if least == 0 else "indefinite: its diagonal is negative at"
            )
            raise UnsolvableError(f"B'WB + lambda_ S is {cause} coefficient {int(diagonal.argmin())}")
        self.k, self.scale = len(diagonal), diagonal**-0.5
        self.eigenvalue_floor = EPS * (16 + math.sqrt(terms))  # an eigenvalue below this cannot be told from 0
        # Rounding is small beside the scaled coefficients as a whole, which those of heavy rows can dwarf.
        self.imbalance = max(math.sqrt(most) / math.sqrt(least) / _USUAL_IMBALANCE, 1.0)

    @cached_property
    def times(self) -> Product:
        return sparse_primitives(self.backend).product(self.matrix)

    def gram_rounding(self, eigenvalue: float) -> float:
        """About the relative error that the rounding of B'WB leaves in a solution, given the least eigenvalue."""
        share = main_diagonal(self.backend, self.normal.gram) * self.scale**2
        return self.eigenvalue_floor * self.imbalance * max_norms(self.backend, share).item() / eigenvalue

    def accurate_residual(self, responses: Responses, beta: Array, from_rows: bool) -> tuple[Array, Array]:
        """``B'W(z - B beta) - lam S beta`` for ``beta (m, k)``, and about the rounding that is left in it.

        The matrix has rounded the data against a large penalty, and B'WB the light rows against the heavy ones. This
        keeps the terms apart, and with `from_rows` the rows too. The penalty's sums cancel, so they are exact.
        """
        backend, xp, (_, _, lam, _, B, weights) = self.backend, self.backend.xp, self.normal
        penalised = xp.zeros(beta.shape)
        for rows, columns, entries in self._penalty_rows:
            penalised[:, rows] = dot(backend, beta[:, columns], entries)
        if not from_rows:
            return responses.d - self._gram_times(beta) - lam * penalised, xp.zeros(beta.shape)
        misfit = xp.ascontiguousarray(xp.where(weights > 0, responses.z - (self._design @ beta.T).T, 0.0))
        # Heavy rows that contradict each other keep large terms, which cancel and take the light rows with them.
        terms = sparse_primitives(backend).moments(B._replace(data=abs(B.data)), weights, abs(misfit))
        return sparse_primitives(backend).moments(B, weights, misfit) - lam * penalised, EPS * terms

    @cached_property
    def _penalty_rows(self) -> list[tuple[Array, Array, Array]]:
        return padded_rows(self.backend, self.normal.penalty) if self.normal.lam else []

    @cached_property
    def _gram_times(self) -> Product:
        return sparse_primitives(self.backend).product(self.normal.gram)

    @cached_property
    def _design(self) -> Any:
        return to_library(self.backend, self.normal.B)  # a copy, since CuPy sorts the entries in place

    def probe(self) -> Array:
        """A fixed vector that favours no direction, so that it has a part in any null space.

        ``B'Wz`` has none: the normal equations of a singular system have solutions, and a small residual is no proof.
        """
        index = self.backend.xp.arange(1.0, self.k + 1)
        return self.backend.xp.sin(index * index * 0.7548776662466927)
