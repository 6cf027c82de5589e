import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.pooling.studies import few_counts, linear, load, quasi, without_estimates

LIMMA = load("limma_300")
FOLLOWING = ("dispersion", "prior_df", "prior_dispersion", "stderr", "pvalue")


@pytest.mark.parametrize("name", ["limma_300", "limma_8", "limma_5"])
@pytest.mark.parametrize("kind", ["trend", "flat"])
def test_it_agrees_with_ebayes(backend, name, kind):
    study = load(name)
    fit = linear(study, backend.put).moderate(backend.put(study.trend) if kind == "trend" else None)
    fitted = np.isfinite(study.y).any(axis=1)
    for field in ("prior_df", "prior_dispersion", "dispersion", "statistic", "pvalue"):
        got = backend.get(getattr(fit, field)).reshape(len(fitted), -1)[:, -1]
        assert_close(got[fitted], getattr(study, f"{kind}_{field}")[fitted], 1e-9, 1e-12)
    assert np.isnan(backend.get(fit.dispersion)[~fitted]).all()


def test_the_stored_studies_have_unequal_and_infinite_degrees_of_freedom():
    assert set(linear(LIMMA).df_resid) == {0, 1, 2, 3, 4, 5}
    assert load("limma_8").flat_prior_df[0] == load("limma_5").trend_prior_df[0] == np.inf


def test_intervals_and_tests_follow(gpu):
    fit = linear(LIMMA, gpu.put).moderate()
    assert_close(gpu.get(fit.conf_int())[:, 2, 0], LIMMA.lower, 1e-8)
    assert_close(gpu.get(fit.wald_test([0, 0, 1]).pvalue), LIMMA.flat_pvalue, 1e-9)
    assert_close(gpu.get(fit.cov)[:, 2, 2], gpu.get(fit.stderr)[:, 2] ** 2)
    assert_close(gpu.get(fit.log10_pvalue)[:, 2], np.log10(LIMMA.flat_pvalue), 1e-9, 1e-12)
    assert_close(gpu.get(ga.fdr(fit.pvalue))[:, 2], LIMMA.fdr, 1e-9)


def test_joint_tests_are_limmas_moderated_f():
    fit, whole = linear(LIMMA).moderate(), np.isfinite(LIMMA.y).all(axis=1)  # for gaps, limma's F is an approximation
    joint = fit.wald_test(np.eye(3)[1:]).pvalue
    assert_close(joint[whole], LIMMA.joint_pvalue[whole], 1e-9)
    reduced = ga.lstsq(LIMMA.X[:, :1], LIMMA.y, nan_policy="omit", on_status="ignore")
    assert_close(ga.lr_test(fit, reduced).pvalue[3:], joint[3:], 1e-9)
    with pytest.raises(ValueError, match="moderate that fit, not the reduced one"):
        ga.lr_test(linear(LIMMA), reduced.moderate())


def test_the_fit_that_it_came_from_is_unchanged_and_what_the_caller_changed_is_not_read():
    fit = linear(LIMMA)
    fit.dispersion[:] = fit.stderr[:] = 1
    moderated = fit.moderate()
    assert_same_fit(moderated, linear(LIMMA).moderate(), FOLLOWING)
    assert_same_fit(fit, linear(LIMMA), ("pvalue", "cov"))
    assert_same_fit(moderated, fit, ("coef", "rss", "df_resid", "loglik", "r2", "status", "cov_unscaled"))
    assert (fit.prior_df == 0).all()
    assert np.isnan(fit.prior_dispersion).all()


def test_parts_and_pickles_keep_the_whole_batchs_prior():
    fit = linear(LIMMA).moderate(LIMMA.trend)
    for index in (7, slice(3, 9), [8, 0, 2], LIMMA.trend > 9):
        part = pickle.loads(pickle.dumps(fit[index]))
        for name in FOLLOWING:
            assert_equal(getattr(part, name), getattr(fit, name)[index])
        assert_equal(part.conf_int(), fit.conf_int()[index])


@pytest.mark.parametrize("seed", range(3))
def test_it_ignores_units_order_and_the_batchs_shape(seed):
    rng = np.random.default_rng(seed)
    order, unit = rng.permutation(300).reshape(20, 15), 10 ** rng.uniform(-40, 40)
    fit = ga.lstsq(LIMMA.X, unit * LIMMA.y[order], nan_policy="omit", on_status="ignore")
    assert_close(fit.moderate(1e9 - 1e3 * LIMMA.trend[order]).pvalue[..., 2], LIMMA.trend_pvalue[order], 1e-7)


