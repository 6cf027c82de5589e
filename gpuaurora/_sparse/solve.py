"""Solves ``(B'WB + lambda S) beta = B'Wz`` for arrays on one device: assembly, then the choice of a method."""

import numpy as np

from gpuaurora._device.backend import Backend
from gpuaurora._sparse import direct, iterative
from gpuaurora._sparse.assembly import Responses, drop_unweighted, normal_matrix
from gpuaurora._sparse.formats import entries_of, max_norms
from gpuaurora._sparse.primitives import sparse_primitives
from gpuaurora._sparse.storage import Csr
from gpuaurora._sparse.system import SparseSolution, System, UnsolvableError
from gpuaurora._types import Array

TYPICAL_PRODUCTS = 300  # an empirical count of the products with the matrix in one iterative solve
SMALL = 200  # with at most this many coefficients, "auto" always factors
LARGE, FEW = 5000, 4  # with more coefficients, at most this many responses and no band, "auto" tries CG first


def solve_normal_equations(
    backend: Backend,
    B: Csr,
    z: Array,
    weights: Array,
    penalty: Csr,
    lam: float,
    method: str,
    tol: float,
    maxiter: int | None,
) -> SparseSolution:
    """Solve for responses ``z (m, n)``. A response that is not finite fails without affecting the others."""
    xp, count, k = backend.xp, len(z), B.shape[1]
    B, z = drop_unweighted(backend, B, weights, z)
    normal = normal_matrix(backend, B, weights, penalty, lam)
    d = sparse_primitives(backend).moments(B, weights, z)
    try:
        system = System(backend, normal, len(B.data) / k)
        valid = np.isfinite(max_norms(backend, d)[0])
        if not valid.all():
            finite = backend.put(valid)[:, None]
            z, d = xp.where(finite, z, 0.0), xp.where(finite, d, 0.0)
        solution = _by_method(system, Responses(z, d), method, tol, maxiter)
    except UnsolvableError as cause:
        failed = np.zeros(count, bool), np.zeros(count, int), np.full(count, np.nan)
        return SparseSolution(
            "direct" if method == "auto" else method, xp.full((count, k), np.nan), *failed, str(cause)
        )
    if valid.all():
        return solution
    return solution._replace(
        beta=xp.where(finite, solution.beta, np.nan),
        success=solution.success & valid,
        residual=np.where(valid, solution.residual, np.nan),
        message="z contains NaN or infinity, or B'Wz overflows; a row of weight 0 is left out, whatever it holds",
    )


def _by_method(system: System, responses: Responses, method: str, tol: float, maxiter: int | None) -> SparseSolution:
    if method in ("cg", "minres"):
        return iterative.solve_iterative(system, responses, method, tol, maxiter)
    if method == "direct":
        direct.refuse_if_large(system)
    may_iterate = method == "auto" and system.k > SMALL and not direct.is_narrow(system)
    return (may_iterate and _iterate_if_cheaper(system, responses, tol, maxiter)) or direct.solve_direct(
        system, responses
    )


def _iterate_if_cheaper(system: System, responses: Responses, tol: float, maxiter: int | None) -> SparseSolution | None:
    """CG's solution, or None if factoring is estimated to be cheaper or CG fell short."""
    sparse, count = sparse_primitives(system.backend), len(responses.d)

    def within(products: float) -> SparseSolution | None:
        give_up = min(int(products / sparse.POLYNOMIAL_DEGREE), iterative.default_limit(system.k))
        solution = iterative.solve_iterative(system, responses, "cg", tol, maxiter, give_up)
        return solution if solution.success.all() else None

    # For a large matrix that is not a band, even estimating the factorisation's cost usually takes longer than CG.
    irregular = system.k > LARGE and count <= FEW and direct.bandwidth_of(system) is None
    if irregular and (solution := within(3 * TYPICAL_PRODUCTS)):
        return solution
    work = direct.work(system, count)
    if work > direct.MOST_WORK:
        return iterative.solve_iterative(system, responses, "cg", tol, maxiter)
    # CG may run until it has cost what the factorisation would, so a wrong guess costs a small multiple at most.
    products = work / (max(count, 1) * sparse.product_cost(entries_of(system.matrix)))
    return within(products) if products > TYPICAL_PRODUCTS else None
