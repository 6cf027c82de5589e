"""Every field and method of a fit, against statsmodels."""

import mpmath
import numpy as np
import pytest
import statsmodels.api as sm

import gpuaurora as ga
from tests.checks import FIELDS, assert_close, assert_digits, assert_equal, assert_same_fit
from tests.fitting import METHODS, OnHost, conditioned, fit_on, problem, with_ones
from tests.oracles import exact_fit, nist, scaled_condition

ROBUST = ("HC0", "HC1", "HC2", "HC3")


def peer(X, y, weights=None, cov_type="nonrobust"):
    return sm.WLS(y, X, 1.0 if weights is None else weights).fit(cov_type=cov_type, use_t=True)


def fields_of(result):
    n, p = result.model.exog.shape
    return {
        "coef": result.params,
        "stderr": result.bse,
        "statistic": result.tvalues,
        "pvalue": result.pvalues,
        "log10_pvalue": np.log10(result.pvalues),
        "aliased": np.zeros(p),
        "pivot": np.arange(p),
        "cov": result.cov_params(),
        "cov_unscaled": result.normalized_cov_params,
        "rank": p,
        "nobs": n,
        "n_clusters": n,
        "rho": 0,
        "df_resid": result.df_resid,
        "dispersion": result.scale,
        "loglik": result.llf,
        "aic": result.aic + 2,  # R also counts the variance
        "status": ga.Status.OK,
        "rss": result.ssr,
        "r2": result.rsquared,
    }


def assert_fields_match(fit, X, y, weights, cov_type="nonrobust"):
    X = np.broadcast_to(X, (*y.shape, 3))
    weights = np.broadcast_to(1.0 if weights is None else weights, y.shape)
    want = [fields_of(peer(*model, cov_type)) for model in zip(X, y, weights, strict=True)]
    assert {*want[0], "condition", "prior_df", "prior_dispersion"} == set(FIELDS)
    for name in want[0]:
        assert_close(getattr(fit, name), [model[name] for model in want], 1e-10)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_fields(backend, method, weighted, shared):
    X, y, weights = problem()
    X, weights = (X[0], weights[0]) if shared else (X, weights)
    weights = weights if weighted else None
    assert_fields_match(fit_on(backend, X, y, weights, method=method), X, y, weights)


@pytest.mark.parametrize("cov_type", ROBUST)
@pytest.mark.parametrize("layout", ["plain", "weighted", "shared"])
def test_robust_covariances(backend, cov_type, layout):
    X, y, weights = problem()
    X, weights = X[0] if layout == "shared" else X, weights if layout == "weighted" else None
    fit = fit_on(backend, X, y, weights, cov_type=cov_type)
    assert fit.cov_type == cov_type
    assert_fields_match(fit, X, y, weights, cov_type)


@pytest.mark.parametrize("cov_type", ROBUST)
def test_robust_covariances_leave_out_unused_rows_and_columns(backend, cov_type):
    X, y, weights = problem(batch=())
    X[:, 2], y[0], weights[0] = X[:, 1], np.nan, 0
    fit, want = fit_on(backend, X, y, weights, cov_type=cov_type), peer(X[1:, :2], y[1:], weights[1:], cov_type)
    assert_close(fit.stderr, [*want.bse, np.nan])
    assert_close(fit.cov, np.pad(want.cov_params(), (0, 1), constant_values=np.nan), 1e-10)


def test_hc0_needs_no_leverages(backend):
    X, y, _ = problem(batch=())
    X[:, 2] = np.arange(40) == 7
    assert_close(fit_on(backend, X, y, cov_type="HC0").stderr, peer(X, y, cov_type="HC0").bse)


def test_types_of_fields(backend):
    fit = fit_on(backend, *problem()[:2])
    kinds = dict.fromkeys(("status", "rank", "nobs", "df_resid", "pivot", "n_clusters"), np.integer) | {
        "aliased": np.bool_
    }
    for name in FIELDS:
        assert np.issubdtype(getattr(fit, name).dtype, kinds.get(name, np.float64)), name


@pytest.mark.parametrize("method", METHODS)
def test_r2_is_centred_only_when_the_columns_span_a_constant(backend, method):
    X, y, _ = problem((3,))
    X[0, :, 0] = X[0, :, 1] ** 2
    X[1, :, 0] = np.arange(40) % 2
    X[1, :, 1] = 1 - X[1, :, 0]
    y[2] += 1e9
    fit = fit_on(backend, X, y, method=method)
    totals = [y[0] @ y[0], 40 * y[1].var(), 40 * (y[2] - 1e9).var()]
    assert_close(fit.r2, 1 - np.array([exact_fit(*model).rss for model in zip(X, y, strict=True)]) / totals, 1e-11)


def test_a_constant_response_has_no_r2(backend):
    fit = fit_on(backend, problem()[0], np.full(40, 0.1))
    assert_equal(fit.coef, [[0.1, 0, 0]] * 5)
    assert_equal(fit.r2, np.nan)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_no_degrees_of_freedom_means_no_variance(backend, cov_type):
    fit = fit_on(backend, with_ones([1, 3]), [0.1, 0.7], cov_type=cov_type)
    assert (fit.status, fit.df_resid, fit.rss) == (ga.Status.OK, 0, 0)
    for values in (fit.stderr, fit.statistic, fit.pvalue, fit.cov, fit.dispersion, fit.conf_int()):
        assert_equal(values, np.nan)
    assert_close(fit.cov_unscaled, [[2.5, -1], [-1, 0.5]])


