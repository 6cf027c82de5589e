"""The minimisers on the problems of Moré, Garbow and Hillstrom, against the published minima and SciPy."""

import numpy as np
import pytest
import scipy.optimize

from gpuaurora.optimization import lbfgs, modified_newton
from tests.optimization.problems import PROBLEMS

NARROW = [problem for problem in PROBLEMS if len(problem.start) <= 3]  # each width is another compilation
each_problem = pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: problem.name)


@each_problem
def test_every_problem_is_solved(minimise, given, problem):
    result = minimise(problem.loss, problem.start, grad_fn=given(problem.gradient), max_iter=1000)
    assert result.success, result.message
    assert problem.is_solved(result.fun), result.fun
    assert result.fun == problem.loss(result.x)


@pytest.mark.parametrize("problem", NARROW, ids=lambda problem: problem.name)
@pytest.mark.parametrize("method", [lbfgs, modified_newton], ids=lambda method: method.__name__)
def test_the_kernels_solve_every_small_problem(gpu, method, problem):
    result = method(
        lambda x: problem.loss(gpu.get(x)),
        gpu.put(problem.start),
        backend="cupy",
        grad_fn=lambda x: problem.gradient(gpu.get(x)),
        max_iter=1000,
    )
    assert result.success, result.message
    assert problem.is_solved(result.fun), result.fun


@each_problem
def test_a_search_that_is_cut_short_claims_no_success_away_from_the_minimum(minimise, problem):
    for max_iter in (3, 20):
        result = minimise(problem.loss, problem.start, grad_fn=problem.gradient, max_iter=max_iter)
        assert result.nit <= max_iter
        assert problem.is_solved(result.fun) if result.success else "Maximum iterations" in result.message


@pytest.mark.parametrize("name", ["beale", "gaussian", "kowalik_osborne", "wood"])
def test_a_large_loss_in_other_units_is_solved_as_well(minimise, given, name):
    (problem,) = (problem for problem in PROBLEMS if problem.name == name)
    units = np.array([30, 0.01, 1, 0.2])[: len(problem.start)]
    gradient = given(lambda x: 1e6 * problem.gradient(x / units) / units)
    result = minimise(
        lambda x: 1e6 * problem.loss(x / units) + 1e9, problem.start * units, grad_fn=gradient, max_iter=999
    )
    assert result.success, result.message
    assert problem.is_solved(problem.loss(result.x / units))


def test_lbfgs_needs_few_more_evaluations_than_scipy():
    """Which checks neither for a saddle, nor that the parameters have stopped moving, nor a flat valley."""
    ours = theirs = 0
    for problem in PROBLEMS:
        # SciPy bounds the largest entry of the gradient, which asks less than a bound on its norm.
        options = {"gtol": 1e-6, "ftol": 0}
        with np.errstate(all="ignore"):
            peer = scipy.optimize.minimize(
                problem.loss, problem.start, jac=problem.gradient, method="L-BFGS-B", options=options
            )
        if problem.is_solved(peer.fun) and problem.name != "biggs":  # where SciPy stops on a saddle
            result = lbfgs(problem.loss, problem.start, grad_fn=problem.gradient, max_iter=1000)
            ours, theirs = ours + max(result.nfev, result.njev), theirs + peer.nfev
    assert 500 < ours <= 1.5 * theirs
