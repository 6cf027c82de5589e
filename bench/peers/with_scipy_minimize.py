"""A loop of SciPy's minimisers, given the gradient."""

from functools import partial

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

from bench.rosenbrock import TOL, gradient, is_solved, loss

bind = partial


@ThreadpoolController().wrap(limits=1)  # on matrices this small, BLAS's threads only slow L-BFGS-B down
def _loop(starts, method, **options):
    return (is_solved(np.array([minimize(loss, x, jac=gradient, method=method, options=options).x for x in starts])),)


def bfgs(starts):
    return _loop(starts, "BFGS", gtol=TOL, norm=2)


def lbfgsb(starts):
    """Its tolerance is on the gradient's largest entry."""
    return _loop(starts, "L-BFGS-B", gtol=TOL / np.sqrt(starts.shape[-1]), ftol=0)
