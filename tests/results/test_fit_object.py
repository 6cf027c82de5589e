"""What a fit holds, and how it is indexed, stored and shown."""

import pickle
import re
import weakref

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import FIELDS, assert_equal, assert_same_fit
from tests.fitting import REAL_GPU, OnHost, fit_on, problem, with_ones

TERMS = ["const", "dose", "age"]


@pytest.mark.parametrize("name", FIELDS)
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_keep_gives_the_same_values(backend, name, shared):
    X, y, _ = problem()
    X, y[1, 0] = X[0] if shared else X, np.nan
    assert_same_fit(fit_on(backend, X, y, keep=name), fit_on(backend, X, y), [name, "status"])


def test_what_was_not_kept_raises_an_error_that_names_keep(backend):
    X, y, _ = problem()
    fit = fit_on(backend, X, y, keep=("coef", "pvalue"))
    for name in set(FIELDS) - {"coef", "pvalue", "status"}:
        with pytest.raises(AttributeError, match="keep"):
            getattr(fit.raw[1:], name)
    for call in (fit.conf_int, lambda: fit.leverage(X), lambda: fit.wald_test([0, 1, 0])):
        with pytest.raises(AttributeError, match="keep"):
            call()
    assert_equal(fit.predict(X), fit_on(backend, X, y).predict(X))
    assert list(fit.to_frame()) == ["model", "term", "coef", "pvalue", "status"]
    assert "Std. Error" not in fit[0].summary()


@pytest.mark.parametrize(
    "index",
    [1, -1, (1, 2), np.s_[::-1], np.s_[:, 1:], np.s_[..., 0], None, [1, 0, 1], np.eye(2, 3, dtype=bool), np.s_[:0]],
    ids=repr,
)
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_indexing_a_fit_indexes_its_batch(backend, index, shared):
    X, y, _ = problem((2, 3))
    fit = fit_on(backend, X[0, 0] if shared else X, y)
    chosen, part = np.arange(6).reshape(2, 3)[index], fit[index]
    assert part.shape == chosen.shape
    for name in FIELDS:
        values = getattr(fit, name)
        assert_equal(getattr(part, name), values.reshape(6, *values.shape[2:])[chosen])


def test_length_iteration_and_bad_indices(backend):
    fit = fit_on(backend, *problem()[:2]).raw
    assert len(fit) == 5
    assert_equal([backend.get(model.coef) for model in fit], backend.get(fit.coef))
    for index in (5, (0, 0)):
        with pytest.raises(IndexError):
            fit[index]
    with pytest.raises(TypeError, match="no length"):
        len(fit[0])


@pytest.mark.parametrize("options", [{}, {"method": "svd"}, {"cov_type": "HC1"}, {"keep": FIELDS}], ids=list)
def test_pickling(backend, options):
    X, y, _ = problem()
    inputs = (backend.put(X), backend.put(y)) if REAL_GPU else (X, y)  # emulated arrays stay in their process
    fit = ga.lstsq(*inputs, **options)
    copy = pickle.loads(pickle.dumps(fit))
    assert (copy.shape, copy.device, copy.cov_type) == (fit.shape, fit.device, fit.cov_type)
    assert_same_fit(*(OnHost(backend, each) if REAL_GPU else each for each in (copy, fit)))


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3"])
@pytest.mark.parametrize("batch", [(5,), ()], ids=["own", "shared"])
def test_a_fit_does_not_hold_or_read_the_callers_arrays(backend, cov_type, batch):
    X, y = problem(batch)[0], problem()[1]
    inputs = [backend.put(X), backend.put(y)]
    fit = OnHost(backend, ga.lstsq(*inputs, cov_type=cov_type))
    inputs[0][...] = inputs[1][...] = np.nan
    references = list(map(weakref.ref, inputs))
    del inputs
    assert [reference() for reference in references] == [None, None]
    assert_same_fit(fit, fit_on(backend, X, y, cov_type=cov_type))


def test_the_summary_of_one_model_is_rs_table(backend):
    k = np.arange(4)
    text = fit_on(backend, with_ones(k, 2 * k), [1, 2, 2, 4]).summary(TERMS)
    for line in (
        r"Estimate +Std\. Error +t value +Pr\(>\|t\|\)",
        r"dose +0\.9 +0\.26458 +3\.4017 +0\.076619 +\.",
        r"age .*NA.*aliased",
        r"Residual standard error: 0\.59161 on 2 degrees of freedom",
        "RANK_DEFICIENT",
    ):
        assert re.search(line, text), text


def test_a_batch_gets_a_digest_of_fixed_length(backend):
    X, y, _ = problem((50,))
    y[:2, 0] = np.nan
    fit = fit_on(backend, X, y)
    text = fit.summary(TERMS)
    assert "48 OK, 2 INVALID_DATA" in text
    assert re.search(rf"dose +48 .* {np.median(fit.coef[2:, 1]):.5g} ", text), text
    assert text.count("\n") == fit[:5].summary().count("\n")
    assert repr(fit.raw) == f"<LinearFit: 50 models, 3 columns, on {fit.device}; 48 OK, 2 INVALID_DATA>"


def test_frames_have_a_row_for_each_term_or_each_model(backend):
    X, y, _ = problem((2, 3))
    y[0, 1, 0] = np.nan
    fit = fit_on(backend, X, y)
    long, wide = fit.to_frame(TERMS), fit.to_frame(TERMS, wide=True)
    assert list(long.term) == TERMS * 6
    assert_equal(long[["model_0", "model_1"]], np.repeat(list(np.ndindex(2, 3)), 3, axis=0))
    for name in ("coef", "stderr", "statistic", "pvalue"):
        assert_equal(long[name], getattr(fit, name).ravel())
        assert_equal(wide[f"{name}_dose"], getattr(fit, name)[..., 1].ravel())
    assert_equal(long.rss, fit.rss.repeat(3))
    assert_equal(wide.r2, fit.r2.ravel())
    assert list(wide.status) == ["OK", "INVALID_DATA", "OK", "OK", "OK", "OK"]
    assert len(fit[0, 0].to_frame()) == 3
