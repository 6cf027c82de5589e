"""The records of IRLS: the options, a model's state, and the sums of a pass over its rows.

Each named tuple is a struct in the kernels. The base point is the last accepted coefficients, and the trial point is
``base + step``. The decrement is Newton's, ``sqrt(score' (X'WX)^-1 score)``: the length of the step in standard errors
at dispersion 1.
"""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from gpuaurora._glm.distributions import Distribution
from gpuaurora._glm.means import Mean
from gpuaurora._least_squares.records import Schema, schemas
from gpuaurora._status import Pending
from gpuaurora._trace.tracer import Value

MOST_TOTALS = 12  # the fields of the longest record of sums
MAYBE_SEPARATED = Pending.REFINING.value  # the outcome of a model that waits for `separation.check_separation`


class Phase(IntEnum):
    """The kind of pass over its rows that a model needs next."""

    START = 0  # regress g(y) on X with the prior weights, for starting values
    STEP = 1  # a step of Newton's method or of Fisher scoring
    FINAL = 2  # compute the fit's statistics, and verify the score equations
    DONE = 3


class Information(IntEnum):
    """The weights W of X'WX."""

    EXPECTED = 0  # Fisher scoring, which can converge very slowly for a non-canonical link
    FLOORED = 1  # the observed, but at least a share of the expected in each row, which bounds a step from far away
    OBSERVED = 2  # Newton's method


class Dispersion(IntEnum):
    """What multiplies the family's variance in the standard errors."""

    ONE = 0
    GIVEN = 1  # by the caller, in `IrlsControl`
    PEARSON = 2  # Pearson's chi-squared over the residual degrees of freedom
    AT_LEAST_ONE = 3  # the same, unless that is under 1


@dataclass(frozen=True)
class Scheme:
    """The model and the method: all that the traced functions depend on besides their arguments.

    A model starts by the normal equations, with X'WX accumulated in the caller's columns. It becomes `preconditioned`
    if that matrix is ill-conditioned, if rounding hides the answer, or if it may be separated. Then the information is
    accumulated for the columns X R^-1, with R the last pass's factor, so that it is near the identity; and eta and the
    score are compensated sums.
    """

    distribution: Distribution
    link: type[Mean]
    has_offset: bool = False
    estimates_theta: bool = False
    intercept_only: bool = False  # fit the null model; X then only marks the rows to omit
    preconditioned: bool = False
    chosen_dispersion: Dispersion | None = None  # in place of the family's own rule
    firth: bool = False  # penalise the likelihood by Jeffreys' prior

    @property
    def knows_dispersion(self) -> bool:
        return self.dispersion in (Dispersion.ONE, Dispersion.GIVEN)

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
        """Whether the tolerance, which is in standard errors, scales with Pearson's estimate of the dispersion."""
        return self.dispersion == Dispersion.PEARSON or not self.distribution.known_dispersion

    @property
    def separates_steadily(self) -> bool:
        """Whether separated rows' weights fall exponentially in eta, so that Newton's steps keep one length."""
        return self.distribution.allows_zero and self.link.name in ("logit", "log")

    @property
    def canonical(self) -> bool:
        return self.distribution.canonical == self.link.name


class IrlsControl(NamedTuple):
    """The numerical options of a call, which the kernels take at run time."""

    max_iter: Value
    tol: Value
    min_rows: Value
    has_start: Value
    dispersion: Value = 1.0  # if it is given
    hurries: Value = 1.0  # whether to act on early signs of separation
    wants_limits: Value = 1.0  # whether a separated model goes on to its fields' limits, or stops once it is proved


class IrlsState(NamedTuple):
    """One model's scalars, which start at zero, except for a given `alpha`. A flag is 0 or 1."""

    phase: Value
    preconditioned: Value
    outcome: Value  # the status that it will have
    n_iter: Value
    steps: Value  # taken at the present alpha
    halvings: Value  # the times that the present step has been cut
    is_start: Value  # whether the trial point is a start, which must beat the null model; at first, a given one
    loss: Value  # at the base point; infinite if the trial point needs no comparison
    slope: Value  # of the log-likelihood along the step, at the base point
    decrement: Value  # at the base point
    information: Value  # the kind of `Information` that the next pass accumulates
    same_information: Value  # whether that is the kind of the last pass too
    wait: Value  # the steps to take before the next test of convergence
    nobs: Value
    weight: Value  # the sum of the prior weights
    rank: Value
    constant: Value  # whether the columns span a constant
    mean: Value  # the weighted mean of y
    null_eta: Value  # the null model's eta, less the offset
    unit: Value  # the square root of a typical row's information: the scale for the decrement
    suspected: Value  # whether the last step looked like separation, though the weights have not yet decayed
    suspicions: Value  # the number of such steps that were noted
    negligible_signal: Value  # under separation, the weighted signal-to-noise ratio below which a row is held fixed
    alpha: Value  # the negative binomial's 1 / theta
    rounds: Value  # of the search for alpha; negative once it has chosen alpha = 0
    lower: Value  # these two bracket the estimate of alpha
    upper: Value
    last_alpha: Value
    last_alpha_step: Value  # the scoring step at `last_alpha`
    poisson_loglik: Value  # the log-likelihood at alpha = 0, if that is a local maximum
    deviance: Value
    null_deviance: Value
    loglik: Value
    dispersion: Value


