"""The covariance of windows that discount their rows by age, with weights D that are not precisions.

It is ``s2 (X'WDX)^-1 X'WD^2X (X'WDX)^-1``, where W has any precision weights. With ``B B' = (X'WDX)^-1``, and R the
factor of the matrix in the middle, ``K = R B`` gives all of it: ``B K'`` is a root, and ``|K|^2`` is ``sum(d h)``.
"""

from typing import Any

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._least_squares import rules
from gpuaurora._least_squares.kernels.cross import span_cross
from gpuaurora._least_squares.records import EFFECTIVE_DF, Solution, Spread, inverse_factor, schemas
from gpuaurora._least_squares.rescale import r_factors
from gpuaurora._least_squares.window_trees import shape_of_tree, squared_discounts
from gpuaurora._linalg.stacks import norm, transposed
from gpuaurora._types import Array


def unit_spread(backend: Backend, factor: Array, root: Array, middle: Array, totals: list[Array]) -> Spread:
    """The `Spread` at ``s2 = 1``, from factor records, B, R, and the `totals` of the discounts and of their squares."""
    xp, F, product = backend.xp, schemas(root.shape[1]).factor, middle @ root
    trace, df = (product * product).sum(axis=2).sum(axis=1), factor[:, F.nobs] - factor[:, F.rank]
    sizes = transposed(norm(xp, middle, axis=1)[:, None] @ abs(root))  # of the terms that cancel in each column of K
    divisor, df = elementwise(backend, rules.discounting, *totals, trace, (abs(product) @ sizes).sum(axis=(1, 2)), df)
    cov_root = root @ transposed(product)
    is_hidden = norm(xp, cov_root, axis=2)[..., None] < rules.LEAST_RESOLVED * (abs(root) @ sizes)
    return Spread(xp.where(is_hidden, np.nan, cov_root), divisor, df, None)


def store_spread(xp: Any, spread: Spread, models: Array, part: Spread, sigma: Array, stderr: Array) -> None:
    """Write the `unit_spread` of these models, and their standard errors wherever the ordinary ones are known."""
    spread.cov_root[models] = cov_root = part.cov_root * sigma[:, None, None]
    spread.divisor[models], spread.df[models] = part.divisor, part.df
    stderr[models] = xp.where(xp.isnan(stderr[models]), np.nan, norm(xp, cov_root, axis=2))


def discounted_fields(backend: Backend, windows: Rows, solution: Solution, root: Array | None) -> dict[str, Array]:
    """Complete ``solution.spread`` and the standard errors. `root` is B, or None for the solution's own ``R^-1``."""
    xp, p, schema, tree = backend.xp, windows.p, schemas(windows.p), shape_of_tree(backend, windows)
    spread = solution.spread if solution.spread and root is None else Spread.allocate(xp, windows.count, p)
    waiting, step = xp.flatnonzero(spread.redo), max(backend.scratch_size // (8 * (p + 2) ** 2), 1)
    for first in range(0, len(waiting), step):
        models = waiting[first : first + step]
        both, factor = (windows.only(models), squared_discounts(windows.only(models))), solution.factor[models]
        totals = [span_cross(backend, rows, tree)[:, schema.triangle.log_weights] for rows in both]
        own = inverse_factor(xp, factor, p) if root is None else root[models]
        part = unit_spread(backend, factor, own, r_factors(backend, both[1])[:, :p, :p], totals)
        sigma = solution.estimate[models, schema.estimate.residual] / xp.sqrt(part.divisor)
        store_spread(xp, spread, models, part, sigma, solution.stderr)
    return {"cov_root": spread.cov_root, "divisor": spread.divisor, EFFECTIVE_DF: spread.df}
