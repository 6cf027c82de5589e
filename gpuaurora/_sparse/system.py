"""Assembled normal equations, with the scaling, residuals and test of definiteness that all solvers share."""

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
# An empirical ratio of the largest `scale` to the least, which the ends of a spline basis can cause without any heavy
# row.
_USUAL_IMBALANCE = 1e3


class UnsolvableError(Exception):
    """The matrix is not positive definite. It becomes the message of a result, and never reaches the caller."""


class SparseSolution(NamedTuple):
    """The solutions for m right-hand sides, and how each solve ended. All but `beta` is on the host."""

    method: str
    beta: Array
    success: Array
    iterations: Array
    residual: Array
    message: str  # the cause of the first failure


def least_eigenvalue(backend: Backend, probe: Array, solution: Array) -> float:
    """An upper estimate of A's least eigenvalue: the Rayleigh quotient of ``solution = A^-1 probe``."""
    square, product = sparse_primitives(backend).dots(solution, probe).tolist()
    return product / square if square else math.nan


class System:
    """A symmetric matrix C with a positive diagonal, and the `scale` that gives it a unit diagonal.

    Eigenvalues and definiteness refer to ``diag(scale) C diag(scale)``.
    """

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
        # An eigenvalue below this cannot be told from 0. A sum's rounding error typically grows as the square root of
        # its terms; 16 is an empirical margin.
        self.eigenvalue_floor = EPS * (16 + math.sqrt(terms))
        # Error bounds are normwise in the scaled coefficients, which those of heavy rows can dominate. This factor
        # allows for the larger relative error of the others.
        self.imbalance = max(math.sqrt(most) / math.sqrt(least) / _USUAL_IMBALANCE, 1.0)

    @cached_property
    def times(self) -> Product:
        return sparse_primitives(self.backend).product(self.matrix)

    def gram_rounding(self, eigenvalue: float) -> float:
        """An estimate of the relative error in a solution from rounding B'WB, given the least eigenvalue."""
        share = main_diagonal(self.backend, self.normal.gram) * self.scale**2
        return self.eigenvalue_floor * self.imbalance * max_norms(self.backend, share).item() / eigenvalue

    def accurate_residual(self, responses: Responses, beta: Array, from_rows: bool) -> tuple[Array, Array]:
        """``B'W(z - B beta) - lam S beta`` for ``beta (m, k)``, and an estimate of its rounding error.

        Forming the matrix loses digits of the data to a large penalty, and of light rows to heavy ones. So this applies
        B'WB and S separately, and with `from_rows` uses B itself. ``S beta`` cancels, so it is summed in extra
        precision.
        """
        backend, xp, (_, _, lam, _, B, weights) = self.backend, self.backend.xp, self.normal
        penalised = xp.zeros(beta.shape)
        for rows, columns, entries in self._penalty_rows:
            penalised[:, rows] = dot(backend, beta[:, columns], entries)
        if not from_rows:
            return responses.d - self._gram_times(beta) - lam * penalised, xp.zeros(beta.shape)
        misfit = xp.ascontiguousarray(xp.where(weights > 0, responses.z - (self._design @ beta.T).T, 0.0))
        # Heavy rows that contradict each other leave large terms that cancel, with an error of eps |B|'W|z - B beta|.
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
        """A fixed pseudo-random vector, which almost surely has a component along any null vector of the matrix.

        ``B'Wz`` has none: singular normal equations are consistent, so a small residual does not show definiteness.
        """
        index = self.backend.xp.arange(1.0, self.k + 1)
        return self.backend.xp.sin(index * index * 0.7548776662466927)
