"""A caller may change a field in place. Nothing else follows."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_equal
from tests.dask.helpers import cut
from tests.fitting import problem

X, Y, _ = problem()
COUNTS = np.random.default_rng(0).poisson(5, Y.shape).astype(float)
FITS = {
    "lstsq": lambda put: ga.lstsq(put(X), put(Y), cov_type="HC1"),
    "one model": lambda put: ga.lstsq(put(X[0]), put(Y[0])),
    "keep": lambda put: ga.lstsq(put(X), put(Y), keep=("coef", "stderr", "df_resid", "pvalue")),
    "glm": lambda put: ga.glm(put(X), put(COUNTS), "poisson"),
    "smooth": lambda put: ga.smooth(put(X[0, :, 1]), put(Y), n_basis=8, lam=1.0),
}


def answers(fit):
    """What its methods give."""
    if isinstance(fit, ga.SmoothFit):
        return [fit.predict([0.0, 0.5]), fit.stderr([0.0, 0.5]), fit[1:].coef]
    found = [fit.predict(X[0]), fit.residuals(X[0], COUNTS[0]), fit.conf_int(), fit[None].coef]
    return found + ([fit.wald_test([0, 1, 1]).pvalue] if fit._has("cov") else [])


@pytest.mark.parametrize("kind", FITS)
def test_changing_a_field_changes_no_other_field_or_method(backend, kind):
    want, fit = FITS[kind](backend.put), FITS[kind](backend.put)
    for names in fit.field_names(), fit.field_names()[::-1]:
        fit = fit[...]
        for name in filter(fit._has, names):
            values = getattr(fit, name)
            assert_equal(backend.get(values), backend.get(getattr(want, name)))
            if values.ndim:
                values[...] = 1
                assert_equal(backend.get(getattr(fit, name)), 1)
        for got, wanted in zip(answers(fit), answers(want), strict=True):
            assert_equal(backend.get(got), backend.get(wanted))
    if kind != "smooth":
        assert fit.summary() == want.summary()
        assert fit.to_frame().equals(want.to_frame())


def test_an_augmented_assignment_and_a_comparison_of_fits():
    fit, reduced = ga.lstsq(X, Y), ga.lstsq(X[..., :1], Y)
    coef, test = ga.lstsq(X, Y).coef, ga.lr_test(fit, reduced).pvalue
    fit.coef *= 100
    reduced.rank += 1
    assert_equal(fit.coef, 100 * coef)
    assert_equal(fit.pvalue, ga.lstsq(X, Y).pvalue)
    assert_equal(ga.lr_test(fit, reduced).pvalue, test)


def test_the_labels_of_groups():
    group = np.arange(40) % 2
    fit = ga.lstsq(X[0], Y[0], over=ga.Groups(group))
    fit.groups[:] = 5
    assert_equal(fit.predict(X[0], groups=group), fit.predict(X[0]))


def test_a_computed_field_of_a_persisted_fit():
    fit = ga.lstsq(cut(X), cut(Y)).persist()
    fit.coef.compute()[...] = 0
    assert_equal(fit.pvalue.compute(), ga.lstsq(X, Y).pvalue)


@pytest.mark.parametrize("keep", [None, "r2"])
def test_a_summary_says_where_r2_is_uncentred(backend, keep):
    designs = X.copy()
    designs[3:, :, 0] = np.arange(40)
    fit = ga.lstsq(backend.put(designs), backend.put(Y), keep=keep)
    assert "r2 (uncentred in 2)" in fit.summary()
    assert "r2 (uncentred) " in fit[3].summary()
    assert "r2 (uncentred) " in fit[3:].summary()
    assert "uncentred" not in fit[0].summary() + fit[:3].summary()
    assert "r2 (uncentred)" in ga.lstsq(backend.put(designs[3]), backend.put(Y), keep=keep)._repr_html_()
