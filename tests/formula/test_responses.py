"""`ga.fit(response=)`: a table as people save it gives the fit of the clean arrays, or a message with the cause."""

import io
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
import xarray as xr
from scipy import sparse, stats

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.formula.tables import in_each_library, to_arrow, to_pandas, to_polars

rng = np.random.default_rng(0)
FORMULA, N = "~ batch + arm", 12
NAMES, GENES = [f"s{i}" for i in range(N)], [f"g{i}" for i in range(9)]
SAMPLES = pd.DataFrame({"batch": list("ab") * 6, "arm": np.repeat(["ctl", "high", "low"], 4)}, NAMES)
SAMPLES = SAMPLES.assign(size=rng.normal(0, 0.2, N), w=rng.uniform(0.5, 2, N))
X = np.column_stack([np.ones(N), SAMPLES.batch == "b", SAMPLES.arm == "high", SAMPLES.arm == "low"])
Y, W = rng.negative_binomial(5, 0.1, (len(GENES), N)).astype(float), rng.uniform(0.5, 2, (len(GENES), N))
TABLE, WEIGHTS = (pd.DataFrame(values, pd.Index(GENES, name="gene"), NAMES) for values in (Y, W))
SHUFFLED, SHEET = [NAMES[i] for i in rng.permutation(N)], SAMPLES.rename_axis("sample").reset_index()
COEF = np.linalg.lstsq(X, Y.T)[0].T


@pytest.fixture(autouse=True)
def without_compiling(request, monkeypatch):
    if "backend" not in request.fixturenames:
        monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")


def saved(frame, read=pd.read_csv, **options):
    return read(io.StringIO(frame.to_csv()), **options)


def numbered(frame, axis, kind=int):
    return frame.rename(lambda name: kind(100 + int(name[1:])), axis=axis)


def r_name(name):
    return f"WT.{name[1:]}"


def dated(frame, axis):
    return frame.rename(lambda name: pd.Timestamp(2024, 1, 1 + int(name[1:])), axis=axis)


def test_each_row_is_the_model_that_statsmodels_fits(backend):
    fit = ga.fit(FORMULA, SAMPLES, response=backend.put(Y), offset="size")
    for gene in 0, -1:
        oracle = smf.ols("I(y - size) ~ batch + arm", SAMPLES.assign(y=Y[gene])).fit()
        assert fit.names == oracle.model.exog_names
        assert_close(backend.get(fit.pvalue)[gene], oracle.pvalues, 1e-9)
        assert_close(backend.get(fit.predict(SAMPLES))[gene], oracle.fittedvalues + SAMPLES["size"], 1e-12)
        assert_close(backend.get(fit.residuals(SAMPLES, response=backend.put(Y)))[gene], oracle.resid, 0, 1e-11)
        assert_close(backend.get(fit.wald_test("arm").pvalue)[gene], oracle.f_test(np.eye(4)[2:]).pvalue, 1e-9)
    named = ga.fit(FORMULA, SAMPLES, response=TABLE)
    assert named[backend.put(np.array([4, 2]))].to_frame(wide=True).gene.tolist() == ["g4", "g2"]


