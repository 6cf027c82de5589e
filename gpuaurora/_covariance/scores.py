"""What a sandwich covariance needs of a fit, and the traced formulas that NumPy and the kernels share."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.row_chunks import select_state
from gpuaurora._least_squares.records import Schema, unpack_triangle
from gpuaurora._linalg.stacks import norm
from gpuaurora._trace.tracer import Value, branch
from gpuaurora._types import Array

# Rounding changes entry (i, j) of a sum of outer products M by about EPS sqrt(M_ii M_jj). So the variance of a contrast
# has a relative error of about EPS over the least eigenvalue of M scaled to a unit diagonal. Down to this eigenvalue,
# a standard error loses about two digits at most.
LEAST_EIGENVALUE = 2.0**-8
# With dependent errors, x'coef is summed in one double if its terms are at most this many times the residuals, in norm.
# That leaves the residuals about 13 digits.
MOST_CANCELLED = 1e3


class Fitted(NamedTuple):
    """Arrays with a row for each model, or one row for all. The entries of a row are adjacent."""

    root: Array  # B, with ``B B' = (X'WX)^-1``: the packed triangle ``R^-1``, or else ``(models, p, p)``
    root_error: Array  # the relative error that rounding may have left in B
    coef: Array  # NaN for a model that has no fit
    low: Array  # the coefficients' low parts
    unit: Array  # scores are divided by this, to keep their squares in range. It is 0 for an exact fit
    parameter: Array  # for the score function, such as the negative binomial's alpha
    nobs: Array
    rank: Array
    scale: Array  # the norms of the weighted columns
    stderr: Array  # the ordinary one. Where it is NaN, so is the robust one

    def of(self, models: Array | None) -> "Fitted":
        return Fitted(*select_state(self, models))

    def square_root(self, xp: Any) -> Array:
        """B as ``(models, p, p)``."""
        return self.root if self.root.ndim == 3 else unpack_triangle(xp, self.root, self.coef.shape[1])


class Covariance(NamedTuple):
    cov_root: Array  # (models, p, p): S, with ``S S'`` the covariance
    stderr: Array
    clusters: Array  # the number that have a row that was used. It is written only for clustered errors
    needs_qr: Array  # flags the models whose meat is too ill-conditioned to be summed, or is not finite

    @classmethod
    def allocate(cls, xp: Any, count: int, p: int) -> "Covariance":
        return cls(xp.empty((count, p, p)), xp.empty((count, p)), xp.empty(count), xp.empty(count, bool))

    def store(self, xp: Any, models: Array | slice, cov_root: Array, ordinary_stderr: Array) -> None:
        self.cov_root[models] = cov_root
        self.stderr[models] = xp.where(xp.isnan(ordinary_stderr), xp.nan, norm(xp, cov_root, axis=2))


class FittedRow(NamedTuple):
    linear: Value  # x'coef, rounded
    linear_low: Value  # what that rounding lost
    y: Value
    prior: Value  # the caller's weight
    offset: Value


class RowScore(NamedTuple):
    score: Value  # the row's term in the estimating equations is ``unit * score * x``
    weight: Value  # its weight in X'WX


class Estimator(NamedTuple):
    """Which sandwich to compute."""

    row_score: Callable[[FittedRow, Value, Value], RowScore]  # traced, of a row, `unit` and `parameter`
    cov_type: str
    lags: int = 0

    @property
    def power(self) -> float:
        """A row's squared score is divided by ``(1 - leverage)^power``."""
        return {"HC2": 1.0, "HC3": 2.0}.get(self.cov_type, 0.0)

    @property
    def adjusts_df(self) -> float:
        """Whether the covariance is inflated for the degrees of freedom: see `root_scale`."""
        return float(self.cov_type in ("HC1", "cluster", "HAC"))

    @property
    def is_clustered(self) -> bool:
        return self.cov_type == "cluster"

    @property
    def is_dependent(self) -> bool:
        return self.reach > 0 or self.cov_type == "ar1"

    @property
    def reach(self) -> int:
        """The totals that are open at each end of a segment (see totals.py); 0 if the errors are independent."""
        return 1 if self.is_clustered else self.lags


@cache
def ar1_schema(p: int) -> Schema:
    """What AR(1) errors change in a fit.

    `change` is added to the coefficients. It is in units of the ordinary residuals' norm, as are the sums of the new
    residuals' `squares`, whitened and `plain`. `log_determinant` is that of the errors' correlation matrix.
    """
    vectors = {"inverse": p * (p + 1) // 2, "unscaled_stderr": p, "change": p}
    return Schema("Update", vectors, "rho squares plain_squares log_determinant")


def least_squares_score(row: FittedRow, unit: Value, parameter: Value) -> RowScore:
    """The weight times the residual. Where y and the fitted value cancel, their difference is exact."""
    residual = (row.y - row.offset - row.linear) - row.linear_low
    return RowScore(row.prior * (residual / unit), row.prior)


def discounted(score: Value, leverage: Value, power: Value, root_error: Value) -> Value:
    """``score / (1 - leverage)^(power / 2)``, for a power of 0, 1 or 2.

    It is infinite if the power is positive and the leverage is 1 to within its rounding. 1e-10 is an empirical margin.
    """
    complement = 1 - leverage
    quotient = score / branch(power == 1, lambda: np.sqrt(complement), lambda: complement)
    return np.where(power > 0, np.where(complement < np.fmax(root_error, 1e-10), np.inf, quotient), score)


def root_scale(
    unit: Value, first_coef: Value, nobs: Value, rank: Value, clusters: Value, adjusts_df: Value, lags: Value
) -> Value:
    """What multiplies ``B U'``, where ``U'U`` is the meat. NaN for a model with no fit, no residuals or one cluster.

    Where the errors are not clustered, `clusters` is `nobs`, which makes the adjustment ``nobs / (nobs - rank)``.
    """
    inflation = np.where(adjusts_df > 0, (nobs - 1) * clusters / ((nobs - rank) * (clusters - 1)), 1.0)
    is_known = (nobs > rank) & (clusters > 1) & ~np.isnan(first_coef)
    return np.where(is_known, unit * np.sqrt(inflation / (lags + 1)), np.nan)
