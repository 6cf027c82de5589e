"""Textbook answers for one model at a time, by NumPy and SciPy on the host."""

import numpy as np
import scipy.optimize
import scipy.special

from bench.case import CLUSTER_ROWS, LAGS
from bench.peers import irls
from bench.peers.libraries import Library

# Of log lambda. With gaps, GCV's lowest valley can lie where the penalty barely holds a coefficient that lacks data.
SMOOTHING_GRID = np.arange(-24, 20, 0.5)


def regression(task, X, y, weights=None, offset=None, least_norm=False):
    """Coefficients, standard errors and perhaps p-values, without the rows where `y` is NaN.

    An aliased column gets a coefficient of zero and a masked standard error, unless `least_norm` is asked for.
    """
    used, p, column = ~np.isnan(y), X.shape[1], X.shape[1] // 2 + 1
    weights = np.ones(used.sum()) if weights is None else weights[used].astype(float)
    offset = 0 if offset is None else offset[used]
    X, y = X[used].astype(float, copy=False), y[used].astype(float, copy=False)
    if task.ar1:
        X, y = _whitened(X, y, np.flatnonzero(used))
    if dropped := task.aliased and not least_norm:
        X = np.delete(X, column, axis=1)
    norms = np.ones(X.shape[1]) if least_norm else np.linalg.norm(X, axis=0)
    coef, influence, w, score = (_glm if task.family else _least_squares)(task, X, y, weights, offset, norms)
    leverage = w * np.vecdot(influence, X)
    if not (df := len(y) - round(leverage.sum())):
        return (coef,)
    if task.cov_type == "nonrobust":
        known = task.family and irls.FAMILIES[task.family][2]
        stderr = np.sqrt((1 if known else (score**2 / w).sum() / df) * w @ influence**2)
    else:
        terms = influence * (score / (1 - leverage) if task.cov_type == "HC3" else score)[:, None]
        stderr = np.sqrt(_summed_squares(task.cov_type, terms, np.flatnonzero(used), df))
    if dropped:
        return np.insert(coef, column, 0), np.ma.array(np.insert(stderr, column, 0), mask=np.arange(p) == column)
    return (coef, stderr, 2 * scipy.special.stdtr(df, -abs(coef / stderr))) if task.pvalue else (coef, stderr)


def _summed_squares(cov_type, terms, places, df):
    """The variances, from each row's contribution to the coefficients."""
    n, squares = len(terms), (terms**2).sum(axis=0)
    if cov_type == "cluster":
        totals = np.add.reduceat(terms, np.unique(places // CLUSTER_ROWS, return_index=True)[1])
        return (totals**2).sum(axis=0) * len(totals) / (len(totals) - 1) * (n - 1) / df
    for k in range(1, LAGS + 1) if cov_type == "HAC" else ():
        squares += 2 * np.maximum(1 - (places[k:] - places[:-k]) / (LAGS + 1), 0) @ (terms[k:] * terms[:-k])
    return squares * (n / df if cov_type == "HAC" else 1)


def _whitened(X, y, places):
    """Prais and Winsten's transformation, at the rho that maximises the restricted likelihood."""
    both = np.column_stack([X, y])

    def transformed(rho):
        phi = np.append(0, rho ** np.diff(places))[:, None]
        return (both - phi * np.roll(both, 1, axis=0)) / np.sqrt(1 - phi**2), np.log(1 - phi**2).sum()

    def score(rho):
        rows, log_determinant = transformed(rho)
        logs = 2 * np.log(abs(np.linalg.qr(rows, "r").diagonal()))
        return log_determinant + logs[:-1].sum() + (len(y) - X.shape[1]) * logs[-1]

    rows = transformed(scipy.optimize.fminbound(score, -0.9999, 0.9999, xtol=1e-9))[0]
    return rows[:, :-1], rows[:, -1]


def _influence(X, w, norms):
    """``X (X'WX)^-1``, by the SVD."""
    root = np.sqrt(w)[:, None]
    return np.linalg.pinv(X / norms * root, rcond=1e-12).T / norms / root


def _least_squares(task, X, y, w, offset, norms):
    influence, long = _influence(X, w, norms), X.astype(np.longdouble)
    coef = (w * y) @ influence
    # A step of refinement, or the reference would be the less accurate on ill-conditioned designs.
    coef += (influence.T * w) @ influence @ (w * (y - long @ coef) @ long).astype(float)
    return coef, influence, w, w * (y - long @ coef).astype(float)


def _glm(task, X, y, weights, offset, norms):
    """By Fisher scoring, until nothing moves."""
    (row, start, _), library = irls.FAMILIES[task.family], Library()
    eta, theta = start(np, y), np.full(1, irls.THETA)
    for _ in range(500):
        w, score, _ = (weights * value for value in row(library, y, eta, theta))
        influence = _influence(X, w, norms)
        if task.firth:  # of the logit
            score = score + w * np.vecdot(influence, X) * (0.5 - scipy.special.expit(eta))
        coef = (w * (eta - offset) + score) @ influence
        last, eta = np.append(eta, np.log(theta)), X @ coef + offset
        if task.family == "negative binomial":
            theta = irls.next_theta(library, y, np.exp(eta), theta)
        if abs(np.append(eta, np.log(theta)) - last).max() < 1e-9:
            break
    return coef, influence, w, score


def scanned_term(task, X, y, column, missing=None, weights=None):
    """The last term of the regression on `X` and `column`, without the rows where that is `missing`."""
    found = regression(task, np.column_stack([X, column]), np.where(column == missing, np.nan, y), weights)
    return tuple(field[-1:] for field in found) if task.summable else found


def smooth(B, y, weights, S, lam):
    """A series' fitted values, given a sparse basis and a penalty of second differences."""
    S, used = S.toarray(), ~np.isnan(y)
    y, w = np.where(used, y, 0).astype(float), used * (1.0 if weights is None else weights)
    gram, moment = (B.T @ B.multiply(w[:, None])).toarray(), (w * y) @ B

    def score(rho):
        C = gram + np.exp(rho) * S
        b = np.linalg.solve(C, moment)
        rss = w @ (y - B @ b) ** 2
        if lam == "gcv":
            return rss / (used.sum() - np.trace(np.linalg.solve(C, gram))) ** 2
        return (used.sum() - 2) * np.log(rss + np.exp(rho) * b @ S @ b) + np.linalg.slogdet(C)[1] - (len(S) - 2) * rho

    if isinstance(lam, str):
        rho = min(SMOOTHING_GRID, key=score)
        lam = np.exp(scipy.optimize.fminbound(score, rho - 0.5, rho + 0.5, xtol=1e-7))
    return (B @ np.linalg.solve(gram + lam * S, moment),)
