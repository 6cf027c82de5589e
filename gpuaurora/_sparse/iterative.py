"""Solves sparse normal equations by SciPy's or CuPy's CG or MINRES, with a Chebyshev polynomial preconditioner.

Success is decided by a recomputed residual and an error estimate, not by the solver. The margins below are empirical.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuaurora._sparse import direct
from gpuaurora._sparse.assembly import Responses
from gpuaurora._sparse.formats import max_norms, scaled
from gpuaurora._sparse.primitives import sparse_primitives
from gpuaurora._sparse.system import NOT_DEFINITE, SparseSolution, System, UnsolvableError, least_eigenvalue
from gpuaurora._types import Array

_FINEST = 1e-15  # the smallest tolerance that is passed to the library's solver
_UNREACHABLE = 1e-100  # replaces a tol of 0 in a divisor
_IDLE_RESTARTS = 4  # this many restarts in a row that do not halve the residual or the error mean stagnation
# The test of definiteness misses a null vector if the probe's component along it is under this share of an average
# component. For a random direction, that has about this probability.
_PROBE_SHARE = 1e-3
# A few heavy rows can dominate |B'Wz|, so that the residual meets tol while the other rows are not fitted at all. So
# the estimated error of beta, which is pessimistic, must also be within _SLACK times max(tol, _DEFAULT_TOL).
_SLACK, _DEFAULT_TOL = 1e4, 1e-8
_COARSE = 0.1  # if rounding the matrix could cause this share of that error, residuals come from the rows of B


class _Iterate(NamedTuple):
    beta: Array
    residual: float
    error: float  # an estimate of the largest error in a coefficient, relative to the largest coefficient


def default_limit(k: int) -> int:
    """In exact arithmetic k iterations are enough. Rounding delays ill-conditioned systems many times over."""
    return 1000 + 100 * k


class Krylov:
    """Krylov iterations on ``A = diag(scale) C diag(scale)``, the system's matrix C scaled to a unit diagonal."""

    def __init__(self, system: System) -> None:
        self.system, self.backend = system, system.backend
        sparse = sparse_primitives(self.backend)
        matrix = scaled(self.backend, system.matrix, system.scale)
        self.times = sparse.product(matrix)
        magnitudes = sparse.product(matrix._replace(data=abs(matrix.data)))
        # Gershgorin's bound on the eigenvalues: the largest absolute row sum.
        self.bound = max_norms(self.backend, magnitudes(self.backend.xp.ones(system.k))).item()
        self.zeros = self.backend.xp.zeros(system.k)
        # A strongly diagonally dominant matrix needs no preconditioner beyond its scaling.
        degree = 1 if self.bound < 1.5 else sparse.POLYNOMIAL_DEGREE
        # The polynomial is positive up to `bound`, so the preconditioner is positive definite even if A is not.
        self.precondition = self.times.polynomial(*_chebyshev(degree, self.bound))

    def least_eigenvalue(self, limit: int) -> float | None:
        """An estimate of A's least eigenvalue, or None if `limit` iterations do not show that A is definite.

        Raises `UnsolvableError` if A is shown not to be. While CG meets only positive curvature, it cannot shrink the
        residual along an eigenvector whose eigenvalue is not positive. So A is definite if CG converges for a
        right-hand side with a component along every eigenvector.
        """
        system = self.system
        if self.bound < 2 - 1e-6:  # Gershgorin: every eigenvalue is at least 2 - bound
            return 2 - self.bound
        if direct.is_narrow(system):
            return direct.factor_and_solve(system, self.zeros[None][:0])[2]
        count = 0

        def checked(p: Array) -> Array:
            image = self.times(p)
            square, curvature = sparse_primitives(self.backend).dots(p, image)
            if not curvature >= system.eigenvalue_floor * square:
                raise UnsolvableError(NOT_DEFINITE)
            return image

        def step(_: Array) -> None:
            nonlocal count
            count += 1

        probe, tol = system.probe(), _PROBE_SHARE / math.sqrt(system.k)
        solution = sparse_primitives(self.backend).krylov("cg", checked, probe, self.precondition, tol, limit + 1, step)
        return least_eigenvalue(self.backend, probe, solution) if count <= limit else None

    def solve(
        self, method: str, response: Responses, tol: float, limit: int, eigenvalue: float
    ) -> tuple[_Iterate, int]:
        """The best solution found for one response, and the iterations taken. `eigenvalue` is A's least.

        Each restart solves for a correction from the true residual. The libraries stop on an updated residual, which
        drifts, and MINRES on a looser test still, so a restart that falls short tightens the next tolerance.
        """
        system, d = self.system, response.d[0]
        norms, scale = sparse_primitives(self.backend).norms, system.scale
        # The rounded matrix may be too inaccurate for the residual, which then comes from the rows of B.
        from_rows = system.eigenvalue_floor * system.imbalance / eigenvalue > _COARSE * _most_error(tol)
        b = d * scale
        size, unit = norms(d, b).tolist()
        if size == 0:
            return _Iterate(self.zeros, 0.0, 0.0), 0
        beta, shortfall = self.zeros, 1 / max(tol, _UNREACHABLE)
        best, least = _Iterate(beta, 1.0, math.inf), math.inf
        count, idle, safety = 0, 0, 0.5 if method == "cg" else 0.01

        def step(_: Array) -> None:
            nonlocal count
            count += 1

        while least > 1 and count < limit and idle < _IDLE_RESTARTS:
            wanted = max(safety / shortfall, _FINEST)
            change = sparse_primitives(self.backend).krylov(
                method, self.times, b / unit, self.precondition, wanted, limit - count, step
            )
            beta = beta + change * unit * scale
            if from_rows:
                r, rounding = (each[0] for each in system.accurate_residual(response, beta[None], True))
                b, residual_bound = r * scale, (abs(r) + rounding) * scale
            else:
                r = d - system.times(beta)
                b = residual_bound = r * scale
            length, unit = norms(r, b).tolist()
            jacobi_step, largest = max_norms(self.backend, residual_bound * scale, beta).tolist()
            relative_step = jacobi_step / largest if largest else math.nan
            found = _Iterate(beta, length / size, relative_step / eigenvalue)
            if not math.isfinite(found.residual + found.error):
                break
            shortfall = max(found.residual / max(tol, _UNREACHABLE), found.error / _most_error(tol))
            idle = 0 if shortfall < least / 2 else idle + 1
            if shortfall < least:
                best, least = found, shortfall
            if shortfall > 1:
                safety *= max(1 / shortfall, 1e-4)
        return best, count


