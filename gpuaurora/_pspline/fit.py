"""Fits P-splines to a batch chunk of series: banded QR, the choice of lambda, the penalised solve, and statuses."""

from dataclasses import dataclass

import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._pspline.basis import Grid, SortedPoints
from gpuaurora._pspline.gaps import straighten_gaps
from gpuaurora._pspline.kernels import solve_penalised
from gpuaurora._pspline.records import INVALID, NOBS, PEAK, WEIGHT
from gpuaurora._pspline.search import choose_lambda, search_truncated
from gpuaurora._pspline.series import Units, read_series
from gpuaurora._status import Pending, Status
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

# A total weight or a largest |y| outside this range is rescaled, so that no product in a rotation overflows or
# underflows.
LOWEST, HIGHEST = 1e-40, 1e40
STIFFEST = 1e80  # lambda is capped at this many times the total weight, where it is infinite to working precision


@dataclass(slots=True)
class SmoothOptions:
    grid: Grid
    order: int
    lam: str | float | None  # None: the rows carry one for each series
    min_rows: int
    fitted: bool  # whether to compute the fitted values
    default_basis: bool = False  # if so, long gaps are straightened, and a chosen lambda's underfits are flagged


def _initial_status(
    nobs: Value, invalid: Value, weight: Value, peak: Value, lam: Value, min_rows: Value, scaled: Value
) -> Value:
    """The status of a series after its QR, and the lambda to solve with, which is NaN unless the status is OK."""
    in_range = (weight >= LOWEST) & (weight <= HIGHEST) & (peak <= HIGHEST) & ((peak >= LOWEST) | (peak == 0))
    status = np.where(in_range | (scaled > 0), Status.OK, Pending.RESCALE)
    status = np.where(nobs < min_rows, Status.TOO_FEW_ROWS, status)
    status = np.where((invalid > 0) | np.isnan(lam), Status.INVALID_DATA, status)
    return status, np.where(status == Status.OK, np.fmin(lam, STIFFEST * weight), np.nan)


def _final_status(status: Value, rank: Value, k: Value, lam: Value) -> Value:
    """The status after the penalised solve, and the lambda to report."""
    solved = status == Status.OK
    return np.where(solved & (rank < k), Status.RANK_DEFICIENT, status), np.where(solved, lam, np.nan)


def _flag_truncated_search(status: Value, lam: Value, weight: Value, typical: Value, k: Value) -> Value:
    solved = (status == Status.OK) | (status == Status.RANK_DEFICIENT)
    return np.where(solved & search_truncated(lam, weight, typical, k), Status.NOT_CONVERGED, status)


def _roughness(status: Value, penalised_rss: Value, df: Value, lam: Value) -> Value:
    """REML's estimate of the variance of the coefficients' differences, or NaN if there is none."""
    return np.where((status == Status.OK) & (df > 0), penalised_rss / (df * lam), np.nan)


def _scale_factor(size: Value, status: Value) -> Value:
    """What to divide y or the weights by: their `size` in a series that needs rescaling, and otherwise 1."""
    return np.where((status == Pending.RESCALE) & (size > 0), np.fmin(size, 1e308), 1)


def fit_smooth(backend: Backend, rows: Rows, options: SmoothOptions, shared: SortedPoints | None) -> Outcome:
    """Fit each series of `rows`. `shared` holds the sorted points and the basis, if all series have the same x."""
    xp, count, grid = backend.xp, rows.count, options.grid
    series = read_series(backend, rows, grid, shared)
    lam = as_float64(rows.per_model(xp, rows.lam)[:, 0]) if options.lam is None else options.lam

    def attempt(units: Units) -> dict[str, Array]:
        """Fit every series, with its y and its weights divided by `units`."""
        k = options.grid.n_basis
        banded_r = series.factorise(units)
        nobs, invalid, weight, peak = (banded_r.tally[:, column] for column in (NOBS, INVALID, WEIGHT, PEAK))
        wanted = weight / k if isinstance(lam, str) else lam if units is None else lam / units[1]
        status, scaled_lam = elementwise(
            backend, _initial_status, nobs, invalid, weight, peak, wanted, options.min_rows, units is not None
        )
        reported, typical = lam, None
        if isinstance(lam, str):
            if rows.weights is not None or units is not None:  # a few extreme weights hardly move a geometric mean
                typical = nobs * weight * xp.exp(series.log_shares(units, weight) / nobs)
            scaled_lam = choose_lambda(backend, banded_r, scaled_lam, typical, options.order, lam)
            reported = scaled_lam if units is None else scaled_lam * units[1]
        stats, coef, _ = solve_penalised(backend, banded_r, scaled_lam, options.order, derivatives=None)
        status, reported = elementwise(backend, _final_status, status, stats.rank, k, reported)
        if typical is not None:
            status = elementwise(backend, _flag_truncated_search, status, scaled_lam, weight, typical, k)
        if options.default_basis and options.order > 1:
            roughness = elementwise(backend, _roughness, status, stats.penalised_rss, nobs - options.order, scaled_lam)
            straighten_gaps(backend, banded_r, coef, roughness, options.order)
        own = {"coef": coef if units is None else coef * units[0][:, None], "lam": reported}
        own |= {
            "status": status.astype(np.int8),
            "rows": banded_r.rows,
            "tally": banded_r.tally,
            "scaled_lam": scaled_lam,
        }
        # The weight from which `noise_floor` finds the rss that counts as 0. The total could be that of one heavy row,
        # so it is used only without weights.
        own["floor_weight"] = typical if typical is not None else weight * (rows.weights is None)
        if stats.edf is not None:
            own |= {"edf": stats.edf, "scaled_rss": stats.rss}
        if options.fitted:
            own["fitted"] = series.fitted(own["coef"])
        return own

    own = attempt(None)
    units = xp.ones((count, 2))
    worst = int(own["status"].max()) if count else Status.OK
    if worst == Pending.RESCALE:
        # The other series are divided by 1, so their results do not change.
        y_unit, weight_unit = (
            elementwise(backend, _scale_factor, own["tally"][:, column], own["status"]) for column in (PEAK, WEIGHT)
        )
        own = attempt((y_unit, weight_unit))
        units = xp.stack([y_unit, weight_unit], axis=1)
    own["units"] = units
    checks_basis = options.default_basis and isinstance(lam, str)
    if checks_basis and count:
        coarse = series.underfitted(own["coef"], own["tally"][:, PEAK] * units[:, 0]) & (
            own["status"] == Status.OK.value
        )
        own["status"][coarse] = Status.NOT_CONVERGED.value
    frame = {"origin": series.origin, "span": series.span}
    common = shared is not None and rows.weights is None
    if not common:
        own |= {name: xp.broadcast_to(values, (count,)) for name, values in frame.items()}
    return Outcome(own, frame if common else {}, bool(own["status"].any()) if checks_basis else worst != Status.OK)
