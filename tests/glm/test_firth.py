"""Firth's penalty, against R's brglm2 and the penalised score; and how soon separation is recognised."""

from functools import cache
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import special

import gpuaurora as ga
from gpuaurora import Status
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.conftest import NUMPY
from tests.execution.test_memory_and_chunks import limit_scratch
from tests.fitting import with_ones
from tests.glm.fitting import FIELDS, glm_on
from tests.glm.test_separation import small_models

DATA = Path(__file__).parents[1] / "data" / "firth"
FAMILIES = ["binomial", "poisson"]


@cache
def from_r(family):
    """X, y, the weights and offset of six models, and a frame of brglm2's answers."""
    rows, answers = (pd.read_csv(DATA / name).query(f"family == {family!r}") for name in ("rows.csv", "brglm2.csv"))
    x1, x2, events, weights, offset = rows.drop(columns="family").to_numpy(float).T.reshape(5, 6, 20)
    y = events / weights if family == "binomial" else events
    return with_ones(x1, x2), y, {"weights": weights, "offset": offset}, answers


def assert_as_in_r(fit, answers, terms=slice(None)):
    coef, stderr = (answers.filter(like=name).to_numpy() for name in ("coef", "stderr"))
    assert_close(np.asarray(fit.coef)[..., terms], coef, 0, 1e-7 * stderr)
    assert_close(np.asarray(fit.stderr)[..., terms], stderr, 1e-7)
    assert_close(fit.deviance, answers.deviance, 1e-7)
    assert_close(fit.loglik, answers.loglik, 1e-7)


def remaining_step(X, y, coef, family):
    """The length in standard errors of a scoring step on the penalised score, with leverages from QR."""
    eta = np.vecdot(X, coef[..., None, :])
    mu = special.expit(eta) if family == "binomial" else np.exp(eta)
    weight, curvature = (mu * special.expit(-eta), 1 - 2 * mu) if family == "binomial" else (mu, 1)
    Q, R = np.linalg.qr(X * np.sqrt(weight)[..., None])
    score = X.mT @ (y - mu + np.vecdot(Q, Q) * curvature / 2)[..., None]
    return np.linalg.norm(np.linalg.solve(R.mT, score), axis=(-2, -1))


@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_brglm2(backend, family):
    X, y, given, answers = from_r(family)
    fit = glm_on(backend, X, y, family, firth=True, on_status="raise", keep=set(FIELDS) - {"null_deviance"}, **given)
    assert_as_in_r(fit, answers)
    assert fit.firth.all()
    assert_close(fit.pvalue, 2 * special.ndtr(-abs(fit.coef / fit.stderr)), 1e-12)


