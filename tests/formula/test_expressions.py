"""A term gives what the same column gives when it is worked out in the frame, whatever the names and the dtypes."""

import datetime
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.formula.tables import in_each_library, to_arrow, to_polars, trial

NAMES = [
    "class", "None", "1", "0", "2020", "1.5", ".", "~", "a:b", "a+b", "log(w)", "Intercept", "log", "C", "I", "Q", "np",
    "scale", "len", "mass (kg)", "size (", "% done", "it's", 'say "no"', "a\\b", "two\nlines", " x", "", "µg", "身長",
    "{x}", "Unnamed: 0", "a`b",
]  # fmt: skip


@pytest.mark.parametrize("name", NAMES)
def test_a_column_may_have_any_name(name):
    data, terms = trial(40)[["y", "w", "dose"]], "{0} + w:np.log({0}) + scale(w * {0}) + C({0}):w"
    want = ga.fit("y ~ " + terms.format("dose"), data, on_status="ignore")
    renamed = data.rename(columns={"dose": name})
    for spelling in [f"Q({name!r})", *[f"`{name}`"] * ("`" not in name)]:
        fit = ga.fit("y ~ " + terms.format(spelling), renamed, on_status="ignore")
        assert_equal(fit.coef, want.coef)
        assert_equal(fit.predict(renamed[:5]), want.predict(data[:5]))
    dotted = ga.fit("y ~ .", renamed)
    assert_equal(dotted.coef, ga.fit("y ~ w + dose", data).coef)
    assert dotted.names == ["Intercept", "w", "`Intercept`" if name == "Intercept" else name]
    assert_equal(ga.fit(f"Q({name!r}) ~ .", renamed).coef, ga.fit("dose ~ y + w", data).coef)


@in_each_library
def test_names_that_differ_only_in_their_signs_stay_apart(convert):
    data = trial(gaps=False)
    odd = convert(data.rename(columns={"x": "CD4+", "w": "CD4-", "arm": "class"}))
    fit = ga.fit("y ~ scale(`CD4+`) + scale(`CD4-`) + C(Q('class'))", odd)
    assert fit.names[1:4] == ["scale(`CD4+`)", "scale(`CD4-`)", "C(Q('class'))[T.low]"]
    standard = data.assign(**{name: (data[name] - data[name].mean()) / data[name].std() for name in "xw"})
    assert_close(fit.coef, ga.fit("y ~ x + w + arm", standard).coef, 1e-13)
    with pytest.raises(ValueError, match="`class` in backticks"):
        ga.fit("y ~ C(class)", odd)


def test_names_that_need_no_quotes():
    data = trial()[["y", "x", "w"]]
    want = ga.fit("y ~ x + log(w)", data).coef
    for name in ("log", "Sepal.Length", "µg"):
        assert_equal(ga.fit(f"y ~ x + log({name})", data.rename(columns={"w": name})).coef, want)
    numbered = data.set_axis(range(3), axis=1)
    assert_equal(ga.fit("`0` ~ `1` + log(Q(2))", numbered).coef, want)
    assert ga.fit("`0` ~ .", numbered).names == ["Intercept", "1", "2"]
    assert ga.fit("y ~ `log(w)` + log(w)", data.rename(columns={"x": "log(w)"})).names[1:] == ["`log(w)`", "log(w)"]


def test_a_string_may_hold_brackets_and_quotes():
    data = trial().replace({"arm": {"low": "1) O'Neil", "high": "`hi` ("}})
    want = ga.fit("y ~ I(arm == 'high')", trial()).coef
    assert_equal(ga.fit("y ~ I(arm == '`hi` (')", data).coef, want)
    assert ga.fit("""y ~ C(arm, Treatment("1) O'Neil"))""", data).names[-1].endswith("[T.placebo]")


def typed():
    data = trial(80, gaps=False)
    rng = np.random.default_rng(1)
    data = data.assign(after=data.x > 0, bit=rng.integers(2, size=80), seconds=rng.integers(1e9, 2e9, 80))
    data = data.assign(id=2**60 + np.arange(80), wait=pd.to_timedelta(rng.integers(1, 99, 80), unit="h"))
    return data.assign(local=(data.day + data.wait).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))


