"""Sparse penalised least squares."""

import math
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_array, as_vector, one_of, tolerance, whole_number
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.choice import choose, destination_of
from gpuaurora._device.cpu.backend import CPU
from gpuaurora._device.crossover import Workload
from gpuaurora._execution.gather import move
from gpuaurora._interop.boundary import with_matrices
from gpuaurora._sparse.formats import as_csr
from gpuaurora._sparse.solve import solve_normal_equations
from gpuaurora._types import Array, ArrayLike

__all__ = ["solve_sparse_penalized_ls"]


@with_matrices("B", "penalty")
def solve_sparse_penalized_ls(
    B: ArrayLike,
    z: ArrayLike,
    weights: ArrayLike | None,
    penalty: ArrayLike,
    lambda_: float,
    method: str = "auto",
    tol: float = 1e-8,
    maxiter: int | None = None,
    *,
    device: str | None = None,
) -> tuple[Array, dict[str, Any]]:
    """Minimise ``sum(w (z - B beta)^2) + lambda_ beta' S beta``, by solving ``C beta = d``.

    Here ``C = B'WB + lambda_ S`` and ``d = B'Wz``. No ridge is added, and nothing is made dense.

    Parameters
    ----------
    B : (n, k) matrix
        In any sparse format of SciPy's, CuPy's or PyTorch's, JAX's ``BCSR`` or ``BCOO``, or dense.
    z : (..., n) array
        One response, or many that share the matrix.
    weights : (n,) array or None
        Precision weights. A row of weight 0 counts nowhere, whatever it holds. None means ones.
    penalty : (k, k) matrix
        S: symmetric, and sparse or dense.
    lambda_ : float
        The weight of the penalty: at least 0.
    method : {"auto", "direct", "cg", "minres"}
        ``"auto"`` factors bands and small systems. On others it tries CG, and factors if that falls short.
    tol : float
        The `residual` that CG and MINRES must reach.
    maxiter : int, optional
        Their most iterations for each response, restarts included. The default is ``1000 + 100 k``.
    device : {"cpu", "cuda", "cuda:N", "numpy"}, optional
        As for `gpuaurora.lstsq`.

    Returns
    -------
    beta : (..., k) array
        In the inputs' library, and on their device. NaN if C is not positive definite or the response is not finite.
    info : dict
        ``method`` (the one used), ``device`` and ``message`` (the cause, if any response failed); and, as numbers for
        one response or arrays for many, ``success``, ``iterations`` and ``residual``, the recomputed
        ``|d - C beta| / |d|``. CG and MINRES succeed if `residual` meets `tol` and the error that it leaves in
        `beta` is small, and a factorisation if its backward error and that error are. No method succeeds on a singular
        or indefinite C.

    Raises
    ------
    ValueError
        For shapes that do not match, weights that are negative, not finite or all 0, NaN or infinity in `B` or
        `penalty`, and a penalty that is not symmetric.

    Examples
    --------
    >>> import numpy as np
    >>> from gpuaurora.optimization import solve_sparse_penalized_ls
    >>> D = np.diff(np.eye(4), 2, axis=0)
    >>> beta, info = solve_sparse_penalized_ls(np.eye(4), [1, 2, 2, 4], np.ones(4), D.T @ D, lambda_=1e6)
    >>> beta.round(4), info["method"], info["success"]
    (array([0.9, 1.8, 2.7, 3.6]), 'direct', True)
    """
    one_of("method", method, ("auto", "direct", "cg", "minres"))
    tol = tolerance(tol)
    maxiter = None if maxiter is None else whole_number("maxiter", maxiter, 0)
    lam = as_array(lambda_, "lambda_")
    if lam.ndim or not 0 <= float(lam) < math.inf:
        raise ValueError(f"lambda_ must be one finite number of at least 0, not {lambda_!r}")
    B, S = as_csr(B, "B"), as_csr(penalty, "penalty")
    n, k = B.shape
    if k == 0:
        raise ValueError(f"B has shape {B.shape}, with no columns")
    if S.shape != (k, k):
        raise ValueError(f"penalty has shape {S.shape} and B has shape {B.shape}, but penalty must be {(k, k)}")
    z = as_vector(z, "z", B, matrix="B")
    if weights is not None and (weights := as_vector(weights, "weights", B, matrix="B")).ndim > 1:
        raise ValueError(
            f"weights has shape {weights.shape}, but all responses share one set of shape {(n,)}; "
            "ga.smooth fits curves that each have their own"
        )

    batch = z.shape[:-1]
    source = destination_of([B.data, S.data, z, weights])
    backend = choose(device, source, Workload(len(B.data) + z.size, effort=50.0))
    with backend.activate():
        xp = backend.xp
        z = xp.ascontiguousarray(as_float64(backend.put(z))).reshape(math.prod(batch), n)
        weights = xp.ones(n) if weights is None else xp.ascontiguousarray(as_float64(backend.put(weights)))
        answer = solve_normal_equations(
            backend, B.apply(backend.put), z, weights, S.apply(backend.put), float(lam), method, tol, maxiter
        )
        beta = xp.ascontiguousarray(answer.beta).reshape(*batch, k)

    def per_response(values: np.ndarray) -> Any:
        return move(values.reshape(batch), CPU, source) if batch else values.item()

    return move(beta, backend, source), {
        "method": answer.method,
        "success": per_response(answer.success),
        "iterations": per_response(answer.iterations),
        "residual": per_response(answer.residual),
        "message": answer.message or "solved",
        "device": backend.name,
    }
