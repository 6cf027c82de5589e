"""Makes generalised linear problems, fits them on a backend, and compares them with the oracles.

Each distinct width, family, link and use of weights or offsets compiles its own kernels, so most tests have 3 columns.
"""

import numpy as np
from scipy import special

import gpuaurora as ga
from tests.checks import assert_close, assert_same_fit
from tests.fitting import OnHost
from tests.glm.oracles import exact_glm

FIELDS = ga.GLMFit.field_names()
DEFAULT_LINKS = {
    "gaussian": "identity",
    "binomial": "logit",
    "quasibinomial": "logit",
    "poisson": "log",
    "quasipoisson": "log",
    "negative_binomial": "log",
    "gamma": "inverse",
    "inverse_gaussian": "inverse_squared",
    "tweedie": "log",
}
_MEANS = {
    "identity": lambda z: 8 + 2 * z,
    "log": lambda z: np.exp(2 + z / 2),
    "inverse": lambda z: 1 / (0.15 + 0.03 * z),
    "inverse_squared": lambda z: (0.03 + 0.007 * z) ** -0.5,
    "sqrt": lambda z: (3 + z / 2) ** 2,
}


def glm_on(backend, X, y, family, link=None, **options):
    """`glm` of copies on the backend, quiet about statuses unless asked. Lists become float64."""

    def put(values):
        return backend.put(np.ascontiguousarray(values, getattr(values, "dtype", float)))

    arrays = {name: put(options[name]) for name in ("weights", "offset", "start") if options.get(name) is not None}
    return OnHost(backend, ga.glm(put(X), put(y), family, link, **{"on_status": "ignore", **options, **arrays}))


def lr_test(full, reduced):
    return OnHost(full.backend, ga.lr_test(full.raw, reduced.raw))


def problem(family="poisson", link=None, batch=(3,), n=40, p=3, seed=0, trials=False):
    """X with a constant first column, a y whose maximum is well inside the family's range, and whole weights.

    A binomial y is 0 or 1, or with `trials` a proportion of the weights.
    """
    rng = np.random.default_rng(seed)
    X, weights = rng.uniform(-1, 1, (*batch, n, p)), rng.integers(4, 12, (*batch, n)).astype(float)
    X[..., 0] = 1
    z = X[..., 1:] @ np.linspace(1, -0.7, p - 1) * np.sqrt(2 / max(p - 1, 2))
    if "binomial" in family and family != "negative_binomial":
        mu = np.exp(z / 3 - 1.2) if link == "log" else special.expit(z)
        return X, rng.binomial(weights.astype(int), mu) / weights if trials else 1.0 * rng.binomial(1, mu), weights
    mu = _MEANS[link or DEFAULT_LINKS[family]](z)
    draw = {
        "gaussian": lambda: rng.normal(mu),
        "poisson": lambda: rng.poisson(mu),
        "gamma": lambda: rng.gamma(8, mu / 8),
        "inverse_gaussian": lambda: rng.wald(mu, 80),
        "tweedie": lambda: rng.gamma(rng.poisson(mu / 3), 3),
    }.get(family, lambda: rng.poisson(rng.gamma(3, mu / 3)))
    return X, draw().astype(float), weights


def assert_is_maximum(fit, X, y, family, link=None, rtol=1e-7, error=2e-8, **options):
    """One model is OK, and within `error` standard errors of the exact maximum, which is returned."""
    __tracebackhide__ = True
    assert ga.Status(int(fit.status)) == ga.Status.OK
    want = exact_glm(X, y, family, link or DEFAULT_LINKS[family], fit.coef, **options)
    assert_close(fit.coef, want.coef, 4e-16, error * want.stderr)
    assert_same_fit(fit, want, ["stderr", "dispersion", "deviance"], rtol)
    if options.get("constant", True) is not None:
        assert_same_fit(fit, want, ["null_deviance"], rtol)
    return want


def assert_same_answer(got, want):
    """Two fits of the same likelihood agree to the tolerance of the iteration."""
    __tracebackhide__ = True
    assert_same_fit(got, want, ["status", "nobs", "rank", "df_resid"])
    assert_close(got.coef, want.coef, 0, 1e-7 * np.nan_to_num(want.stderr))
    assert_same_fit(got, want, ["stderr", "deviance", "null_deviance", "dispersion", "loglik", "aic", "theta"], 1e-7)
