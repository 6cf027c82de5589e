"""`jit(vmap(IRLS))` by JAX, with R's start and stopping rule. `X` is (models, n, p), or (n, p) if shared."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from bench.peers import with_jax

bind = with_jax.bind


def _irls(X, y, eta, moments, cumulant):
    """For a canonical link: `moments(eta)` gives the mean and variance, the derivatives of `cumulant(eta)`."""
    identity = jnp.eye(X.shape[-1])

    def one_model(X, y, eta):
        def unfinished(state):
            count, change, deviance, *_ = state
            return (change > 1e-8 * (jnp.abs(deviance) + 0.1)) & (count < 25)

        def step(state):
            count, _, previous, eta, *_ = state
            mu, weights = moments(eta)
            factor = jnp.linalg.cholesky((X.T * weights) @ X)
            coef = cho_solve((factor, True), X.T @ (weights * eta + y - mu))
            eta = X @ coef
            deviance = 2 * jnp.sum(cumulant(eta) - y * eta)  # up to a constant
            return count + 1, jnp.abs(deviance - previous), deviance, eta, coef, factor

        *_, coef, factor = jax.lax.while_loop(unfinished, step, (0, jnp.inf, 1e300, eta, identity[0], identity))
        return coef, jnp.sqrt(jnp.diag(cho_solve((factor, True), identity)))

    return jax.vmap(one_model, in_axes=(None if X.ndim == 2 else 0, 0, 0))(X, y, eta)


def binomial(X, y):
    def moments(eta):
        mu = jax.nn.sigmoid(eta)
        return mu, mu * (1 - mu)

    return _irls(X, y, jax.scipy.special.logit((y + 0.5) / 2), moments, jax.nn.softplus)


def poisson(X, y):
    return _irls(X, y, jnp.log(y + 0.1), lambda eta: (jnp.exp(eta), jnp.exp(eta)), jnp.exp)
