"""Frames, series and xarray's arrays are paired by their labels, or refused."""

import subprocess
import sys

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import gpuaurora as ga
from tests.checks import assert_close, assert_equal

N = 30
rng = np.random.default_rng(0)
A, Y = np.column_stack([np.ones(N), rng.normal(size=(N, 2))]), rng.poisson(6, (4, N)).astype(float)
W, GROUP, TERMS, SHUFFLE = rng.uniform(0.5, 2, (4, N)), np.arange(N) % 3, ["one", "dose", "age"], rng.permutation(N)
INDEXES = {
    "default": pd.RangeIndex(N),
    "text": pd.Index([f"s{i}" for i in rng.permutation(N)]),
    "dates": pd.date_range("2020", periods=N),
    "levels": pd.MultiIndex.from_product([list("abc"), range(10)], names=["site", "visit"]),
}
TEXT = INDEXES["text"]
X = pd.DataFrame(A, TEXT, TERMS)


def shuffled(values, index=TEXT, seed=1):
    """A series, or a frame with the rows along its columns, in another order."""
    rng = np.random.default_rng(seed)
    if values.ndim == 1:
        return pd.Series(values, index).iloc[rng.permutation(N)]
    return pd.DataFrame(values, columns=index).iloc[:, rng.permutation(N)]


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
@pytest.mark.parametrize("models", [0, slice(None)], ids=["series", "frames"])
def test_the_same_labels_in_another_order_are_aligned(index, models):
    frame, y, weights = pd.DataFrame(A, index), shuffled(Y[models], index), shuffled(W[models], index, 2)
    assert_equal(ga.lstsq(frame, y, weights=weights).coef, ga.lstsq(A, Y[models], weights=W[models]).coef)
    fit, want = ga.glm(frame, y, "poisson", offset=weights), ga.glm(A, Y[models], "poisson", offset=W[models])
    assert_close(fit.coef, want.coef)
    assert_close(fit.residuals(frame, y, offset=weights), want.residuals(A, Y[models], offset=W[models]), 0, 1e-11)
    assert_close(ga.smooth(frame[1], y, lam=1.0).fitted, ga.smooth(A[:, 1], Y[models], lam=1.0).fitted)


def test_levels_of_an_index_go_by_their_names():
    index = INDEXES["levels"]
    assert_close(ga.lstsq(pd.DataFrame(A, index), shuffled(Y[0], index).swaplevel()).coef, ga.lstsq(A, Y[0]).coef)


def test_a_default_index_and_equal_labels_pair_by_position():
    want, twice = ga.lstsq(A, Y[0], weights=W[0]).coef, np.arange(N) // 2
    for rows, y, weights in (
        (X, pd.Series(Y[0]), shuffled(W[0])),
        (pd.DataFrame(A), pd.Series(Y[0], TEXT), shuffled(W[0])),
        (A, pd.Series(Y[0], TEXT), shuffled(W[0])),
        (pd.DataFrame(A, twice), pd.Series(Y[0], twice), W[0]),
    ):
        assert_close(ga.lstsq(rows, y, weights=weights).coef, want)


def test_other_labels_are_refused():
    twice = np.arange(N) // 2
    with pytest.raises(ValueError, match=r"rows of y are not labelled as those of X: it lacks 's\d+'"):
        ga.lstsq(X, pd.Series(Y[0], INDEXES["dates"]))
    with pytest.raises(ValueError, match="some occur twice"):
        ga.lstsq(pd.DataFrame(A, twice), shuffled(Y[0], twice))
    with pytest.raises(ValueError, match="it lacks 1"):
        ga.lstsq(pd.DataFrame(A)[1:], pd.Series(Y[0])[:-1].set_axis(pd.RangeIndex(2, N + 1)))
    with pytest.raises(ValueError, match=r"pass y\.T"):
        ga.lstsq(X, pd.DataFrame(Y.T, TEXT))


