"""Batched IRLS by PyTorch, with R's start and stopping rule. `X` is (models, n, p), or (n, p) if shared."""

import torch

from bench.peers import with_torch

bind = with_torch.bind


def _irls(X, y, eta, moments, cumulant):
    """For a canonical link: `moments(eta)` gives the mean and variance, the derivatives of `cumulant(eta)`."""
    p, shared = X.shape[-1], X.ndim == 2
    if shared:  # then every model's X'WX comes from one large matrix product
        pairs = (X[:, :, None] * X[:, None, :]).flatten(1)
    previous = None
    for _ in range(25):
        mu, weights = moments(eta)
        working = torch.addcmul(y - mu, weights, eta)
        if shared:
            gram, moment = (weights @ pairs).view(-1, p, p), (working @ X)[..., None]
        else:
            gram, moment = (X * weights[..., None]).mT @ X, X.mT @ working[..., None]
        factor = torch.linalg.cholesky_ex(gram).L
        coef = torch.cholesky_solve(moment, factor)[..., 0]
        eta = coef @ X.T if shared else (X @ coef[..., None])[..., 0]
        deviance = 2 * torch.addcmul(cumulant(eta), y, eta, value=-1).sum(1)  # up to a constant
        if previous is not None and ((deviance - previous).abs() <= 1e-8 * (deviance.abs() + 0.1)).all():
            break
        previous = deviance
    return coef, torch.linalg.vector_norm(torch.linalg.inv_ex(factor).inverse, dim=1)


def binomial(X, y):
    def moments(eta):
        mu = eta.sigmoid()
        return mu, torch.addcmul(mu, mu, mu, value=-1)

    return _irls(X, y, torch.logit((y + 0.5) / 2), moments, torch.nn.functional.softplus)


def poisson(X, y):
    def moments(eta):
        mu = eta.exp()
        return mu, mu

    return _irls(X, y, (y + 0.1).log(), moments, torch.exp)