def _most_error(tol: float) -> float:
    return _SLACK * max(tol, _DEFAULT_TOL)


def _chebyshev(degree: int, bound: float) -> tuple[float, list[tuple[float, float]]]:
    """The coefficients of Chebyshev iteration on ``[bound / degree^2, bound]``, for `Product.polynomial`.

    They are the first gain, then a momentum and a gain for each step. A polynomial of this degree can cluster the
    eigenvalues down to about that lower end, and the Krylov method deals with the rest.
    """
    high = 1.001 * bound  # room for the rounding of A to float32
    low = high / degree**2
    centre, radius = (high + low) / 2, (high - low) / 2
    steps, rho = [], radius / centre
    for _ in range(degree - 1):
        before, rho = rho, 1 / (2 * centre / radius - rho)
        steps.append((rho * before, 2 * rho / radius))
    return 1 / centre, steps


def solve_iterative(
    system: System, responses: Responses, method: str, tol: float, maxiter: int | None, give_up: int | None = None
) -> SparseSolution:
    """Solve for each response by "cg" or "minres".

    `give_up` replaces the default limit on iterations, and makes the first failure end the call.
    """
    count, limit = len(responses.d), default_limit(system.k) if give_up is None else give_up
    beta = system.backend.xp.zeros(responses.d.shape)
    success, iterations, residual = np.zeros(count, bool), np.zeros(count, int), np.ones(count)
    krylov = Krylov(system)
    message = ""
    if (eigenvalue := krylov.least_eigenvalue(limit)) is None:
        if give_up is None:
            raise UnsolvableError(NOT_DEFINITE)
        return SparseSolution(method, beta, success, iterations, residual, "gave up")
    limit = limit if maxiter is None else maxiter
    for which in range(count):
        found, iterations[which] = krylov.solve(method, responses.only(which), tol, limit, eigenvalue)
        beta[which], residual[which] = found.beta, found.residual
        success[which] = limit > 0 and found.residual <= tol and found.error <= _most_error(tol)
        if not success[which] and not message:
            cause = "the limit: raise maxiter" if iterations[which] >= limit else "where rounding stops it: raise tol"
            message = (
                f"the residual is {residual[which]:.2g} for tol={tol:g} after {iterations[which]} iterations, "
                f'{cause}, or pass method="direct"'
            )
            if limit > 0 and found.residual <= tol:
                message = (
                    f"the residual meets tol, but after {iterations[which]} iterations beta may still be off by "
                    f"{found.error:.1g} of its size, since the system is ill conditioned: "
                    + ("raise maxiter, or " if iterations[which] >= limit else "")
                    + 'pass method="direct"'
                )
            if give_up is not None:
                break
    return SparseSolution(method, beta, success, iterations, residual, message)
