"""Iteratively reweighted least squares, for any link and variance function.

The loop is on the host, since the caller's functions cannot be traced into the kernels of `gpuaurora.glm`. The
thresholds are empirical margins.
"""

from typing import Any

import numpy as np

from gpuaurora._batch.arguments import whole_number
from gpuaurora._glm.scoring import is_improvement
from gpuaurora._types import Array, ArrayLike
from gpuaurora.optimization._objective import Objective, UserFunction, check_functions, number
from gpuaurora.optimization._rules import MOST_HALVINGS
from gpuaurora.optimization._working import WorkingModel, WorkingValues
from gpuaurora.optimization.result import OptimizationResult

_LOSS_NOISE = 1e-10  # the relative change in the caller's loss that is put down to rounding
RUNNING, CONVERGED, LIMIT, BAD_START, STALLED, SINGULAR, SATURATED, FALLING = range(8)
_MESSAGES = np.array(
    [
        None,
        "Converged: the change in the parameters is below tol, or down to rounding error",
        "Maximum iterations reached: raise max_iter, unless the parameters are growing without bound",
        "At the start the loss, the data or the mean is not finite, or the variance is not positive",
        "No step lowers the loss: check that loss_fn is this model's deviance, and that the data are not separated",
        "The weighted normal equations are singular: the columns are dependent, or no finite estimate exists",
        "Some fitted means have reached the edge of their range: no finite estimate exists, or it cannot be resolved",
        "The steps stopped where the loss still falls: check that loss_fn is this model's deviance, and has no kink",
    ],
    object,
)