def test_summaries_and_frames_show_the_prior():
    fit = linear(LIMMA).moderate()
    assert "moderated" in fit.summary()
    assert "prior_df" in fit.summary()
    assert f"on {fit.df_resid[5] + LIMMA.flat_prior_df[5]:.5g} degrees" in fit[5].summary()
    assert_close(fit.to_frame(wide=True).prior_df, LIMMA.flat_prior_df, 1e-9)
    assert "prior_df" not in linear(LIMMA).summary()


@pytest.mark.parametrize(
    "keep",
    [
        ("coef", "stderr", "dispersion", "df_resid"),
        ("statistic", "pvalue", "cov", "rss", "nobs", "rank"),
        ("dispersion", "df_resid"),
    ],
)
def test_a_fit_with_keep(keep):
    whole, slim = (linear(LIMMA, keep=names).moderate() for names in (None, keep))
    for name in {*keep, "dispersion", "prior_df", *["log10_pvalue"] * (len(keep) > 2)}:
        assert_close(*(getattr(fit, name)[3:] for fit in (slim, whole)), 1e-11)


@pytest.mark.parametrize(
    ("keep", "lacking"),
    [
        (("coef", "stderr"), "'dispersion' and 'df_resid'"),
        (("coef", "pvalue", "rss", "df_resid"), "'stderr'"),
    ],
)
def test_a_fit_that_kept_too_little_names_what_it_lacks(keep, lacking):
    with pytest.raises(AttributeError, match=f"with {lacking} in keep"):
        linear(LIMMA, keep=keep).moderate()


def test_groups_and_formulas_with_a_labelled_trend():
    names = np.array([f"g{gene:03}" for gene in range(300)])
    long = pd.DataFrame({"gene": names.repeat(8), "y": LIMMA.y.ravel()})
    long[["batch", "arm"]] = np.tile(LIMMA.X[:, 1:], (300, 1))
    trend = pd.Series(LIMMA.trend, names).sort_values()
    fits = [
        ga.fit("y ~ batch + arm", long, by="gene", on_status="ignore"),
        ga.lstsq(np.tile(LIMMA.X, (300, 1)), long.y, over=ga.Groups(long.gene), nan_policy="omit", on_status="ignore"),
        ga.lstsq(LIMMA.X, pd.DataFrame(LIMMA.y, names), nan_policy="omit", on_status="ignore"),
    ]
    for fit in fits:
        moderated = fit.moderate(trend)
        assert_close(moderated.pvalue[:, 2], LIMMA.trend_pvalue, 1e-9)
        assert moderated.to_frame(wide=True).iloc[:, 0].tolist() == names.tolist()
        with pytest.raises(ValueError, match="not labelled as those of the fit: it lacks 'g000'"):
            fit.moderate(trend.rename(str.upper))
    assert_equal(fits[0].moderate().predict(long), fits[0].predict(long))


def test_a_scan_that_holds_only_the_scanned_term():
    study = load("limma_8")
    whole, slim = (
        ga.lstsq(study.X[:, :2], study.y[:4], over=ga.Scan(study.y[4:], terms=terms)).moderate()
        for terms in ("all", "scanned")
    )
    assert_close(slim.pvalue[..., 0], whole.pvalue[..., 2], 1e-9)


def test_a_glms_tests_are_t_and_f_on_the_shrunk_pearson_dispersion():
    X, counts, offset = few_counts()
    plain, reduced = quasi(X, counts, offset, 10), quasi(X[:, :2], counts, offset, 10)
    fit = plain.moderate()
    df = 3 + fit.prior_df
    assert_close(fit.dispersion, (3 * plain.dispersion + fit.prior_df * fit.prior_dispersion) / df)
    t = plain.coef[:, 2] / np.sqrt(plain.cov_unscaled[:, 2, 2] * fit.dispersion)
    assert_close(fit.pvalue[:, 2], 2 * stats.t.sf(abs(t), df), 1e-9)
    assert_close(fit.wald_test([0, 0, 1]).pvalue, fit.pvalue[:, 2], 1e-9)
    F = (reduced.deviance - plain.deviance) / fit.dispersion
    assert_close(ga.lr_test(fit, reduced).pvalue, stats.f.sf(F, 1, df), 1e-7)


@pytest.mark.parametrize(("genes", "large", "taken"), [(1000, 400, 400), (1000, 10, 250), (300, 0, 200), (50, 9, 50)])
def test_the_prior_of_counts_is_that_of_the_genes_with_large_counts(genes, large, taken):
    rng, means = np.random.default_rng(0), np.r_[np.linspace(900, 60, large), np.linspace(45, 5, genes - large)]
    shares = rng.gamma(shape := rng.uniform(2, 30, (genes, 1)), 1 / shape, (genes, 4))
    fit = quasi(np.ones((4, 1)), means[:, None] * shares / shares.mean(axis=1, keepdims=True), None, 10)
    # Least squares, which agrees with limma, of responses that have the same dispersions
    want = ga.lstsq(np.ones((4, 1)), np.sqrt(0.75 * fit.dispersion[:taken, None]) * [1, -1, 1, -1]).moderate()
    assert_close(1 / fit.moderate().prior_df, 1 / want.prior_df[0], 1e-9)
    assert_close(fit.moderate().prior_dispersion, want.prior_dispersion[0], 1e-9)


