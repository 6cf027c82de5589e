"""Least squares by PyTorch."""

from functools import partial

import torch


def bind(function, *inputs):
    torch.cuda.empty_cache()
    return partial(function, *map(torch.from_dlpack, inputs))


def _cholesky_solve(gram, moment):
    # Unlike `cholesky`, `cholesky_ex` does not wait for the GPU to look for failures.
    return torch.cholesky_solve(moment, torch.linalg.cholesky_ex(gram).L)[..., 0]


def _mask(y):
    """`y` with zeros for its NaNs, and weights that drop those rows."""
    return y.nan_to_num(), (~y.isnan()).to(y.dtype)


def lstsq(X, y):
    return (torch.linalg.lstsq(X, y[..., None]).solution[..., 0],)


def normal(X, y):
    return (_cholesky_solve(X.mT @ X, X.mT @ y[..., None]),)


def weighted_lstsq(X, y, weights):
    root = weights.sqrt()
    return lstsq(X * root[..., None], y * root)


def weighted_normal(X, y, weights):
    XtW = (X * weights[..., None]).mT
    return (_cholesky_solve(XtW @ X, XtW @ y[..., None]),)


def masked_lstsq(X, y):
    y, present = _mask(y)
    return lstsq(X * present[..., None], y)


def masked_normal(X, y):
    return weighted_normal(X, *_mask(y))


def uploaded_lstsq(X, y):
    return (lstsq(X.cuda(), y.cuda())[0].cpu().numpy(),)


def uploaded_normal(X, y):
    return (normal(X.cuda(), y.cuda())[0].cpu().numpy(),)


def hc3(X, y):
    influence = X @ torch.linalg.inv_ex(X.mT @ X).inverse
    coef = influence.mT @ y[..., None]
    scaled_residual = (y - (X @ coef)[..., 0]) / (1 - (influence * X).sum(-1))
    return coef[..., 0], torch.linalg.vector_norm(influence * scaled_residual[..., None], dim=1)


def shared_qr(X, y):
    n, p = X.shape
    Q, R = torch.linalg.qr(X)
    pseudo_inverse = torch.linalg.solve_triangular(R, Q.T, upper=True)
    coef = y @ pseudo_inverse.T
    residual_norm = torch.linalg.vector_norm(torch.addmm(y, coef, X.T, alpha=-1), dim=1)
    return coef, torch.outer(residual_norm, torch.linalg.vector_norm(pseudo_inverse, dim=1) / (n - p) ** 0.5)


def shared_normal(X, y):
    n, p = X.shape
    inverse = torch.linalg.inv_ex(X.T @ X).inverse
    moment = y @ X
    coef = moment @ inverse
    rss = torch.linalg.vector_norm(y, dim=1).square() - (moment * coef).sum(1)
    return coef, torch.outer(rss.sqrt(), (inverse.diagonal() / (n - p)).sqrt())


def geqrf(A):
    return tuple(torch.geqrf(A))


def unfolded(X, y, window):
    """`window` is any array of that length."""
    return lstsq(X.unfold(0, len(window), 1).mT, y.unfold(0, len(window), 1))


def residualised(X, y, columns):
    Q = torch.linalg.qr(X).Q
    left = torch.addmm(columns := columns.double(), columns @ Q, Q.T, alpha=-1)
    return (((left @ (y - Q @ (Q.T @ y))) / torch.linalg.vector_norm(left, dim=1).square())[:, None],)
