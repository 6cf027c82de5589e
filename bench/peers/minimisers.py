"""Minimisers of a batch of problems. Each returns the points that it reached."""

import numpy as np
from scipy.optimize import minimize

from bench.peers.libraries import library_named, thread_pools

TOL = 1e-5  # of the gradient's norm
MOST_STEPS = 1000
STEP_TOLERANCE = 1e-9  # Optimistix stops on the size of a step; at this one the gradient meets TOL


def scipy_loop(loss, starts, method, jac):
    # The tolerance of L-BFGS-B is on the gradient's largest entry.
    options = {"gtol": TOL, "norm": 2} if method == "BFGS" else {"gtol": TOL / np.sqrt(starts.shape[-1]), "ftol": 0}
    with thread_pools().limit(limits=1):
        return (np.array([minimize(loss, x, method=method, jac=jac, options=options).x for x in starts]),)


def scipy_with(name, loss, starts):
    """Return the call of L-BFGS-B on a loss that JAX or PyTorch differentiates."""
    library = library_named(name)
    compiled = library.jax.jit(library.jax.value_and_grad(loss)) if name == "JAX" else None

    def value_and_gradient(x):
        if compiled:
            return tuple(map(np.array, compiled(x)))
        point = library.xp.tensor(x, requires_grad=True)
        (value := loss(point)).backward()
        return value.item(), point.grad.numpy()

    return lambda: scipy_loop(value_and_gradient, starts, "L-BFGS-B", jac=True)


def newton(problem, starts):
    """For a whole batch, with step halving, and with no care for a Hessian that is indefinite."""
    x, value = starts, problem.loss(starts)
    for _ in range(MOST_STEPS):
        gradient = problem.gradient(x)
        if not (moving := np.linalg.norm(gradient, axis=-1) >= TOL).any():
            break
        step = np.linalg.solve(problem.hessian(x), gradient[..., None])[..., 0] * moving[:, None]
        while (worse := ~((trial := problem.loss(x - step)) <= value + 1e-12 * abs(value))).any():
            step[worse] /= 2
        x, value = x - step, trial
    return (x,)


def with_optimistix(method, loss, library, starts):
    import optimistix

    solver = getattr(optimistix, method)(STEP_TOLERANCE, STEP_TOLERANCE)

    def one(start):
        return optimistix.minimise(lambda x, _: loss(x), solver, start, max_steps=MOST_STEPS, throw=False).value

    return (library.jax.vmap(one)(starts),)