class _Scoring:
    """Fisher scoring of a batch, made and run within its objective's context."""

    def __init__(self, objective: Objective, model: WorkingModel, tol: float) -> None:
        self.objective, self.model, self.tol, self.xp = objective, model, tol, objective.xp
        xp, batch = self.xp, objective.batch
        self.x = objective.start()
        first = objective.first_value
        self.value = xp.array(objective.value(self.x.copy()) if first is None else first)
        self.rows = model.working(self.x)
        self.stage = xp.where(self._is_valid(self.value, self.rows) & xp.isfinite(self.x).all(-1), RUNNING, BAD_START)
        self.nit, self.halvings = xp.zeros(batch, np.int32), 0
        self.least, self.idle = xp.full(batch, np.inf), xp.zeros(batch, int)
        self.last_change = xp.zeros_like(self.x)

    def _is_valid(self, value: Array, rows: WorkingValues) -> Array:
        return self.xp.isfinite(value) & self.xp.isfinite(rows.weights).all(-1)

    def _share(self, shift: Array) -> Array:
        """The norm of a `shift` of eta relative to that of eta: weighted, unless the largest shift is over 1e-3."""
        xp, rows = self.xp, self.rows
        size = abs(rows.eta) + abs(rows.residuals)
        moved = rows.weighted_sum(shift, shift)
        weighted = xp.sqrt(moved / rows.weighted_sum(size, size))
        # The rows that run off to infinity in separated data have next to no weight.
        furthest = abs(shift).max(-1) / (abs(rows.eta).max(-1) + size.min(-1))
        return xp.where(moved > 0, xp.where(furthest > 1e-3, furthest, weighted), 0)

    def _is_last(self, change: Array, share: Array) -> Array:
        """Whether the whole step is under `tol`, or has stopped shrinking because of rounding.

        Its relative change to eta, `share`, must be small too, or parameters in small units would pass from the start.
        """
        xp = self.xp
        self.idle = xp.where(share < self.least, 0, self.idle + 1)
        self.least = xp.minimum(share, self.least)
        is_small = (xp.linalg.norm(change, axis=-1) < self.tol) & (share < self.tol)
        return is_small | ((share < 1e-8) & (self.idle >= 2))

    def _halve(self, change: Array, shift: Array, share: Array, wanted: Array, last: Array) -> Array:
        """Halve `change` until it improves each `wanted` problem, and take it. Returns which problems moved."""
        xp, waiting = self.xp, wanted
        slope = self.rows.weighted_sum(self.rows.residuals, shift)
        for halvings in range(int(MOST_HALVINGS) + 1):
            if not (count := int(waiting.sum())):
                break
            self.halvings += count if halvings else 0
            x = xp.where(waiting[..., None], self.x + 0.5**halvings * change, self.x)
            value, rows = xp.array(self.objective.value(x.copy())), self.model.working(x)
            # The rounding of the caller's loss is unknown, so for a very small step only the slopes are trusted.
            noise = xp.where(share < 1e-5, np.inf, _LOSS_NOISE * abs(self.value))
            slope_ratio = rows.weighted_sum(rows.residuals, shift) / slope
            # Reject an overshoot; and a step that the loss has refused until it barely changes the slope, since then
            # the loss and the score disagree.
            helps = ~(slope_ratio < -0.5) & ~((slope_ratio > 0.99) & (halvings > 10))
            taken = waiting & self._is_valid(value, rows) & (last | is_improvement(value, self.value, noise, helps))
            self.x, self.value = xp.where(taken[..., None], x, self.x), xp.where(taken, value, self.value)
            # The rows of the other problems are those at x too, unless their step was refused.
            if (refused := waiting & ~taken).any():
                for new, old in zip(rows, self.rows, strict=True):
                    new[refused] = old[refused]
            self.rows, waiting = rows, refused
        return wanted & ~waiting

    def iterate(self) -> bool:
        """Take one step in every running problem. Returns whether any moved."""
        xp, running = self.xp, self.stage == RUNNING
        change = self.model.design.solve(self.rows.residuals, self.rows.weights, running)
        solved = xp.isfinite(change).all(-1)
        shift = self.model.design.times(change)
        share = self._share(shift)
        last = self._is_last(change, share)
        moved = self._halve(change, shift, share, running & solved, last)
        self.nit += moved
        self.last_change = xp.where(moved[..., None], change, self.last_change)
        stage = xp.where(moved, xp.where(last, CONVERGED, RUNNING), xp.where(solved, STALLED, SINGULAR))
        self.stage = xp.where(running, stage, self.stage)
        return bool(moved.any())

    def _is_saturated(self) -> Array:
        """Whether a problem seems to have converged only because rounding hides the rows that would move it on."""
        weights, converged = self.rows.weights, self.stage == CONVERGED
        counts = weights > 1e-20 * weights.max(-1, keepdims=True)
        doubtful = converged & ~counts.all(-1)
        if doubtful.any():
            doubtful &= ~self.model.design.is_spanned(counts, doubtful)
        return doubtful | (converged & self.rows.borrowed.any(-1))

    def _falls_along(self, direction: Array, length: Array, wanted: Array) -> Array:
        """Which `wanted` problems have a lower loss at `length` times `direction` from x, on either side."""
        xp = self.xp
        probed = wanted & xp.isfinite(length)

        def gain(length: Array) -> Array:
            x = xp.where(probed[..., None], self.x + length[..., None] * direction, self.x)
            return self.value - self.objective.value(x)

        ahead, behind = gain(length), gain(-length)
        far = xp.fmax(ahead, behind)
        if not (falls := probed & (far > _LOSS_NOISE * abs(self.value))).any():
            return falls
        # Unlike the rounding of the caller's loss, a slope's gain shrinks with the probe.
        near = gain(xp.where(far == ahead, length, -length) / 32)
        return falls & (near > far / 64) & (near < far / 8)

    def _still_falls(self, wanted: Array) -> Array:
        """Which `wanted` problems have a lower loss close by.

        Steps also vanish where the loss is another model's, and at a kink, where one row's weight is huge. The last
        step points away from a kink; the line of x is probed too, since any one line may happen to be level.
        """
        xp, rows = self.xp, self.rows
        if not wanted.any():
            return wanted
        directions = self.last_change, self.x + (self.x == 0)
        squares = [rows.weighted_sum(shift, shift) for shift in map(self.model.design.times, directions)]
        dispersion = rows.weighted_sum(rows.residuals, rows.residuals) / rows.eta.shape[-1]
        # A hundredth of a standard error. An exact fit has none, so a probe also clears the rounding of eta; and it is
        # at least a hundred times the last step, to pass a true minimum.
        probe = xp.maximum(1e-4 * dispersion + 1e-14 * rows.weighted_sum(rows.eta, rows.eta), 1e4 * squares[0])
        falls = xp.zeros_like(wanted)
        for direction, square in zip(directions, squares, strict=True):
            falls = falls | self._falls_along(direction, xp.sqrt(probe / square), wanted)
        return falls

    def run(self, max_iter: int, callback: UserFunction | None) -> OptimizationResult:
        deliver = self.objective.deliver
        for iteration in range(max_iter):
            if not (self.stage == RUNNING).any():
                break
            if self.iterate() and callback:
                callback(iteration, deliver(self.x), deliver(self.value))
        stage = self.xp.where(self.stage == RUNNING, LIMIT, self.xp.where(self._is_saturated(), SATURATED, self.stage))
        stage = self.xp.where(self._still_falls(stage == CONVERGED), FALLING, stage)
        return OptimizationResult(
            x=deliver(self.x),
            fun=deliver(self.value),
            success=deliver(stage == CONVERGED),
            message=_MESSAGES[self.objective.backend.get(stage)],
            nit=deliver(self.nit),
            nfev=self.objective.nfev,
            backtrack_iterations=self.halvings,
            condition_number=self.model.design.condition,
        )


