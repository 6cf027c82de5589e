"""Wald tests of linear hypotheses ``L coef = value``."""

import difflib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_array, broadcast_batch
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._covariance.sandwich import LEAST_CLUSTERED_RATIO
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


def _spelling(name: str) -> str:
    return "".join(name.split()).replace('"', "'")


def _holds_intercept(fit: Any, columns: list[int]) -> bool:
    """Whether these columns of a formula add up to 1, as the levels of ``arm`` do in ``0 + arm``."""
    sample = getattr(fit, "_design_sample", None)
    if sample is None or not len(sample.X) or len(columns) < 2 or "Intercept" in fit.names:
        return False
    return np.allclose(sample.X[:, columns].sum(axis=1), 1)


def from_names(fit: Any, L: Any) -> Any:
    """The contrasts that pick the columns of a name, or of a list of names. Any other `L` is returned as it is.

    One name of one column gives a vector, and so a t test. A column's name comes before a term's.
    """
    names = [L] if (is_one := isinstance(L, str)) else L
    is_list = isinstance(names, list | tuple | set) or getattr(getattr(L, "dtype", None), "kind", "f") in "OUT"
    if not is_list or not any(isinstance(name, str) for name in names):
        return L
    terms: dict[str, list[int]] = getattr(fit, "_term_columns", {})
    known = terms | {name: [j] for j, name in enumerate(fit.names)}
    spelt = {_spelling(name): own for name, own in known.items()}
    columns: list[int] = []
    for name in map(str, names):
        if not (own := known.get(name) or spelt.get(_spelling(name))):
            close = [term for term in terms if name in term] or difflib.get_close_matches(name, known, n=1)
            choices = f"terms are {list(terms)!r:.300}, and its " * bool(terms) + f"columns are {fit.names!r:.300}"
            guess = f"; did you mean {close[0]!r}?" if close else "."
            raise ValueError(f"the fit has nothing named {name!r}{guess} Its {choices}")
        if _holds_intercept(fit, own):
            raise ValueError(
                f"the columns of {name!r} take the place of the intercept, so its test would be that all are 0, and "
                "not that they are equal. To compare them, fit with an intercept, or pass contrasts. To test that all "
                f"are 0, pass {[fit.names[j] for j in own]!r:.300}"
            )
        columns += own
    L = np.eye(fit._p)[list(dict.fromkeys(columns))]
    return L[0] if len(L) == 1 and is_one else L


def _contrasts(L: ArrayLike, p: int) -> Array:
    L = as_array(L, "L")
    if L.shape[-1:] != (p,) or L.shape[-2:-1] == (0,):
        raise ValueError(f"L must have shape ({p},) or (..., q, {p}), a column for each coefficient, not {L.shape}")
    if not bool((abs(L.astype(float)) < np.inf).all()):
        raise ValueError("L contains NaN or infinity")
    return L


def _involves(L: Array, terms: Array) -> Array:
    """A mask of the rows of L that have a non-zero entry for any of the masked `terms`."""
    return ((L != 0) & terms[..., None, :]).any(axis=-1)


def _estimable(fit: Any, L: Array) -> Array:
    """A mask of the rows of L that are estimable functions of the coefficients.

    For a minimum-norm fit, a row l must lie in the row space of X: ``|l - l P| <= 1e-7 |l|``, where P projects on that
    space and 1e-7 is a margin for rounding.
    """
    xp = fit._xp
    if "projector" in fit._stored:
        L = xp.where(fit.aliased[..., None, :], L, 0.0)  # the other coefficients are estimable, whatever their units
        return norm(xp, L - L @ fit._stored["projector"], axis=-1) <= 1e-7 * norm(xp, L, axis=-1)
    defined = ~_involves(L, fit._undefined)
    return (
        defined if fit._records is None else defined & is_estimable(fit._backend, L, fit._records[fit._stored[RECORD]])
    )


def _contrast_cov_root(fit: Any, L: Array) -> Array:
    """``L C``, where ``C C' = cov``. A coefficient of unknown variance gives NaN only in the rows that involve it."""
    xp, root = fit._xp, fit._cov_root
    if "cov_root" not in fit._stored:
        return L @ root
    unknown = xp.isnan(root).any(axis=-1)
    return xp.where(_involves(L, unknown)[..., None], np.nan, L @ xp.where(unknown[..., None], 0.0, root))


def _is_degenerate(fit: Any, ordinary_root: Array, clustered_stderr: Array | float) -> Array:
    """Whether a clustered standard error is 0 but for rounding, as when contrasts outnumber the clusters."""
    return clustered_stderr < LEAST_CLUSTERED_RATIO * norm(fit._xp, ordinary_root, axis=-1) * fit._sigma[..., None]


