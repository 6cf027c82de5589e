"""The public least-squares call."""

from collections.abc import Hashable, Iterable
from functools import partial

import numpy as np

from gpuaurora._api.dependence import check_dependence
from gpuaurora._api.fitting_call import fitting_call
from gpuaurora._api.many_traits import by_products, takes_products
from gpuaurora._api.sparse_vectors import by_entries, takes_entries
from gpuaurora._batch.arguments import as_rows, one_of, tolerance
from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.ar1 import with_ar1_errors
from gpuaurora._covariance.sandwich import COV_TYPES, linear_covariance
from gpuaurora._device.backend import Backend
from gpuaurora._execution.plan import FitChunk, Plan, check_common_options, check_min_rows, for_layout
from gpuaurora._interop.boundary import any_library
from gpuaurora._layouts.base import Layout
from gpuaurora._least_squares.fit import LinearOptions
from gpuaurora._least_squares.routes import prepare_linear
from gpuaurora._results.linear import LinearFit
from gpuaurora._types import ArrayLike

_ERRORS = {"independent": None, "ar1": with_ar1_errors}


@any_library
@fitting_call
def lstsq(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    over: Layout | None = None,
    method: str = "auto",
    pivoting: str = "order",
    tol: float | None = None,
    refine: bool = True,
    cov_type: str = "nonrobust",
    cluster: ArrayLike | None = None,
    lags: int | None = None,
    errors: str = "independent",
    dim: Hashable | None = None,
    nan_policy: str = "propagate",
    min_rows: int | None = None,
    keep: Iterable[str] | None = None,
    on_status: str = "warn",
    device: str | None = None,
    progress: bool | None = None,
) -> Plan[LinearFit]:
    """Fit a batch of linear models by weighted least squares.

    Parameters
    ----------
    X : (..., n, p) array
        The designs. No intercept is added. Leading axes of `X`, `y` and `weights` broadcast to the batch shape.
    y : (..., n) array, or a sparse (B, n) matrix
        The responses. The last axis is always the rows. Labelled inputs, such as series, are paired by their labels.
    weights : (..., n) array, optional
        Precision weights. A row of weight 0 counts nowhere, whatever it holds.
    over : Groups, Rolling or Scan, optional
        Makes the models from the groups of a long table, from windows, or from many candidate columns.
    method : {"auto", "qr", "cholesky", "svd"}
        ``"auto"`` is the fastest way that is as accurate as ``"qr"``, which is Householder QR. ``"cholesky"`` solves
        the normal equations, with QR only for the models that are too ill-conditioned for them. ``"svd"`` gives the
        solution of least norm.
    pivoting : {"order", "norm"}
        ``"order"`` drops the later of dependent columns, as R does. ``"norm"`` takes columns by largest remaining norm.
    tol : float, optional
        How nearly dependent a column, scaled to unit norm, may be. The default is 1e-12, and 1e-7 for float32 `X`.
        With ``"svd"``, a given `tol` instead drops singular values of `X` under `tol` times the largest.
    refine : bool
        Iterate with exact residuals until `coef` is the exact solution of the data as stored, rounded.
    cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"}
        The covariance behind `cov`, `stderr` and the Wald tests: the usual one, or a sandwich that allows each row
        its own variance. ``"cluster"`` also allows any correlation within a `cluster`, and ``"HAC"``, Newey and West's,
        between rows up to `lags` apart.
    cluster : (n,) array, optional
        Each row's label, of any sortable type and in any order. Tests have ``n_clusters - 1`` degrees of freedom.
    lags : int, optional
        The rows are in the order of time, and an omitted one keeps its place. A model needs more rows than lags.
    errors : {"independent", "ar1"}
        ``"ar1"`` is generalised least squares for errors whose correlation is ``rho ** d`` at a distance of d rows,
        with `LinearFit.rho` chosen for each model by REML. An omitted row keeps its place.
    dim : str, optional
        The dimension of xarray inputs that is the rows, such as ``"time"``. They may then be in any order. The terms
        are the other dimension of `X`, or the variables of a Dataset.
    nan_policy : {"propagate", "omit", "raise"}
        What a NaN does: make its model ``INVALID_DATA``, drop its row from that model, or raise `ValueError`.
    min_rows : int, optional
        A model with fewer usable rows is ``TOO_FEW_ROWS``. The default is 1, or the layout's.
    keep : names of fields, optional
        Compute and hold only these and `status`.
    on_status : {"warn", "ignore", "raise"}
        What to do, once, if any model is not ``OK``: `FitWarning`, nothing, or `FitError`.
    device : {"cpu", "cuda", "cuda:N", "numpy"}, optional
        Where to compute. The default is ``GPUAURORA_DEVICE`` if that is set; else the GPU that holds the inputs, and
        for host inputs whichever device should finish first.
    progress : bool, optional
        Whether to show a bar. By default one appears after two seconds, on a terminal or in a notebook.

    Returns
    -------
    LinearFit
        In float64, in the library and on the device of the inputs; NumPy's for lists and frames.
        Dask arrays that are chunked along the batch give a lazy fit, whose fields are Dask arrays.

    Examples
    --------
    >>> import gpuaurora as ga
    >>> fit = ga.lstsq([[1, 0], [1, 1], [1, 2]], [[1, 3, 5], [4, 3, 2]])
    >>> fit.coef
    array([[ 1.,  2.],
           [ 4., -1.]])
    """
    one_of("method", method, ("auto", "qr", "cholesky", "svd"))
    one_of("pivoting", pivoting, ("order", "norm"))
    one_of("cov_type", cov_type, COV_TYPES)
    one_of("errors", errors, _ERRORS)
    if errors == "ar1" and cov_type != "nonrobust":
        raise ValueError(f'errors="ar1" models the correlation that cov_type={cov_type!r} leaves unknown: choose one')
    if errors == "ar1" and method == "svd" and tol is not None:
        raise ValueError('errors="ar1" cannot drop singular values, which would change with rho: leave out tol')
    if not isinstance(refine, bool | np.bool_):
        raise ValueError(f"refine must be True or False, not {refine!r}")
    common = check_common_options(LinearFit, nan_policy, keep, on_status, device, progress)
    common = for_layout(common, LinearFit, over, *["rho"] * (errors == "ar1"))
    if errors == "ar1" and over is not None and over.discounts:
        raise ValueError('errors="ar1" takes weights for precisions, which those of a halflife are not: use a window')
    tol = None if tol is None else tolerance(tol)
    rows = as_rows(X, y, weights, nan_policy == "omit")
    lags = check_dependence(rows, over, cov_type, cluster, lags)
    covariance = None if cov_type == "nonrobust" else partial(linear_covariance, cov_type=cov_type, lags=lags)
    min_rows = max(check_min_rows(min_rows, over, rows.p), lags + 1)
    options = LinearOptions(method, pivoting, tol, bool(refine), covariance, min_rows, _ERRORS[errors])
    shares_design = over is None and rows.shares_design
    # Rough costs, for choosing a device: a shared design is factored once, and a sandwich reads the rows again.
    effort = (over.unshared(rows) if over else 0.2 if shares_design else 1.0) + (cov_type != "nonrobust")
    effort += 3 * (errors == "ar1")

    def prepare(backend: Backend, rows: Rows, shares_design: bool) -> FitChunk:
        return prepare_linear(backend, rows, options, shares_design, over is not None and over.overlapping)

    facts = {"cov_type": cov_type, "errors": errors, "_weighted": weights is not None}
    plan = Plan(LinearFit, rows, common, prepare, facts, effort, over, min_rows, shares_design, tol, projects=True)
    if over and takes_products(plan, options):
        return by_products(plan, options)
    return by_entries(plan) if takes_entries(plan, options) else plan
