"""What a curve fit is given, and what it carries from one pass over the rows to the next."""

from functools import cache
from typing import NamedTuple

from gpuaurora._glm.distributions import Distribution
from gpuaurora._least_squares.records import Schema, schemas
from gpuaurora._trace.formula import Formula
from gpuaurora._trace.tracer import Value

# Keys of what a fit stores: how many parameters ended at a bound that does not fix them; and, with those set free, the
# packed inverse of R or else the root of the sandwich.
BOUNDED, FREE_INVERSE, FREE_COV_ROOT = "bounded", "free inverse", "free cov_root"


class Curve(NamedTuple):
    """The caller's model, and the family of which it is the mean."""

    formula: Formula
    numbers: tuple[float, ...]
    distribution: Distribution


class Control(NamedTuple):
    max_iter: Value
    tol: Value
    min_rows: Value
    known_dispersion: Value


class Data(NamedTuple):
    """Sums over the rows that do not depend on the parameters."""

    nobs: Value
    invalid: Value
    total_weight: Value
    constant: Value  # the part of the log-likelihood that is free of the mean
    squares: Value  # of the weighted y
    magnitude: Value  # the sum of its absolute values


class Progress(NamedTuple):
    """The state of a model's search. It starts as zeros. Lengths are of steps that are multiplied by their scales."""

    passes: Value
    is_done: Value
    status: Value
    idle: Value  # the steps since the deviance last fell by more than its rounding
    radius: Value  # of the trust region
    damping: Value  # Marquardt's lambda, when a step last needed it
    # These describe the step that is on trial.
    length: Value
    slope: Value  # the rate at which the deviance falls along it, at first
    predicted: Value  # the fall over all of it, by the quadratic model
    noise: Value  # the rounding error of the deviance


class CurveSchemas:
    """The records of a curve with `p` parameters. kernels/curves/search.cuh has the same structs.

    linear
        The sums of one pass. `triangle` is the R factor of the weighted ``[J | r | a]``, for the Jacobian J, the
        residuals r, and the curve's second derivative a along the step that led here. Half the Hessian of the deviance
        is ``R'R`` less the packed `curvature`. `data` has the fields of `Data`, and `fitted` is the sum of squares of
        the weighted curve.
    search
        `base` is the best point so far, `linear` has the sums there, and `point` is on trial. `arrival` is the step
        that led to `base`. `scale` is the greatest that each column's norm has been. `dropped` has each parameter's
        `why_dropped`. The fields of `Progress` follow.
    """

    def __init__(self, p: int) -> None:
        sums = {"triangle": schemas(p).triangle.size, "curvature": p * (p + 1) // 2}
        self.linear = Schema("Linear", sums | {"data": len(Data._fields)}, "deviance fitted")
        vectors = dict.fromkeys(("point", "base", "arrival", "lower", "upper", "scale", "dropped"), p)
        self.search = Schema("Search", vectors | {"linear": self.linear.size, "progress": len(Progress._fields)}, "")


curve_schemas = cache(CurveSchemas)
