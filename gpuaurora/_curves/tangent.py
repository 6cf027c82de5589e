"""A curve's tangent plane at the estimates, which stands for its design in the sandwich and in leverages."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpuaurora._batch.row_chunks import transform_rows
from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.sandwich import redo_by_qr, sandwich_by_cholesky
from gpuaurora._covariance.scores import Covariance, Estimator, Fitted, least_squares_score
from gpuaurora._curves.rules import curve_row
from gpuaurora._curves.state import Curve
from gpuaurora._curves.twins import differentiated
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._glm.distributions import Distribution
from gpuaurora._least_squares.records import schemas
from gpuaurora._least_squares.size_classes import in_copies
from gpuaurora._least_squares.twins.tiles import load
from gpuaurora._linalg.stacks import transposed
from gpuaurora._trace.formula import Formula
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array


@dataclass(frozen=True)
class WorkingRow:
    """A traced function of y, the weight and the model's inputs: the weighted residual and row of the Jacobian."""

    formula: Formula
    family: Distribution

    def __call__(self, y: Value, prior: Value, *inputs: Value) -> tuple[Value, ...]:
        mu, *slopes = differentiated(self.formula, 1)(*inputs)
        row = curve_row(self.family, y, mu, prior)
        return tuple(np.where(prior == 0, 0.0, each) for each in (row.residual, *(row.root * one for one in slopes)))


def model_inputs(curve: Curve, X: Array, coef: Array) -> list[Array | float]:
    """The inputs of a curve's formula, which broadcast to ``(..., n)``."""
    return [
        *(X[..., k] for k in range(X.shape[-1])),
        *(coef[..., j, None] for j in range(coef.shape[-1])),
        *curve.numbers,
    ]


def _tangent_rows(backend: Backend, rows: Rows, coef: Array, scale: Array, curve: Curve) -> Rows:
    """The least-squares problem that has the same scores as the curve at `coef`, where its coefficients are 0."""
    xp, tile = backend.xp, load(rows, backend.xp)
    inputs = model_inputs(curve, transposed(tile.columns[:, :-2]), coef)
    residual, *columns = elementwise(
        backend, WorkingRow(curve.formula, curve.distribution), tile.y, tile.weights, *inputs
    )
    return Rows(xp.where(scale[:, None] > 0, xp.stack(columns, axis=-1), 0.0), residual, None, (rows.count,))


def sandwich(backend: Backend, rows: Rows, curve: Curve, own: dict[str, Array], cov_type: str) -> dict[str, Array]:
    xp, p, F = backend.xp, curve.formula.p, schemas(curve.formula.p).factor
    estimator, fields = Estimator(least_squares_score, cov_type), Covariance.allocate(xp, rows.count, p)
    unit = xp.sqrt(own["deviance"])
    for part in in_copies(backend, rows):
        models = part.numbers(xp)
        coef, stderr, factor, units = (each[models] for each in (own["coef"], own["stderr"], own["factor"], unit))
        tangent = transform_rows(backend, part, partial(_tangent_rows, curve=curve), coef, factor[:, F.scale])
        if tangent.reader is not None:  # only the shape is read
            tangent.X = np.broadcast_to(0.0, (part.n, p))
        zeros, design = 0 * coef, (factor[:, F.nobs], factor[:, F.rank], factor[:, F.scale])
        fitted = Fitted(
            factor[:, F.inverse], factor[:, F.contraction], zeros, zeros, units, xp.zeros(1), *design, stderr
        )
        result = Covariance.allocate(xp, part.count, p)
        sandwich_by_cholesky(backend, tangent, fitted, estimator, result)
        redo_by_qr(backend, tangent, fitted, estimator, result)
        fields.cov_root[models], fields.stderr[models] = result.cov_root, result.stderr
    return {"cov_root": fields.cov_root, "stderr": fields.stderr}
