"""Minimisers of a `problem` of `bench.sweep.minimise`. Each returns its `verdict` on the points that it reached."""

from functools import partial

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

from bench.rosenbrock import TOL

MOST_STEPS = 1000


def bind(function, problem, starts, *options):
    call = function(problem, starts, *options)
    return lambda: problem.verdict(call())


@ThreadpoolController().wrap(limits=1)  # on matrices this small, BLAS's threads only slow L-BFGS-B down
def _loop(problem, starts, **options):
    return np.array([minimize(problem.loss, x, **options).x for x in starts])


def scipy_loop(problem, starts, method, with_gradient):
    # The tolerance of L-BFGS-B is on the gradient's largest entry.
    options = {"gtol": TOL} if method == "trust-exact" else {"gtol": TOL / np.sqrt(starts.shape[-1]), "ftol": 0}
    derivatives = {"jac": problem.gradient if with_gradient else "3-point"}
    derivatives |= {"hess": problem.hessian} if method == "trust-exact" else {}
    return partial(_loop, problem, starts, method=method, options=options, **derivatives)


def newton(problem, starts):
    """For a whole batch, with step halving, and with no care for a Hessian that is indefinite."""

    def call():
        x = starts.copy()
        value = problem.loss(x)
        for _ in range(MOST_STEPS):
            gradient = problem.gradient(x)
            if (moving := np.linalg.norm(gradient, axis=-1) >= TOL).sum() == 0:
                break
            step = np.linalg.solve(problem.hessian(x), gradient[..., None])[..., 0] * moving[:, None]
            while (worse := ~((trial := problem.loss(x - step)) <= value + 1e-12 * abs(value))).any():
                step[worse] /= 2
            x, value = x - step, trial
        return x

    return call


def scipy_with(problem, starts, value_and_gradient):
    """L-BFGS-B, on a function of NumPy arrays that another library differentiates."""
    options = {"gtol": TOL / np.sqrt(starts.shape[-1]), "ftol": 0}
    solve = ThreadpoolController().wrap(limits=1, user_api="blas")(minimize)
    return lambda: np.array(
        [solve(value_and_gradient, x, jac=True, method="L-BFGS-B", options=options).x for x in starts]
    )