def irls(
    loss_fn: UserFunction,
    init_params: ArrayLike,
    *,
    backend: Any = None,
    args: tuple = (),
    kwargs: dict | None = None,
    max_iter: int = 100,
    tol: float = 1e-6,
    callback: UserFunction | None = None,
    design_matrix: ArrayLike | None = None,
    response: ArrayLike | None = None,
    link: Any = None,
    variance_fn: UserFunction | None = None,
    offset: ArrayLike | None = None,
) -> OptimizationResult:
    """Fit a generalised linear model, or a batch of them, with any link and variance function.

    For the usual families, `gpuaurora.glm` is faster, and gives standard errors too.

    Parameters
    ----------
    loss_fn : function
        The model's deviance or negative log-likelihood. A step that raises it is halved.
    init_params, backend, args, kwargs, max_iter, callback
        As for `lbfgs`.
    tol : float
        A problem has converged when a whole step's norm is below this, and so is its relative change to eta.
    design_matrix : (n, p) or (B, n, p) array, or an (n, p) sparse matrix
        A sparse one stays sparse, and must have full rank. In a dense one, a column that depends on those before it
        keeps its starting coefficient.
    response : (n,) or (B, n) array
        The observations. This, `design_matrix`, `link` and `variance_fn` must all be given.
    link : object
        One of `gpuaurora.links`, or any object with ``inverse(eta)`` and ``derivative(mu)``, which is d eta / d mu.
    variance_fn : function
        The variance at each mean, up to a constant. Divide it by prior weights, if there are any; they may be 0.
    offset : (n,) or (B, n) array, optional
        A known part of the linear predictor.

    Returns
    -------
    OptimizationResult
        The last point, and whether it is a minimum.

    Examples
    --------
    >>> import numpy as np
    >>> import gpuaurora as ga
    >>> from gpuaurora.optimization import irls
    >>> X, y = np.array([[1, 0], [1, 1], [1, 2]]), np.array([1, 2, 4])
    >>> def loss(b):
    ...     return (np.exp(X @ b) - y * (X @ b)).sum()
    >>> fit = irls(loss, [0, 0], design_matrix=X, response=y, link=ga.links.Log(), variance_fn=lambda mu: mu)
    >>> np.exp(fit.x).round(6)
    array([1., 2.])
    """
    needed = {"design_matrix": design_matrix, "response": response, "link": link, "variance_fn": variance_fn}
    if missing := [name for name, value in needed.items() if value is None]:
        raise ValueError(f"irls needs {', '.join(missing)}")
    check_functions(loss_fn=loss_fn, variance_fn=variance_fn, callback=callback)
    if not all(callable(getattr(link, name, None)) for name in ("inverse", "derivative")):
        raise TypeError(
            f"link must have the methods inverse(eta) and derivative(mu), as ga.links.Log() has; not {link!r}"
        )
    tol, max_iter = number("tol", tol, 0), whole_number("max_iter", max_iter, 0)
    objective = Objective(loss_fn, init_params, backend, args, kwargs)
    with objective.activate():
        model = WorkingModel(objective, design_matrix, response, link, variance_fn, offset)  # type: ignore[arg-type]
        return _Scoring(objective, model, tol).run(max_iter, callback)
