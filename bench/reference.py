"""Textbook answers for one model at a time, by NumPy and SciPy on the host."""

import numpy as np
import scipy.optimize
import scipy.special

from bench.peers import irls
from bench.peers.libraries import Library

# Of log lambda. With gaps, GCV's lowest valley can lie where the penalty barely holds a coefficient that lacks data.
SMOOTHING_GRID = np.arange(-24, 20, 0.5)


def regression(task, X, y, weights=None, offset=None, least_norm=False):
    """Coefficients, standard errors and perhaps p-values, without the rows where `y` is NaN.

    An aliased column gets a coefficient of zero and a masked standard error, unless `least_norm` is asked for.
    """
    used, column = ~np.isnan(y), X.shape[1] // 2 + 1
    weights = np.ones(used.sum()) if weights is None else weights[used].astype(float)
    offset = 0 if offset is None else offset[used]
    X, y = X[used].astype(float, copy=False), y[used].astype(float, copy=False)
    if dropped := task.aliased and not least_norm:
        X = np.delete(X, column, axis=1)
    norms = np.ones(X.shape[1]) if least_norm else np.linalg.norm(X, axis=0)
    found = _glm(task, X, y, weights, offset, norms) if task.family else _least_squares(task, X, y, weights, norms)
    if dropped:
        coef, stderr = (np.insert(field, column, 0) for field in found)
        return coef, np.ma.array(stderr, mask=np.arange(len(coef)) == column)
    if task.pvalue:
        return *found, 2 * scipy.special.stdtr(len(y) - X.shape[1], -abs(found[0] / found[1]))
    return found


def _least_squares(task, X, y, weights, norms):
    """By the SVD. A model without residual degrees of freedom has only coefficients."""
    X, y = X * np.sqrt(weights)[:, None], y * np.sqrt(weights)
    influence = np.linalg.pinv(X / norms, rcond=1e-12).T / norms
    coef, leverage = y @ influence, np.vecdot(influence, X)
    long = X.astype(np.longdouble)
    # A step of refinement, or the reference would be the less accurate on ill-conditioned designs.
    coef = coef + influence.T @ influence @ ((y - long @ coef) @ long).astype(float)
    residual, df = (y - long @ coef).astype(float), len(y) - round(leverage.sum())
    if not df:
        return (coef,)
    if task.cov_type == "nonrobust":
        return coef, np.linalg.norm(influence, axis=0) * np.sqrt(residual @ residual / df)
    scaled = residual / (1 - leverage) if task.cov_type == "HC3" else residual
    return coef, np.linalg.norm(influence * scaled[:, None], axis=0)


def _glm(task, X, y, weights, offset, norms):
    """By Fisher scoring with the SVD, until nothing moves."""
    (row, start, known_dispersion), library = irls.FAMILIES[task.family], Library()
    eta, theta = start(np, y), np.full(1, irls.THETA)
    for _ in range(500):
        w, score, _ = (weights * value for value in row(library, y, eta, theta))
        influence = np.linalg.pinv(X / norms * np.sqrt(w)[:, None], rcond=1e-12).T / norms / np.sqrt(w)[:, None]
        coef = (w * (eta - offset) + score) @ influence
        last, eta = np.append(eta, np.log(theta)), X @ coef + offset
        if task.family == "negative binomial":
            theta = irls.next_theta(library, y, np.exp(eta), theta)
        if abs(np.append(eta, np.log(theta)) - last).max() < 1e-9:
            break
    leverage = w * np.vecdot(influence, X)
    if task.cov_type == "nonrobust":
        dispersion = 1 if known_dispersion else (score**2 / w).sum() / (len(y) - round(leverage.sum()))
        return coef, np.sqrt(dispersion * w @ influence**2)
    return coef, np.sqrt((score / (1 - leverage) if task.cov_type == "HC3" else score) ** 2 @ influence**2)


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
