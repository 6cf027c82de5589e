"""Whole fits from cross records: by the Gram route where that is enough, and else in two doubles throughout."""

from dataclasses import replace

import numpy as np

from gpuaurora._backend.numpy import exact_gram as gram
from gpuaurora._backend.numpy import gram_fit
from gpuaurora._backend.numpy.cross import cross_gradient, factor_cross
from gpuaurora._backend.numpy.refine import correct
from gpuaurora._backend.numpy.solver import solve
from gpuaurora._records import Settings, Solution, layouts, packed_places
from gpuaurora._rows import Rows
from gpuaurora._rules import Level
from gpuaurora._status import Pending, Status
from gpuaurora._types import Array


def fit_by_gram(rows: Rows, solution: Solution, settings: Settings, cross: Array) -> None:
    """As the primitive of that name, from records in Fortran's order, and without a look at any row."""
    p, layout, places = rows.p, layouts(rows.p).triangle, packed_places(rows.p + 2)
    hi, lo = cross.T[: layout.size], cross.T[layout.size :]
    unit = gram.unit_of(hi[np.diagonal(places)[:-1]])
    units = unit[:, None] * unit
    whole, rest = hi[places[:-1, :-1]], lo[places[:-1, :-1]]
    whole *= units
    rest *= units
    whole[0, 0, (hi[layout.tiny] > 0) | (hi[layout.invalid] > 0)] = np.nan

    tallies, ones = np.empty((gram.SUMS + p, len(cross))), places[-1, -1]
    tallies[gram.NOBS], tallies[gram.LOG_WEIGHTS] = hi[layout.nobs], hi[layout.log_weights]
    tallies[gram.WEIGHT], tallies[gram.SUMS :] = hi[ones] + lo[ones], hi[places[:p, -1]] + lo[places[:p, -1]]
    # A column whose sum and whose sum of squares are those of the ones differs from them by nothing.
    tallies[gram.NOT_ONES] = sum(half[place] != half[ones] for half in (hi, lo) for place in places[0, [0, -1]])
    gram_fit.from_products(None, rows, solution, settings, gram.Products(whole.T, rest.T, unit.T, unit.T), tallies.T)


def _among(solution: Solution, models: Array) -> Solution:
    """Copies of what a gradient reads."""
    coef, estimate, factor = (values[models] for values in (solution.coef, solution.estimate, solution.factor))
    return replace(solution, coef=coef, estimate=estimate, factor=factor)


def fit(rows: Rows, solution: Solution, settings: Settings, cross: Array) -> None:
    """Every model gets a final status, or RETRY if only its rows can tell."""
    p, layout, status = rows.p, layouts(rows.p), solution.status
    fit_by_gram(rows, solution, settings, cross)
    invalid, nobs = cross[:, layout.triangle.invalid] > 0, cross[:, layout.triangle.nobs]
    if len(failed := np.flatnonzero(invalid | (nobs < settings.min_rows))):
        status[failed] = np.where(invalid[failed], Status.INVALID_DATA, Status.TOO_FEW_ROWS)
        solution.factor[failed, layout.factor.status] = status[failed]
        solution.coef[failed] = solution.stderr[failed] = np.nan
    if len(left := np.flatnonzero(status == Pending.RETRY.value)):
        solve(factor_cross(cross[left], p), solution, left, replace(settings, refine=True))
    if len(left := np.flatnonzero(status == Pending.REFINING.value)):
        solution.estimate[left, layout.estimate.low] = 0
        correct(cross_gradient(cross[left], _among(solution, left)), solution, left, Level.CROSS)
    status[status == Pending.RESCALE.value] = Pending.RETRY.value
    solution.seen[...] = 0
    solution.seen[status] = 1
