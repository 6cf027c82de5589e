"""P-splines by the normal equations, dense in any library or banded in SciPy. Each returns the fitted values."""

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse

from bench.peers.sparse import design, lower_band

# Of log lambda. GCV can have its lowest valley far below any of REML's.
GRIDS = {"reml": np.arange(-8.0, 21, 2), "gcv": np.arange(-16.0, 21, 2)}
BISECTIONS = 14


def _normal(library, omit, B, y, weights):
    """Complete, unweighted series share their Gram matrix. The others' come from one matrix product."""
    if omit:
        weights, y = library.as_type(~library.xp.isnan(y), y.dtype), library.xp.nan_to_num(y)
    weighed, (n, k) = y if weights is None else weights * y, B.shape
    gram = B.T @ B if weights is None else (weights @ (B[:, :, None] * B[:, None]).reshape(n, -1)).reshape(-1, k, k)
    return gram, weighed @ B, y, weighed, weights.sum(-1) if omit else n


def dense(omit, lam, library, B, y, weights, S):
    gram, moment, *_ = _normal(library, omit, B, y, weights)
    gram += lam * S
    return ((moment @ library.invert(gram) if gram.ndim == 2 else library.solve(gram, moment)) @ B.T,)


def spectral(omit, criterion, library, B, y, weights, S):
    """One eigendecomposition makes every lambda cheap (Demmler and Reinsch). A grid is followed by bisection."""
    xp, grid = library.xp, GRIDS[criterion].tolist()
    gram, moment, y, weighed, nobs = _normal(library, omit, B, y, weights)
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
    rho = xp.stack([score(zero + point) for point in grid]).argmin(0) * (grid[1] - grid[0]) + grid[0] + zero
    for halvings in range(BISECTIONS):
        rho = rho + xp.sign(score(rho - 1e-5) - score(rho + 1e-5)) * 0.5**halvings
    shrunk = effects * shrinkage(rho)
    return ((shrunk @ basis.T if basis.ndim == 2 else (basis @ shrunk[..., None])[..., 0]) @ B.T,)


def banded_loop(B, y, penalty):
    """One banded solve a series. The products of the shared basis are formed once, and applied as sparse matrices."""
    k, band = B.shape[1], lower_band(penalty, 4)
    products = scipy.sparse.csr_array(
        np.hstack([np.pad(B[:, d:] * B[:, : k - d], ((0, 0), (0, d))) for d in range(4)]).T
    )
    fitted = np.empty(y.shape)
    for i, values in enumerate(y):
        present = ~np.isnan(values)
        gram = (products @ present.astype(float)).reshape(4, k) + band
        moment = np.where(present, values, 0) @ B
        fitted[i] = B @ scipy.linalg.solveh_banded(gram, moment, True, True, lower=True, check_finite=False)
    return (fitted,)


def _banded_fit(B, y, S, lam):
    gram, penalty, moment, total = lower_band(B.T.tocsr() @ B, 4), lower_band(S, 4), y @ B, y @ y

    def solve(rho):
        factor = scipy.linalg.cholesky_banded(gram + np.exp(rho) * penalty, lower=True, check_finite=False)
        return scipy.linalg.cho_solve_banded((factor, True), moment, check_finite=False), factor[0]

    def reml(rho):
        coef, diagonal = solve(rho)
        return (len(y) - 2) * np.log(total - coef @ moment) + 2 * np.log(diagonal).sum() - (len(coef) - 2) * rho

    return B @ solve(scipy.optimize.fminbound(reml, -8, 20) if lam == "reml" else np.log(lam))[0]


def banded_from_points(x, y, knots, S, lam):
    """For series with points of their own. `lam` is a number or "reml"."""
    bases = (design((points - points.min()) / np.ptp(points), knots) for points in x)
    return (np.array([_banded_fit(B, values, S, lam) for B, values in zip(bases, y, strict=True)]),)
