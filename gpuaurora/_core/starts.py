"""The CPU's first step for windows and scans, whose models have most of their cross products in common."""

from dataclasses import replace

import numpy as np

from gpuaurora._backend.numpy import CPU, cross_fit, gram_fit
from gpuaurora._backend.numpy.scan_fit import Scanner
from gpuaurora._backend.numpy.sliding import Windows
from gpuaurora._backend.protocol import Backend
from gpuaurora._core.cross import SHORT_WINDOW
from gpuaurora._core.exact import Start, solve_exactly
from gpuaurora._core.linear import LinearOptions
from gpuaurora._core.rank import default_tol
from gpuaurora._records import Settings
from gpuaurora._rows import Rows


def start_of(backend: Backend, rows: Rows, overlapping: bool, options: LinearOptions) -> Start | None:
    """None where the rows or `cross_products` serve better. May add to `rows.extras`."""
    by_gram = backend is CPU and options.method == "auto" and options.pivoting == "order"
    if not (by_gram and rows.count and rows.n >= rows.p and rows.pieces is None):
        return None
    if overlapping and (rows.n > SHORT_WINDOW or (rows.n >= 4 * rows.p and rows.p <= 32)):
        sliding = Windows(rows)
        return lambda part, solution, settings: cross_fit.fit(part, solution, settings, sliding.cross(part))
    if rows.column is None:
        return None
    covariates = replace(rows, column=None, batch=(1,))
    # A row that lacks y counts in no model, and so must not count in the factor.
    covariates.y = np.where(np.isnan(rows.y) & rows.omit, np.nan, 0.0)
    tol = default_tol(rows.X, rows.column) if options.tol is None else options.tol
    factor = solve_exactly(CPU, covariates, Settings(tol, refine=False), "auto")[0].factor
    return Scanner(rows, factor).fit if gram_fit.takes_shared(covariates, factor[0]) else None
