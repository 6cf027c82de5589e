"""Limited-memory BFGS."""

from typing import Any

from gpuaurora._batch.arguments import one_of, whole_number
from gpuaurora._types import Array, ArrayLike
from gpuaurora.optimization import _rules as rules
from gpuaurora.optimization._derivatives import Derivatives
from gpuaurora.optimization._kernels import two_loop
from gpuaurora.optimization._minimiser import Minimiser
from gpuaurora.optimization._objective import Objective, UserFunction, check_functions, number
from gpuaurora.optimization._units import balanced_units
from gpuaurora.optimization.result import OptimizationResult

LONGEST_HISTORY = 1000
ILL_SUITED = 1e4  # restart if equilibration changes the metric's entries by factors this far apart; an empirical margin
_LINE_SEARCHES = {"strong-wolfe": rules.wolfe_trial, "backtracking": rules.halving_trial}


class _LimitedMemory(Minimiser):
    def choose_direction(self) -> Array:
        return two_loop(self.backend, self.problems, self.options)

    def adapt(self, trials: Array) -> Array:
        """A search may be long because the parameters differ in scale. If so, start again in better units."""
        xp, problems, trials = self.xp, self.problems, super().adapt(trials)
        running = self.scalars.stage == rules.SEARCHING
        metric = balanced_units(self.derivatives, problems, running) ** 2
        change = metric / problems.metric
        rescaled = running & (change.max(-1) > ILL_SUITED * change.min(-1))
        problems.metric[...] = xp.where(rescaled[..., None], metric, problems.metric)
        self._restart(rescaled)
        return xp.where(rescaled[..., None], problems.x, trials)


def lbfgs(
    loss_fn: UserFunction,
    init_params: ArrayLike,
    *,
    backend: Any = None,
    args: tuple = (),
    kwargs: dict | None = None,
    max_iter: int = 100,
    tol: float = 1e-6,
    m: int = 10,
    line_search: str = "strong-wolfe",
    callback: UserFunction | None = None,
    grad_fn: UserFunction | None = None,
) -> OptimizationResult:
    """Minimise a smooth loss, or a batch of them, by L-BFGS.

    Parameters
    ----------
    loss_fn : function
        ``loss_fn(params, *args, **kwargs)`` returns a number, or for a batch one for each row of `params`. It may
        return NaN or infinity outside its domain.
    init_params : (p,) or (B, p) array
        The start. With B rows, B independent problems are solved at once, and `loss_fn` always receives them all.
    backend : {"numpy", "cupy", "jax", "pytorch"} or that module, optional
        The library that `loss_fn` is written in. By default, that of the value it returns. JAX and PyTorch
        differentiate the loss; with the others, central differences stand in for `grad_fn`.
    args, kwargs : tuple, dict
        Passed on to `loss_fn` and `grad_fn`.
    max_iter : int
        The most updates of each problem.
    tol : float
        A problem has converged when the Euclidean norm of its gradient is below this and the step that is left is
        below this share of the parameters, or when the gradient is down to rounding.
    m : int
        How many past steps shape the direction. They take ``2 m p`` numbers a problem.
    line_search : {"strong-wolfe", "backtracking"}
        Find a step that meets the strong Wolfe conditions, or halve the step until the loss falls enough.
    callback : function, optional
        ``callback(iteration, params, loss)`` runs after each update, counting from 0.
    grad_fn : function, optional
        Takes the arguments of `loss_fn`, and returns the gradient in the shape of `params`.

    Returns
    -------
    OptimizationResult
        The last point, and whether it is a minimum.

    Examples
    --------
    >>> from gpuaurora.optimization import lbfgs
    >>> result = lbfgs(lambda x: ((x - 3) ** 2).sum(), [0, 0])
    >>> result.x.round(6), result.success
    (array([3., 3.]), True)
    """
    check_functions(loss_fn=loss_fn, grad_fn=grad_fn, callback=callback)
    one_of("line_search", line_search, _LINE_SEARCHES)
    options = rules.SearchOptions(number("tol", tol, 0), float(whole_number("max_iter", max_iter, 0)))
    memory = min(whole_number("m", m, 1), max(max_iter, 1))
    if memory > LONGEST_HISTORY:
        raise ValueError(f"m must be at most {LONGEST_HISTORY}, not {m}")
    objective = Objective(loss_fn, init_params, backend, args, kwargs)
    with objective.activate():
        derivatives = Derivatives(objective, grad_fn, None)
        return _LimitedMemory(objective, derivatives, _LINE_SEARCHES[line_search], options, callback, memory).run()