def test_models_and_starts_are_matched_too():
    y, weights = (pd.DataFrame(values, list("pqrs"), TEXT) for values in (Y, W))
    theta, start = pd.Series([1.0, 2, 3, 4], list("pqrs")), pd.Series([1.5, 0.1, -0.2], TERMS)
    family = ga.families.NegativeBinomial
    options = {"max_iter": 1, "on_status": "ignore"}
    fit = ga.glm(X, y, family(theta[::-1]), weights=weights[::-1], start=start[::-1], **options)
    want = ga.glm(A, Y, family(theta.to_numpy()), weights=W, start=start.to_numpy(), **options)
    assert_close(fit.coef, want.coef)
    assert_close(fit.residuals(X, y[::-1]), want.residuals(A, Y), 0, 1e-11)
    assert_close(ga.smooth(X.dose, y, lam=theta[::-1]).coef, ga.smooth(A[:, 1], Y, lam=theta.to_numpy()).coef)


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_name_the_terms_and_predict_matches_them(kind):
    def frame(*names):
        return kind({name: A[:, TERMS.index(name) if name in TERMS else 0] for name in names})

    fit = ga.lstsq(frame(*TERMS), Y)
    want = fit.predict(A)
    assert fit.names == fit[1].names == TERMS
    assert "dose" in fit.summary()
    assert_close(fit.predict(frame("age", "one", "dose")), want)
    assert_close(fit[2].predict(frame("age", "other", "one", "dose")), want[2])
    assert_close(fit.predict(pd.DataFrame(A)), want)
    assert_close(fit.wald_test(pd.Series({"age": 1, "one": 0, "dose": 0})).estimate, fit.coef[:, 2])
    for names in ("one", "dose", "Age"), ("one", "dose"):
        with pytest.raises(ValueError, match="columns of X_new are not labelled as those of the fit: it lacks 'age'"):
            fit.predict(frame(*names))


def test_names_that_repeat_or_are_numbers():
    assert ga.lstsq(pd.DataFrame(A), Y).names == ["x0", "x1", "x2"]
    fit = ga.lstsq(pd.DataFrame(A, columns=["a", "a", 7]), Y[0])
    assert list(fit.to_frame().term) == ["a", "a.1", "7"]


@pytest.mark.parametrize("layout", [ga.Groups, lambda labels: ga.Rolling(6, groups=labels)], ids=["groups", "rolling"])
def test_the_labels_of_groups_and_the_rows_of_their_methods(layout):
    y, over = pd.Series(Y[0], TEXT), layout(shuffled(GROUP))
    fit, want = ga.lstsq(X, y, over=over), ga.lstsq(A, Y[0], over=layout(GROUP))
    assert_close(fit.coef, want.coef)
    assert_close(ga.lstsq(X, y, over=over).coef, want.coef)
    assert_close(fit.predict(X.iloc[SHUFFLE]), want.predict(A)[SHUFFLE])
    for response in y, Y[0, SHUFFLE], pd.Series(Y[0, SHUFFLE]):
        assert_close(fit.residuals(X.iloc[SHUFFLE], response), want.residuals(A, Y[0])[SHUFFLE], 0, 1e-12)
    with pytest.raises(ValueError, match="as those of the fit"):
        fit.predict(X.set_axis(INDEXES["dates"]))
    if layout is ga.Groups:
        assert_close(fit.predict(X.iloc[SHUFFLE], groups=shuffled(GROUP)), want.predict(A)[SHUFFLE])


def test_the_columns_of_a_scan():
    columns, want = shuffled(W), ga.lstsq(A, Y[0], over=ga.Scan(W))
    fit = ga.lstsq(X, Y[0], over=ga.Scan(columns))
    assert_close(fit.coef, want.coef)
    assert fit.names == [*TERMS, "(scanned)"]
    assert_close(fit.predict(X[TERMS[::-1]], columns=columns[::-1]), want.predict(A, columns=W))
    assert_close(fit[1].predict(X.assign(snp=W[1])[["snp", *TERMS]]), want.predict(A, columns=W)[1])
    assert_close(ga.fit("y ~ dose + age", X.assign(y=Y[0]), over=ga.Scan(columns)).coef, want.coef)