def test_counts_with_keep_get_the_same_prior():
    study = load("edger_3")
    keeps = None, ("statistic", "dispersion", "df_resid")
    whole, slim = (quasi(study.X, study.counts[:500], study.offset, 10, keep=keep).moderate() for keep in keeps)
    assert_close(slim.pvalue, whole.pvalue, 1e-11)


def test_genes_without_an_estimate_have_a_status_and_do_not_move_the_prior():
    X, counts, offset = few_counts()
    every = np.vstack([without_estimates(), counts])
    with np.errstate(divide="ignore"):
        trend = np.log(every.mean(axis=1))
    fit, alone = quasi(X, every, offset, 10).moderate(trend), quasi(X, counts, offset, 10).moderate(trend[5:])
    assert fit.status[:5].tolist() == [ga.Status.SEPARATED] * 3 + [ga.Status.INVALID_DATA] * 2
    assert np.isnan(fit.pvalue[:5, 2]).all()
    assert_same_fit(fit[5:], alone, FOLLOWING, 1e-12)
    test = ga.lr_test(fit, quasi(X[:, :2], every, offset, 10))
    assert np.isnan(test.pvalue[[0, 3, 4]]).all()
    assert test.pvalue[1] > 0.1
    assert test.pvalue[2] < 1e-3
    assert fit.dispersion[2] >= fit.prior_dispersion[2]


@pytest.mark.parametrize("method", ["qr", "svd"])
def test_an_exact_fit_gets_standard_errors_for_the_same_terms_as_the_others(method):
    y = LIMMA.y[np.isfinite(LIMMA.y).all(axis=1)]
    fit = ga.lstsq(LIMMA.X[:, [0, 1, 1, 2]], y, method=method, on_status="ignore")
    assert fit.dispersion[0] == 0 < fit.dispersion[1]
    fit = fit.moderate()
    assert_close(*(fit.stderr[:2] / np.sqrt(fit.dispersion[:2, None])))


def test_a_gene_that_is_silent_in_one_arm_of_a_paired_design_is_tested_at_the_prior():
    _, counts, offset = few_counts()
    X = np.column_stack([np.tile(np.eye(3), (2, 1)), np.arange(6) // 3])
    counts[0] = without_estimates()[2]
    fit, reduced = quasi(X, counts, offset, 10).moderate(), quasi(X[:, :3], counts, offset, 10)
    assert fit.deviance[0] < 1e-9
    assert_close(ga.lr_test(fit, reduced).statistic[0], reduced.deviance[0] / fit.prior_dispersion[0], 1e-9)


def test_a_constant_trend_is_none_and_an_infinite_one_is_the_nearest_finite():
    fit, trend = linear(LIMMA), LIMMA.trend.copy()
    assert_same_fit(fit.moderate(np.ones(300)), fit.moderate(), FOLLOWING)
    trend[2] = -np.inf
    prior = fit.moderate(trend).prior_dispersion
    assert prior[2] == pytest.approx(prior[3:][trend[3:].argmin()], rel=1e-12)


def test_what_has_no_meaning_is_refused():
    X, counts, offset = few_counts(8)
    fit, poisson = linear(LIMMA), {"family": ga.families.NegativeBinomial(10), "offset": offset}
    for other, trend, message in [
        (fit.moderate(), None, "moderated already"),
        (fit[3], None, "at least 3 models .* has 1"),
        (fit[:4], None, "at least 3 models .* has 2"),
        (fit[:0], None, "at least 3 models .* has 0"),
        (fit[[2, 2, 3]], None, "over half of the models fit exactly"),
        (fit, True, "a number for each model, .* but is True"),
        (fit, LIMMA.y, r"in the shape \(300,\); but has shape \(300, 8\)"),
        (fit, LIMMA.y[:, 3], "trend is NaN"),
        (linear(LIMMA, cov_type="HC1"), None, "HC1 standard errors make no use of the dispersion"),
        (ga.glm(X, counts, **poisson), None, 'fit with dispersion="estimate"'),
        (ga.glm(X, counts, **poisson, dispersion=2), None, "these are fixed"),
        (ga.glm(X, counts, "negative_binomial"), None, "pooled_theta"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.moderate(trend)
