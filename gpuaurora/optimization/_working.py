"""The model behind `irls`: its working weights and residuals, and the weighted least-squares step from them."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._api.lstsq import lstsq
from gpuaurora._batch.arguments import as_matrix, as_vector, broadcast_batch, is_sparse
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.elementwise import elementwise
from gpuaurora._glm.scoring import score_and_weight
from gpuaurora._interop.library import library_of, plain
from gpuaurora._linalg.products import rows_times_coef
from gpuaurora._linalg.stacks import inner
from gpuaurora._sparse.formats import as_csr, to_library
from gpuaurora._sparse.storage import Csr
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array, ArrayLike
from gpuaurora.links import Link
from gpuaurora.optimization._objective import Objective, UserFunction
from gpuaurora.optimization.result import worst_condition
from gpuaurora.optimization.sparse_solvers import solve_sparse_penalized_ls

MOST_ETA_HALVINGS = 16  # of eta, in search of a mean that has not rounded to the boundary
# On the Frobenius norm of R^-1 for unit-norm columns: 1e4^2 eps leaves the normal equations 8 digits.
CHOLESKY_LIMIT = 1e4


class WorkingValues(NamedTuple):
    """The rows' values at given coefficients. Each is ``(*batch, n)``."""

    eta: Array
    weights: Array  # NaN where the mean is outside the model's range
    residuals: Array  # the working residuals, (y - mu) g'(mu)
    borrowed: Array  # whether the weight and the residual were evaluated at a smaller |eta|

    def weighted_sum(self, a: Array, b: Array) -> Array:
        return inner(self.weights * a, b)


class DenseDesign:
    def __init__(self, objective: Objective, X: Array) -> None:
        self.backend, self.X, self.single = objective.backend, objective.backend.put(X), not objective.batch
        self.condition: float | None = None

    def times(self, coef: Array) -> Array:
        return rows_times_coef(self.backend, self.X, coef, exact=False)

    def _fit(self, y: Array, weights: Array | None, **options: Any) -> Any:
        return lstsq(self.X, y, weights=weights, on_status="ignore", device=self.backend.name, **options)

    def _rank(self, weights: Array | None) -> Array:
        return self._fit(self.backend.xp.zeros(self.X.shape[-2]), weights, keep="rank").rank

    @cached_property
    def _full_rank(self) -> Array:
        return self._rank(None)

    def solve(self, z: Array, weights: Array, wanted: Array) -> Array:
        """The weighted least-squares coefficients of at least the `wanted` problems, or NaN where there are none.

        A column that is aliased under any weights gets 0. One that only these weights alias leaves no answer.
        """
        xp = self.backend.xp
        # The next step corrects this one's rounding, so only an ill-conditioned problem needs an exact one.
        fit = self._fit(z, weights, method="cholesky", refine=False)
        coef, rank = fit.coef, fit.rank
        if (ill_conditioned := wanted & (fit._of_factor("frobenius") > CHOLESKY_LIMIT)).any():
            fit = self._fit(z, weights)
            coef, rank = xp.where(ill_conditioned[..., None], fit.coef, coef), xp.where(ill_conditioned, fit.rank, rank)
        if self.single:
            self.condition = worst_condition(self.condition, self.backend.get(fit.cov_unscaled))
        if not (rank < self.X.shape[-1]).any():
            return coef
        return xp.where((rank < self._full_rank)[..., None], np.nan, coef)

    def is_spanned(self, rows: Array, wanted: Array) -> Array:
        """Whether the marked rows alone have the rank of the whole design."""
        return self._rank(rows) == self._full_rank


class SparseDesign:
    condition = None

    def __init__(self, objective: Objective, X: Csr) -> None:
        backend, xp, p = objective.backend, objective.xp, X.shape[1]
        self.backend, self.xp, self.X = backend, xp, to_library(backend, X.apply(backend.put))
        places = xp.arange(p + 1, dtype=np.int32)
        self.identity = to_library(backend, Csr(xp.ones(p), places[:p], places, (p, p)))  # a penalty, for lambda 0

    def times(self, coef: Array) -> Array:
        # Each problem has weights of its own, and so its own solve. Beside that, a loop here costs nothing.
        products = self.xp.empty((*coef.shape[:-1], self.X.shape[0]))
        for problem in np.ndindex(coef.shape[:-1]):
            products[problem] = self.X @ coef[problem]
        return products

    def solve(self, z: Array, weights: Array, wanted: Array) -> Array:
        coef = self.xp.full((*wanted.shape, self.X.shape[1]), np.nan)
        for problem in map(tuple, np.argwhere(self.backend.get(wanted & (weights > 0).any(-1)))):
            system = self.X, z[problem], weights[problem], self.identity, 0
            beta, info = solve_sparse_penalized_ls(*system, device=self.backend.name)
            if info["success"]:
                coef[problem] = beta
        return coef

    def is_spanned(self, rows: Array, wanted: Array) -> Array:
        return self.xp.isfinite(self.solve(self.xp.ones(rows.shape), rows, wanted)).all(-1)


