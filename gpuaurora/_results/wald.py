"""Tests of linear hypotheses about the coefficients."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_array, broadcast_batch
from gpuaurora._batch.rows import as_float64
from gpuaurora._device.elementwise import elementwise
from gpuaurora._least_squares.estimable import is_estimable
from gpuaurora._least_squares.rank import aliased_in_order, default_tol, factor_columns
from gpuaurora._least_squares.records import Settings, inverse_factor, schemas
from gpuaurora._linalg.products import dot
from gpuaurora._linalg.stacks import norm, transposed
from gpuaurora._results.fields import RECORD
from gpuaurora._trace.tails import KNOWN_DISPERSION, log_f_tail
from gpuaurora._types import Array, ArrayLike


@dataclass(frozen=True)
class WaldTest:
    """What a fit's `wald_test` returns: arrays of the batch shape.

    Attributes
    ----------
    estimate, stderr : array
        ``L @ coef``, and its standard error. For a matrix of q contrasts they have a last axis of q.
    statistic : array
        t for one contrast, and F for a matrix; where the dispersion is known, z and chi-squared.
    pvalue, log10_pvalue : array
        The p-value, which is two-sided for one contrast, and its logarithm to base 10.
    df : array
        The number of independent contrasts.
    """

    estimate: Array
    stderr: Array
    statistic: Array
    pvalue: Array
    log10_pvalue: Array
    df: Array


def _contrasts(L: ArrayLike, p: int) -> Array:
    L = as_array(L, "L")
    if L.shape[-1:] != (p,) or L.shape[-2:-1] == (0,):
        raise ValueError(f"L must have shape ({p},) or (..., q, {p}), a column for each coefficient, not {L.shape}")
    if not bool((abs(L.astype(float)) < np.inf).all()):
        raise ValueError("L contains NaN or infinity")
    return L


def _involves(L: Array, terms: Array) -> Array:
    return ((L != 0) & terms[..., None, :]).any(axis=-1)


def _estimable(fit: Any, L: Array) -> Array:
    xp = fit._xp
    if "projector" in fit._stored:
        L = xp.where(fit.aliased[..., None, :], L, 0.0)  # the other coefficients are estimable, whatever their units
        return norm(xp, L - L @ fit._stored["projector"], axis=-1) <= 1e-7 * norm(xp, L, axis=-1)
    defined = ~_involves(L, fit._undefined)
    return (
        defined if fit._records is None else defined & is_estimable(fit._backend, L, fit._records[fit._stored[RECORD]])
    )


def _spread(fit: Any, L: Array) -> Array:
    """The root of the contrasts' covariance. A term whose variance is unknown spoils only those that involve it."""
    xp, root = fit._xp, fit._cov_root
    if "cov_root" not in fit._stored:
        return L @ root
    unknown = xp.isnan(root).any(axis=-1)
    return xp.where(_involves(L, unknown)[..., None], np.nan, L @ xp.where(unknown[..., None], 0.0, root))


def _redundant(fit: Any, L: Array) -> Array:
    """Flags for the rows that those before them imply, judged whatever the units of the columns."""
    units = norm(fit._xp, as_float64(L), axis=-2)[..., None, :]
    scaled = as_float64(L) / fit._xp.where(units > 0, units, 1.0)
    return aliased_in_order(fit._backend, transposed(scaled), default_tol(L))


def _joint(fit: Any, L: Array, value: Array, spread: Array, distance: Array) -> tuple[Array, Array]:
    """``distance' (spread spread')^-1 distance`` over the independent rows of L, and their number."""
    backend, xp, q = fit._backend, fit._xp, L.shape[-2]
    batch = spread.shape[:-2]
    redundant = xp.broadcast_to(_redundant(fit, L), (*batch, q))
    if bool(redundant.any()) and bool((value != 0).any()):
        sides = xp.broadcast_to(as_float64(L), (*batch, *L.shape[-2:])), xp.broadcast_to(value, (*batch, q))[..., None]
        contradicts = (_redundant(fit, xp.concatenate(sides, axis=-1)) != redundant).any(axis=-1)
        spread = xp.where(contradicts[..., None, None], np.nan, spread)
    df = (~redundant).sum(axis=-1)
    settings = Settings(1e-14, dropped=xp.ascontiguousarray(redundant.reshape(-1, q)))
    factor = factor_columns(backend, transposed(spread), settings).reshape(*batch, schemas(q).factor.size)
    whitened = (distance[..., None, :] @ inverse_factor(xp, factor, q))[..., 0, :]
    square = xp.where(factor[..., schemas(q).factor.rank] == df, (whitened**2).sum(axis=-1), np.nan)
    # An exact fit leaves no doubt.
    certain = (spread == 0).all(axis=(-2, -1)) & (distance != 0).any(axis=-1)
    return xp.where(xp.isnan(spread).any(axis=(-2, -1)), np.nan, xp.where(certain, np.inf, square)), df


def test(fit: Any, L: ArrayLike, value: ArrayLike) -> WaldTest:
    backend, xp = fit._backend, fit._xp
    given = backend.put(_contrasts(L, fit._p))
    given = given[None] if (single := given.ndim == 1) else given
    L = as_float64(given)
    broadcast_batch(L=(L, 2), coef=(fit.coef, 1))
    estimable = _estimable(fit, L)
    estimate = xp.where(estimable, dot(backend, L, fit._solution[..., None, :]), np.nan)
    value = as_float64(backend.put(as_array(value, "value")))
    value = value[..., None] if single else value
    if broadcast_batch(value=(value, 0), estimate=(estimate, 0)) != estimate.shape:
        raise ValueError(f"value must be a number, or have an entry for each contrast; it has shape {value.shape}")
    spread = xp.where(estimable[..., None], _spread(fit, L), np.nan)
    stderr = norm(xp, spread, axis=-1)
    if single:
        statistic = ((estimate - value) / stderr)[..., 0]
        square, df = statistic**2, xp.ones(statistic.shape, np.int64)
        estimate, stderr = estimate[..., 0], stderr[..., 0]
    else:
        square, df = _joint(fit, given, value, spread, estimate - value)
        statistic = square if fit._known_dispersion else square / df
    log_p = elementwise(
        backend, log_f_tail, square / df, df, KNOWN_DISPERSION if fit._known_dispersion else fit.df_resid
    )
    return WaldTest(*(x[()] for x in (estimate, stderr, statistic, xp.exp(log_p), log_p / math.log(10), df)))
