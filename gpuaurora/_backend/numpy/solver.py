"""From triangles to the rank, the inverse factor and the first coefficients."""

import numpy as np

from gpuaurora import _rules as rules
from gpuaurora._records import Settings, Solution, layouts, unpack, upper_places
from gpuaurora._status import Status
from gpuaurora._types import Array


def cholesky(G: Array) -> None:
    """Turn Gram matrices into the triangles that a fold would give. A row with no positive pivot becomes zero."""
    p = G.shape[-1] - 2
    for k in range(p):
        row = G[:, k, k:] - (G[:, None, :k, k] @ G[:, :k, k:])[:, 0]
        G[:, k, k:] = row * np.where(row[:, :1] <= rules.NEGLIGIBLE_SQUARE, 0, 1 / np.sqrt(row[:, :1]))
    for j in (p, p + 1):
        G[:, j, j] = np.sqrt(np.maximum(G[:, j, j] - np.vecdot(G[:, :p, j], G[:, :p, j]), 0))


def cholesky_factors(grams: Array, p: int) -> Array:
    G = unpack(np, grams[:, layouts(p).triangle.entries], p + 2)
    cholesky(G)
    return G[:, :p, :p]


def _drop(R: Array, scale: Array, models: Array, columns: Array) -> None:
    """Leave out one column of each of these models, by rotating its row into those below."""
    p = scale.shape[1]
    scale[models, columns] = 0
    leaving = R[models, columns]
    R[models, columns] = 0
    for k in range(columns.min() + 1, p):
        kept = R[models, k]
        rotates = (k > columns) & (scale[models, k] > 0) & (leaving[:, k] ** 2 >= rules.NEGLIGIBLE_SQUARE)
        norm = np.hypot(kept[:, k], leaving[:, k])
        cosine = np.where(rotates, kept[:, k] / norm, 1)[:, None]
        sine = np.where(rotates, leaving[:, k] / norm, 0)[:, None]
        R[models, k, k:] = cosine * kept[:, k:] + sine * leaving[:, k:]
        leaving = cosine * leaving - sine * kept
    for j in (p, p + 1):
        R[models, j, j] = np.hypot(R[models, j, j], leaving[:, j])


def substitute(R: Array, scale: Array) -> tuple[Array, Array]:
    """``[R^-1 | coef | coef of the ones]`` with zeros for columns of scale 0, and the reciprocal diagonal."""
    count, p = scale.shape
    diagonal = np.diagonal(R, axis1=1, axis2=2)[:, :p]
    reciprocal = np.where((scale > 0) & (diagonal**2 >= rules.NEGLIGIBLE_SQUARE), 1 / diagonal, 0)
    steps = R[:, :p] * -reciprocal[:, :, None]
    solved = np.zeros((count, p + 2, p + 2))
    solved[:, range(p), range(p)] = reciprocal
    solved[:, p, p] = solved[:, p + 1, p + 1] = -1
    for i in reversed(range(p)):
        np.matmul(steps[:, i : i + 1, i + 1 :], solved[:, i + 1 :, i + 1 :], out=solved[:, i : i + 1, i + 1 :])
    return solved[:, :p], reciprocal


def _invert(R: Array, scale: Array, nobs: Array, usable: Array, tol: float) -> tuple[Array, Array]:
    """Invert, leaving out, first to last, each column that the ones before it explain to within `tol`.

    Returns what `substitute` solves, and the Frobenius norm of the inverse on unit-norm columns.
    """
    count, p = scale.shape
    result, frobenius = np.empty((count, p, p + 2)), np.empty(count)
    models: Array = slice(None)
    while True:
        norms = scale[models]
        solved, reciprocal = substitute(R[models], norms)
        kept = (norms > 0) & usable[models, None]
        lengths = np.where(kept, (norms[:, None] ** 2 @ solved[:, :, :p] ** 2)[:, 0], 0)
        result[models], frobenius[models] = solved, np.sqrt(lengths.sum(axis=1))
        surplus = kept & (kept.cumsum(axis=1) > nobs[models, None])
        flagged = surplus | (kept & ((reciprocal == 0) | rules.is_aliased(lengths, tol)))
        if not flagged.any():
            return result, frobenius
        again = flagged.any(axis=1)
        models, surplus, first = np.arange(count)[models][again], surplus[again], flagged[again].argmax(axis=1)
        # Once there are as many columns as rows, all the rest go at once.
        saturated = surplus[np.arange(len(first)), first]
        scale[models] = np.where(surplus & saturated[:, None], 0, scale[models])
        _drop(R, scale, models, first)


