"""Mistakes get a message that names the column and the cause."""

import io
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from gpuaurora._batch import arguments
from tests.checks import assert_equal
from tests.formula.tables import in_each_library, to_polars, trial


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ dosse", {}, "formula names 'dosse'.*did you mean 'dose'"),
        ("Y ~ x", {}, "'Y'.*did you mean 'y'"),
        ("y ~ center(np.log(dosse))", {}, "'dosse'.*did you mean 'dose'"),
        ("y ~ qqq", {}, "'qqq'.*it has 'site', 'arm'"),
        ("y ~ x", {"by": "Site"}, "by names 'Site'.*'site'"),
        ("y ~ x", {"weights": "ww"}, "weights names 'ww'"),
        ("y ~ x", {"weights": np.ones(150)}, "weights must be the name of a column"),
        ("y ~ x", {"by": np.ones(150)}, "by must be the name of a column"),
        ("y ~ x", {"offset": "arm"}, "'arm' holds text, but offset needs numbers"),
        ("arm ~ x", {"family": "binomial"}, r"'arm' holds text, but the response.*I\(arm == '"),
        ("C(arm) ~ x", {}, "response must be one column"),
        ("y ~ log(arm)", {}, r"log\(arm\).*text are \['arm'\]"),
        ("x + w", {}, "response ~ terms"),
        ("y + w ~ x", {}, "one response"),
        ("y ~ x | site", {}, "response ~ terms"),
        ("y ~ x +", {}, "cannot be read"),
        ("y ~ 0", {}, "no columns"),
        ("y - x ~ w", {}, r"I\(y - x\) ~"),
        ("log(y) / x ~ w", {}, r"I\(log\(y\) / x\) ~"),
        ("-y ~ w", {}, r"I\(-y\) ~"),
        ("y - 1 ~ w", {}, r"I\(y - 1\) ~"),
        ("y ^ 2 ~ w", {}, r"I\(y \*\* 2\) ~"),
        ("y ~ x + x**2", {}, r"I\(x \*\* 2\)"),
        ("y ~ arm:log(w)^3", {}, r"I\(log\(w\) \*\* 3\)"),
        ("y ~ (x - 5)**2", {}, r"I\(\(x - 5\) \*\* 2\)"),
        ("y ~ x * x", {}, r"I\(x \* x\)"),
        ("y ~ dose + x - w", {}, r"I\(x - w\)"),
        ("y ~ -x", {}, r"I\(-x\)"),
        ("y ~ x / 2", {}, r"I\(\.\.\.\)"),
        ("y ~ . - dosse", {}, "did you mean 'dose'"),
        ("y ~ 'x'", {}, "backticks"),
        ("y ~ I(dose^2)", {}, "a power is written"),
        ("y ~ I(~dose)", {}, "takes booleans"),
        ("y ~ I(arm * 2)", {}, r"text are \['arm'\]"),
        ("y ~ I(arm in ['low'])", {}, "isin"),
        ("y ~ x.mean()", {}, "for each row"),
        ("y ~ log(-w)", {}, r"log\(-w\) comes out as NaN in every row"),
        ("y ~ x + unused", {}, "'unused' has no value in any row"),
        ("y ~ x", {"by": "unused"}, "'unused' has no value in any row"),
        ("count ~ log(exposure)", {"nan_policy": "raise"}, r"log\(exposure\) is NaN in row \d+"),
        ("y ~ lag(x)", {}, "across groups"),
        ("y ~ x + offset(w)", {}, "offset="),
        ("y ~ I(x^2)", {}, "a power is written"),
        ("y ~ mine(x)", {}, "context="),
        ("y ~ C(arm, levels=['low', 'high'])", {}, "'arm' has the level 'placebo'"),
        ("y ~ x", {"nan_policy": "raise"}, r"'x' has no value in row \d+"),
        ("y ~ x", {"order_by": "day"}, "for over=ga.Rolling.* has none of them"),
        ("y ~ x", {"order_by": "day", "cov_type": "hac"}, "the call has cov_type='hac'"),
        ("y ~ x", {"order_by": "arm", "over": ga.Rolling(5)}, "'arm' holds text, but order_by"),
        ("y ~ x", {"over": ga.Groups(np.ones(150))}, "by="),
        ("y ~ x", {"over": ga.Rolling(5, groups=np.ones(150))}, "by="),
    ],
)
def test_a_mistaken_call(formula, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ga.fit(formula, trial(), **options)


@in_each_library
@pytest.mark.parametrize("odd", ["n.d.", "1,5", "1,234.5", "12%", "<0.1", "-"])
@pytest.mark.parametrize("formula", ["y ~ x", "x ~ y", "y ~ log(x)", "y ~ I(x == 2)"])
def test_numbers_read_as_text(convert, odd, formula):
    data = convert(pd.read_csv(io.StringIO(f"y;x\n1;2\n2;\n3;{odd}\n4;3.5\n5;4\n"), sep=";"))
    with pytest.raises(TypeError, match=f"column 'x' holds numbers as text.*'{odd}' in row 2"):
        ga.fit(formula, data)


@in_each_library
@pytest.mark.parametrize("spelling", ["{:.1f} kg", "{:.2f}m²", "{:.1f} °C", "USD {:,.2f}", "{:.0f} km/h"])
@pytest.mark.parametrize("repeats", [1, 20])
def test_measurements_read_as_text(convert, spelling, repeats):
    data = pd.DataFrame({"y": 1.0, "x": [spelling.format(1.3 * k) for k in range(30)] * repeats})
    with pytest.raises(TypeError, match="'x' holds numbers with a unit"):
        ga.fit("y ~ x", convert(data))


def test_a_few_doses_are_levels_and_a_name_for_each_row_is_not():
    data = pd.DataFrame({"y": [1, 5] * 4, "dose": ["10 mg", "20 mg"] * 4, "name": list("abcdefgh")})
    assert_equal(ga.fit("y ~ dose", data).coef, [1, 4])
    with pytest.raises(TypeError, match="'name' has 8 levels in 8 rows"):
        ga.fit("y ~ .", data)
    assert_equal(ga.fit("y ~ 0 + C(name)", data).coef, data.y)


@in_each_library
@pytest.mark.parametrize(
    ("odd", "message"),
    [("Bath", "both 'Bath' and 'bath'"), ("york.", "both 'york' and"), ("ｙork", "both 'york'"), ("NA", "'NA', which")],
)
@pytest.mark.parametrize(("formula", "by"), [("y ~ x", "site"), ("y ~ site", None), ("y ~ C(site):x", None)])
def test_labels_that_look_like_others_or_like_gaps_warn(convert, odd, message, formula, by):
    data = trial(gaps=False)
    data.loc[:9, "site"] = odd
    with pytest.warns(UserWarning, match=f"column 'site' has {message}") as caught:
        fit = ga.fit(formula, convert(data), by=by)
    assert [warning.filename for warning in caught] == [__file__]
    assert_equal(ga.fit(formula, convert(data.astype({"site": "category"})), by=by).coef, fit.coef)


@pytest.mark.parametrize("make", [list, np.array, pd.Series])
def test_labels_beside_arrays_are_read_as_keys_are(make):
    X, y = np.ones((4, 1)), [1, 10, 3, 20]
    fit = ga.lstsq(X, y, over=ga.Groups(make(["a ", "b", "a", " b"])))
    assert (fit.groups.tolist(), fit.coef[:, 0].tolist()) == (["a", "b"], [2, 15])
    assert_equal(fit.predict(X[:1], groups=make(["b "])), [15])
    with pytest.warns(UserWarning, match="both 'A' and 'a'"):
        ga.Rolling(2, groups=make(["a", "A"]))


@pytest.mark.parametrize(
    "terms", ["C(a):C(b)", "a * b * x", "bs(x, df=50000)", "cr(x, 50000)", "poly(x, 50000)", "C(a):bs(x, df=20)"]
)
def test_a_wide_design_is_refused_before_it_is_built(terms):
    k = np.arange(5000)
    data = pd.DataFrame({"y": 0.0, "x": k / 7, "a": pd.Categorical(k % 250), "b": pd.Categorical(k // 25)})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="at most 4,096"):
            ga.fit(f"y ~ {terms}", data)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("terms", ["arm * site * x", "0 + arm:site", "site + arm:poly(x, 3) + C(dose):bs(w, df=4)"])
def test_the_width_is_foreseen_exactly(monkeypatch, terms):
    width = len(ga.fit(f"y ~ {terms}", trial(), on_status="ignore").names)
    monkeypatch.setattr(arguments, "MOST_COLUMNS", width - 1)
    with pytest.raises(ValueError, match=f"the formula has {width} columns"):
        ga.fit(f"y ~ {terms}", trial())


def test_digits_are_levels_when_the_caller_says_so():
    data = pd.DataFrame({"y": [1, 2, 4], "zip": ["02139", "10001", "10001"]})
    with pytest.raises(TypeError, match=r"'zip' holds numbers as text, such as '02139'.*C\(zip\)"):
        ga.fit("y ~ zip", data)
    assert_equal(ga.fit("y ~ C(zip)", data).coef, [1, 2])
    assert_equal(ga.fit("y ~ zip", data.astype({"zip": "category"})).coef, [1, 2])


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%d.%m.%y", "%b %d, %Y", "%d-%b-%Y", "%Y-%m-%d"])
def test_dates_read_as_text(spelling):
    data = trial(gaps=False)
    text, windows = data.assign(day=data.day.dt.strftime(spelling)), {"order_by": "day", "over": ga.Rolling(9)}
    with pytest.raises(TypeError, match="'day' holds dates as text"):
        ga.fit("y ~ day", text)
    if spelling == "%Y-%m-%d":
        assert_equal(ga.fit("y ~ x", text, **windows).coef, ga.fit("y ~ x", data, **windows).coef)
    else:
        with pytest.raises(TypeError, match="'day' holds dates as text"):
            ga.fit("y ~ x", text, **windows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.assign(x=[1.5, "?"] * 75), r"'x'.*1\.5 \(float\) and '\?' \(str\)"),
        (lambda data: data.assign(x=1j), "'x' must hold real numbers"),
        (lambda data: data.rename(columns={"x": " x"}), "did you mean ' x'.*backticks"),
        (lambda data: data.set_index("x"), "reset_index"),
        (lambda data: pd.read_csv(io.StringIO("x;y\n1;2\n")), "'x;y'.*wrong separator"),
        (lambda data: data.to_dict(), "data must be.*not dict"),
        (lambda data: to_polars(data).lazy(), "collect"),
        (lambda _: pd.DataFrame({"y": 0, "x": [f"id{k}" for k in range(5000)] * 2}), "'x' has 5,000 levels.*by="),
    ],
)
def test_an_unusable_frame(change, message):
    data = change(trial())
    with pytest.raises((ValueError, TypeError), match=message):
        ga.fit("y ~ x", data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arm": "huge"}, "'arm' has the level 'huge'"),
        ({"dose": 9}, "'dose' has the level 9"),
        ({"x": "1.5"}, "'x' holds numbers as text"),
        ({"site": 3}, "'site' holds numbers, but the fit needs labels"),
    ],
)
def test_an_unusable_new_frame(change, message):
    fit = ga.fit("y ~ x + arm + C(dose)", trial(), by="site")
    with pytest.raises((ValueError, TypeError), match=message):
        fit.predict(trial().assign(**change))


def test_the_extra_is_needed_only_by_fit_and_its_absence_names_the_command():
    script = "import sys; sys.modules.update(formulaic=None, narwhals=None); import gpuaurora as ga; ga.fit('y ~ x', 0)"
    root = Path(ga.__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root, check=False)
    assert 'pip install ".[frames]"' in result.stderr.splitlines()[-1]