CLEAN = {
    "as it is": (SAMPLES, TABLE),
    "samples in another order": (SAMPLES, TABLE[SHUFFLED]),
    "names in columns": (SHEET, saved(TABLE[SHUFFLED])),
    "rows of both were filtered": (SHEET.set_axis(np.arange(N) * 2), saved(TABLE).set_axis(np.arange(9) * 3)),
    "a separator ends each line": (SAMPLES, saved(TABLE.assign(**{"": None}))),
    "more text": (SAMPLES, TABLE[SHUFFLED].assign(symbol="A1BG", strand="+")),
    "integers and text": (numbered(SAMPLES, 0), saved(numbered(TABLE[SHUFFLED], 1))),
    "text and integers": (numbered(SAMPLES, 0, str), numbered(TABLE[SHUFFLED], 1)),
    "a column of floats": (numbered(SAMPLES, 0, float).reset_index(), saved(numbered(TABLE[SHUFFLED], 1))),
    "dates": (dated(SAMPLES, 0), saved(dated(TABLE[SHUFFLED], 1))),
    "spaces": (SAMPLES, TABLE[SHUFFLED].rename(columns=" {} ".format)),
    "nullable": (SAMPLES.convert_dtypes(), TABLE[SHUFFLED].convert_dtypes()),
    "held by Arrow": (SAMPLES, saved(TABLE[SHUFFLED], dtype_backend="pyarrow")),
    "objects and integers": (SAMPLES, TABLE.astype({"s1": object, "s2": int})),
    "Polars": (to_polars(SHEET), saved(TABLE[SHUFFLED], pl.read_csv)),
    "Arrow": (to_arrow(SHEET), to_arrow(TABLE[SHUFFLED].reset_index().astype({"gene": "category"}))),
    "Polars beside pandas": (SAMPLES, to_polars(TABLE[SHUFFLED].reset_index())),
    "samples without names": (to_polars(SAMPLES), saved(TABLE)),
    "file names in the same order": (SHEET, TABLE.add_suffix(".bam")),
    "file names": (SAMPLES, TABLE[SHUFFLED].rename(columns="run2/{0}/{0}Aligned.out.bam".format)),
    "file names, and names in a column": (SHEET, saved(TABLE[SHUFFLED].rename(columns="bam/{}.bam".format))),
    "file names, and filtered rows": (SHEET.set_axis(np.arange(N) * 2), TABLE[SHUFFLED].add_suffix(".bam")),
    "R's dots": (to_polars(SHEET.replace("^s", "WT-", regex=True)), TABLE[SHUFFLED].rename(columns=r_name)),
    "one capital": (SHEET, TABLE[SHUFFLED].rename(columns={"s3": "S3"})),
    "leading zeros": (numbered(SAMPLES, 0), numbered(TABLE[SHUFFLED], 1, "{:05}".format)),
    "leading zeros of a column": (numbered(SAMPLES, 0).reset_index(), numbered(TABLE[SHUFFLED], 1, "{:05}".format)),
    "labels that hold the names in turn": (SHEET, TABLE.rename(columns=lambda name: f"{name}_L{len(name)}")),
    "columns that Polars numbered": (SHEET, pl.DataFrame(Y).insert_column(0, pl.Series("gene", GENES))),
    "columns without names": (SAMPLES, TABLE.set_axis(range(N), axis=1)),
    "row numbers in another order": (SAMPLES.set_axis(range(N)[::-1]), TABLE[NAMES[::-1]].set_axis(range(N), axis=1)),
    "equal names that repeat": (SAMPLES.set_axis(SAMPLES.arm), TABLE.set_axis(SAMPLES.arm, axis=1)),
    "xarray": (SAMPLES, xr.DataArray(TABLE[SHUFFLED])),
}


@pytest.mark.parametrize(("samples", "table"), CLEAN.values(), ids=CLEAN)
def test_a_table_gives_the_clean_fit_and_its_names(samples, table):
    fit = ga.fit(FORMULA, samples, response=table)
    assert_close(fit.coef, COEF, 1e-11)
    assert_close(fit.residuals(samples, response=table), Y - COEF @ X.T, 0, 1e-11)
    frame = fit.to_frame()
    assert type(frame) is type(samples)
    assert to_pandas(frame).gene.tolist() == np.repeat(GENES, 4).tolist()


