"""The CPU's first step for each layout, which finds its models' cross products in a way of its own."""

from dataclasses import replace

import numpy as np

from gpuaurora._backend.numpy import CPU, cross_fit, exact_gram, gram_fit
from gpuaurora._backend.numpy.scan_fit import Scanner
from gpuaurora._backend.numpy.sliding import Windows
from gpuaurora._backend.numpy.stacks import for_width
from gpuaurora._backend.protocol import Backend
from gpuaurora._core.cross import SHORT_WINDOW
from gpuaurora._core.exact import Start, solve_exactly
from gpuaurora._core.linear import LinearOptions
from gpuaurora._core.rank import default_tol
from gpuaurora._core.sizes import in_copies
from gpuaurora._records import Settings, Solution, layouts
from gpuaurora._rows import Rows
from gpuaurora._rules import Level
from gpuaurora._status import Pending, Status


def _fit_groups(rows: Rows, solution: Solution, settings: Settings) -> None:
    """Products are formed class by class, but one solve serves them all."""
    p = rows.p
    squares, vectors = [(p + 1, p + 1)] * 2, [(p + 1,), (exact_gram.SUMS + p,)]
    hi, lo, unit, tallies = whole = [for_width(p).empty((rows.count, *shape)) for shape in squares + vectors]
    for part in in_copies(CPU, rows):
        products, counted = exact_gram.own_products(CPU, part)
        for array, values in zip(whole, (*products[:3], counted), strict=True):
            array[part.models] = values
    gram_fit.from_products(None, rows, solution, settings, exact_gram.Products(hi, lo, unit, unit), tallies)


def start_of(backend: Backend, rows: Rows, overlapping: bool, options: LinearOptions) -> Start | None:
    """None where the rows or `cross_products` serve better. May add to `rows.extras`."""
    by_gram = backend is CPU and options.method == "auto" and options.pivoting == "order"
    if not (by_gram and rows.count and rows.n >= rows.p and rows.pieces is None):
        return None
    if overlapping and (rows.n > SHORT_WINDOW or (rows.n >= 4 * rows.p and rows.p <= 32)):
        sliding = Windows(rows)
        return lambda part, solution, settings: cross_fit.fit(part, solution, settings, sliding.cross(part))
    if rows.column is None:
        return None if overlapping else _fit_groups
    covariates = replace(rows, column=None, batch=(1,))
    tol = default_tol(rows.X, rows.column) if options.tol is None else options.tol
    base, _ = solve_exactly(CPU, covariates, Settings(tol), "auto")
    if base.status[0] > Status.RANK_DEFICIENT or not gram_fit.takes_shared(covariates, base.factor[0]):
        return None
    # A column may all but cancel a coefficient, so these need more digits than a fit stops at.
    base.status[0], base.estimate[0, layouts(covariates.p).estimate.step] = Pending.REFINING, np.inf
    CPU.step(covariates, base, Level.FINE)
    return Scanner(rows, base).fit
