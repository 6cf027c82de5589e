"""Fits rolling windows from trees of Gram matrices, and refines the long ones that need it in three doubles.

A large mean, or a column of epoch seconds, costs the normal equations twice the digits that it costs QR. To refit each
long window from its rows would take quadratic time. Two doubles still give R; only the gradient needs the third.
"""

from dataclasses import replace

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares import rules
from gpuaurora._least_squares.kernels.cross import factor_cross, fit_cross, span_cross, walk_windows
from gpuaurora._least_squares.kernels.qr import correct, solve_from_r
from gpuaurora._least_squares.records import Settings, Solution, cross_words, packed_places, schemas
from gpuaurora._least_squares.rules import Level
from gpuaurora._least_squares.window_trees import in_three_doubles, shape_of_tree
from gpuaurora._linalg.products import dot
from gpuaurora._status import Pending, Status
from gpuaurora._types import Array


def _with_combination(backend: Backend, words: list[Array], hi: Array, lo: Array) -> tuple[Array, Array]:
    """``G c`` and ``c'G c``, where ``c = hi + lo`` and G, a Gram matrix of ``[X | y | 1]``, is the sum of `words`."""
    xp = backend.xp
    terms, factors = xp.concatenate([*words, *words[:2]], axis=2), xp.concatenate([hi, hi, hi, lo, lo], axis=1)[:, None]
    products = dot(backend, terms, factors)
    lost = -dot(backend, terms, factors, minus_from=products)
    return products, dot(
        backend, xp.concatenate([products, lost, products], axis=1), xp.concatenate([hi, hi, lo], axis=1)
    )


def _size(solution: Solution) -> Array:
    """``|y| + sum_j |coef_j| |x_j|``, the size of the terms that cancel in the residuals."""
    schema = schemas(solution.coef.shape[1])
    terms = abs(solution.coef) * solution.factor[:, schema.factor.scale]
    return solution.estimate[:, schema.estimate.response] + terms.cumsum(axis=1)[:, -1]  # in one order for any batch


def _refined(backend: Backend, cross: Array, p: int, settings: Settings) -> Solution:
    """Solve from Gram matrices in three doubles, with iterative refinement. A model that fails gets RETRY."""
    xp, schema, count = backend.xp, schemas(p), len(cross)
    E, S = schema.estimate, schema.sums
    solution = Solution.allocate(xp, count, p)
    triangles = factor_cross(backend, xp.ascontiguousarray(cross[:, : schema.cross.size]), p)
    solve_from_r(backend, triangles, solution, None, replace(settings, refine=True))
    words = [word[:, xp.asarray(packed_places(p + 2))] for word in cross_words(cross, p)]
    sums, hi, lo = xp.zeros((count, S.size)), xp.zeros((count, p + 2)), xp.zeros((count, p + 2))
    hi[:, p], hi[:, p + 1] = 1.0, -solution.estimate[:, E.center]
    products, sums[:, S.shifted_squares] = _with_combination(backend, words, hi, lo)
    sums[:, S.shifted], hi[:, p + 1] = products[:, p + 1], 0.0
    # Each step must halve the last, or the model ends as NOT_CONVERGED.
    while backend.get(solution.seen)[Pending.REFINING]:
        solution.seen[Pending.REFINING.value] = 0
        hi[:, :p], lo[:, :p] = -solution.coef, -solution.estimate[:, E.low]
        products, squares = _with_combination(backend, words, hi, lo)
        sums[:, S.gradient] = products[:, :p]
        sums[:, S.squares] = xp.where(squares > rules.FINE_CROSS_ROUNDING * _size(solution) ** 2, squares, 0.0)
        correct(backend, sums, solution, None, Level.FINE)
    solution.status[solution.status > Status.RANK_DEFICIENT.value] = Pending.RETRY.value
    return solution


def _retry(backend: Backend, rows: Rows, solution: Solution, settings: Settings) -> None:
    """Fit the long windows whose status is RETRY. One that cannot be refined, or is out of range, keeps that status."""
    xp, p = backend.xp, rows.p
    waiting = xp.flatnonzero(solution.status == Pending.RETRY.value)
    waiting = waiting[solution.factor[waiting, schemas(p).factor.nobs] > rules.LONG_WINDOW]
    chunk_size = max(backend.scratch_size // (16 * (p + 2) ** 2), 1)
    for first in range(0, len(waiting), chunk_size):
        models = waiting[first : first + chunk_size]
        refined = _refined(backend, in_three_doubles(backend, rows.only(models)), p, settings.of(models))
        solution.store(models, refined)


def fit_windows(backend: Backend, rows: Rows, solution: Solution, settings: Settings) -> None:
    """Fit windows from the tree of their series' cross products."""
    tree = shape_of_tree(backend, rows)
    if rows.models is not None or not walk_windows(backend, rows, solution, settings, tree):
        fit_cross(backend, span_cross(backend, rows, tree), solution, settings, True)
    if rows.fine_tree is not None and backend.get(solution.seen)[Pending.RETRY]:
        _retry(backend, rows, solution, settings)