FEATURE_COUNTS = TABLE.assign(Chr="1;1", Start="11869;12613", Strand="+;+", Length=1735)
REFUSED = {
    "the columns 'Length', which are not among the samples": (SAMPLES, FEATURE_COUNTS),
    "the columns 'entrez', .* must be the index": (SAMPLES, TABLE.reset_index(drop=True).assign(entrez=7157)),
    "the columns 's0', 's1', which are not among the samples in data: drop them": (SHEET[2:], TABLE),
    "no column for the samples 's0' in data. Drop those rows": (SAMPLES, TABLE[NAMES[1:]]),
    "the columns 'Length', which are not": (SHEET, TABLE[SHUFFLED].add_suffix(".bam").assign(Length=1735)),
    "samples 's3' in data, and has 'z3'. Give the two the same names$": (
        SHEET,
        TABLE[SHUFFLED].rename(columns={"s3": "z3"}),
    ),
    "and has 's0_R.'": (SAMPLES, TABLE.add_suffix("_R1").join(TABLE.add_suffix("_R2"))),
    "and has 'WT.0', .* to pair them by position": (SHEET, TABLE.rename(columns=r_name)),
    "and has 'S100', .* same names$": (numbered(SAMPLES, 0).reset_index(), numbered(TABLE[SHUFFLED], 1, "S{}".format)),
    r"the samples 'CD4\+', 'CD4-' in data": (
        SAMPLES.rename({"s0": "CD4+", "s1": "CD4-"}),
        TABLE.rename(columns={"s1": "CD4.", "s0": "CD4.1"}),
    ),
    "'s1' occurs twice among the columns of response": (SAMPLES, TABLE.rename(columns={"s2": "s1"})),
    "'s1' occurs twice among the samples": (SHEET.replace("s2", "s1"), TABLE),
    "the sample in row 1 of data .* has no name": (SHEET.reindex([0, -1, *range(1, N)]), TABLE),
    "'sample', 'pair' of data could each name": (SHEET.assign(pair=SHUFFLED), TABLE),
    "could each name the samples": (SHEET.assign(pair=SHUFFLED), TABLE.add_suffix(".bam")),
    "a row for each sample in data.*transpose": (SAMPLES, TABLE.T),
    "needs a column for each: transpose": (SAMPLES, TABLE.add_prefix("0_").T),
    "has a row for each sample": (SHEET, saved(TABLE.iloc[np.arange(N) % 9].set_axis(list("abcdefghijkl")).T)),
    r"its shape is \(12, 9\): pass response.T": (SAMPLES, Y.T),
    "each of the 12 rows of data.* numbers in the columns 'Length'": (to_polars(SAMPLES), FEATURE_COUNTS.iloc[:, ::-1]),
    "'s4' holds numbers as text, because of values such as '-' in row 8": (SAMPLES, TABLE.assign(s4=[*"12345678-"])),
    "'s4' holds numbers as text": (to_polars(SAMPLES), TABLE.assign(s4=[*"12345678-"])),
    "no column of numbers .* check the separator": (SAMPLES, saved(TABLE, sep="\t")),
    "collect it first": (SAMPLES, to_polars(TABLE).lazy()),
    "must be a table or an array, not str": (SAMPLES, "y"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_other_tables_get_a_message_with_the_cause(cause):
    samples, table = REFUSED[cause]
    with pytest.raises((ValueError, TypeError), match=cause):
        ga.fit(FORMULA, samples, response=table)


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("w ~ arm", {}, '"~ terms", since response= gives'),
        ("arm", {}, '"~ terms", since response= gives'),
        (FORMULA, {"response": None}, "for a table of responses, pass response="),
        (FORMULA, {"by": "batch"}, "groups and windows take one response"),
        (FORMULA, {"over": ga.Rolling(6)}, "groups and windows take one response"),
        (FORMULA, {"response": TABLE[SHUFFLED], "offset": W[0]}, "offset has no labels to say which it follows"),
        (FORMULA, {"response": TABLE[SHUFFLED], "over": ga.Scan(W)}, "over has no labels"),
        (FORMULA, {"weights": WEIGHTS.rename({"g3": "G3"})}, "models of weights .* it lacks 'g3'"),
        (FORMULA, {"response": sparse.csr_array(Y), "offset": "size"}, 'pass family="gaussian"'),
        (FORMULA, {"theta": "pooled", "family": "poisson"}, 'theta goes with family="negative_binomial"'),
        (FORMULA, {"theta": "trend", "family": "negative_binomial"}, "one of 'pooled'"),
        ("w ~ arm", {"response": None, "theta": "pooled", "family": "negative_binomial"}, "needs response="),
    ],
)
def test_calls_without_a_meaning_say_why(formula, options, cause):
    with pytest.raises(ValueError, match=cause):
        ga.fit(formula, SAMPLES, **{"response": TABLE} | options)