class Observation(NamedTuple):
    """One row, with the products of its x. The last three are computed only if preconditioned.

    Firth's steps have `eta_variance` too.
    """

    y: Value
    prior: Value  # the prior weight
    offset: Value
    linear: Value  # x'b at the trial point. At START it is 0, or NaN if x is not finite.
    change: Value  # x'step
    eta_variance: Value  # x'(R'R)^-1 x, the variance of eta at dispersion 1
    eta_bound: Value  # sum |x_j| s_j, with s the unscaled standard errors; it bounds sqrt(eta_variance)


# In each record of sums, a row's `weight` is its entry of W in X'WX, and `score` its entry of u in the score X'u. The
# other fields are added up over the rows, most of them with the prior weights.


class StartSums(NamedTuple):
    weight: Value
    score: Value
    nobs: Value
    invalid: Value
    prior: Value
    response: Value
    signal_to_noise: Value
    offset: Value
    offset_power: Value  # offset^8, whose sum bounds the largest offset


class StepSums(NamedTuple):
    weight: Value
    score: Value
    loss: Value
    loss_size: Value
    null_loss: Value
    rounding: Value  # times eps^2, the squared effect on the decrement of rounding eta and mu
    score_rounding: Value  # the same for rounding each row's score; only if preconditioned
    pearson: Value
    signal_to_noise: Value
    separating: Value  # the step's relative change in the means that moved towards a perfect fit at infinite eta
    opposing: Value  # the same for the other means
    cancellation: Value  # w eta_bound^2, the squared size of the terms that cancel in forming sqrt(w) x R^-1


class FinalSums(NamedTuple):
    weight: Value
    score: Value
    deviance: Value
    null_deviance: Value
    constant: Value
    rounding: Value
    score_rounding: Value
    pearson: Value
    relative_variance: Value  # its sum bounds the squared relative change in any mean, for a step of one standard error
    alpha_score: Value
    alpha_information: Value


class CholeskySummary(NamedTuple):
    """Scalars from the Cholesky factorisation of X'WX, and from the solve for the step."""

    columns: Value
    rank: Value
    full_rank: Value  # the rank that it should have
    frobenius: Value  # the Frobenius norm of R^-1 for unit-norm columns, which estimates their condition number
    decrement: Value
    slope: Value  # the score times the last step: the log-likelihood's slope along it, at the trial point
    size: Value  # sum |b_j| ||x_j|| in the working weights, which scales the rounding of eta; 0 if preconditioned
    constant: Value  # whether the columns span a constant
    log_determinant: Value  # of X'WX without its aliased columns; only for Firth's method


class Action(NamedTuple):
    """What to do with a model's vectors. The trial point is always ``base + step``."""

    accept: Value  # move the base to the trial point
    restart: Value  # or move it to the null model
    keep: Value  # else, the share of the step to keep
    take: Value  # the share of the newly solved step to add
    commit: Value  # adopt the new R factor
    mark: Value  # flag the coefficients whose standard errors are still growing
    # If the fit is exact, its rounding error: coefficients within this many unscaled standard errors become 0.
    noise: Value


class Decision(NamedTuple):
    state: IrlsState
    action: Action


class IrlsSchemas:
    """The records of a model with `p` columns, which mirror the structs in kernels/glm/irls.cuh.

    iterate
        The trial point and the base, each in two doubles, and the step between them; the null model; flags for the
        coefficients that diverge; and the IrlsState.
    accumulator
        X'WX as a packed triangle, with the score and X'W1 as two more columns; the score's low parts; the totals.
    """

    def __init__(self, p: int) -> None:
        vectors = dict.fromkeys(("point", "point_low", "base", "base_low", "step", "null", "diverges"), p)
        self.iterate = Schema("Iterate", vectors, " ".join(IrlsState._fields))
        self.state = slice(len(vectors) * p, self.iterate.size)
        self.accumulator = Schema(
            "Accumulator", {"triangle": schemas(p).triangle.size, "low": p, "totals": MOST_TOTALS}, ""
        )


irls_schemas = cache(IrlsSchemas)
