"""`lr_test` gives no p-value for fits of different data, and says why."""

import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.fitting import fit_on
from tests.glm.fitting import glm_on, lr_test, problem


@pytest.mark.parametrize("family", [None, "gaussian", "gamma", "poisson", "negative_binomial"])
def test_another_response_is_noticed_model_by_model(backend, family):
    X, y, _ = problem("gamma", batch=(4,))
    other = np.array([y[0], np.sqrt(y[1]), y[2] + (np.arange(40) == 7), y[0]])

    def fit(X, y):
        return fit_on(backend, X, y) if family is None else glm_on(backend, X, y, family)

    with pytest.warns(ga.FitWarning, match="Of 4, 3 have different responses"):
        test = lr_test(fit(X, other), fit(X[..., :2], y))
    assert_equal(np.isnan(test.pvalue), [False, True, True, True])


@pytest.mark.parametrize("fits", [(ga.lstsq, ga.lstsq), (ga.glm, ga.lstsq), (ga.lstsq, ga.glm), (ga.glm, ga.glm)])
@pytest.mark.parametrize("origin", [0, 1000])
def test_responses_with_the_same_mean_differ_in_their_spread(fits, origin):
    X, y, _ = problem("gaussian")
    y -= y.mean(axis=1, keepdims=True)
    assert np.isfinite(ga.lr_test(fits[0](X, y + origin), fits[1](X[..., :2], y + origin)).pvalue).all()
    with pytest.warns(ga.FitWarning, match="3 have different responses"):
        ga.lr_test(fits[0](X, 0.99 * y + origin), fits[1](X[..., :2], y + origin))


@pytest.mark.parametrize(
    "options", [{}, {"refine": False}, {"method": "cholesky", "refine": False}, {"method": "svd"}], ids=str
)
@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (1e5, 1), (1.7e9, 1), (0, 1e-170), (3, 1e170)])
def test_the_same_response_is_never_taken_for_another(backend, options, origin, unit):
    X, y, _ = problem("gaussian")
    y, order = (y - y.mean(axis=1, keepdims=True) + origin) * unit, np.random.default_rng(0).permutation(40)
    full = fit_on(backend, X[0], y, **options)
    for reduced in fit_on(backend, X[0, order, :2], y[:, order]), fit_on(backend, X[0, :, 1:], y):
        assert np.isfinite(lr_test(full, reduced).pvalue).all()


def test_fits_that_know_their_responses_by_name_refuse_and_name_them():
    X, y, _ = problem("gamma")
    full, reduced = ga.lstsq(X, np.log(y)), ga.lstsq(X[..., :2], y)
    full._response, reduced._response = "log(y)", "y"
    with pytest.raises(ValueError, match=r"different responses, 'log\(y\)' in full and 'y' in reduced"):
        ga.lr_test(full, reduced)


def test_an_offset_can_fix_a_coefficient_in_the_reduced_formula():
    X, y, _ = problem("gaussian", batch=())
    frame = pd.DataFrame({"y": y, "a": X[:, 1], "b": X[:, 2]})
    full = ga.fit("y ~ a + b", frame)
    test = ga.lr_test(full, ga.fit("y ~ a", frame, offset="b"))
    assert_close(test.pvalue, full.wald_test([0, 0, 1], 1).pvalue, 1e-9)
    with pytest.warns(ga.FitWarning, match="different responses"):
        ga.lr_test(full, ga.fit("y ~ a", frame.assign(y=2 * y)))


@pytest.mark.parametrize("family", ["binomial", None])
def test_a_scan_with_gaps_is_told_how_to_fit_its_null_models(family):
    rng, (X, y, _) = np.random.default_rng(0), problem("binomial", batch=(), n=80)
    columns = np.where(rng.random((5, 80)) < 0.05, -1, rng.integers(0, 3, (5, 80)))
    columns[0] = abs(columns[0])

    def fit(X, y, **options):
        return ga.glm(X, y, family, **options) if family else ga.lstsq(X, y, **options)

    scan = fit(X, y, over=ga.Scan(columns, missing=-1), nan_policy="omit")
    with pytest.warns(ga.FitWarning, match="Of 5, 4 .* a scan omits its own gaps.*weights=columns != missing"):
        assert_equal(np.isnan(ga.lr_test(scan, fit(X, y)).pvalue), [False, True, True, True, True])
    want = [
        ga.lr_test(fit(np.c_[X, column][used], y[used]), fit(X[used], y[used])).pvalue
        for column, used in zip(columns, columns != -1, strict=True)
    ]
    assert_close(ga.lr_test(scan, fit(X, y, weights=columns != -1)).pvalue, want, 1e-7)