CONTEXT = {"pd": pd, "both": lambda a, b: a & b, "cube": lambda k: k**3, "pick": lambda k: np.array([0, 5, 2, 9])[k]}
CONTEXT |= {"season": lambda days: np.sin(days / 58), "month": lambda dates: dates.dt.month}
DAY = pd.Timedelta(days=1)
TERMS = {
    "I(smoker & after)": lambda d: d.smoker & d.after,
    "I(~smoker | (dose > 2))": lambda d: ~d.smoker | (d.dose > 2),
    "I(bit & ~after)": lambda d: (d.bit == 1) & ~d.after,
    "I(~bit)": lambda d: 1 - d.bit,
    "I(dose & 2)": lambda d: d.dose & 2,
    "I(smoker + after)": lambda d: 1 * d.smoker + 1 * d.after,
    "I(smoker - after)": lambda d: 1 * d.smoker - 1 * d.after,
    "exp(smoker)": lambda d: np.exp(1.0 * d.smoker),
    "exp10(x)": lambda d: 10**d.x,
    "I(seconds ** 3)": lambda d: (1.0 * d.seconds) ** 3,
    "I(dose ** -1)": lambda d: 1 / d.dose,
    "I(id % 3)": lambda d: d.id % 3,
    "both(smoker, after)": lambda d: d.smoker & d.after,
    "cube(seconds)": lambda d: (1.0 * d.seconds) ** 3,
    "seconds.pow(3)": lambda d: (1.0 * d.seconds) ** 3,
    "season(day)": lambda d: np.sin((d.day - pd.Timestamp(0)) / DAY / 58),
    "month(day)": lambda d: d.day.dt.month,
    "pick(dose)": lambda d: d.dose.map({1: 5, 2: 2, 3: 9}),
    "I(day >= '2024-02-01')": lambda d: d.day.dt.month > 1,
    "I(day > 19750)": lambda d: d.day > pd.Timestamp(19750, unit="D"),
    "I(day.dt.day_of_week)": lambda d: d.day.dt.day_of_week,
    "I(local.dt.hour)": lambda d: d.local.dt.hour,
    "I(day / 365.25)": lambda d: (d.day - pd.Timestamp(0)) / DAY / 365.25,
    "I(day - pd.Timestamp('2024-01-01'))": lambda d: d.day.dt.day_of_year - 1,
    "I((day - day.min()).dt.days)": lambda d: d.day.dt.day_of_year - 1,
    "log(wait)": lambda d: np.log(d.wait / DAY),
    "I(arm.map({'low': 1, 'high': 5, 'placebo': 0}))": lambda d: (d.arm == "low") + 5 * (d.arm == "high"),
    "I(site.str.startswith('b'))": lambda d: d.site == "bath",
    "I(arm > site)": lambda d: d.arm > d.site,
    "C(arm + site)": lambda d: d.arm + d.site,
    "np.where(x > 0, 'up', 'down')": lambda d: d.after,
    "C(pd.cut(x, [-1, 0, 1]))": lambda d: pd.cut(d.x, [-1, 0, 1]),
    "I(x.map(lambda v: max(v, 0)))": lambda d: d.x.clip(lower=0),
    "I(x - x.mean())": lambda d: d.x - d.x.mean(),
    "I(x > np.median(x))": lambda d: d.x > d.x.median(),
    "x.clip(upper=x.quantile(0.9))": lambda d: d.x.clip(upper=d.x.quantile(0.9)),
    "I(center(x) * center(x))": lambda d: (d.x - d.x.mean()) ** 2,
}


@pytest.mark.parametrize("term", TERMS)
def test_a_term_is_the_column_that_pandas_would_make_and_new_rows_do_not_change_it(term):
    data = typed()
    made = data.assign(made=TERMS[term](data))
    want = ga.fit("y ~ made", made)
    for frame in (data, to_arrow(data), to_polars(data)):
        fit = ga.fit(f"y ~ {term}", frame, context=CONTEXT)
        assert_same_fit(fit, want, ["coef", "nobs"], 1e-11)
        assert_close(fit.predict(frame[3:9]), want.predict(made[3:9]), 1e-11)


def test_a_remembered_mean_survives_pickling():
    data = trial(gaps=False)
    fit = ga.fit("y ~ I(x - x.mean())", data, by="site")
    assert_equal(pickle.loads(pickle.dumps(fit)).predict(data[:1]), fit.predict(data)[:1])


@pytest.mark.parametrize(
    "term",
    [
        "x.shift(1)", "x.diff()", "np.cumsum(x)", "x.rank()", "I(x.rolling(3).mean())", "np.roll(x, 1)", "I(x - x[0])",
        "I(x - x.groupby(site).transform('mean'))", "{x.groupby(site).transform(lambda v: v - v.mean())}",
        "np.arange(len(x))", "C(pd.qcut(x, 4, labels=False))", "C(pd.cut(x, 3))", "centred(x)", "capped(x)",
        "center(x.shift(-1))", "site.duplicated()", "I(x * positions)", "np.gradient(x)",
    ],
)  # fmt: skip
@pytest.mark.parametrize("rows", [12, 30_000])
def test_a_term_that_reads_other_rows_is_refused(term, rows):
    context = {"pd": pd, "centred": lambda v: v - v.mean(), "capped": lambda v: v.clip(upper=v.quantile(0.999))}
    data = trial(rows, gaps=False).sort_values("x")
    with pytest.raises(ValueError, match="depends on other rows"):
        ga.fit(f"y ~ {term}", data, by="site", context=context | {"positions": np.arange(rows)})


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ center(log(x))", "y ~ scale(np.sqrt(x)) + arm", "y ~ poly(log(x), 2)", "y ~ bs(log(x), df=4)",
        "y ~ cr(log(x), df=3) - 1", "y ~ log(x) + center(w)", "log(x) ~ scale(w) + arm", "y ~ C(np.sign(log(x)))",
    ],
)  # fmt: skip
def test_rows_that_come_out_as_nan_are_dropped_as_if_they_were_not_there(formula):
    data = trial(gaps=False)
    data.loc[data.x.idxmin(), "arm"] = "absent"
    fit, want = ga.fit(formula, data), ga.fit(formula, data[data.x > 0])
    assert fit.names == want.names
    assert_same_fit(fit, want, ["coef", "nobs"], 1e-12)
    assert_close(fit.residuals(data)[data.x > 0], want.residuals(data[data.x > 0]), 1e-10)
    assert np.isnan(fit.residuals(data)[data.x < 0]).all()
    assert np.isnan(fit.residuals(data[data.x < 0])).all()


