"""The covariance of windows that discount their rows by age, with weights D that are not precisions.

It is ``s2 (X'WDX)^-1 X'WD^2X (X'WDX)^-1``, where W has any precision weights. With ``B B' = (X'WDX)^-1``, and R the
factor of the matrix in the middle, ``K = R B`` gives all of it: ``B K'`` is a root, and ``|K|^2`` is ``sum(d h)``.
"""

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._least_squares import rules
from gpuaurora._least_squares.kernels.cross import span_cross
from gpuaurora._least_squares.records import Solution, Spread, inverse_factor, schemas
from gpuaurora._least_squares.rescale import r_factors
from gpuaurora._least_squares.window_trees import shape_of_tree, squared_discounts
from gpuaurora._linalg.stacks import norm, transposed
from gpuaurora._types import Array


def unit_spread(backend: Backend, windows: Rows, factor: Array, root: Array, middle: Array) -> Spread:
    """The `Spread` of the selected windows at ``s2 = 1``, from their `factor` records, B and R."""
    xp, schema, tree = backend.xp, schemas(windows.p), shape_of_tree(backend, windows)
    F, product = schema.factor, middle @ root
    totals = (span_cross(backend, rows, tree)[:, schema.triangle.log_weights] for rows in (windows, squared_discounts(windows)))
    trace, df = (product * product).sum(axis=(1, 2)), factor[:, F.nobs] - factor[:, F.rank]
    sizes = transposed(norm(xp, middle, axis=1)[:, None] @ abs(root))  # of the terms that cancel in each column of K
    divisor, df = elementwise(backend, rules.discounting, *totals, trace, (abs(product) @ sizes).sum(axis=(1, 2)), df)
    cov_root = root @ transposed(product)
    cov_root[norm(xp, cov_root, axis=2) < rules.LEAST_RESOLVED * (abs(root) @ sizes)[..., 0]] = np.nan
    return Spread(cov_root, divisor, df, None)


def discounted_fields(
    backend: Backend, windows: Rows, solution: Solution, root: Array | None
) -> dict[str, Array]:
    """Complete ``solution.spread`` and the standard errors. `root` is B, or None for the solution's own ``R^-1``."""
    xp, p, E = backend.xp, windows.p, schemas(windows.p).estimate
    spread = solution.spread if solution.spread and root is None else Spread.allocate(xp, windows.count, p)
    waiting, step = xp.flatnonzero(spread.redo), max(backend.scratch_size // (8 * (p + 2) ** 2), 1)
    for first in range(0, len(waiting), step):
        models = waiting[first : first + step]
        part, factor = windows.only(models), solution.factor[models]
        middle = r_factors(backend, squared_discounts(part))[:, :p, :p]
        own = inverse_factor(xp, factor, p) if root is None else root[models]
        cov_root, spread.divisor[models], spread.df[models], _ = unit_spread(backend, part, factor, own, middle)
        cov_root *= (solution.estimate[models, E.residual] / xp.sqrt(spread.divisor[models]))[:, None, None]
        spread.cov_root[models] = cov_root
        solution.stderr[models] = xp.where(xp.isnan(solution.stderr[models]), np.nan, norm(xp, cov_root, axis=2))
    return {"cov_root": spread.cov_root, "divisor": spread.divisor, "df": spread.df}