def _redundant(fit: Any, L: Array) -> Array:
    """A mask of the rows of L that depend linearly on earlier rows, after its columns are scaled to unit norm."""
    units = norm(fit._xp, as_float64(L), axis=-2)[..., None, :]
    scaled = as_float64(L) / fit._xp.where(units > 0, units, 1.0)
    return aliased_in_order(fit._backend, transposed(scaled), default_tol(L))


def _joint(fit: Any, L: Array, value: Array, cov_root: Array, difference: Array) -> tuple[Array, Array]:
    """The Wald chi-squared ``d' (C C')^-1 d`` over the independent rows of L, and the number of those rows.

    d is `difference`, ``L coef - value``, and C is `cov_root`. With ``C' = QR`` the statistic is ``|d' R^-1|^2``. It is
    NaN if the hypotheses are inconsistent, or their covariance is singular but not zero.
    """
    backend, xp, q = fit._backend, fit._xp, L.shape[-2]
    batch = cov_root.shape[:-2]
    redundant = xp.broadcast_to(_redundant(fit, L), (*batch, q))
    if bool(redundant.any()) and bool((value != 0).any()):
        sides = xp.broadcast_to(as_float64(L), (*batch, *L.shape[-2:])), xp.broadcast_to(value, (*batch, q))[..., None]
        contradicts = (_redundant(fit, xp.concatenate(sides, axis=-1)) != redundant).any(axis=-1)
        cov_root = xp.where(contradicts[..., None, None], np.nan, cov_root)
    df = (~redundant).sum(axis=-1)
    settings = Settings(1e-14, dropped=xp.ascontiguousarray(redundant.reshape(-1, q)))
    factor = factor_columns(backend, transposed(cov_root), settings).reshape(*batch, schemas(q).factor.size)
    inverse, is_regular = inverse_factor(xp, factor, q), factor[..., schemas(q).factor.rank] == df
    if fit.cov_type == "cluster":  # these combinations of the contrasts have clustered standard errors of 1
        ordinary_root = transposed(inverse) @ (as_float64(L) @ fit._root)
        is_regular &= (df < fit.n_clusters) & ~_is_degenerate(fit, ordinary_root, 1.0).any(axis=-1)
    square = xp.where(is_regular, ((difference[..., None, :] @ inverse)[..., 0, :] ** 2).sum(axis=-1), np.nan)
    # In an exact fit the covariance is 0, so any non-zero difference gives an infinite statistic.
    certain = (cov_root == 0).all(axis=(-2, -1)) & (difference != 0).any(axis=-1)
    return xp.where(xp.isnan(cov_root).any(axis=(-2, -1)), np.nan, xp.where(certain, np.inf, square)), df


def test(fit: Any, L: Any, value: ArrayLike) -> WaldTest:
    backend, xp = fit._backend, fit._xp
    given = backend.put(_contrasts(from_names(fit, L), fit._p))
    given = given[None] if (single := given.ndim == 1) else given
    L = as_float64(given)
    broadcast_batch(L=(L, 2), coef=(fit.coef, 1))
    estimable = _estimable(fit, L)
    estimate = xp.where(estimable, dot(backend, L, fit._solution[..., None, :]), np.nan)
    value = as_float64(backend.put(as_array(value, "value")))
    value = value[..., None] if single else value
    if broadcast_batch(value=(value, 0), estimate=(estimate, 0)) != estimate.shape:
        raise ValueError(f"value must be a number, or have an entry for each contrast; it has shape {value.shape}")
    cov_root = xp.where(estimable[..., None], _contrast_cov_root(fit, L), np.nan)
    stderr = norm(xp, cov_root, axis=-1)
    if fit.cov_type == "cluster":
        stderr = xp.where(_is_degenerate(fit, L @ fit._root, stderr), np.nan, stderr)
    if single:
        statistic = ((estimate - value) / stderr)[..., 0]
        square, df = statistic**2, xp.ones(statistic.shape, np.int64)
        estimate, stderr = estimate[..., 0], stderr[..., 0]
    else:
        square, df = _joint(fit, given, value, cov_root, estimate - value)
        statistic = square if fit._normal_tests else square / df
    log_p = elementwise(backend, log_f_tail, square / df, df, KNOWN_DISPERSION if fit._normal_tests else fit._df_tests)
    return WaldTest(*(x[()] for x in (estimate, stderr, statistic, xp.exp(log_p), log_p / math.log(10), df)))
