"""Named terms, predictions for new frames, and fits as frames, text and HTML."""

import pickle
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.formula.tables import in_each_library, to_pandas, trial


@pytest.mark.parametrize("terms", ["arm * x", "scale(x) + C(dose)", "poly(x, 2) + C(arm, contr.sum)", "bs(x, df=4)"])
def test_new_rows_are_coded_as_the_fitted_ones_were(backend, terms):
    data = trial(gaps=False)
    fit = pickle.loads(pickle.dumps(ga.fit(f"y ~ {terms}", data, by="site")))
    fitted = data.y - fit.residuals(data)
    assert_close(((data.y - fitted) ** 2).groupby(data.site).sum(), fit.rss, 1e-10)
    for rows in (data[7:8], data[(data.arm == "low") & (data.dose == 3)]):
        assert_close(fit.predict(rows.drop(columns="y")), fitted[rows.index], 1e-10)


@in_each_library
def test_each_new_row_goes_to_its_own_model(convert):
    fit = ga.fit("y ~ x", trial(), by="site")
    new = pd.DataFrame({"site": ["york", "hull", None, "bath", "bath"], "x": [1, 1, 1, 0, None]})
    york, bath, nan = fit.coef[2].sum(), fit.coef[0, 0], np.nan
    assert_close(fit.predict(convert(new)), [york, nan, nan, bath, nan])
    assert_close(fit[[2, 1]].predict(convert(new)), [york, nan, nan, nan, nan])
    assert_close(fit[2].predict(convert(new[["x"]][:2])), [york, york])
    assert_close(fit[2].predict([[1, 1]]), [york])
    assert (fit[2].groups, fit[::-1].groups.tolist()) == ("york", ["york", "leeds", "bath"])


def test_a_text_response_compared_with_a_level_is_binomial():
    data = trial()
    fit = ga.fit("I(arm == 'low') ~ 1", data, family="binomial")
    share = (data.arm.dropna() == "low").mean()
    assert_close(fit.predict(data[:2]), [share] * 2, 1e-8)
    assert_close(fit.predict(data[:1], which="linear"), [np.log(share / (1 - share))], 1e-8)
    assert isinstance(fit, ga.GLMFit)


@in_each_library
def test_to_frame_gives_the_callers_kind_of_frame_with_its_keys(backend, convert):
    data = convert(trial(gaps=False))
    fit = ga.fit("y ~ x", data, by=["site", "smoker"])
    assert (
        type(fit.to_frame()) is type(fit[0].to_frame(wide=True)) is type(ga.fit("y ~ x", data).to_frame()) is type(data)
    )
    long, wide = to_pandas(fit.to_frame()), to_pandas(fit[::-1].to_frame(["a", "b"], wide=True))
    assert list(long)[:4] == ["site", "smoker", "term", "coef"]
    assert list(zip(wide.site, wide.smoker, strict=True)) == fit.groups.tolist()[::-1]
    assert (list(long.term), set(long.status), long.smoker.dtype) == (["Intercept", "x"] * 6, {"OK"}, bool)
    assert list(long.site) == ["bath"] * 4 + ["leeds"] * 4 + ["york"] * 4
    assert_equal(long.coef, fit.coef.ravel())
    assert_equal(wide.stderr_b, fit.stderr[::-1, 1])


def test_a_key_named_as_a_result_is_kept_apart():
    frame = ga.fit("y ~ x", trial().rename(columns={"site": "status"}), by="status", keep="coef").to_frame(wide=True)
    assert list(frame) == ["status_key", "coef_Intercept", "coef_x", "status"]


def test_windows_come_back_with_the_rows_index_and_keys():
    data = trial(40, gaps=False).sample(frac=1, random_state=0)
    fit = ga.fit("y ~ x", data, by="site", order_by="day", over=ga.Rolling(5))
    wide = fit.to_frame(wide=True)
    pd.testing.assert_frame_equal(wide[["site", "day"]], data[["site", "day"]])
    assert_equal(data.assign(beta=wide.coef_x).beta, fit.coef[:, 1])
    assert list(fit[7:9].to_frame().row) == [7, 7, 8, 8]


@pytest.mark.parametrize("labels", [[30, 10, 30], ["c", "a", "c"]], ids=["numbers", "text"])
def test_groups_of_arrays_show_their_labels(backend, labels):
    fit = ga.lstsq(backend.put(np.ones((3, 1))), backend.put(np.array([1.0, 5, 3])), over=ga.Groups(labels))
    assert fit.names == ["x0"]
    assert fit.to_frame()[["group", "coef"]].to_numpy().tolist() == [[labels[1], 5], [labels[0], 2]]
    assert list(fit[1].to_frame(wide=True).group) == [labels[0]]


def test_text_names_the_formula_and_the_terms():
    fit = ga.fit("y ~ x + arm", trial(), by="site")
    assert repr(fit) == "<LinearFormulaFit of y ~ x + arm, by site: 3 models, 4 columns, on cpu; 3 OK>"
    assert "Formula: y ~ x + arm, by site" in fit.summary()
    assert re.search(r"arm\[T\.low\] +3 ", fit.summary())
    assert re.search(rf"arm\[T\.low\] +{fit.coef[1, 2]:.5g} ", fit[1].summary())


@pytest.mark.parametrize("index", [0, slice(None)], ids=["one", "batch"])
def test_a_notebook_gets_tables_with_the_names_escaped(index):
    fit = ga.fit("y ~ I((x < 0) & (w > 1))", trial(), by="site")[index]
    page = ElementTree.fromstring(f"<body>{fit._repr_html_()}</body>")
    rows = [[cell.text for cell in row] for row in page.find("table/tbody")]
    assert [row[0] for row in rows] == fit.names == ["Intercept", "I((x < 0) & (w > 1))"]
    assert f"{np.median(fit.coef[..., 1]):.5g}" in rows[1]
