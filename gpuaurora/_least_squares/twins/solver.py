"""From the R factor of ``[X | y | 1]`` to the rank, ``R^-1`` and the unrefined coefficients."""

import numpy as np

from gpuaurora._least_squares import rules
from gpuaurora._least_squares.records import Settings, Solution, schemas, unpack_triangle
from gpuaurora._least_squares.twins.tsqr import pack
from gpuaurora._status import Status
from gpuaurora._types import Array


def cholesky(G: Array) -> None:
    """Cholesky in place, of Gram matrices of ``[X | y | 1]``. A row with no positive pivot becomes zero.

    The last two diagonal entries become the residual norms of y and of the ones.
    """
    p = G.shape[-1] - 2
    for k in range(p):
        row = G[:, k, k:] - (G[:, None, :k, k] @ G[:, :k, k:])[:, 0]
        G[:, k, k:] = row * np.where(row[:, :1] <= rules.NEGLIGIBLE_SQUARE, 0, 1 / np.sqrt(row[:, :1]))
    for j in (p, p + 1):
        G[:, j, j] = np.sqrt(np.maximum(G[:, j, j] - np.vecdot(G[:, :p, j], G[:, :p, j]), 0))


def substitute(R: Array, kept: Array) -> Array:
    """``[R^-1 | coef | coef of the ones]``, by back substitution, with zeros for the columns that are not `kept`."""
    count, p = kept.shape
    solved = np.zeros((count, p, p + 2))
    for i in np.flatnonzero(kept.any(axis=0))[::-1]:
        row = np.zeros((count, p + 2))
        row[:, i], row[:, p:] = 1, R[:, i, p:]
        row[:, i + 1 :] -= (R[:, None, i, i + 1 : p] @ solved[:, i + 1 :, i + 1 :])[:, 0]
        solved[:, i, i:] = np.where(kept[:, i, None], row[:, i:] / R[:, i, i, None], 0)
    return solved


def _gather_remainder(R: Array, kept: Array, j: int) -> None:
    """Restore triangular form in column j: a Householder reflection annihilates its entries in deleted rows."""
    v = np.where(kept[:, : j + 1], 0, R[:, : j + 1, j])
    square = np.vecdot(v, v)
    if len(models := np.flatnonzero(kept[:, j] & (square >= rules.NEGLIGIBLE_SQUARE))):
        v, block = v[models], R[models, : j + 1, j:]
        beta = -np.copysign(np.sqrt(square[models] + block[:, j, 0] ** 2), block[:, j, 0])
        v[:, j] = block[:, j, 0] - beta
        v /= v[:, j, None]
        tau = (beta - block[:, j, 0]) / beta
        R[models, : j + 1, j:] = block - (tau[:, None] * v)[:, :, None] * (v[:, None] @ block)


def _leave_out_aliased(R: Array, scale: Array, kept: Array, nobs: Array, usable: Array, tol: float) -> None:
    """Clear `kept`, first to last, for each column that depends on earlier ones or would take the rank past `nobs`.

    `R` becomes the R factor of the columns that are still `kept`, with zeros in the rows of the others.
    """
    count, p = scale.shape
    inverse, rank = np.zeros((count, p, p)), np.zeros(count)  # on unit-norm columns
    for j in np.flatnonzero(kept.any(axis=0)).tolist():
        kept[:, j] &= ~usable | (rank < nobs)
        _gather_remainder(R, kept, j)
        column = np.concatenate([-(inverse[:, :j, :j] @ R[:, :j, j, None])[..., 0], scale[:, j, None]], axis=1)
        column /= R[:, j, j, None]
        aliased = (R[:, j, j] ** 2 < rules.NEGLIGIBLE_SQUARE) | rules.is_aliased(np.vecdot(column, column), tol)
        kept[:, j] &= ~(usable & aliased)
        inverse[:, : j + 1, j] = np.where(kept[:, j, None], column, 0)
        rank += kept[:, j]
    for j in (p, p + 1):
        left = np.where(kept, 0, R[:, :p, j])
        R[:, j, j] = np.hypot(R[:, j, j], np.sqrt(np.vecdot(left, left)))
    R[:, :p][~kept] = 0


