"""What the sweeps and the decisions of IRLS exchange. Each named tuple is a struct in the kernels."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from gpuaurora._glm.distributions import Distribution
from gpuaurora._glm.means import Mean
from gpuaurora._least_squares.records import Schema, schemas
from gpuaurora._status import Pending
from gpuaurora._trace.tracer import Value

MOST_TOTALS = 12
SUSPECTED = Pending.REFINING.value  # the outcome of a model that has stopped for a proof of separation


class Phase(IntEnum):
    """The sweep that a model needs next."""

    START = 0  # regress the linked response, with the prior weights
    STEP = 1  # a step of Newton's method or of Fisher scoring
    CLOSE = 2  # the statistics, and a check of the score equations
    DONE = 3
    SANDWICH = 4  # the meat of a robust covariance, for a model that is done


class Information(IntEnum):
    EXPECTED = 0  # Fisher scoring, which can converge very slowly for a non-canonical link
    FLOORED = 1  # the observed, but no row below a share of its expected: that bounds a step from far away
    OBSERVED = 2


class Dispersion(IntEnum):
    """What multiplies the family's variance in the standard errors."""

    ONE = 0
    GIVEN = 1  # in `Limits`
    PEARSON = 2  # Pearson's chi-squared over the residual degrees of freedom
    AT_LEAST_ONE = 3  # the same, unless that is under 1


@dataclass(frozen=True)
class Scheme:
    """All that the traced functions depend on besides their arguments.

    A model starts on the fast route, which sums the information in the caller's columns. It moves to the careful one
    if that is ill-conditioned, if rounding hides the answer, or if it may be separated. There the information is
    summed in the basis of the last triangle, where it is near the identity, and eta and the score are compensated.
    """

    distribution: Distribution
    link: type[Mean]
    has_offset: bool = False
    estimates_theta: bool = False
    intercept_only: bool = False  # X then only marks the rows to omit
    preconditioned: bool = False
    chosen_dispersion: Dispersion | None = None  # in place of the family's own rule

    @property
    def dispersion(self) -> Dispersion:
        if self.chosen_dispersion is not None:
            return self.chosen_dispersion
        if self.estimates_theta:
            # Maximum likelihood takes no account of the coefficients that were fitted, and so understates the variance.
            return Dispersion.AT_LEAST_ONE
        return Dispersion.ONE if self.distribution.known_dispersion else Dispersion.PEARSON

    @property
    def scales_by_pearson(self) -> bool:
        """Whether the residuals set the size of a standard error that the iteration must resolve."""
        return self.dispersion == Dispersion.PEARSON or not self.distribution.known_dispersion

    @property
    def canonical(self) -> bool:
        return self.distribution.canonical == self.link.name


class Limits(NamedTuple):
    max_iter: Value
    tol: Value
    min_rows: Value
    has_start: Value
    leverage_power: Value  # of the sandwich
    dispersion: Value = 1.0  # if it is given


class Progress(NamedTuple):
    """One model's scalars. They start at zero, but for a given `alpha`."""

    phase: Value
    preconditioned: Value
    outcome: Value  # the status that it will have
    n_iter: Value
    steps: Value  # at the present alpha
    halvings: Value  # of the present step
    first: Value  # whether the trial point is a start, which must beat the null model
    loss: Value  # at the base point; infinite if the trial point needs no comparison
    slope: Value  # of the log-likelihood along the step, at the base point
    decrement: Value  # Newton's, at the base point: the length of the step in standard errors
    information: Value  # the kind that the next sweep sums
    alike: Value  # whether it takes the same kind as the last
    wait: Value  # the steps to take before closing again
    nobs: Value
    weight: Value  # the sum of the prior weights
    rank: Value
    constant: Value  # whether the columns span one
    mean: Value  # of y
    level: Value  # the null model's eta, less the offset
    unit: Value  # the size of a typical row's information, against which a decrement is small
    faded: Value  # under separation, the information below which a row pulls no further
    alpha: Value
    rounds: Value  # of the search for alpha; negative once it has settled on Poisson's
    lower: Value
    upper: Value
    last_alpha: Value
    last_gap: Value
    rival: Value  # Poisson's log-likelihood, if that is a maximum too
    deviance: Value
    null_deviance: Value
    loglik: Value
    dispersion: Value


class Observation(NamedTuple):
    y: Value
    prior: Value
    offset: Value
    linear: Value  # x'b at the trial point. At START it is 0, or NaN if x is not finite.
    change: Value  # x'step; careful route only
    reach: Value  # the variance of eta at dispersion 1; careful route only
    extent: Value  # sum |x_j| spread_j, which bounds the root of `reach`; careful route only


# A row's weight in the information, its factor in the score, and then its share of the totals.


class StartSums(NamedTuple):
    weight: Value
    score: Value
    nobs: Value
    invalid: Value
    prior: Value
    response: Value
    signal: Value
    offset: Value
    offset_power: Value  # of the 8th


class StepSums(NamedTuple):
    weight: Value
    score: Value
    loss: Value
    loss_size: Value
    null_loss: Value
    rounding: Value  # the square of what one unit of rounding in eta and mu does to the decrement
    score_rounding: Value  # the same for each row's score; careful route only
    pearson: Value
    signal: Value
    forward: Value  # how far the step took the means, in relative terms, towards a perfect fit at infinity
    astray: Value  # and how far it moved them otherwise
    stretch: Value  # the squared size of the terms that cancel as rows are put in the basis


class CloseSums(NamedTuple):
    weight: Value
    score: Value
    deviance: Value
    null_deviance: Value
    constant: Value
    rounding: Value
    score_rounding: Value
    pearson: Value
    edge: Value  # bounds the squared relative change in any mean for a step of one standard error
    alpha_score: Value
    alpha_information: Value


class SandwichSums(NamedTuple):
    weight: Value
    score: Value


class Solved(NamedTuple):
    """What the Cholesky factor of a sweep's information gave."""

    columns: Value
    rank: Value
    full_rank: Value  # the rank that it should have
    frobenius: Value  # of the inverse factor, on unit-norm columns
    decrement: Value
    slope: Value  # the score times the last step
    size: Value  # sum |b_j| |x_j| in the working weights; fast route only
    constant: Value


class Action(NamedTuple):
    """What to do with a model's vectors. The trial point is always ``base + step``."""

    accept: Value  # move the base to the trial point
    restart: Value  # or move it to the null model
    keep: Value  # else, the share of the step to keep
    take: Value  # the share of the newly solved step to add
    commit: Value  # adopt the new factor
    mark: Value  # flag the coefficients whose standard errors are still growing
    noise: Value  # of an exact fit, in its fitted values


class Move(NamedTuple):
    progress: Progress
    action: Action


class IrlsSchemas:
    """Layouts for `p` columns, which mirror the structs in kernels/irls.cuh.

    iterate
        The trial point and the base, each in two doubles, and the step between them; the null model; flags for the
        coefficients that diverge; and the Progress.
    sweep
        A triangle record, with the information, the score and X'W1 as its columns; the score's low parts; the totals.
    """

    def __init__(self, p: int) -> None:
        vectors = dict.fromkeys(("point", "point_low", "base", "base_low", "step", "null", "diverges"), p)
        self.iterate = Schema("Iterate", vectors, " ".join(Progress._fields))
        self.progress = slice(len(vectors) * p, self.iterate.size)
        self.sweep = Schema("Sweep", {"triangle": schemas(p).triangle.size, "low": p, "totals": MOST_TOTALS}, "")


irls_schemas = cache(IrlsSchemas)
