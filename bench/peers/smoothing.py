"""P-splines by dense normal equations, in NumPy, CuPy, PyTorch or JAX. Each returns the fitted values."""

import numpy as np

from bench.peers.layouts import bind

__all__ = ["bind", "dense", "spectral"]

GRID, BISECTIONS = np.linspace(-8, 20, 15), 14  # in log lambda


def _normal(xp, B, y, weights, omit):
    """`B` is ``(n, k)`` if it is shared, and so is the Gram matrix of complete, unweighted series."""
    if omit:
        weights, y = xp.asarray(~xp.isnan(y), dtype=y.dtype), xp.nan_to_num(y)
    weighed = y if weights is None else weights * y
    moment = weighed @ B if B.ndim == 2 else (weighed[:, None] @ B)[:, 0]
    if weights is None:
        gram = B.swapaxes(-1, -2) @ B
    else:
        gram = (weights @ (B[:, :, None] * B[:, None]).reshape(len(B), -1)).reshape(-1, B.shape[1], B.shape[1])
    return gram, moment, y, weighed, weights.sum(-1) if omit else y.shape[-1] + 0 * moment[:, 0]


def _fitted(B, coef):
    return (coef @ B.T if B.ndim == 2 else (B @ coef[..., None])[..., 0],)


def dense(library, B, y, weights, S, omit, lam):
    xp = library.xp
    gram, moment, *_ = _normal(xp, B, y, weights, omit)
    if gram.ndim == 2:
        return _fitted(B, moment @ library.invert_gram(gram + lam * S))
    return _fitted(B, xp.linalg.solve(gram + lam * S, moment[..., None])[..., 0])


def spectral(library, B, y, weights, S, omit, criterion):
    """One eigendecomposition makes every lambda cheap (Demmler and Reinsch). A grid is followed by bisection."""
    xp = library.xp
    gram, moment, y, weighed, nobs = _normal(xp, B, y, weights, omit)
    whiten = xp.linalg.inv(xp.linalg.cholesky(gram + S))
    rough, vectors = xp.linalg.eigh(whiten @ S @ whiten.swapaxes(-1, -2))
    basis, rough = whiten.swapaxes(-1, -2) @ vectors, xp.clip(rough, 0, 1)
    effects = moment @ basis if basis.ndim == 2 else (moment[:, None] @ basis)[:, 0]
    squares, total = effects * effects, xp.einsum("bn,bn->b", y, weighed)

    def shrinkage(rho):
        return 1 / (1 + (xp.exp(rho)[..., None] - 1) * rough)

    def score(rho):
        shrunk = shrinkage(rho)
        if criterion == "reml":
            left = total - (squares * shrunk).sum(-1)
            return (nobs - 2) * xp.log(left) - xp.log(shrunk).sum(-1) - (len(S) - 2) * rho
        kept = shrunk * (1 - rough)
        return (total - (squares * shrunk * (2 - kept)).sum(-1)) / (nobs - kept.sum(-1)) ** 2

    zero = 0 * total[:1]
    rho = xp.stack([score(zero + point) for point in GRID]).argmin(0) * (GRID[1] - GRID[0]) + GRID[0] + zero
    for halvings in range(BISECTIONS):
        rho = rho + xp.sign(score(rho - 1e-5) - score(rho + 1e-5)) * 0.5**halvings
    shrunk = effects * shrinkage(rho)
    return _fitted(B, shrunk @ basis.T if basis.ndim == 2 else (basis @ shrunk[..., None])[..., 0])
