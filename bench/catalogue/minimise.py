"""The cases of the minimisers. Shapes are problems and parameters, with a regression's rows between them.

Which minimum a start leads to depends on the method. So what is checked is the gradient, recomputed on the host.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import gpuaurora as ga
from bench.case import Case, Peer, Task, log_uniform, our_call
from bench.catalogue.common import GLM_TOLERANCE, designs, each_model, stack
from bench.peers import irls, minimisers
from bench.peers.libraries import library_named, peer_in
from bench.peers.minimisers import MOST_STEPS, TOL
from gpuaurora import optimization

LOOPED = 10  # problems


class Problem(NamedTuple):
    """Functions along the last axis, in any array library."""

    loss: Callable
    gradient: Callable
    hessian: Callable | None = None


def _rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def _rosenbrock_gradient(x):
    gap, result = x[..., 1:] - x[..., :-1] ** 2, 0 * x
    result[..., :-1] = -400 * x[..., :-1] * gap - 2 * (1 - x[..., :-1])
    result[..., 1:] += 200 * gap
    return result


ROSENBROCK = Problem(_rosenbrock, _rosenbrock_gradient)


def robust_regression(X, y):
    """A smooth stand-in for least absolute deviations, in the library of `X`."""

    def residuals(b):
        return b @ X.T - y

    def loss(b):
        r = residuals(b)
        return ((1 + r * r) ** 0.5).mean(-1)

    def gradient(b):
        r = residuals(b)
        return (r / (1 + r * r) ** 0.5) @ X / len(y)

    def hessian(b):
        r = residuals(b)
        square = 1 + r * r
        return (X.T / (square * square**0.5)[..., None, :]) @ X / len(y)

    return Problem(loss, gradient, hessian)


def _our_call(plan, problem, starts, method, source):
    """`source` says where derivatives come from: "given", "differences", or a library that differentiates."""
    name = source.split()[0] if source.startswith(("PyTorch", "JAX")) else plan.native
    library, loss = library_named(name), problem.loss
    start = library.view(plan.place(starts if len(starts) > 1 else starts[0]))
    options = {"grad_fn": problem.gradient} if source == "given" else {}
    options |= {"hess_fn": problem.hessian} if source == "given" and method != "lbfgs" else {}
    if source == "JAX":  # and not "JAX without jit"
        loss = library.jax.jit(loss)
    minimise = partial(getattr(optimization, method), loss, start, tol=TOL, max_iter=MOST_STEPS, **options)
    return lambda: library.finished(minimise().x)


def _peers(plan, problem, starts, method, source):
    part = starts[:LOOPED]
    loop = partial(Peer.calling, stable=True, models=len(part))
    if source in ("PyTorch", "JAX") and not plan.gpu:
        prepare = partial(minimisers.scipy_with, source, problem.loss, part)
        peers = [Peer(f"SciPy L-BFGS-B with {source}", prepare, stable=True, models=len(part))]
    else:
        jac = "3-point" if source == "differences" else problem.gradient
        names = ("L-BFGS-B", "BFGS")
        peers = [loop(f"SciPy {name}", minimisers.scipy_loop, problem.loss, part, name, jac) for name in names]
    if method != "lbfgs":
        peers.append(Peer.calling("NumPy Newton", minimisers.newton, problem, starts, stable=True))
    if problem is ROSENBROCK and source in ("given", "JAX") and find_spec("optimistix"):
        for name in ("BFGS", "LBFGS"):
            function = partial(minimisers.with_optimistix, name, problem.loss)
            peers.append(peer_in("JAX", f"with Optimistix {name}", function, [plan.place(starts)], stable=True))
    return peers


def minimising(plan, rng, shape, calls):
    """`calls` maps each label of ours to a method and a source of derivatives. The first picks the peers."""
    count, p = shape[0], shape[-1]
    on_host = problem = ROSENBROCK
    if len(shape) == 3:
        X = designs(rng, shape[1:], "correlated")
        y = X @ rng.standard_normal(p) / p**0.5 + rng.standard_t(3, len(X))
        on_host, problem = robust_regression(X, y), robust_regression(plan.place(X), plan.place(y))
    starts = rng.uniform(-1, 1, (count, p)) / (1 if problem is ROSENBROCK else p)

    def all_solved(answer):
        """For each problem, 1 if every problem is solved."""
        x = np.array(answer[0].tolist(), ndmin=2)
        return (np.full(len(x), float((np.linalg.norm(on_host.gradient(x), axis=-1) < TOL).all())),)

    ours = [Peer(label, partial(_our_call, plan, problem, starts, *how)) for label, how in calls.items()]
    peers = _peers(plan, on_host, starts, *next(iter(calls.values())))
    note = f"every problem ends with a gradient norm under {TOL:g}."
    return Case(count, lambda _: (np.ones(()),), ours, peers, note=note, estimates=False, fields=all_solved)


def scoring(plan, rng, shape):
    (count, _, p), task = shape, Task("poisson")
    host = stack(rng, shape, task)
    arrays = [plan.place(array) for array in host[:2]]
    X, y = arrays if count > 1 else (array[0] for array in arrays)
    model = {"design_matrix": X, "response": y, "link": ga.links.Log(), "variance_fn": lambda mu: mu}
    start = 0 * X[..., 0, :]
    start[..., 0] = np.log(y.mean(-1))

    def loss(b):
        eta = (X @ b[..., None])[..., 0]
        return (np.exp(eta) - y * eta).sum(-1)

    ours = our_call(lambda: (optimization.irls(loss, start, **model).x.reshape(count, p),), GLM_TOLERANCE)
    peer = peer_in(plan.native, "IRLS", partial(irls.fit, task), arrays, tolerance=task.peer_tolerance)
    return Case(count, each_model(task, host), [ours], [peer], note="only the peer returns standard errors.")


def fixed(plan):
    if not plan.gpu:
        return [plan.row("lbfgs", minimising, (count, 10), {"": ("lbfgs", "given")}) for count in (1_000, 1)]
    calls = {"CuPy loss and gradient": ("lbfgs", "given")}
    if find_spec("jax"):
        calls["JAX loss"] = "lbfgs", "JAX"
        calls["JAX loss without jit"] = "lbfgs", "JAX without jit"
        calls["JAX loss, Newton"] = "modified_newton", "JAX"
    if find_spec("torch"):
        calls["PyTorch loss"] = "lbfgs", "PyTorch"
    return [plan.row("lbfgs", minimising, (100_000, 10), calls)]


def drawn(plan):
    rng, many = plan.rng("minimise"), plan.size // 2000

    def batch():
        return log_uniform(rng, many // 8, many)

    for method, source, shape in [
        ("lbfgs", "given", (1, 10)),
        ("lbfgs", "given", (batch(), log_uniform(rng, 2, 20))),
        ("lbfgs", "given", (1, log_uniform(rng, 2000, 50_000), log_uniform(rng, 10, 200))),
        ("lbfgs", "differences", (1, log_uniform(rng, 2, 10))),
        ("lbfgs", "differences", (batch(), log_uniform(rng, 2, 10))),
        ("lbfgs", "JAX", (batch(), log_uniform(rng, 2, 20))),
        ("lbfgs", "PyTorch", (batch(), log_uniform(rng, 2, 20))),
        ("newton_raphson", "given", (1, log_uniform(rng, 100, 10_000), log_uniform(rng, 3, 30))),
        ("modified_newton", "given", (batch(), log_uniform(rng, 30, 200), log_uniform(rng, 2, 10))),
    ]:
        label = {"given": "derivatives given"}.get(source, source)
        yield plan.row(f"{method}, {label}", minimising, shape, {"": (method, source)})
    for count in (1, batch()):
        p = log_uniform(rng, 3, 16)
        yield plan.row("irls", scoring, (count, log_uniform(rng, 12 * p + 40, 20_000 if count == 1 else 400), p))