def conclude(solution: Solution, models: Array, assessment: rules.Assessment, coef: Array, factor: Array) -> None:
    """Store these models' coefficients, and the status, residual norms and standard errors of their assessment."""
    schema = schemas(coef.shape[1])
    failed = ((assessment.status == Status.TOO_FEW_ROWS) | (assessment.status == Status.INVALID_DATA))[:, None]
    stderr = factor[:, schema.factor.unscaled_stderr] * assessment.sigma[:, None]
    solution.coef[models] = np.where(failed, np.nan, coef)
    solution.stderr[models] = np.where(failed | ~(factor[:, schema.factor.scale] > 0), np.nan, stderr)
    solution.status[models] = assessment.status
    solution.seen[solution.status[models]] = 1
    for field in ("rss", "residual", "step"):
        solution.estimate[models, getattr(schema.estimate, field)] = getattr(assessment, field)


def solve_from_r(
    triangles: Array, solution: Solution, models: Array | None, settings: Settings, from_gram: bool = False
) -> None:
    p = solution.coef.shape[1]
    schema = schemas(p)
    at = slice(None) if models is None else models
    R = unpack_triangle(np, triangles[:, schema.triangle.entries], p + 2)
    if from_gram:
        cholesky(R)
    nobs = triangles[:, schema.triangle.nobs]
    norms = np.sqrt(np.vecdot(R.mT, R.mT))
    counted = (norms > 0) | (triangles[:, schema.triangle.tiny, None] > 0)
    lowest = np.where(counted, norms, np.inf).min(axis=1)
    invalid = triangles[:, schema.triangle.invalid]
    row_status = rules.data_status(nobs, invalid, lowest, norms.sum(axis=1), settings.min_rows, settings.in_range)
    response, ones, usable = norms[:, p], norms[:, p + 1], row_status == Status.OK

    kept = norms[:, :p] > 0 if settings.dropped is None else (norms[:, :p] > 0) & ~settings.dropped[at]
    _leave_out_aliased(R, norms[:, :p], kept, nobs, usable, settings.tol)
    scale, rank, solved = np.where(kept, norms[:, :p], 0), kept.sum(axis=1), substitute(R, kept)
    inverse, coef = solved[:, :, :p], solved[:, :, p]
    unscaled_stderr = np.sqrt(np.vecdot(inverse, inverse))
    frobenius = np.where(usable, np.sqrt(np.vecdot(scale * unscaled_stderr, scale * unscaled_stderr)), 0)

    ones_size = np.vecdot(abs(solved[:, :, p + 1]), scale)
    ones_left, residual = abs(R[:, p + 1, p + 1]), abs(R[:, p, p])
    summary = rules.FactorSummary(p, rank, frobenius, ones, ones_left, ones_size, from_gram)
    design = rules.diagnose_design(row_status, summary, settings.tol)
    factor = np.empty((len(R), schema.factor.size))
    factor[:, schema.factor.inverse] = pack(inverse)
    fields = {"scale": scale, "unscaled_stderr": unscaled_stderr, "rank": rank, "nobs": nobs, "ones": ones}
    fields |= {"log_weights": triangles[:, schema.triangle.log_weights], "frobenius": frobenius, **design._asdict()}
    for field, values in fields.items():
        factor[:, getattr(schema.factor, field)] = values
    solution.factor[at] = factor

    center = rules.mean_of(np.vecdot(R[:, :p, p], R[:, :p, p + 1]), ones, design.constant)
    explained = R[:, :p, p] - center[:, None] * R[:, :p, p + 1]
    total = rules.total_norm(np.vecdot(explained, explained) + residual**2, response**2, rules.FIRST_PASS_NOISE)
    solution.estimate[at] = 0
    for field, values in {"response": response, "center": center, "total": total}.items():
        solution.estimate[at, getattr(schema.estimate, field)] = values
    size = response + np.vecdot(abs(coef), scale)
    assessment = rules.assess_solve(design, residual, size, nobs - rank, settings.refine, from_gram)
    conclude(solution, at, assessment, coef, factor)