def _working_row(y: Value, mu: Value, derivative: Value, variance: Value) -> tuple[Value, Value]:
    """The working weight and residual, given ``derivative = g'(mu)``.

    A mean that has rounded to the boundary of its range has neither. If y is on that same boundary the row is fitted,
    and gets weight 0. Otherwise its weight is NaN. A variance that is infinite without the mean's overflowing comes
    from a prior weight of 0.
    """
    score, weight = score_and_weight(y - mu, 1 / derivative, 1 / (variance * derivative))
    residual = score / weight
    usable = (weight > 0) & np.isfinite(weight) & np.isfinite(residual)
    fitted, dropped = abs(y - mu) < 1e-300, (variance == np.inf) & (abs(y - mu) < 1e50)
    return np.where(usable, weight, np.where(fitted | dropped, 0, np.nan)), np.where(usable, residual, 0)


class WorkingModel:
    def __init__(
        self, objective: Objective, X: ArrayLike, y: ArrayLike, link: Any, variance_fn: UserFunction, offset: ArrayLike
    ) -> None:
        self.objective, self.xp, self.link, self.variance_fn = objective, objective.xp, link, variance_fn
        name = "design_matrix"
        X = library_of(X, name).view_matrix(X, name)
        X = as_csr(X, name) if (sparse := is_sparse(X)) else as_matrix(X, name)
        if not X.shape[-2]:
            raise ValueError(f"{name} has shape {X.shape}, with no rows")
        y = as_vector(plain(y, "response"), "response", X, matrix=name)
        offset = None if offset is None else as_vector(plain(offset, "offset"), "offset", X, matrix=name)
        start = as_vector(objective.start(), "init_params", X, axis=-1, matrix=name)
        operands = {name: (None if sparse else X, 2), "response": (y, 1), "offset": (offset, 1)}
        if (batch := broadcast_batch(**operands, init_params=(start, 1))) != objective.batch:
            raise ValueError(
                f"the data are a batch of shape {batch}, but init_params has shape {start.shape}: "
                "give it one row for each problem"
            )
        self.design = SparseDesign(objective, X) if sparse else DenseDesign(objective, X)
        # The working rows would inherit other strides, and be summed in another order.
        self.y = self.xp.ascontiguousarray(objective.backend.put(y))
        self.offset = None if offset is None else self.xp.ascontiguousarray(as_float64(objective.backend.put(offset)))

    def _apply(self, function: UserFunction, name: str, values: Array) -> Array:
        """One of the caller's functions of each row, on the arrays of the loss's library. A number serves every row."""
        objective = self.objective
        if isinstance(getattr(function, "__self__", None), Link):  # ours need no conversion
            return objective.receive(function(values), name, values.shape)
        returned = function(objective.library.give(values.copy()))
        return objective.receive(returned, name, values.shape if np.ndim(returned) else ())

    def _rows(self, eta: Array) -> tuple[Array, Array]:
        mu = self._apply(self.link.inverse, "link.inverse", eta)
        derivative = self._apply(self.link.derivative, "link.derivative", mu)
        variance = self._apply(self.variance_fn, "variance_fn", mu)
        return elementwise(self.objective.backend, _working_row, self.y, mu, derivative, variance)

    def working(self, coef: Array) -> WorkingValues:
        """The working values at `coef`.

        A row whose mean has rounded to the wrong boundary must still pull the fit back, so its eta is halved until it
        has a weight.
        """
        xp, eta = self.xp, self.design.times(coef)
        if self.offset is not None:
            eta += self.offset
        weights, residuals = self._rows(eta)
        if not (borrowed := xp.isnan(weights)).any():
            return WorkingValues(eta, weights, residuals, borrowed)
        borrowed &= xp.isfinite(eta) & xp.isfinite(self.y)
        for halvings in range(1, MOST_ETA_HALVINGS + 1):
            if not (lost := borrowed & xp.isnan(weights)).any():
                break
            nearer = self._rows(eta * 0.5**halvings)
            weights, residuals = xp.where(lost, nearer[0], weights), xp.where(lost, nearer[1], residuals)
        return WorkingValues(eta, weights, residuals, borrowed)
