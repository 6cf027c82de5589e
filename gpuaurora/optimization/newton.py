"""Newton's method, plain and with Levenberg-Marquardt damping."""

from typing import Any, Self

import numpy as np

from gpuaurora._batch.arguments import whole_number
from gpuaurora._types import Array, ArrayLike
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization._derivatives import Derivatives
from gpuaurora.optimization._kernels import newton_step
from gpuaurora.optimization._minimiser import Minimiser
from gpuaurora.optimization._objective import Objective, UserFunction, check_functions, number
from gpuaurora.optimization.result import OptimizationResult, worst_condition

MOST_PARAMETERS = 2048


class _Newton(Minimiser):
    def __init__(
        self,
        objective: Objective,
        derivatives: Derivatives,
        options: rules.SearchOptions,
        callback: Any,
        damping: float,
    ) -> None:
        options = options._replace(hessian_error=derivatives.hessian_error)
        super().__init__(objective, derivatives, rules.halving_trial, options, callback)
        shape = self.problems.x.shape
        if shape[-1] > MOST_PARAMETERS:
            raise ValueError(f"Newton's methods take at most {MOST_PARAMETERS} parameters, not {shape[-1]}: use lbfgs")
        if not derivatives.exact_hessian:
            self.ahead = 1
        if derivatives.differences:
            self.checkpoint = 25.0  # with badly scaled differences in the Hessian, a search is slow but never stalls
        self.scalars.damping[...] = damping
        self.hessian = self.xp.full((*shape, shape[-1]), np.nan)
        self.condition: float | None = None

    def choose_direction(self) -> Array:
        # Skipping the Hessian when no problem needs a direction means waiting for the device, so queued rounds do not.
        if self.ahead > 1 or (needs_direction := self.scalars.stage == rules.NEEDS_DIRECTION).any():
            hessian = self.derivatives.hessian(self.problems.x, self.scalars.value, self.problems.gradient)
            # Differences are recalibrated for some problems only, so the others keep the Hessian that they stopped on.
            keeps = self.derivatives.differences and self.objective.batch
            self.hessian = self.xp.where(needs_direction[:, None, None], hessian, self.hessian) if keeps else hessian
            if not self.objective.batch:
                self.condition = worst_condition(self.condition, self.backend.get(hessian))
        return newton_step(self.backend, self.problems, self.options, self.hessian)

    def adopt(self, other: Self, wanted: Array) -> None:
        super().adopt(other, wanted)
        self.hessian = self.xp.where(wanted[..., None, None], other.hessian, self.hessian)

    def run(self) -> OptimizationResult:
        result = super().run()
        result.hess, result.condition_number = self.objective.deliver(self.hessian), self.condition
        return result


def newton_raphson(
    loss_fn: UserFunction,
    init_params: ArrayLike,
    *,
    backend: Any = None,
    args: tuple = (),
    kwargs: dict | None = None,
    max_iter: int = 100,
    tol: float = 1e-6,
    callback: UserFunction | None = None,
    grad_fn: UserFunction | None = None,
    hess_fn: UserFunction | None = None,
) -> OptimizationResult:
    """Minimise a smooth loss, or a batch of them, by Newton's method.

    A step that does not lower the loss is halved, and an indefinite Hessian is shifted so that the step goes downhill.
    A singular Hessian ends the search with `success` false; `modified_newton` goes on.

    Parameters
    ----------
    loss_fn, init_params, backend, args, kwargs, max_iter, tol, callback, grad_fn
        As for `lbfgs`. Success also needs the point to be no saddle or maximum.
    hess_fn : function, optional
        Takes the arguments of `loss_fn`, and returns the Hessian: ``(p, p)``, or ``(B, p, p)`` for a batch.

    Returns
    -------
    OptimizationResult
        The last point, and whether it is a minimum.

    Examples
    --------
    >>> from gpuaurora.optimization import newton_raphson
    >>> newton_raphson(lambda x: (x[0] - 1) ** 2 + (x[0] + x[1]) ** 2, [0, 0]).x.round(6)
    array([ 1., -1.])
    """
    check_functions(loss_fn=loss_fn, grad_fn=grad_fn, hess_fn=hess_fn, callback=callback)
    options = rules.SearchOptions(number("tol", tol, 0), float(whole_number("max_iter", max_iter, 0)))
    objective = Objective(loss_fn, init_params, backend, args, kwargs)
    with objective.activate():
        return _Newton(objective, Derivatives(objective, grad_fn, hess_fn), options, callback, 0.0).run()


def modified_newton(
    loss_fn: UserFunction,
    init_params: ArrayLike,
    *,
    backend: Any = None,
    args: tuple = (),
    kwargs: dict | None = None,
    max_iter: int = 100,
    tol: float = 1e-6,
    lambda_init: float = 1e-3,
    lambda_factor: float = 10.0,
    lambda_max: float = 1e8,
    callback: UserFunction | None = None,
    grad_fn: UserFunction | None = None,
    hess_fn: UserFunction | None = None,
) -> OptimizationResult:
    """Minimise a smooth loss, or a batch of them, by steps that solve ``(H + lambda I) step = -gradient``.

    Parameters
    ----------
    loss_fn, init_params, backend, args, kwargs, max_iter, tol, callback, grad_fn, hess_fn
        As for `newton_raphson`.
    lambda_init : float
        Each problem's first lambda. Only to make the matrix positive definite does lambda exceed 100 times the least
        diagonal entry of H.
    lambda_factor : float
        Lambda is divided by this after a whole step. It is multiplied by it after a step that had to be halved, and
        until the matrix is positive definite.
    lambda_max : float
        The largest lambda. Where that is too little, the step turns towards the gradient, scaled by H's diagonal.

    Returns
    -------
    OptimizationResult
        The last point, and whether it is a minimum.

    Examples
    --------
    >>> from gpuaurora.optimization import modified_newton
    >>> modified_newton(lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, [-1.2, 1]).x.round(5)
    array([1., 1.])
    """
    check_functions(loss_fn=loss_fn, grad_fn=grad_fn, hess_fn=hess_fn, callback=callback)
    options = rules.SearchOptions(
        number("tol", tol, 0),
        float(whole_number("max_iter", max_iter, 0)),
        lambda_factor=number("lambda_factor", lambda_factor, 1, strict=True),
        lambda_max=number("lambda_max", lambda_max, 0, strict=True),
    )
    damping = number("lambda_init", lambda_init, 0)
    objective = Objective(loss_fn, init_params, backend, args, kwargs)
    with objective.activate():
        return _Newton(objective, Derivatives(objective, grad_fn, hess_fn), options, callback, damping).run()
