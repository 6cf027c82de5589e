"""`lr_test` refuses models that it can prove are not nested, and no others."""

import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")


def table(rows=600):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(rows, 3)), columns=list("abc"))
    data = data.assign(site=rng.integers(0, 6, rows), group=rng.integers(0, 3, rows), t=1.7e9 + 1e5 * data.a)
    data = data.assign(y=rng.poisson(np.exp(data.b / 2)), region=data.site // 2, total=(data.b + data.c).astype("f4"))
    data["centred"] = data.b - data.groupby("group").b.transform("mean")
    data.loc[::17, "y"] = np.nan
    return data


def compare(full, reduced, data, **options):
    return ga.lr_test(*(ga.fit(f"y ~ {terms}", data, **options) for terms in (full, reduced))).pvalue


@pytest.mark.parametrize("options", [{}, {"by": "group"}, {"family": "poisson", "keep": ("rank", "nobs", "loglik")}])
@pytest.mark.parametrize(("full", "reduced"), [("b + c", "a"), ("b + c", "t"), ("b + c + a:b", "I(b ** 2)")])
def test_formulas_that_are_not_nested(full, reduced, options):
    with pytest.warns(ga.FitWarning, match="are not nested"):
        assert np.isnan(compare(full, reduced, table(), **options)).all()


@pytest.mark.parametrize("options", [{}, {"by": "group"}])
@pytest.mark.parametrize(
    ("full", "reduced"),
    [
        ("poly(a, 2)", "a"),
        ("C(site)", "C(region)"),
        ("0 + C(site)", "1"),
        ("b + c", "total"),
        ("bs(a, df=5)", "t"),
        ("t + I(t ** 2) + b", "poly(a, 2)"),
    ],
)
def test_nested_formulas_whose_columns_differ(full, reduced, options):
    assert np.isfinite(compare(full, reduced, table(), **options)).all()


def test_nesting_within_groups_and_rows_in_another_order():
    data = table()
    assert np.isfinite(compare("b + c", "centred", data, by="group")).all()
    assert ga.lr_test(ga.fit("y ~ b + c", data), ga.fit("y ~ c", data[::-1])).pvalue < 1e-6


def test_many_responses_show_whether_two_designs_are_nested(gpu):
    rng = np.random.default_rng(1)
    X = np.column_stack([np.ones(30), rng.normal(size=(30, 3))])
    y = gpu.put(1e4 + 5 * X[:, 1] + rng.normal(size=(8, 30)))
    full = ga.lstsq(gpu.put(X[:, :3]), y)
    mixed = X[:, :3] @ [[1, 7], [0, 0.01], [0, 2]]
    assert np.isfinite(gpu.get(ga.lr_test(full, ga.lstsq(gpu.put(mixed), y)).pvalue)).all()
    with pytest.warns(ga.FitWarning, match="8 are not nested"):
        assert np.isnan(gpu.get(ga.lr_test(full, ga.lstsq(gpu.put(X[:, [0, 3]]), y)).pvalue)).all()


def test_labelled_models_in_another_order():
    X, y = table(20)[["a", "b"]].to_numpy(), pd.DataFrame(np.cos(np.arange(60)).reshape(3, 20), list("xyz"))
    with pytest.raises(ValueError, match="same models in different orders"):
        ga.lr_test(ga.lstsq(X, y), ga.lstsq(X[:, :1], y[::-1]))


@pytest.mark.parametrize("fit", [ga.lstsq, ga.glm])
def test_a_constant_in_the_reduced_model_alone(fit):
    X = table(20)[["a", "b"]].to_numpy()
    y = X.sum(axis=1) + np.cos(np.arange(20))
    with pytest.warns(ga.FitWarning, match="1 are not nested"):
        assert np.isnan(ga.lr_test(fit(X, y), fit(np.ones((20, 1)), y)).pvalue)


@pytest.mark.parametrize("keep", [None, ("rank", "nobs", "loglik")])
def test_a_penalised_model_has_no_likelihood_ratio(keep):
    X, y = np.column_stack([np.ones(6), np.arange(6)]), [[0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 0, 1]]

    def pvalues(*firth):
        fits = [
            ga.glm(X[:, :p], y, "binomial", firth=f, keep=keep, on_status="ignore")
            for p, f in zip((2, 1), firth, strict=True)
        ]
        return ga.lr_test(*fits).pvalue

    np.testing.assert_allclose(pvalues("fallback", "fallback"), [np.nan, pvalues(False, False)[1]])
    assert np.isnan(pvalues(False, True)).all()
