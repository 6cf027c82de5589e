"""Curves from pandas, xarray, Dask, PyTorch and JAX."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.curves.fitting import FIELDS, START, decay, decays

T, Y, W = decays(6)
NAMES = ["size", "rate", "floor"]


def in_two_parts(x, size, rate, floor):
    return decay(x[0] + x[1], size, rate, floor)


@pytest.fixture
def want():
    return ga.curve_fit(decay, T, Y, START, weights=W)


def test_pandas_is_matched_by_rows_models_and_parameters(want):
    y, w = (pd.DataFrame(each, list("uvwxyz"), [f"r{i}" for i in range(23)]) for each in (Y, W))
    t, p0 = pd.Series(T, y.columns), pd.Series(START, NAMES)
    lower = pd.DataFrame(0.0, y.index, NAMES)
    fit = ga.curve_fit(in_two_parts, (t / 2, t[::-1] / 2), y, p0[::-1], weights=w.iloc[::-1, ::-1], bounds=(lower, 99))
    assert_same_fit(fit, want, FIELDS, 1e-9)
    assert_close(fit.residuals((t, 0), y.iloc[::-1, ::-1]), want.residuals(T, Y), 0, 1e-9)
    lower.loc["u", "floor"] = 5
    frame = ga.curve_fit(decay, t, y, p0, bounds=(lower.iloc[::-1, ::-1], 99), on_status="ignore").to_frame()
    assert frame.set_index(["model", "term"]).coef["u", "floor"] == 5
    with pytest.raises(ValueError, match="the model's parameters are"):
        ga.curve_fit(decay, t, y, p0.rename({"rate": "k"}))
    for labels in ["SIZE", "RATE", "FLOOR"], list("uvw"), [7, 8, 9]:
        with pytest.raises(ValueError, match="upper is labelled"):
            ga.curve_fit(decay, t, y[:3], START, bounds=(0, pd.Series(99, labels)))


def test_a_long_frame_by_groups_finds_its_rows_in_any_order(want):
    frame = pd.DataFrame({"t": np.tile(T, 6), "y": Y.ravel(), "w": W.ravel(), "well": np.repeat(list("uvwxyz"), 23)})
    p0 = pd.DataFrame(want.coef, list("uvwxyz"), NAMES)[::-1]
    fit = ga.curve_fit(decay, frame.t, frame.y, p0, weights=frame.w, over=ga.Groups(frame.well))
    assert_same_fit(fit, want, FIELDS, 1e-7)
    assert not fit.n_iter.any()  # each group had its own start
    with pytest.raises(ValueError, match="label of each group"):
        ga.curve_fit(decay, frame.t, frame.y, p0.rename({"u": "a"}), over=ga.Groups(frame.well))
    assert_close(fit.residuals(frame.t[::-1], frame.y), want.residuals(T, Y).ravel()[::-1], 0, 1e-8)


@pytest.mark.parametrize("chunks", [None, {"echo": 10, "row": 1}])
def test_a_cube_keeps_its_dimensions(want, chunks):
    coords = {"row": [5, 7], "column": [1, 2, 3], "echo": T}
    cube, weights = (xr.DataArray(each.reshape(2, 3, 23), coords).T for each in (Y, W))
    p0 = xr.DataArray(np.tile(START[::-1, None], 2), {"term": NAMES[::-1], "row": [7, 5]})
    fit = ga.curve_fit(decay, cube.echo, cube.chunk(chunks) if chunks else cube, p0, weights=weights, dim="echo")
    maps = fit.to_dataset()
    assert (maps.coef.chunks is None) == (chunks is None)
    assert maps.term.values.tolist() == NAMES
    assert_close(maps.coef.transpose("row", "column", "term"), want.coef.reshape(2, 3, 3), 1e-9)
    for got, values in [
        (fit.predict_interval(cube.echo)[0], want.predict_interval(T)[0]),
        (fit.residuals(cube.echo, cube), want.residuals(T, Y)),
    ]:
        assert_close(got.transpose(*coords), values.reshape(2, 3, 23), 0, 1e-9)


def test_starts_and_bounds_of_a_cube_may_be_datasets(want):
    cube, weights = (xr.DataArray(each, {"well": list("uvwxyz"), "echo": T}) for each in (Y, W))
    top = cube.max("echo")
    p0, upper = xr.Dataset({"floor": 0.5, "size": top, "rate": 1}), xr.Dataset({"rate": 9, "size": 2 * top, "floor": 9})
    for start in p0, p0.to_dataarray():
        fit = ga.curve_fit(decay, cube.echo, cube, start, weights=weights, bounds=(0, upper), dim="echo")
        assert_close(fit.coef, want.coef, 1e-7)
    with pytest.raises(ValueError, match=r"no dimension for the parameters.*xr.Dataset"):
        ga.curve_fit(decay, cube.echo, cube, START, bounds=(0, top), dim="echo")


def test_frames_of_one_column_are_vectors(want):
    t, y, w = (pd.DataFrame({"only": each}) for each in (T, Y[0], W[0]))
    assert_same_fit(ga.curve_fit(decay, t, y, START, weights=w), want[0], FIELDS)


@pytest.mark.parametrize("chunks", [None, 2])
def test_a_cube_takes_a_predictor_for_each_model(want, chunks):
    cube, weights = (xr.DataArray(each, {"well": list("uvwxyz"), "echo": T}) for each in (Y, W))
    delay = cube.isel(echo=0) / 10
    delay = delay.chunk(chunks) if chunks else delay
    x = cube.echo - delay, delay[::-1]
    fit = ga.curve_fit(in_two_parts, x, cube.T, START, weights=weights, dim="echo")
    assert_close(fit.coef, want.coef, 1e-9)
    assert_close(fit.predict(x), want.predict(T), 1e-9)


def test_blocks_of_models_give_a_lazy_fit(want):
    y, p0, half = da.from_array(Y, (4, -1)), da.from_array(np.tile(START, (6, 1)), 2), da.from_array(T / 2)
    lazy = ga.curve_fit(in_two_parts, (T / 2, half), y, p0, weights=W, bounds=(-99, [99, 99, 99]))
    assert lazy.names == NAMES
    assert_same_fit(lazy.compute(), want, FIELDS)
    assert_equal(lazy.predict_stderr((half, half)).compute(), want.predict_stderr(T))
    assert_equal(lazy.predict((1, 1)).compute(), want.predict(2))
    assert_equal(lazy.leverage((T, 0), W).compute(), want.leverage(T, W))
    assert_equal(want.residuals(T, y).compute(), want.residuals(T, Y))
    level = ga.lstsq(np.ones((23, 1)), Y, weights=W)
    assert_close(ga.lr_test(lazy, level).pvalue.compute(), ga.lr_test(want, level).pvalue)


@pytest.mark.parametrize(("over", "cov_type"), [(None, "HC1"), (ga.Groups(np.arange(300) % 2), "nonrobust")])
def test_blocks_of_rows_are_read_in_passes(over, cov_type):
    t, (y,), _ = decays(1, 300)
    fit = ga.curve_fit(in_two_parts, (t, 0), da.from_array(y, 110), START, over=over, cov_type=cov_type)
    assert_same_fit(fit, ga.curve_fit(decay, t, y, START, over=over, cov_type=cov_type), FIELDS, 1e-8)


@pytest.mark.parametrize("name", ["torch", "jax.numpy"])
def test_results_come_back_in_the_inputs_library(name):
    library = pytest.importorskip(name)
    t, y, p0 = (library.asarray(each.astype(np.float32)) for each in (T, Y, START))
    fit = ga.curve_fit(in_two_parts, (t / 2, t / 2), y, p0, bounds=(0 * p0, 99))
    want = ga.curve_fit(decay, np.asarray(t), np.asarray(y), START)
    for got, values in (
        (fit.coef, want.coef),
        (fit.predict_interval((t, 0))[1], want.predict_interval(np.asarray(t))[1]),
    ):
        assert isinstance(got, type(y))
        assert_close(got.tolist(), values, 1e-6)
