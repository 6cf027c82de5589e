"""The cells of the minimisers. Shapes are problems and parameters, with a regression's rows between them.

Which minimum a start leads to depends on the method. So what is checked is the gradient, recomputed on the host.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import gpuaurora as ga
from bench import rosenbrock
from bench.case import Case, Ours, Peer
from bench.peers import irls
from bench.rosenbrock import TOL
from bench.sweep import glm
from bench.sweep.interfaces import as_library
from bench.sweep.lstsq import designs
from bench.sweep.plan import INEXACT, STABLE, log_uniform
from gpuaurora import optimization

LOOPED = 5  # problems


@dataclass(frozen=True)
class Problem:
    loss: Callable
    gradient: Callable
    hessian: Callable | None = None

    def verdict(self, x):
        """For each problem, 1 if it is solved. Only the problems that the harness samples are looked at."""
        return (_Solved(self, x if x.ndim == 2 else x[None]),)


@dataclass(frozen=True)
class _Solved:
    problem: Problem
    x: object

    def __getitem__(self, place):
        return np.float64(np.linalg.norm(self.problem.gradient(np.array(self.x[place].tolist()))) < TOL)


ROSENBROCK = Problem(rosenbrock.loss, rosenbrock.gradient)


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


def _value_and_gradient(library, loss):
    if library == "JAX":
        from bench.peers.with_jax import jax

        compiled = jax.jit(jax.value_and_grad(loss))
        return lambda x: tuple(map(np.array, compiled(x)))
    import torch

    def call(x):
        point = torch.tensor(x, requires_grad=True)
        (value := loss(point)).backward()
        return value.item(), point.grad.numpy()

    return call


def minimising(plan, rng, shape, method, source):
    """`source` says where derivatives come from: "given", "differences", or a library that differentiates."""
    count, p = shape[0], shape[-1]
    library = source if source in ("PyTorch", "JAX") else plan.native
    on_host = problem = ROSENBROCK
    if len(shape) == 3:
        X = designs(rng, shape[1:], "correlated")
        y = X @ rng.standard_normal(p) / p**0.5 + rng.standard_t(3, len(X))
        on_host, problem = (
            robust_regression(X, y),
            robust_regression(*(as_library(library, plan.place(a)) for a in (X, y))),
        )
    starts = rng.uniform(-1, 1, (count, p)) / (1 if problem is ROSENBROCK else p)
    start = as_library(library, plan.place(starts if count > 1 else starts[0]))
    loss, options = problem.loss, {"grad_fn": problem.gradient} if source == "given" else {}
    options |= {"hess_fn": problem.hessian} if source == "given" and method != "lbfgs" else {}
    if library == "JAX":
        import jax

        loss = jax.jit(loss)

    def call():
        return on_host.verdict(getattr(optimization, method)(loss, start, tol=TOL, max_iter=1000, **options).x)

    def peer(name, function, *options, part=starts[:LOOPED]):
        return Peer(name, STABLE, f"minimisers.{function}", (on_host, part, *options), len(part))

    if library != plan.native and not plan.gpu:
        peers = [peer(f"SciPy L-BFGS-B with {library}", "scipy_with", _value_and_gradient(library, problem.loss))]
    else:
        peers = [peer("SciPy L-BFGS-B", "scipy_loop", "L-BFGS-B", source != "differences")]
    if method != "lbfgs":
        peers += [
            peer("SciPy trust-exact", "scipy_loop", "trust-exact", True),
            peer("NumPy Newton", "newton", part=starts),
        ]
    if library == "JAX" and plan.gpu:
        peers.append(Peer("Optimistix BFGS", STABLE, "with_optimistix.bfgs", (plan.place(starts),)))
    return Case(count, lambda _: (np.ones(()),), [Ours(call)], peers)


def scoring(plan, rng, shape):
    count, n, p = shape
    host = designs(rng, shape, "uncentred")
    counts = glm.responses(rng, host, (count, n), "poisson")
    X, y = plan.place(host), plan.place(counts)
    data = (X, y) if count > 1 else (X[0], y[0])
    model = {"design_matrix": data[0], "response": data[1], "link": ga.links.Log(), "variance_fn": lambda mu: mu}
    start = 0 * data[0][..., 0, :]
    start[..., 0] = np.log(data[1].mean(-1))

    def loss(b):
        eta = (data[0] @ b[..., None])[..., 0]
        return (np.exp(eta) - data[1] * eta).sum(-1)

    ours = Ours(lambda: (optimization.irls(loss, start, **model).x.reshape(count, p),), tolerance=glm.TOLERANCE)
    peer = Peer(
        f"{plan.native} IRLS",
        INEXACT,
        "irls.fit",
        (plan.native, irls.Task(family="poisson"), X, y, None, None),
        None,
        glm.PEER_TOLERANCE,
    )
    return Case(count, lambda model: glm.answer(glm.POISSON, host[model], counts[model]), [ours], [peer])


def cells(plan):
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
        yield plan.job(f"{method}, {label}", minimising, shape, method, source)
    for count in (1, batch()):
        p = log_uniform(rng, 3, 16)
        yield plan.job("irls", scoring, (count, log_uniform(rng, 12 * p + 40, 20_000 if count == 1 else 400), p))
