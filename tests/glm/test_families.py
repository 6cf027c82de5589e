"""Every family with every link that R allows it, field by field."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.glm import oracles
from tests.glm.fitting import DEFAULT_LINKS, FIELDS, assert_is_maximum, glm_on, problem
from tests.oracles import exact_fit, scaled_condition

PROPORTION_LINKS, COUNT_LINKS = ("logit", "probit", "cloglog", "cauchit", "log"), ("log", "identity", "sqrt")
ALLOWED = {
    "gaussian": ("identity", "log", "inverse"),
    "binomial": PROPORTION_LINKS,
    "quasibinomial": PROPORTION_LINKS,
    "poisson": COUNT_LINKS,
    "quasipoisson": COUNT_LINKS,
    "negative_binomial": COUNT_LINKS,
    "gamma": ("inverse", "identity", "log"),
    "inverse_gaussian": ("inverse_squared", "inverse", "identity", "log"),
    "tweedie": ("log", "identity", "sqrt", "inverse"),
}
PAIRS = [(family, link) for family, links in ALLOWED.items() for link in links]
THETA, POWER = 2.5, 1.5
OBJECTS = {"negative_binomial": ga.families.NegativeBinomial(THETA), "tweedie": ga.families.Tweedie(POWER)}


@pytest.mark.parametrize(("family", "link"), PAIRS)
def test_every_field(backend, family, link):
    X, y, weights = problem(family, link, batch=(), trials=True)
    fit = glm_on(backend, X, y, OBJECTS.get(family, family), link, weights=weights)
    want = assert_is_maximum(fit, X, y, family, link, weights=weights, theta=THETA, power=POWER)

    known = family in oracles.KNOWN_DISPERSION
    want.statistic = want.coef / want.stderr
    tail = (stats.norm if known else stats.t(37)).logsf(abs(want.statistic)) + np.log(2)
    want.pvalue, want.log10_pvalue = np.exp(tail), tail / np.log(10)
    want.loglik = oracles.loglik(family, y, want.mu, weights, want.deviance, THETA)
    want.aic = 2 * (3 + (not known)) - 2 * want.loglik
    want.theta = THETA if family == "negative_binomial" else np.nan
    want.rank, want.nobs, want.df_resid, want.aliased, want.pivot = 3, 40, 37, [False] * 3, [0, 1, 2]
    want.firth, want.n_clusters, want.prior_df, want.prior_dispersion = False, 40, 0, np.nan
    separately = {"status", "condition", "n_iter", "pvalue"}
    assert_same_fit(fit, want, [name for name in FIELDS if name not in separately], 1e-6)
    assert_same_fit(fit, want, ["deviance", "null_deviance", "loglik"], 1e-11)
    assert_close(fit.pvalue, want.pvalue, 1e-5)
    assert_close(fit.condition, scaled_condition(X * np.sqrt(want.working_weights)[:, None]), 0.3)
    assert 0 <= fit.n_iter <= 12
    assert (fit.family, fit.link) == (family, link)


@pytest.mark.parametrize(("family", "link"), PAIRS)
def test_rows_of_a_fit(backend, family, link):
    X, y, weights = problem(family, link, batch=(), seed=1, trials=True)
    fit = glm_on(backend, X, y, OBJECTS.get(family, family), link, weights=weights)
    want = assert_is_maximum(fit, X, y, family, link, weights=weights, theta=THETA, power=POWER)
    assert_close(fit.predict(X), want.mu, 1e-8)
    assert_close(fit.leverage(X, weights), want.leverage, 1e-7)
    for kind in ("response", "pearson", "deviance"):
        assert_close(fit.residuals(X, y, kind, weights=weights), getattr(want, f"{kind}_residuals"), 0, 1e-7)


@pytest.mark.parametrize(
    ("family", "theirs"),
    [
        ("gaussian", sm.families.Gaussian()),
        ("binomial", sm.families.Binomial()),
        ("poisson", sm.families.Poisson()),
        ("negative_binomial", sm.families.NegativeBinomial(alpha=1 / THETA)),
        ("gamma", sm.families.Gamma()),
        ("inverse_gaussian", sm.families.InverseGaussian()),
        ("tweedie", sm.families.Tweedie(var_power=POWER)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
def test_default_links_against_statsmodels(backend, family, theirs):
    X, y, _ = problem(family)
    fit = glm_on(backend, X, y, OBJECTS.get(family, family))
    assert fit.link == DEFAULT_LINKS[family]
    for i in range(len(y)):
        want = sm.GLM(y[i], X[i], theirs).fit(tol=1e-13, tol_criterion="params")
        assert_close(fit.coef[i], want.params, 0, 1e-7 * want.bse)
        assert_close(fit.stderr[i], want.bse, 1e-7)
        assert_close([fit.deviance[i], fit.null_deviance[i]], [want.deviance, want.null_deviance], 1e-9)


def test_gaussian_is_least_squares(backend):
    X, y, weights = problem("gaussian", batch=())
    fit, want = glm_on(backend, X, y, "gaussian", weights=weights), exact_fit(X, y, weights)
    assert_same_fit(fit, want, ["coef", "stderr", "cov_unscaled"], 1e-11)
    assert_close(fit.deviance, want.rss)


@pytest.mark.parametrize("power", [1, 1.01, 1.99, 2, 2.5, 3])
def test_tweedie_powers(backend, power):
    X, y, _ = problem("tweedie" if power < 2 else "gamma", "log", batch=())
    assert (y == 0).any() == (power < 2)
    fit = glm_on(backend, X, y, ga.families.Tweedie(power))
    assert_is_maximum(fit, X, y, "tweedie", power=power)
    assert_equal([fit.loglik, fit.aic], np.nan)


def test_trials_are_the_same_as_their_single_rows(backend):
    X, y, trials = problem("binomial", batch=(), n=8, trials=True)
    counts = np.round(np.c_[y * trials, (1 - y) * trials]).astype(int)
    single = glm_on(backend, X.repeat(counts.sum(axis=1), axis=0), np.tile([1.0, 0], 8).repeat(counts.flat), "binomial")
    assert_same_fit(glm_on(backend, X, y, "binomial", weights=trials), single, ["coef", "stderr"], 1e-7)


def test_a_gaussian_log_link_takes_responses_that_are_not_positive(backend):
    X, y, weights = problem("gaussian", "log", batch=())
    y[:2] = 0, -3
    fit = glm_on(backend, X, y, "gaussian", "log", weights=weights)
    assert_is_maximum(fit, X, y, "gaussian", "log", weights=weights)


def test_names_ignore_case_and_objects_mean_the_same(backend):
    X, y, weights = problem("binomial", trials=True)
    want = glm_on(backend, X, y, "binomial", "probit", weights=weights)
    assert_equal(want.status, ga.Status.OK)
    for family, link in (("Binomial", "PROBIT"), (ga.families.Binomial(), ga.links.Probit())):
        assert_same_fit(glm_on(backend, X, y, family, link, weights=weights), want, FIELDS)