def test_a_centre_is_kept_where_it_decides_which_rows_are_left():
    data = trial(gaps=False)
    made = data.assign(made=(data.x - data.x.mean()).where(lambda x: x > 0))
    assert_same_fit(ga.fit("y ~ log(center(x))", data), ga.fit("y ~ log(made)", made), ["coef", "nobs"], 1e-12)


def test_an_infinite_term_spoils_only_its_own_group():
    data = trial(gaps=False)
    data.loc[(data.site == "leeds").idxmax(), "w"] = 0
    fit = ga.fit("y ~ scale(log(w))", data, by="site", on_status="ignore")
    assert_equal(fit.status, [ga.Status.OK, ga.Status.INVALID_DATA, ga.Status.OK])


def test_a_level_that_an_expression_makes_must_be_known():
    fit = ga.fit("y ~ arm.str.upper()", trial())
    with pytest.raises(ValueError, match="the level 'NEW'"):
        fit.predict(trial().assign(arm="new"))


def test_removing_and_crossing_terms_still_works():
    data = trial()[["y", "x", "w", "dose", "site"]]
    assert ga.fit("y ~ (x + w) ** 2 - w - 1", data).names == ["x", "x:w"]
    assert ga.fit("y ~ . - dose - site", data, by="site").names == ["Intercept", "x", "w"]
    assert ga.fit("y ~ x + `x` + 2:w", data).coef[2] == ga.fit("y ~ x + w", data).coef[2] / 2


def test_the_response_has_one_spelling():
    def response(text, **options):
        return ga.fit(f"{text} ~ x", trial().assign(y=lambda data: abs(data.y)), **options)._response

    assert response("y") == response("I(y)") == response("Q('y')") == response("`y`") == response("{y}") == "y"
    assert response("log(y)") == response("np.log( `y` )") == "log(y)"
    assert response("y", offset="w") == "y"
    assert response("count", family="poisson", offset="w") == "count"


COLUMNS = {
    "uint64": lambda k: k.astype("uint64") + np.uint64(2**63),
    "int8": lambda k: k.astype("int8"),
    "float16": lambda k: k.astype("float16"),
    "nullable": lambda k: pd.array(k, "Float32"),
    "sparse": pd.arrays.SparseArray,
    "decimal": lambda k: [Decimal(int(v)) / 4 for v in k],
    "period": lambda k: pd.PeriodIndex.from_ordinals(k, freq="M"),
    "time": lambda k: [datetime.time(v) for v in k],
    "zoned": lambda k: pd.to_datetime(k, unit="D", utc=True).tz_convert(datetime.timezone(datetime.timedelta(hours=2))),
    "string": lambda k: pd.array(np.array(list("abc"))[k], "string"),
    "numbered categories": pd.Categorical,
    "dated categories": lambda k: pd.Categorical(pd.to_datetime(k, unit="D", utc=True)),
    "boolean categories": lambda k: pd.Categorical(k > 0),
    "bytes": lambda k: [bytes([v]) for v in k],
    "lists": lambda k: [[v] for v in k],
    "records": lambda k: [{"a": v} for v in k],
}


@in_each_library
@pytest.mark.parametrize("dtype", COLUMNS)
def test_any_dtype_gives_its_levels_or_is_refused_by_name(convert, dtype):
    k = np.arange(12) % (2 if dtype == "boolean categories" else 3)
    data = pd.DataFrame({"y": 10.0 * k, "odd": COLUMNS[dtype](k)})
    data = data if dtype == "sparse" else convert(data)
    calls = [("y ~ C(odd)", None), ("y ~ 1", "odd"), ("y ~ C(odd.copy())", None), ("y ~ odd", None)]
    for formula, by in calls[: 3 if dtype == "uint64" else 4]:
        if dtype in ("bytes", "lists", "records"):
            with pytest.raises(TypeError, match="column 'odd' must hold"):
                ga.fit(formula, data, by=by)
        else:
            assert_close(ga.fit(formula, data, by=by).predict(data), 10 * k, 1e-13, atol=1e-13)