def test_a_lazy_fit_keeps_the_names():
    fit, want = ga.lstsq(X, da.from_array(Y, (2, -1)), weights=shuffled(W[0])), ga.lstsq(A, Y, weights=W[0])
    assert fit.names == fit[1:].compute().names == fit.persist().names == TERMS
    assert_close(fit.predict(X[TERMS[::-1]]).compute(), want.predict(A))
    assert_close(fit.compute().predict(X[TERMS[::-1]]), want.predict(A))


def cube(values, lazy=False):
    coords = {"lat": [10.0, 20.0], "lon": [1.0, 2.0], "time": INDEXES["dates"]}
    array = xr.DataArray(values.reshape(2, 2, N), coords, ("lat", "lon", "time"))
    return array.chunk(lat=1) if lazy else array


@pytest.mark.parametrize("lazy", [False, True], ids=["in memory", "lazy"])
def test_dimensions_and_coordinates_go_by_name(lazy):
    y, weights, plain = cube(Y, lazy), cube(W, lazy), Y.reshape(2, 2, N)
    want = ga.lstsq(A, plain, weights=W.reshape(2, 2, N))
    design = xr.DataArray(A, {"time": INDEXES["dates"], "term": TERMS}, ("time", "term"))
    for other in weights.transpose("lon", "lat", "time"), weights.transpose("time", ...)[::-1, ::-1]:
        assert_close(ga.lstsq(A, y, weights=other).coef, want.coef)
        fit = ga.lstsq(design, y.transpose("time", ...), weights=other)
        assert_close(fit.coef, want.coef)
    assert fit.names == TERMS
    assert_close(fit.residuals(design[:, ::-1], y.transpose("lon", "lat", "time")), want.residuals(A, plain), 0, 1e-12)
    by_latitude = ga.lstsq(A, plain, weights=W.reshape(2, 2, N)[:, :1])
    assert_close(ga.lstsq(A, y, weights=weights.isel(lon=0)).coef, by_latitude.coef)


def test_dimensions_or_coordinates_that_disagree_are_refused():
    y, weights = cube(Y), cube(W)
    for other, words in (
        (weights.rename(lon="x"), "the models of weights lie along"),
        (weights.rename(time="t"), "y has its rows along 'time'"),
        (weights.assign_coords(lat=[10.0, 30.0]), "coordinates of weights along 'lat' .* it lacks 20.0"),
    ):
        with pytest.raises(ValueError, match=words):
            ga.lstsq(A, y, weights=other)
    assert_equal(ga.lstsq(xr.DataArray(A), xr.DataArray(Y)).coef, ga.lstsq(A, Y).coef)


@pytest.mark.parametrize("call", [ga.lstsq, ga.glm])
@pytest.mark.parametrize(
    "kind",
    [pd.DataFrame, pl.DataFrame, pa.table, lambda columns: pd.DataFrame(columns).astype({"a": "Float32"})],
    ids=["pandas", "polars", "arrow", "nullable"],
)
def test_single_precision_columns_beside_others(call, kind):
    a, b = A[:, 1:].T.astype(np.float32)
    frame = kind({"one": np.ones(N), "count": np.arange(N), "a": a, "b": b, "sum": a + b})
    fit = call(frame, Y[0], on_status="ignore")
    assert fit.status == ga.Status.RANK_DEFICIENT
    assert_equal(fit.aliased, [0, 0, 0, 0, 1])
    # Columns that float32 cannot hold keep every digit, and are not aliased at its tolerance.
    columns = {"one": np.ones(N), "seconds": 1.7e9 + np.arange(N), "a": a, "b": W[0], "sum": (a + W[0]).astype("f4")}
    fit, want = call(kind(columns), Y[0], on_status="ignore"), call(np.column_stack([*columns.values()])[:, :4], Y[0])
    assert_equal(fit.aliased, [0, 0, 0, 0, 1])
    assert_close(fit.coef[:4], want.coef, 1e-6)


