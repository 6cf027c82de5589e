"""Least squares by JAX. `bind` compiles each function with `jit`."""

import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU's memory

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve, solve_triangular

jax.config.update("jax_enable_x64", True)


def bind(function, *inputs):
    compiled, arrays = jax.jit(function), [jnp.from_dlpack(array) for array in inputs]
    return lambda: jax.block_until_ready(compiled(*arrays))


def _cholesky_solve(gram, moment):
    return cho_solve((jnp.linalg.cholesky(gram, symmetrize_input=False), True), moment[..., None])[..., 0]


def normal(X, y):
    return (_cholesky_solve(jnp.einsum("bni,bnj->bij", X, X), jnp.einsum("bni,bn->bi", X, y)),)


def fused_normal(X, y):
    """For a few columns: products and sums, which XLA fuses, in place of a batch of tiny matrix products."""
    return (_cholesky_solve((X[..., :, None] * X[..., None, :]).sum(1), (X * y[..., None]).sum(1)),)


def weighted_normal(X, y, weights):
    WX = X * weights[..., None]
    return (_cholesky_solve(jnp.einsum("bni,bnj->bij", WX, X), jnp.einsum("bni,bn->bi", WX, y)),)


def masked_normal(X, y):
    present = ~jnp.isnan(y)
    return weighted_normal(X, jnp.where(present, y, 0), present)


def hc3(X, y):
    influence = X @ jnp.linalg.inv(jnp.einsum("bni,bnj->bij", X, X))
    coef = (influence * y[..., None]).sum(1)
    scaled_residual = (y - (X * coef[:, None]).sum(-1)) / (1 - (influence * X).sum(-1))
    return coef, jnp.linalg.norm(influence * scaled_residual[..., None], axis=1)


def shared_qr(X, y):
    n, p = X.shape
    Q, R = jnp.linalg.qr(X)
    pseudo_inverse = solve_triangular(R, Q.T)
    coef = y @ pseudo_inverse.T
    residual_norm = jnp.linalg.norm(y - coef @ X.T, axis=1)
    return coef, jnp.outer(residual_norm, jnp.linalg.norm(pseudo_inverse, axis=1) / (n - p) ** 0.5)


def segment_sums(X, y, labels, per_group):
    """`per_group` is any array with an entry for each group, since their number must be known when this is traced."""
    products = X[:, :, None] * jnp.concatenate([X, y[:, None]], axis=1)[:, None, :]
    sums = jax.ops.segment_sum(products, labels, len(per_group))
    return (_cholesky_solve(sums[..., :-1], sums[..., -1]),)
