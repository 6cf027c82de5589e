"""B-spline bases by SciPy or cupyx, and banded fits that start from the points."""

from functools import partial

import numpy as np
import scipy.interpolate
import scipy.sparse

from bench.peers import splines_cpu

bind = partial


def _scipy(array):
    if isinstance(array, np.ndarray):
        return scipy
    import cupyx.scipy.interpolate

    return cupyx.scipy


def design(x, knots):
    return _scipy(x).interpolate.BSpline.design_matrix(x, knots, 3)


def some_rows(matrix):
    """As the one model's answer, at little cost beside that of making the matrix."""
    first = matrix[:16]
    return ((first.toarray() if hasattr(first, "toarray") else first)[None],)


def basis(x, knots, sparse):
    return some_rows(design(x, knots) if sparse else design(x, knots).toarray())


def tensor(A, B):
    """Every row of each has four entries."""
    data = A.data.reshape(-1, 4, 1) * B.data.reshape(-1, 1, 4)
    columns = A.indices.reshape(-1, 4, 1) * B.shape[1] + B.indices.reshape(-1, 1, 4)
    parts = data.ravel(), columns.ravel(), 4 * A.indptr
    return some_rows(_scipy(data).sparse.csr_matrix(parts, (A.shape[0], A.shape[1] * B.shape[1])))


def banded_from_points(x, y, knots, S, lam):
    """For series with points of their own."""
    fitted = np.empty(y.shape)
    for series, (points, values) in enumerate(zip(x, y, strict=True)):
        B = design((points - points.min()) / np.ptp(points), knots)
        fitted[series] = B @ splines_cpu.solve_banded(B.T.tocsr() @ B + lam * S, values @ B)
    return (fitted,)