@pytest.mark.parametrize("tied", [False, True], ids=["continuous", "tied"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled
def test_fallback_penalises_just_the_separated_models(host, family, tied):
    X, y, vanishing = small_models(family, tied)
    separated = vanishing.any(axis=1)
    plain, every, some = (ga.glm(X, y, family, firth=firth, on_status="ignore") for firth in (False, True, "fallback"))
    assert_equal([every.status, some.status], Status.OK)
    assert_equal(some.firth, separated)
    assert not plain.firth.any()
    assert_close(remaining_step(X, y, every.coef, family), 0, 0, 1e-8)
    assert_same_fit(some[separated], every[separated], FIELDS)
    assert_same_fit(some[~separated], plain[~separated], FIELDS)
    assert_close(every.null_deviance, plain.null_deviance, 1e-14)


@pytest.mark.parametrize("family", FAMILIES)
def test_separation_takes_a_few_steps(host, family):
    X, y, vanishing = small_models(family, True)
    assert np.median(ga.glm(X, y, family, on_status="ignore").n_iter[vanishing.any(axis=1)]) <= 13


def test_a_table_of_two_by_two_gains_half_a_count_in_each_cell(monkeypatch):
    monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")
    exposed = np.arange(10) < 4
    fit = ga.glm(
        with_ones(exposed, np.zeros(10)), 1.0 * (np.arange(10) < 5), "binomial", firth=True, on_status="ignore"
    )
    assert (fit.status, fit.firth) == (Status.RANK_DEFICIENT, True)
    assert_close(fit.coef, np.log([1.5 / 5.5, (4.5 / 0.5) / (1.5 / 5.5), 1]), 0, 1e-8)


@pytest.mark.parametrize(
    "move", [lambda x: x * 1e-100, lambda x: x * 1e100, lambda x: x + 1.7e9], ids=["tiny", "huge", "timestamps"]
)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled
def test_the_fit_does_not_depend_on_units_or_origin(host, family, move):
    X, y, _ = small_models(family, True)
    want, fit = (ga.glm(with_ones(x, X[..., 2]), y, family, firth=True) for x in (X[..., 1], move(X[..., 1])))
    assert_close(fit.statistic[:, 1:], want.statistic[:, 1:], 0, 1e-4 if move(0) else 1e-7)


@pytest.mark.parametrize("start", [np.nan, 1e3, -40.0, 0.0])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_start_serves(host, family, start):
    X, y, given, answers = from_r(family)
    assert_as_in_r(ga.glm(X, y, family, firth=True, start=np.full(3, start), **given), answers)


def test_models_without_an_estimate(host):
    X, y, _, _ = from_r("binomial")
    y = np.where(np.arange(6)[:, None] == 2, 2, y)
    for firth in True, "fallback":
        fit = ga.glm(X, y, "binomial", firth=firth, on_status="ignore")
        assert (fit.status[2], fit.firth[2]) == (Status.INVALID_DATA, False)
    cut_short = ga.glm(X[1], y[1], "binomial", firth=True, max_iter=2, on_status="ignore")
    assert (cut_short.status, cut_short.n_iter) == (Status.NOT_CONVERGED, 2)
    assert ga.glm(X[:0], y[:0], "binomial", firth="fallback").firth.shape == (0,)


@pytest.mark.parametrize("firth", [True, "fallback"])
def test_layouts_gaps_aliasing_and_chunks(monkeypatch, firth):
    monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")
    X, y, given, answers = from_r("binomial")
    X, y, answers, given = X[1:], y[1:], answers[1:], {name: values[1:] for name, values in given.items()}
    options = {"family": "binomial", "firth": firth, "on_status": "ignore"}
    table = {"X": X.reshape(-1, 3), "y": y.ravel()} | {name: values.ravel() for name, values in given.items()}
    assert_as_in_r(ga.glm(**table, over=ga.Groups(np.arange(100) // 20), **options), answers)
    assert_as_in_r(ga.glm(**table, over=ga.Rolling(20), **options)[19::20], answers)
    gaps = np.where(np.arange(100) // 20 == np.arange(5)[:, None], table["y"], np.nan)
    assert_as_in_r(ga.glm(**table | {"y": gaps}, nan_policy="omit", **options), answers)
    assert_as_in_r(ga.glm(X[..., [0, 1, 1, 2]], y, **given, **options), answers, [0, 1, 3])
    for chunks in (2, -1, -1), (-1, 10, -1):
        fit = ga.glm(da.from_array(X, chunks), y, **given, **options)
        assert_as_in_r(fit, answers)
        assert_equal(fit.firth, True)
    limit_scratch(monkeypatch, NUMPY, 60)
    assert_as_in_r(ga.glm(X, y, **given, **options), answers)


def test_a_scan_of_rare_variants_in_several_segments(host):
    rng = np.random.default_rng(0)
    covariates, case = with_ones(rng.normal(size=1100)), 1.0 * (rng.random(1100) < 0.1)
    genotypes = rng.binomial(2, np.geomspace(0.002, 0.3, 9)[:, None], (9, 1100)).astype(np.int8)
    genotypes[:3, case > 0], genotypes[:3, np.argmin(case)] = 0, 1
    genotypes[1] = 2 - genotypes[1]  # counts the common allele
    genotypes[:, 5::97] = -1
    scan = ga.Scan(genotypes, missing=-1)
    fit = glm_on(host, covariates, case, "binomial", over=scan, firth="fallback", nan_policy="omit")
    assert_equal(fit.status, Status.OK)
    assert_equal(fit.firth, genotypes[:, case > 0].clip(0).sum(axis=1) * (np.arange(9) != 1) == 0)
    used = genotypes[0] >= 0
    X = with_ones(np.tile(covariates[used, 1], (9, 1)), genotypes[:, used])
    assert_close(remaining_step(X, case[used], fit.coef, "binomial")[fit.firth], 0, 0, 1e-8)


def test_the_mark_is_always_kept_and_shown(monkeypatch):
    monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")
    X, y, _, _ = from_r("binomial")
    scan = ga.Scan([X[2, :, 2], np.arange(20) % 2], terms="scanned")
    for keep in None, "coef":
        fit = ga.glm(X[2, :, :2], y[2], "binomial", over=scan, firth="fallback", keep=keep)
        assert_equal(fit.firth, [True, False])
        assert list(fit.to_frame()["firth"]) == [True, False]
    assert "firth" in ga.glm(X[2], y[2], "binomial", firth=True).summary()
    assert "firth" not in ga.glm(X[0], y[0], "binomial").to_frame()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"firth": "always"}, 'False, True or "fallback"'),
        ({"firth": None}, 'False, True or "fallback"'),
        ({"link": "probit"}, "not binomial with the probit link"),
        ({"family": "quasipoisson"}, "not quasipoisson"),
        ({"family": "negative_binomial", "firth": "fallback"}, "not negative_binomial"),
        ({"dispersion": "estimate"}, "dispersion is 1"),
        ({"dispersion": 2}, "dispersion is 1"),
        ({"cov_type": "HC0"}, "cov_type='HC0'"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ga.glm(np.ones((3, 1)), [0, 1, 1], **{"family": "binomial", "firth": True} | options)