@pytest.mark.parametrize("library", ["list", "sparse", "dask", "torch", "jax"])
def test_arrays_of_each_library(library):
    if library in ("torch", "jax"):
        response = pytest.importorskip({"jax": "jax.numpy"}.get(library, library)).asarray(Y.astype(np.float32))
    else:
        response = {"list": Y.tolist(), "sparse": sparse.csc_array(Y), "dask": da.from_array(Y, (4, -1))}[library]
    options = {} if library == "sparse" else {"offset": "size"}
    shift = SAMPLES["size"].to_numpy() * len(options)
    fit, want = ga.fit(FORMULA, SAMPLES, response=response, **options), ga.lstsq(X, Y - shift)
    assert (
        type(fit.coef) is type(fit.predict(SAMPLES)) is (type(response) if library in ("torch", "jax") else np.ndarray)
    )
    assert_close(np.asarray(fit.wald_test("arm").pvalue), want.wald_test(np.eye(4)[2:]).pvalue, 1e-10)
    assert_close(np.asarray(fit.residuals(SAMPLES, response=response)), want.residuals(X, Y - shift), 0, 1e-11)
    assert fit.to_frame(wide=True).model.tolist() == list(range(9))
    counts = ga.fit(FORMULA, SAMPLES, response=response, family="negative_binomial", theta="pooled")
    assert_close(np.asarray(counts.theta), ga.pooled_theta(X, Y), 1e-9)


@in_each_library
def test_gaps_drop_a_sample_from_all_the_models_or_from_one(convert):
    samples, table = SHEET.assign(batch=SHEET.batch.mask(SHEET.index == 3)), TABLE.astype("Int64")
    table.loc["g1", "s7"] = pd.NA
    fit = ga.fit(FORMULA, convert(samples), response=convert(table[SHUFFLED].reset_index()))
    assert_equal(fit.nobs, [11, 10, *[11] * 7])
    for gene, rows in (0, np.delete(range(N), 3)), (1, np.delete(range(N), [3, 7])):
        assert_close(fit.coef[gene], np.linalg.lstsq(X[rows], Y[gene, rows])[0], 1e-11)


@pytest.mark.parametrize("family", [None, "poisson"])
@pytest.mark.parametrize(
    ("weights", "plain"),
    [
        ("w", SAMPLES.w.to_numpy()),
        (SAMPLES.w[SHUFFLED], SAMPLES.w.to_numpy()),
        (WEIGHTS[SHUFFLED][::-1], W),
        (to_polars(WEIGHTS[SHUFFLED][::-1].reset_index()), W),
        (W, W),
    ],
    ids=["column", "series", "table", "Polars", "array"],
)
def test_weights_and_offsets(family, weights, plain):
    fit = ga.fit(FORMULA, SAMPLES, response=TABLE, family=family, weights=weights, offset=weights)
    want = ga.glm(X, Y, family or "gaussian", weights=plain, offset=plain)
    assert_close(fit.coef, want.coef, 1e-9)
    again = {} if isinstance(weights, str) else {"offset": weights}
    assert_close(fit.predict(SAMPLES, **again), want.predict(X, plain), 1e-9)
    assert_close(fit.residuals(SAMPLES, response=TABLE[::-1], weights=W, **again), Y - want.predict(X, plain), 0, 1e-7)
    hats = fit.leverage(SAMPLES, **again, **{"weights": weights} if again else {})
    assert_close(hats, want.leverage(X, plain, offset=plain), 1e-7)
    with pytest.raises(ValueError, match="so residuals needs response= too"):
        fit.residuals(SAMPLES, **again)
    if again:
        with pytest.raises(ValueError, match="so predict needs offset= too"):
            fit.predict(SAMPLES)


def test_a_part_of_the_fit_keeps_its_names():
    fit = pickle.loads(pickle.dumps(ga.fit(FORMULA, SAMPLES, response=TABLE)))
    chosen = pd.Series(np.arange(9) > 5, GENES)
    assert fit[chosen[::-1]][::-1].to_frame(wide=True).gene.tolist() == ["g8", "g7", "g6"]
    assert fit[3].to_frame().gene.tolist() == ["g3"] * 4
    assert_close(fit[::-1].residuals(SAMPLES, response=TABLE), (Y - COEF @ X.T)[::-1], 0, 1e-11)
    assert_close(ga.fit(FORMULA, SAMPLES, response=TABLE.loc["g3", SHUFFLED]).coef, COEF[3], 1e-11)
    assert ga.fit(FORMULA, SAMPLES, response=TABLE[:0]).to_frame().empty
    assert ga.fit(FORMULA, SAMPLES, response=saved(TABLE.rename_axis(None))).to_frame().model[0] == "g0"


