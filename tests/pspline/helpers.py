"""Dense P-splines written from the definitions, and ways to run the real thing on a backend."""

from types import SimpleNamespace

import mpmath
import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.interpolate import BSpline

import gpuaurora as ga
from gpuaurora.optimization import solve_sparse_penalized_ls
from tests.fitting import OnHost


def uniform_knots(x, k, degree=3, weights=None):
    x = x if weights is None else x[weights != 0]
    low, high = np.nanmin(x), np.nanmax(x)
    return low + (high - low) * np.arange(-degree, k + 1) / (k - degree)


def dense_basis(x, knots, degree=3):
    """Continued as straight lines beyond the ends."""
    splines, inside = BSpline(knots, np.eye(len(knots) - degree - 1), degree), x.clip(knots[degree], knots[-degree - 1])
    return splines(inside) + (x - inside)[:, None] * splines(inside, 1)


def differences(k, order=2):
    return np.diff(np.eye(k), order, axis=0)


def dense_fit(x, y, lam, weights=None, k=20, degree=3, order=2, knots=None):
    """One series, by Householder QR of the weighted rows under those of the penalty."""
    B = dense_basis(x, uniform_knots(x, k, degree, weights) if knots is None else knots, degree)
    k = B.shape[1]
    w = np.where(np.isnan(y), 0, 1 if weights is None else weights)
    root, D, n = np.sqrt(w), differences(k, order), np.count_nonzero(w)
    target = root * np.where(w > 0, y, 0)
    Q, R = np.linalg.qr(np.vstack([np.sqrt(lam) * D, root[:, None] * B]))
    coef = scipy.linalg.solve_triangular(R, Q[len(D) :].T @ target)
    rss, edf = ((target - root * (B @ coef)) ** 2).sum(), (Q[len(D) :] ** 2).sum()
    fit = SimpleNamespace(coef=coef, fitted=B @ coef, rss=rss, edf=edf, nobs=n, R=R)
    with np.errstate(all="ignore"):
        fit.dispersion = rss / (n - edf)
        fit.gcv = n * np.log(n * rss / (n - edf) ** 2)
        fit.reml = (n - order) * np.log(rss + lam * ((D @ coef) ** 2).sum()) - (k - order) * np.log(lam)
        fit.reml += 2 * np.log(abs(np.diag(R))).sum()
    return fit


def exact_fit(x, y, lam, k):
    """The same for a cubic with second differences, by the normal equations at 80 digits."""
    whole, used = dense_basis(x, uniform_knots(x, k)), ~np.isnan(y)
    with mpmath.workdps(80):
        every, B, D = (mpmath.matrix(array.tolist()) for array in (whole, whole[used], differences(k)))
        z, gram = mpmath.matrix(y[used].tolist()), B.T * B
        inverse = (gram + mpmath.mpf(lam) * (D.T * D)) ** -1
        coef, hat, basis_times_inverse = inverse * (B.T * z), inverse * gram, every * inverse
        edf, rss = sum(hat[i, i] for i in range(k)), mpmath.norm(z - B * coef) ** 2
        variances = [(basis_times_inverse[i, :] * every[i, :].T)[0] * rss / (len(z) - edf) for i in range(len(x))]
        stderr = np.sqrt(np.array(variances, float))
        return SimpleNamespace(
            fitted=np.array(list(every * coef), float), edf=float(edf), rss=float(rss), stderr=stderr
        )


def series(batch=(4,), n=60, gaps=0.2, seed=0):
    """Sorted points, noisy waves with gaps, and weights."""
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, 10, n))
    y = np.sin(x * rng.uniform(0.3, 1.5, (*batch, 1))) + 0.2 * rng.normal(size=(*batch, n))
    y[rng.random(y.shape) < gaps] = np.nan
    return x, y, rng.uniform(0.2, 3, y.shape)


def smooth_on(backend, x, y, **options):
    """`smooth` of copies on the backend, quiet about statuses unless asked."""
    options = {name: backend.put(v) if isinstance(v, np.ndarray) else v for name, v in options.items()}
    x, y = (backend.put(np.asarray(values, getattr(values, "dtype", float))) for values in (x, y))
    return OnHost(backend, ga.smooth(x, y, **{"on_status": "ignore", **options}))


def library(backend):
    if backend.xp is np:
        return scipy.sparse
    import cupyx.scipy.sparse

    return cupyx.scipy.sparse


def put_sparse(backend, matrix):
    return library(backend).csr_array(scipy.sparse.csr_array(matrix, copy=True))


def get_sparse(backend, matrix):
    assert isinstance(matrix, library(backend).csr_array)
    return matrix if backend.xp is np else matrix.get()


def curve(n=1000, k=50, seed=0):
    """B, z, weights and S of a cubic P-spline."""
    rng = np.random.default_rng(seed)
    x = rng.random(n)
    B = BSpline.design_matrix(x, uniform_knots([0, 1], k), 3)
    D = scipy.sparse.diags_array([1.0, -2, 1], offsets=[0, 1, 2], shape=(k - 2, k))
    return B, np.sin(9 * x) + 0.1 * rng.normal(size=n), rng.uniform(0.2, 3, n), (D.T @ D).tocsr()


def surface(n=600, k1=9, k2=14):
    (B1, z, w, S1), (B2, z2, _, S2) = curve(n, k1, 1), curve(n, k2, 2)
    return ga.splines.tensor_basis(B1, B2), z * z2, w, ga.splines.tensor_penalty(S1, S2)


def scattered(n=900, k=210):
    """A pattern with no structure, and a ridge."""
    rng = np.random.default_rng(3)
    B = scipy.sparse.csr_array(rng.normal(size=(n, k)) * (rng.random((n, k)) < 3 / k))
    return B, rng.normal(size=n), rng.uniform(0.2, 3, n), scipy.sparse.eye_array(k, format="csr")


def normal_equations(B, z, w, S, lam):
    B, S = (scipy.sparse.csr_array(matrix).toarray().astype(float) for matrix in (B, S))
    return (B.T * w) @ B + lam * S, (z * w) @ B


def solve_on(backend, B, z, w, S, lam, *args, **options):
    """`solve_sparse_penalized_ls` of copies on the backend. The arrays that it returns are read back."""
    B, S = (put_sparse(backend, M) if scipy.sparse.issparse(M) else backend.put(M) for M in (B, S))
    beta, info = solve_sparse_penalized_ls(B, backend.put(z), backend.put(w), S, lam, *args, **options)
    info = {name: backend.get(value) if hasattr(value, "dtype") else value for name, value in info.items()}
    return backend.get(beta), SimpleNamespace(**info)