def conclude(solution: Solution, models: Array, verdict: rules.Verdict, coef: Array, factor: Array) -> None:
    """Record a verdict of the rules, with the coefficients that it was reached on."""
    layout = layouts(coef.shape[1])
    failed = ((verdict.status == Status.TOO_FEW_ROWS) | (verdict.status == Status.INVALID_DATA))[:, None]
    stderr = factor[:, layout.factor.spread] * verdict.sigma[:, None]
    solution.coef[models] = np.where(failed, np.nan, coef)
    solution.stderr[models] = np.where(failed | ~(factor[:, layout.factor.scale] > 0), np.nan, stderr)
    solution.status[models] = verdict.status
    solution.seen[solution.status[models]] = 1
    for field in ("rss", "residual", "step"):
        solution.estimate[models, getattr(layout.estimate, field)] = getattr(verdict, field)


def solve(
    triangles: Array, solution: Solution, models: Array | None, settings: Settings, from_gram: bool = False
) -> None:
    p = solution.coef.shape[1]
    layout = layouts(p)
    at = slice(None) if models is None else models
    R = unpack(np, triangles[:, layout.triangle.entries], p + 2)
    if from_gram:
        cholesky(R)
    nobs = triangles[:, layout.triangle.nobs]
    norms = np.sqrt(np.vecdot(R.mT, R.mT))
    counted = (norms > 0) | (triangles[:, layout.triangle.tiny, None] > 0)
    lowest = np.where(counted, norms, np.inf).min(axis=1)
    invalid = triangles[:, layout.triangle.invalid]
    obstacle = rules.judge_rows(nobs, invalid, lowest, norms.sum(axis=1), settings.min_rows, settings.in_range)
    scale, response, ones = norms[:, :p], norms[:, p], norms[:, p + 1]

    leaves = (scale == 0) if settings.dropped is None else (scale == 0) | settings.dropped[at]
    for j in np.flatnonzero(leaves.any(axis=0)):
        which = np.flatnonzero(leaves[:, j])
        _drop(R, scale, which, np.full(len(which), j))
    solved, frobenius = _invert(R, scale, nobs, obstacle == Status.OK, settings.tol)
    inverse, coef = solved[:, :, :p], solved[:, :, p]

    rank = (scale > 0).sum(axis=1)
    ones_size = np.vecdot(abs(solved[:, :, p + 1]), scale)
    ones_left, residual = abs(R[:, p + 1, p + 1]), abs(R[:, p, p])
    design = rules.judge_design(obstacle, p, rank, frobenius, ones, ones_left, ones_size, settings.tol, from_gram)
    factor = np.empty((len(R), layout.factor.size))
    factor[:, layout.factor.inverse] = inverse[:, *np.divmod(upper_places(p), p)]
    fields = {"scale": scale, "spread": np.sqrt(np.vecdot(inverse, inverse)), "rank": rank, "nobs": nobs, "ones": ones}
    fields |= {"log_weights": triangles[:, layout.triangle.log_weights], "frobenius": frobenius, **design._asdict()}
    for field, values in fields.items():
        factor[:, getattr(layout.factor, field)] = values
    solution.factor[at] = factor

    center = rules.mean_of(np.vecdot(R[:, :p, p], R[:, :p, p + 1]), ones, design.constant)
    explained = R[:, :p, p] - center[:, None] * R[:, :p, p + 1]
    total = rules.total_norm(np.vecdot(explained, explained) + residual**2, response**2, rules.FIRST_PASS_NOISE)
    solution.estimate[at] = 0
    for field, values in {"response": response, "center": center, "total": total}.items():
        solution.estimate[at, getattr(layout.estimate, field)] = values
    size = response + np.vecdot(abs(coef), scale)
    verdict = rules.judge_solve(
        design.status, residual, size, design.contraction, nobs - rank, settings.refine, from_gram
    )
    conclude(solution, at, verdict, coef, factor)