def test_other_weights_and_thetas_are_named():
    X, y, weights = problem("negative_binomial")
    full = ga.glm(X, y, ga.families.NegativeBinomial(np.inf))
    with pytest.warns(ga.FitWarning, match="3 have different thetas"):
        assert_equal(ga.lr_test(full, ga.glm(X[..., :2], y, ga.families.NegativeBinomial(50))).pvalue, np.nan)
    with pytest.warns(ga.FitWarning, match="3 have different weights"):
        assert_equal(ga.lr_test(ga.lstsq(X, y), ga.lstsq(X[..., :2], y, weights=weights)).pvalue, np.nan)


@pytest.mark.parametrize("origin", [0, 1e6, 1.7e9])
@pytest.mark.sampled
def test_windows_and_scans_of_the_same_response_are_compared(backend, origin):
    X, y, weights = problem("gaussian", batch=(), n=300)
    y, columns = y + origin, np.random.default_rng(0).integers(0, 3, (4, 300))
    for over in ga.Rolling(10), ga.Rolling(200):
        test = lr_test(*(fit_on(backend, design, y, weights, over=over) for design in (X, X[:, :2])))
        assert np.isfinite(test.pvalue[200:]).all()
    scan = fit_on(backend, X, y, weights, over=ga.Scan(backend.put(columns)))
    assert_close(lr_test(scan, fit_on(backend, X, y, weights)).pvalue, scan.pvalue[:, -1], 1e-6)


def test_an_exact_fit_leaves_no_doubt(backend):
    X = np.c_[np.ones(5), np.arange(5)]
    y = np.array([2 * X[:, 1] + 1, np.full(5, 0.1), np.zeros(5)])
    assert_equal(lr_test(fit_on(backend, X, y), fit_on(backend, X[:, :1], y)).pvalue, [0, np.nan, np.nan])


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.sampled
def test_a_forgotten_offset_is_named(backend, family):
    X, y, _ = problem(family)
    full = glm_on(backend, X, y, family, offset=X[..., 2] / 9)
    with pytest.warns(ga.FitWarning, match="3 have an offset in the full model alone"):
        assert_equal(lr_test(full, glm_on(backend, X[..., :2], y, family)).pvalue, np.nan)
    reduced = glm_on(backend, X[..., :2], y, family, offset=0 * y)
    assert_close(lr_test(full, reduced).pvalue, lr_test(glm_on(backend, X, y, family), reduced).pvalue, 1e-6)


def test_a_reduced_model_that_fits_better_is_named(backend):
    X, y, _ = problem("poisson")
    full = glm_on(backend, X[..., [0, 2, 2]] ** [1, 2, 4], y, "poisson")
    with pytest.warns(ga.FitWarning, match="3 fit better in the reduced model"):
        assert_equal(lr_test(full, glm_on(backend, X[..., :2], y, "poisson")).pvalue, np.nan)


def test_a_robust_covariance_is_not_ignored_in_silence():
    X, y, _ = problem("poisson")
    reduced = ga.glm(X[..., :2], y, "poisson")
    with pytest.warns(ga.FitWarning, match="cov_type='HC3'.*wald_test"):
        test = ga.lr_test(ga.glm(X, y, "poisson", cov_type="HC3"), reduced)
    assert_close(test.pvalue, ga.lr_test(ga.glm(X, y, "poisson"), reduced).pvalue, 1e-9)


@pytest.mark.parametrize(
    ("family", "high", "mixed"), [("quasipoisson", 7, [2, 3, 7]), ("quasibinomial", 1, [0.2, 0.3, 0.7])]
)
@pytest.mark.sampled
def test_separation_without_a_residual_has_no_f_test(backend, family, high, mixed):
    X, y = np.c_[np.ones(6), np.arange(6) > 2], np.array([[0, 0, 0, high, high, high], [0] * 6, [0, 0, 0, *mixed]])
    full, reduced = (glm_on(backend, design, y, family) for design in (X, X[:, :1]))
    assert_equal(full.status, ga.Status.SEPARATED)
    want = (reduced.deviance[2] - full.deviance[2]) / full.dispersion[2]
    assert_close(lr_test(full, reduced).statistic, [np.nan, np.nan, want], 1e-9)
