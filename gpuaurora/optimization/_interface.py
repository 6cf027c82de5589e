"""The minimisers by name, and as objects."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from gpuaurora._batch.arguments import one_of
from gpuaurora._types import ArrayLike
from gpuaurora.optimization._objective import UserFunction
from gpuaurora.optimization.irls import irls
from gpuaurora.optimization.lbfgs import lbfgs
from gpuaurora.optimization.newton import modified_newton, newton_raphson
from gpuaurora.optimization.result import OptimizationResult

_METHODS: dict[str, Callable[..., OptimizationResult]] = {
    "newton": newton_raphson,
    "newton-raphson": newton_raphson,
    "modified-newton": modified_newton,
    "levenberg-marquardt": modified_newton,
    "irls": irls,
    "lbfgs": lbfgs,
    "l-bfgs": lbfgs,
}


def optimize(
    loss_fn: UserFunction, init_params: ArrayLike, method: str = "lbfgs", backend: Any = None, **kwargs: Any
) -> OptimizationResult:
    """Minimise by the method with this name.

    Parameters
    ----------
    loss_fn, init_params, backend
        As for `lbfgs`.
    method : {"lbfgs", "l-bfgs", "newton", "newton-raphson", "modified-newton", "levenberg-marquardt", "irls"}
        In any letter case, with "-" or "_". ``"levenberg-marquardt"`` is `modified_newton`.
    **kwargs
        The other arguments of that method.

    Returns
    -------
    OptimizationResult
        The last point, and whether it is a minimum.

    Examples
    --------
    >>> from gpuaurora.optimization import optimize
    >>> optimize(lambda x: ((x - 3) ** 2).sum(), [0, 0], method="Newton", tol=1e-8).x.round(6)
    array([3., 3.])
    """
    name = method.lower().replace("_", "-") if isinstance(method, str) else method
    one_of("method", name, _METHODS)
    return _METHODS[name](loss_fn, init_params, backend=backend, **kwargs)


class Optimizer(ABC):
    """The base of the minimisers as objects."""

    @abstractmethod
    def minimize(
        self,
        loss_fn: UserFunction,
        init_params: ArrayLike,
        *,
        callback: UserFunction | None = None,
        max_iter: int = 100,
        tol: float = 1e-6,
        **kwargs: Any,
    ) -> OptimizationResult:
        """Run the minimiser, and return its `OptimizationResult`.

        Parameters
        ----------
        loss_fn, init_params, callback, max_iter, tol
            As for `lbfgs`.
        **kwargs
            Other arguments of the method. They take the place of options that were given in advance.
        """


class _Method(Optimizer):
    """Holds a method's own options. Those given to `minimize` take their place."""

    _name: str

    def __init__(self, **options: Any) -> None:
        if shared := sorted(options.keys() & {"callback", "max_iter", "tol"}):
            raise TypeError(f"pass {' and '.join(shared)} to minimize, not to {type(self).__name__}")
        inspect.signature(_METHODS[self._name]).bind(None, None, **options)  # refuses a misspelt option now
        self.options = options

    def minimize(
        self,
        loss_fn: UserFunction,
        init_params: ArrayLike,
        *,
        callback: UserFunction | None = None,
        max_iter: int = 100,
        tol: float = 1e-6,
        **kwargs: Any,
    ) -> OptimizationResult:
        options = self.options | kwargs
        return _METHODS[self._name](loss_fn, init_params, callback=callback, max_iter=max_iter, tol=tol, **options)


class Newton(_Method):
    """`newton_raphson` as an `Optimizer`, with `options` given in advance."""

    _name = "newton"


class ModifiedNewton(_Method):
    """`modified_newton` as an `Optimizer`, with `options` given in advance: ``ModifiedNewton(lambda_init=1)``."""

    _name = "modified-newton"


class LBFGS(_Method):
    """`lbfgs` as an `Optimizer`, with `options` given in advance: ``LBFGS(m=20)``."""

    _name = "lbfgs"


class IRLS(_Method):
    """`irls` as an `Optimizer`, with `options` given in advance: ``IRLS(link=link, variance_fn=variance)``."""

    _name = "irls"