def test_arrays_import_no_library_of_frames():
    program = (
        "import sys, gpuaurora as ga;"
        "ga.lstsq([[1], [2]], [1, 2], over=ga.Groups([0, 0]), device='cpu').predict([[1], [3]]);"
        "assert not {'pandas', 'xarray', 'polars', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "bare", [{"weights": W[0]}, {"over": ga.Groups(GROUP)}, {"over": ga.Rolling(9, groups=GROUP)}, {"over": ga.Scan(Y)}]
)
def test_an_array_is_refused_between_two_orders_of_the_rows(bare):
    index = pd.Index([f"r{i}" for i in range(N)])
    with pytest.raises(ValueError, match=f"{next(iter(bare))} has no labels"):
        ga.lstsq(pd.DataFrame(A, index), pd.Series(Y[0], index).sort_values(), **bare)


GENES = pd.DataFrame(Y, pd.Index(list("pqrs"), name="gene"), TEXT)


def keys(fit):
    frame = fit.to_frame(wide=True)
    return frame.loc[:, : frame.filter(like="coef").columns[0]].iloc[:, :-1].to_dict("list")


def test_labels_name_the_models_in_a_frame():
    fit = ga.lstsq(X, GENES)
    assert fit.to_frame().gene.tolist() == list("pppqqqrrrsss")
    assert keys(fit[[3, 1]]) == {"gene": ["s", "q"]}
    assert keys(ga.lstsq(X, GENES.rename_axis(None))) == {"model": list("pqrs")}
    assert keys(ga.lstsq(X, GENES.rename_axis("status"))) == {"status_key": list("pqrs")}
    assert keys(ga.lstsq(X, GENES.reset_index(drop=True))) == {"model": [0, 1, 2, 3]}
    levels = pd.MultiIndex.from_product([["a", "b"], [7, 8]], names=["site", "visit"])
    assert keys(ga.lstsq(X, GENES.set_axis(levels))[1:]) == {"site": list("abb"), "visit": [8, 7, 8]}
    assert keys(ga.lstsq(A, GENES, over=ga.Rolling(6))[1:3, -1]) == {"gene": ["q", "r"], "model_1": [N - 1] * 2}
    for lazy in False, True:
        assert keys(ga.lstsq(A, cube(Y, lazy))[1]) == {"lat": [20, 20], "lon": [1, 2]}


def test_labels_name_the_traits_and_the_columns_of_a_scan():
    columns = shuffled(W[:2]).set_axis(pd.Index(["rs1", "rs2"], name="variant"))
    assert keys(ga.lstsq(X, Y[0], over=ga.Scan(columns))) == {"variant": ["rs1", "rs2"]}
    fit = ga.lstsq(X, GENES, over=ga.Scan(columns))
    assert keys(fit) == {"gene": list("ppqqrrss"), "variant": ["rs1", "rs2"] * 4}
    assert keys(fit[np.eye(4, 2, -2, bool)]) == {"gene": ["r", "s"], "variant": ["rs1", "rs2"]}
    assert keys(fit[:2, 1]) == {"gene": ["p", "q"], "variant": ["rs2", "rs2"]}
    assert_close(fit[::-1].residuals(X, GENES, columns=columns), fit.residuals(A, Y, columns=W[:2])[::-1], 0, 1e-12)
    paired = ga.lstsq(X, GENES, over=ga.Scan(W[:2], terms="scanned", pairs=([3, 0], [0, 1])))
    assert keys(paired) == {"gene": ["s", "p"], "model_1": [0, 1]}


@pytest.mark.parametrize("y", [Y, da.from_array(Y, (2, -1))], ids=["in memory", "lazy"])
def test_a_wald_test_takes_the_names_of_columns(y):
    fit, want = ga.lstsq(X, y), ga.lstsq(A, Y)
    assert_close(fit.wald_test("age").statistic, want.statistic[:, 2])
    assert_close(want.wald_test("x2").statistic, want.statistic[:, 2])
    for names in ["age", "dose"], X.columns[:0:-1], np.array(["age", "dose", "age"]):
        assert_close(fit.wald_test(names, [1, 0]).pvalue, want.wald_test(np.eye(3)[:0:-1], [1, 0]).pvalue)
    with pytest.raises(ValueError, match=r"nothing named 'Dose'; did you mean 'dose'\? Its columns are \['one'"):
        fit.wald_test(["age", "Dose"])
