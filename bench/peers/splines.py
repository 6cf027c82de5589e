"""B-spline bases and sparse systems, by SciPy or cupyx as the inputs have it; and smoothers, for fitted values."""

from importlib import import_module

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse

# Of log lambda. GCV can have its lowest valley far below any of REML's.
GRIDS, BISECTIONS = {"reml": range(-8, 21, 2), "gcv": range(-16, 21, 2)}, 14


def _scipy(array, name):
    return import_module(f"scipy.{name}" if isinstance(array, np.ndarray) else f"cupyx.scipy.{name}")


def on_host(value):
    return value.get() if hasattr(value, "get") else value


def design(x, knots, sparse=True):
    matrix = _scipy(x, "interpolate").BSpline.design_matrix(x, knots, 3)
    return matrix if sparse else matrix.toarray()


def tensor(A, B):
    """Every row of each has four entries."""
    data = A.data.reshape(-1, 4, 1) * B.data.reshape(-1, 1, 4)
    columns = A.indices.reshape(-1, 4, 1) * B.shape[1] + B.indices.reshape(-1, 1, 4)
    parts = data.ravel(), columns.ravel(), 4 * A.indptr
    return _scipy(data, "sparse").csr_matrix(parts, (A.shape[0], A.shape[1] * B.shape[1]))


def lower_band(C, height=None):
    entries = scipy.sparse.tril(C, format="coo")
    band = np.zeros((height or (entries.row - entries.col).max() + 1, C.shape[0]), order="F")
    band[entries.row - entries.col, entries.col] = entries.data
    return band


def normal_equations(B, z, weights, S, lam):
    """Every row of B has the same number of entries."""
    weighted = type(B)(((B.data.reshape(len(z), -1) * weights[:, None]).ravel(), B.indices, B.indptr), B.shape)
    transposed = weighted.T.tocsr()
    return transposed @ B + lam * S, transposed @ z


def banded(C, d):
    """On the host, wherever the system is."""
    return (scipy.linalg.solveh_banded(lower_band(on_host(C)), on_host(d), True, lower=True, check_finite=False)[None],)


def jacobi_cg(C, d, rtol=1e-8):
    linalg, inverse = _scipy(d, "sparse.linalg"), 1 / C.diagonal()
    M = linalg.LinearOperator(C.shape, matvec=lambda r: inverse * r, dtype=float)
    return (linalg.cg(C, d, rtol=rtol, M=M)[0][None],)


def _normal(library, omit, B, y, weights):
    """Complete, unweighted series share their Gram matrix. The others' come from one matrix product."""
    if omit:
        weights, y = library.xp.asarray(~library.xp.isnan(y), dtype=y.dtype), library.xp.nan_to_num(y)
    weighed, (n, k) = y if weights is None else weights * y, B.shape
    gram = B.T @ B if weights is None else (weights @ (B[:, :, None] * B[:, None]).reshape(n, -1)).reshape(-1, k, k)
    return gram, weighed @ B, y, weighed, weights.sum(-1) if omit else n


def dense(omit, lam, library, B, y, weights, S):
    gram, moment, *_ = _normal(library, omit, B, y, weights)
    gram += lam * S
    return ((moment @ library.invert(gram) if gram.ndim == 2 else library.solve(gram, moment)) @ B.T,)


def spectral(omit, criterion, library, B, y, weights, S):
    """One eigendecomposition makes every lambda cheap (Demmler and Reinsch). A grid is followed by bisection."""
    xp, grid = library.xp, GRIDS[criterion]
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
    rho = xp.stack([score(zero + point) for point in grid]).argmin(0) * grid.step + grid.start + zero
    for halvings in range(BISECTIONS):
        rho = rho + xp.sign(score(rho - 1e-5) - score(rho + 1e-5)) * 0.5**halvings
    shrunk = effects * shrinkage(rho)
    return ((shrunk @ basis.T if basis.ndim == 2 else (basis @ shrunk[..., None])[..., 0]) @ B.T,)


def banded_loop(B, y, penalty):
    """One banded solve a series. The products of the shared basis are formed once, and applied as sparse matrices."""
    k, band = B.shape[1], lower_band(penalty, 4)
    diagonals = [np.pad(B[:, d:] * B[:, : k - d], ((0, 0), (0, d))) for d in range(4)]
    products = scipy.sparse.csr_array(np.hstack(diagonals).T)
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
