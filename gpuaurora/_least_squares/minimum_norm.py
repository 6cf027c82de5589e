"""Turns QR's basic solution, with zeros for aliased columns, into the minimum-norm least-squares solution."""

from typing import Any

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.records import Solution, inverse_factor, schemas
from gpuaurora._least_squares.rescale import r_factors
from gpuaurora._linalg.householder import apply_q, qr
from gpuaurora._linalg.rules import EPS
from gpuaurora._linalg.stacks import diagonal, kept_first, norm, transposed
from gpuaurora._status import Status
from gpuaurora._types import Array

# The rounding error allowed in a unit-norm column of R. With no more rows than the rank, no residual measures it. TSQR
# leaves up to about 5 EPS, by an amount that depends on the device; the rest is an empirical margin.
_QR_NOISE = 128 * EPS


def _times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


def _invert_leading(xp: Any, T: Array, leading: Array) -> Array:
    """The inverse of the leading block of upper triangular T that `leading` flags, padded with zeros."""
    inside = leading[:, :, None] & leading[:, None, :]
    return xp.where(inside, xp.linalg.inv(xp.where(inside, xp.triu(T), xp.eye(T.shape[-1]))), 0.0)


def _dependences(backend: Backend, R: Array, aliased: Array) -> Array:
    """N, such that aliased column j is the sum over kept columns i of ``N[i, j]`` times column i."""
    xp, p = backend.xp, R.shape[-1]
    scale = norm(xp, R, axis=1)
    scale = xp.where(scale > 0, scale, 1.0)
    order = kept_first(xp, aliased)
    T = xp.triu(qr(backend, R / scale[:, None], by_norm=False, order=order)[0])
    leading = ~xp.take_along_axis(aliased, order, axis=1) & (diagonal(T) != 0)
    inverse = _invert_leading(xp, T, leading)
    N = xp.where(leading[:, None], 0.0, inverse @ T)
    # Rounding noise must go while the columns have unit norm: a ratio of scales could make it large.
    noise = 4 * norm(xp, xp.where(leading[:, :, None], 0.0, T), axis=1) + _QR_NOISE * abs(N).sum(axis=1)
    N = xp.where(abs(N) <= norm(xp, inverse, axis=2)[:, :, None] * noise[:, None], 0.0, N)
    back = xp.eye(p)[order]
    return transposed(back) @ N @ back / scale[:, :, None] * scale[:, None]


def _pseudo_inverse(backend: Backend, A: Array) -> Array:
    """The pseudo-inverses of square matrices whose non-zero rows are independent.

    Householder QR of ``A'`` with row sorting and column pivoting is row-wise backward stable. An SVD is only normwise
    stable, which is not enough for a badly scaled matrix.
    """
    xp, p = backend.xp, A.shape[-1]
    sorting = xp.eye(p)[xp.argsort(-abs(A).max(axis=1), axis=1)]
    reflectors, tau, pivot = qr(backend, sorting @ transposed(A), by_norm=True)
    inverse = _invert_leading(xp, reflectors, diagonal(reflectors) != 0)
    rotated = apply_q(backend, reflectors[:, None], tau[:, None], inverse, transpose=False)
    return transposed(sorting) @ transposed(rotated) @ xp.eye(p)[pivot]


def _by_dependences(backend: Backend, R: Array, solution: Solution) -> dict[str, Array]:
    """The minimum-norm solution at QR's rank.

    With N from `_dependences`, the solutions b are those for which ``(I + N) b`` equals the basic solution in the rows
    of the kept columns. The pseudo-inverse of those rows gives the shortest.
    """
    xp, p = backend.xp, solution.coef.shape[1]
    dropped = ~(solution.factor[:, schemas(p).factor.scale] > 0)
    N = _dependences(backend, R[:, :p, :p], dropped)
    constraints = N + xp.eye(p) * ~dropped[:, None]
    aliased = dropped | (N != 0).any(axis=2)
    lift = xp.where(aliased[:, :, None], _pseudo_inverse(backend, constraints), xp.eye(p))
    solution.coef = xp.where(aliased, _times(lift, solution.coef), solution.coef)
    low = solution.estimate[:, schemas(p).estimate.low]
    low[...] = xp.where(aliased, 0.0, low)
    return {"root": lift @ inverse_factor(xp, solution.factor, p), "aliased": aliased, "projector": lift @ constraints}