def test_the_recipe_for_counts_keeps_the_names():
    options = {"response": saved(TABLE[SHUFFLED]), "family": "negative_binomial", "offset": "size"}
    samples, rows = SHEET.assign(size=SHEET["size"].mask(SHEET.index == 0)), slice(1, None)
    full = ga.fit(FORMULA, samples, theta="pooled", **options).moderate()
    reduced = ga.fit("~ batch", samples, theta=pd.Series(full.theta, GENES)[::-1], **options)

    plain = {"offset": SAMPLES["size"].to_numpy()[rows]}
    family = ga.families.NegativeBinomial(ga.pooled_theta(X[rows], Y[:, rows], **plain))
    large, small = (ga.glm(X[rows, :p], Y[:, rows], family, dispersion="estimate", **plain) for p in (4, 2))
    assert_close(full.pvalue, large.moderate().pvalue, 1e-6)
    assert_close(ga.lr_test(full, reduced).pvalue, ga.lr_test(large.moderate(), small).pvalue, 1e-6)
    assert_close(full.wald_test("batch").pvalue, full.pvalue[:, 1], 1e-10)
    assert full.to_frame(wide=True).gene.tolist() == GENES


def test_a_scan_of_each_response():
    variants = WEIGHTS[SHUFFLED][:3].set_axis(pd.Index(["rs1", "rs2", "rs3"], name="variant"))
    fit = ga.fit("~ batch", SHEET, response=TABLE, over=ga.Scan(variants), offset=WEIGHTS[::-1])
    want = ga.lstsq(X[:, :2], Y - W, over=ga.Scan(W[:3]))
    assert_close(fit.coef, want.coef, 1e-11)
    assert_close(fit.wald_test("(scanned)").pvalue, want.pvalue[..., -1], 1e-9)
    predicted = fit.predict(SHEET, columns=variants[::-1], offset=WEIGHTS)
    assert_close(predicted, want.predict(X[:, :2], columns=W[:3]) + W[:, None], 1e-11)
    assert fit.to_frame(wide=True).loc[5, ["gene", "variant"]].tolist() == ["g1", "rs3"]


def test_a_factor_that_stands_for_the_intercept_is_not_tested_by_its_name():
    fit = ga.fit("~ 0 + arm + batch", SAMPLES, response=TABLE)
    with pytest.raises(ValueError, match="take the place of the intercept"):
        fit.wald_test("arm")
    assert_close(fit.wald_test(fit.names[:3]).pvalue, fit.wald_test(np.eye(4)[:3]).pvalue, 1e-12)
    assert_close(fit.wald_test("batch").pvalue, ga.lstsq(X, Y).pvalue[:, 1], 1e-9)


def test_a_term_by_its_name_is_the_f_test_of_dropping_it():
    data = pd.DataFrame({"x": rng.normal(size=40), "arm": rng.choice(list("abc"), 40), "y": rng.normal(size=40)})
    data["body mass"] = rng.normal(size=40)
    terms = ['C(arm, Treatment("b"))', "bs(x,df=4)", "`body mass`", 'C(arm, Treatment("b")):`body mass`']
    full = ga.fit("y ~ " + " + ".join(terms), data)
    for dropped in terms[1:2], terms[3:], terms[1:]:
        reduced = ga.fit("y ~ " + " + ".join(term for term in terms if term not in dropped), data)
        q = full.rank - reduced.rank
        test = full.wald_test([term.replace("`", "") for term in dropped])
        assert test.df == q
        assert_close(test.pvalue, stats.f.sf((reduced.rss - full.rss) / q / full.dispersion, q, full.df_resid), 1e-9)
    assert_close(full.wald_test("body mass", 1).statistic, (full.coef[7] - 1) / full.stderr[7], 1e-12)
    assert full.wald_test(["bs(x, df=4)", full.names[3]]).estimate.shape == (4,)
    with pytest.raises(ValueError, match=r"nothing named 'arm'; did you mean \"C\(arm.*Its terms are .* columns are"):
        full.wald_test("arm")