@pytest.mark.parametrize("condition", [1.5, 1e3, 1e10])
def test_condition_is_that_of_unit_norm_columns(backend, condition):
    X = conditioned(np.random.default_rng(0), 40, 3, condition)
    assert_close(fit_on(backend, X, np.ones(40)).condition, scaled_condition(X), 0.2)


def test_log10_pvalue_outlasts_pvalue(backend):
    X, y, _ = problem(batch=())
    fit = fit_on(backend, X, X @ [1, 2, 3] + 1e-12 * y**2)
    tails = [mpmath.betainc(18.5, 0.5, 0, 37 / (37 + t * t), regularized=True) for t in fit.statistic]
    assert_equal(fit.pvalue, 0)
    assert_close(fit.log10_pvalue, [float(mpmath.log10(tail)) for tail in tails])


@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
def test_conf_int_uses_each_models_degrees_of_freedom(backend, level):
    X, y, weights = problem()
    lengths = [40, 5, 17, 5, 30]
    fit = fit_on(backend, X, y, weights * (np.arange(40) < np.c_[lengths]))
    want = [peer(X[i, :n], y[i, :n], weights[i, :n]).conf_int(1 - level) for i, n in enumerate(lengths)]
    assert_close(fit.conf_int(level), want, 1e-9)


def test_predict_residuals_and_leverage(backend):
    X, y, weights = problem()
    fit, new = fit_on(backend, X, y, weights), problem(n=7, seed=1)[0]
    peers = [peer(*model) for model in zip(X, y, weights, strict=True)]
    assert_close(fit.predict(new), [model.predict(rows) for model, rows in zip(peers, new, strict=True)], atol=1e-13)
    assert_close(fit.predict(backend.put(new[0])), [model.predict(new[0]) for model in peers], atol=1e-13)
    assert_close(fit.residuals(X, y), [model.resid for model in peers], atol=1e-13)
    hats = [sm.OLS(model.model.wendog, model.model.wexog).fit().get_influence().hat_matrix_diag for model in peers]
    assert_close(fit.leverage(X, weights), hats)


def test_leverage_of_a_shared_deficient_design_has_the_batch_shape(backend):
    X, y, _ = problem()
    X[0, :, 1] = 2
    hat = (np.linalg.qr(X[0, :, 1:])[0] ** 2).sum(axis=1)
    assert_close(fit_on(backend, X[0], y).leverage(X[0]), [hat] * 5)


def test_residuals_do_not_cancel(backend):
    case = nist("Filip")
    residuals = fit_on(backend, case.X, case.y).residuals(case.X, case.y)
    assert_close(residuals, exact_fit(case.X, case.y).residuals, atol=1e-12)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_wald_tests(backend, cov_type):
    X, y, _ = problem()
    fit, L = fit_on(backend, X, y, cov_type=cov_type), np.array([[0, 1, -1], [2, 0, 0.5]])
    single, joint = fit.wald_test(L[0], 0.25), fit.wald_test(L, [0.25, 3])
    for i in range(5):
        model = peer(X[i], y[i], cov_type=cov_type)
        t, F = model.t_test((L[0], 0.25)), model.f_test((L, [0.25, 3]))
        got = [single.estimate[i], single.stderr[i], single.statistic[i], single.pvalue[i], single.df[i]]
        assert_close(got, [t.effect.item(), t.sd.item(), t.tvalue.item(), t.pvalue.item(), 1], 1e-10)
        assert_close([joint.statistic[i], joint.pvalue[i], joint.df[i]], [F.fvalue, F.pvalue, 2], 1e-10)
        assert_close(joint.estimate[i], L @ model.params, 1e-10)
        assert_close(joint.stderr[i], model.t_test(L).sd, 1e-10)


def test_redundant_contrasts_do_not_count(backend):
    fit = fit_on(backend, *problem()[:2])
    two, three = fit.wald_test(np.eye(3)[1:]), fit.wald_test([[0.0, 1, 0], [0, 0, 1], [0, 1, -1]])
    assert_same_fit(three, two, ["statistic", "pvalue", "df"], 1e-10)


def test_a_contrast_of_an_aliased_column_is_undefined(backend):
    X, y, _ = problem((2,))
    X[1, :, 2] = X[1, :, 1]
    fit = fit_on(backend, X, y)
    assert_close(fit.wald_test([0.0, 0, 1]).pvalue, [fit.pvalue[0, 2], np.nan])
    assert_equal(np.isnan(fit.wald_test(np.eye(3)[1:]).pvalue), [False, True])


def lr_test(full, reduced):
    return OnHost(full.backend, ga.lr_test(full.raw, reduced.raw))


@pytest.mark.parametrize("keep", [None, ("rss", "rank", "nobs")])
def test_lr_test_is_the_f_test(backend, keep):
    X, y, weights = problem()
    test = lr_test(*(fit_on(backend, design, y, weights, keep=keep) for design in (X, X[..., :2])))
    want = [peer(X[i], y[i], weights[i]).compare_f_test(peer(X[i, :, :2], y[i], weights[i])) for i in range(5)]
    assert_close(np.c_[test.statistic, test.pvalue, test.df], want, 1e-10)
    assert_digits(test.log10_pvalue, np.log10(test.pvalue), 12)


def test_lr_test_is_nan_where_fits_cannot_be_compared(backend):
    X, y, weights = problem((4,))
    fewer = weights.copy()
    fewer[1, 0], y[2, 0], X[3, :, 2] = 0, np.nan, 1
    with pytest.warns(ga.FitWarning, match="numbers of rows"):
        test = lr_test(fit_on(backend, X, y, fewer), fit_on(backend, X[..., :2], y, weights))
    assert_equal(np.isnan([test.statistic, test.pvalue]), [[False, True, True, True]] * 2)