def _by_singular_values(backend: Backend, R: Array, solution: Solution, tol: float) -> dict[str, Array]:
    """The truncated SVD solution, from the SVD of R. A model that loses no singular value keeps QR's refined answer."""
    xp, p = backend.xp, solution.coef.shape[1]
    F, E = schemas(p).factor, schemas(p).estimate
    design = R[: len(solution.factor), :p, :p]
    unit = abs(design).max(axis=(1, 2))[:, None]
    U, values, Vt = xp.linalg.svd(design / xp.where(unit > 0, unit, 1.0)[:, None])
    solution.factor = factor = solution.factor.copy()
    kept = (values > tol * values[:, :1]) & (xp.arange(p) < factor[:, F.rank, None])
    cut = ~kept.all(axis=1) & (factor[:, F.status] <= Status.RANK_DEFICIENT.value)
    root = transposed(Vt) * xp.where(kept, 1 / values / unit, 0.0)[:, None]
    null = xp.where(kept[:, :, None], 0.0, Vt)

    parts = _times(transposed(U), R[:, :p, p])
    left = xp.concatenate([xp.where(kept, 0.0, parts), R[:, p, p, None]], axis=1)
    factor[:, F.rank] = kept.sum(axis=1)
    estimate, residual = solution.estimate, norm(xp, left, axis=1)
    is_rounding = residual <= 64 * EPS * estimate[:, E.response]
    residual = xp.where(is_rounding, xp.minimum(residual, estimate[:, E.residual]), residual)
    estimate[:, E.residual] = xp.where(cut, residual, estimate[:, E.residual])
    estimate[:, E.rss] = xp.where(cut, residual**2, estimate[:, E.rss])
    estimate[:, E.low] = xp.where(cut[:, None], 0.0, estimate[:, E.low])
    solution.coef = xp.where(cut[:, None], _times(root, parts), solution.coef)
    solution.status = xp.where(cut, Status.RANK_DEFICIENT.value, solution.status).astype("int8")
    root = xp.where(cut[:, None, None], root, inverse_factor(xp, factor, p))
    return {"root": root, "aliased": norm(xp, null, axis=1) > 1e-7, "projector": xp.eye(p) - transposed(null) @ null}


def minimum_norm(backend: Backend, rows: Rows, solution: Solution, tol: float | None) -> dict[str, Array]:
    """Make `solution` the minimum-norm one: at QR's rank, or without singular values under `tol` times the largest.

    Returns, for each design: `root`, with ``root root'`` the pseudo-inverse of ``X'WX``; `aliased`, the coefficients
    that are not estimable; and the `projector` on the row space.
    """
    xp, schema = backend.xp, schemas(rows.p)
    if tol is None:
        designs = rows.design(xp) if len(solution.factor) < rows.count else rows
        fields = _by_dependences(backend, r_factors(backend, designs), solution)
    else:
        fields = _by_singular_values(backend, r_factors(backend, rows), solution, tol)
    df = solution.factor[:, schema.factor.nobs] - solution.factor[:, schema.factor.rank]
    sigma = xp.where(df > 0, solution.estimate[:, schema.estimate.residual] / xp.sqrt(df), xp.nan)
    failed = (solution.factor[:, schema.factor.status] > Status.RANK_DEFICIENT.value)[:, None]
    # A failed model has no rank, so only rounding would decide which of its columns are aliased.
    fields["aliased"] = fields["aliased"] & ~failed
    solution.stderr = xp.where(fields["aliased"] | failed, xp.nan, norm(xp, fields["root"], axis=2) * sigma[:, None])
    return fields
