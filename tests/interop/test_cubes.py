"""xarray's cubes are fitted along the dimension that `dim` names, and come back as datasets."""

import itertools
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.dask.helpers import NothingRuns

N = 12  # as many dates as pixels along x, so that no check of shapes can tell the two apart
rng = np.random.default_rng(0)
DATES, TERMS = pd.date_range("2020", periods=N, freq="MS"), ["one", "dose", "age"]
A = np.column_stack([np.ones(N), rng.normal(size=(N, 2))])
Y, W = rng.poisson(6, (3, N, N)).astype(float), rng.uniform(0.5, 2, (3, N, N))
COORDS = {
    "y": ("y", [30.0, 20.0, 10.0], {"units": "m"}),
    "x": np.arange(N) * 10.0,
    "time": DATES,
    "lat": (("y", "x"), rng.normal(size=(3, N))),
    "orbit": ("time", np.arange(N) // 3),
    "crs": ((), 0, {"crs_wkt": "a projection"}),
}
CUBE, WEIGHTS = (
    xr.DataArray(values, COORDS, ("y", "x", "time"), attrs={"grid_mapping": "crs"}).transpose("time", ...)
    for values in (Y, W)
)
X = xr.DataArray(A, {"time": DATES, "column": TERMS})
SHUFFLE = rng.permutation(N)
# Each is a call on a design, a response, weights and labels of the rows.
CALLS = {
    "weights": lambda X, y, w, labels, **dim: ga.lstsq(X, y, weights=w, **dim),
    "ar1": lambda X, y, w, labels, **dim: ga.lstsq(X, y, errors="ar1", **dim),
    "cluster": lambda X, y, w, labels, **dim: ga.lstsq(X, y, cov_type="cluster", cluster=labels, **dim),
    "offset": lambda X, y, w, labels, **dim: ga.glm(X, y, "poisson", offset=w, **dim),
    "windows": lambda X, y, w, labels, **dim: ga.lstsq(X, y, over=ga.Rolling(5, groups=labels // 2), **dim),
}


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch, request):
    if not {"backend", "gpu"} & set(request.fixturenames):
        monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_transposing_changes_no_result(call):
    want = call(A, Y, W, CUBE.orbit.values)
    for order in itertools.permutations(CUBE.dims):
        weights = WEIGHTS.isel(time=SHUFFLE, x=SHUFFLE).transpose(*order[::-1])
        fit = call(X.T, CUBE.transpose(*order), weights, CUBE.orbit[SHUFFLE], dim="time")
        found = fit.to_dataset().transpose("y", "x", ..., "term")
        for name in found.data_vars:
            assert_equal(found[name].values, getattr(want, name))
        assert list(found.term.values) == TERMS
        for name in "y", "x", "lat", "crs":
            xr.testing.assert_identical(found[name].variable, CUBE[name].variable)
        assert ("orbit" in found.coords) == (len(fit.shape) == 3)


def test_every_backend_reads_a_cube_in_place(backend):
    found = ga.lstsq(X, CUBE.copy(data=np.ascontiguousarray(CUBE)), dim="time").to_dataset()
    assert_close(found.coef.values, Y @ np.linalg.pinv(A).T, 1e-11)


def test_the_kinds_of_design():
    want = ga.lstsq(A, Y).coef
    table = X.to_dataset("column").assign(one=1)
    each = X.broadcast_like(CUBE.x).transpose("column", "x", "time")
    for design in A, X.to_pandas()[::-1], table, each, each.rename(column="term"):
        fit = ga.lstsq(design, CUBE, dim="time")
        assert_close(fit.to_dataset().coef.transpose("y", "x", "term").values, want, 1e-11)
        assert design is A or fit.names == TERMS
    assert ga.lstsq(table.dose, CUBE, dim="time").names == ["dose"]
    assert_equal(ga.lstsq(A, xr.DataArray(CUBE.values), dim="dim_0").coef, want)


def test_without_dim_a_cube_is_never_fitted_along_space():
    want = ga.lstsq(A, Y).coef
    assert_equal(ga.lstsq(X, CUBE).coef, want)
    assert_equal(ga.lstsq(A, CUBE.transpose(..., "time")).coef, want)
    bare, designs = CUBE.drop_vars(COORDS), X.broadcast_like(CUBE).transpose("time", "y", "x", "column")
    for design, cube in (
        (A, CUBE),
        (A, CUBE[..., :5]),
        (A, CUBE.rename(time="a", y="b", x="c")),
        (A, bare.rename(time="band")),
        (designs, CUBE),
    ):
        with pytest.raises(ValueError, match=f"dim='{cube.dims[0]}'"):
            ga.lstsq(design, cube)
    with pytest.raises(ValueError, match="dim='time'"):
        ga.smooth(np.arange(N), CUBE)
    with pytest.warns(UserWarning, match="puts the rows along 'x'"):
        by_date = ga.lstsq(A, CUBE.isel(y=0))
    assert_equal(by_date.coef, ga.lstsq(A, CUBE.isel(y=0), dim="x").coef)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dim": "t"}, "dim is 't', but the dimensions of X are"),
        ({"X": A, "y": Y}, "no input is an xarray DataArray"),
        ({"X": WEIGHTS}, "X needs a dimension of its own for the terms"),
        ({"weights": WEIGHTS.isel(time=0)}, "rows along 'time', but the dimensions of weights are"),
        ({"weights": WEIGHTS.rename(x="z")}, "the models of weights lie along"),
        ({"weights": WEIGHTS.isel(y=[0])}, "y has 3 entries along 'y', and weights has 1"),
        ({"weights": WEIGHTS.assign_coords(x=WEIGHTS.x + 5)}, "coordinates of weights along 'x' .* it lacks 0.0"),
        ({"weights": WEIGHTS.assign_coords(lat=-CUBE.lat).drop_vars("x")}, "coordinate 'lat' of weights differs"),
        ({"weights": W}, "weights has the shape .* make it a DataArray"),
        ({"X": X[1:]}, "X has 11 entries along 'time', and y has 12"),
        ({"X": X.assign_coords(time=DATES.shift(1, "D"))}, "rows of y are not labelled as those of X"),
        ({"X": X.assign_coords(time=range(N)), "y": CUBE.assign_coords(time=range(1, N + 1))}, "it lacks 0"),
        ({"cov_type": "cluster", "cluster": CUBE.x}, "the dimensions of cluster are"),
    ],
)
def test_inputs_that_disagree_are_refused(changes, words):
    with pytest.raises(ValueError, match=words):
        ga.lstsq(**{"X": X, "y": CUBE, "dim": "time"} | changes)


@pytest.mark.parametrize("times", [DATES, pd.Index(2020 + np.arange(N) / 12)], ids=["dates", "years"])
def test_times_out_of_order_are_refused_where_the_order_matters(times):
    def cube(times):
        return CUBE.assign_coords(time=times)

    unsorted, repeated, missing = times[SHUFFLE], times[np.arange(N) // 2], times.where(np.arange(N) != 4)
    for options in {"errors": "ar1"}, {"cov_type": "HAC", "lags": 2}:
        for bad, words in (unsorted, "goes back to .*sortby"), (repeated, "repeats"), (missing, "missing in row 4"):
            with pytest.raises(ValueError, match=words):
                ga.lstsq(A, cube(bad), dim="time", **options)
    with pytest.raises(ValueError, match="goes back to"):
        ga.lstsq(A, cube(times[::-1]), dim="time", over=ga.Rolling(5))
    assert_close(
        ga.lstsq(A[::-1], cube(times)[::-1], dim="time", errors="ar1").rho, ga.lstsq(A, Y, errors="ar1").rho, 0, 1e-5
    )
    for bad in unsorted, repeated, missing:
        assert_equal(ga.lstsq(A, cube(bad), dim="time").coef, ga.lstsq(A, Y).coef)


@pytest.mark.parametrize("lazy", [False, True], ids=["in memory", "lazy"])
def test_methods_take_and_give_dimensions(lazy):
    fit, want = ga.lstsq(X, CUBE.chunk(x=5) if lazy else CUBE, dim="time"), ga.lstsq(A, Y)
    residuals = fit.residuals(X.T[::-1], CUBE.isel(x=SHUFFLE).T)
    assert isinstance(residuals.data, da.Array) == lazy
    xr.testing.assert_allclose(residuals, CUBE.transpose(..., "time").copy(data=want.residuals(A, Y)))
    xr.testing.assert_allclose(fit.predict(X[:4].T), (CUBE - residuals)[:4].transpose(..., "time").drop_vars("orbit"))
    part = fit[::-1, 2:5]
    xr.testing.assert_allclose(part.residuals(A, CUBE[..., 2:5]), residuals[::-1, 2:5])
    assert_close(fit.predict(A), want.predict(A))
    mask = CUBE.lat > 0
    assert_equal(fit[mask.T[::-1]].coef, want.coef[mask.values])
    assert_equal(fit[CUBE.x[::-1] > 30].coef, want.coef[:, 4:])
    with pytest.raises(ValueError, match="transpose"):
        ga.lr_test(fit[:, :3], ga.lstsq(X[:, :2], CUBE[..., :3].T, dim="time"))
    with pytest.raises(ValueError, match="the fit has 3 entries along 'y', and y has 1"):
        fit.residuals(X, CUBE[:, :1])


def test_a_variable_of_dates_is_named():
    with pytest.raises(TypeError, match="variable 'trend' holds datetime64"):
        ga.lstsq(xr.Dataset({"level": 1, "trend": CUBE.time}), CUBE, dim="time")


def test_inputs_for_each_model_go_by_name():
    theta, family = WEIGHTS.isel(time=0), ga.families.NegativeBinomial
    start = ga.glm(X, CUBE, "poisson", dim="time").to_dataset().coef
    fit = ga.glm(X, CUBE, family(theta.T), start=start.T, dim="time")
    assert_equal(fit.coef, ga.glm(A, Y, family(theta.values), start=start.values).coef)
    options = {"over": ga.Rolling(10), "on_status": "ignore"}
    fit = ga.glm(X, CUBE, family(WEIGHTS[::-1]), dim="time", **options)
    assert_equal(fit.coef, ga.glm(A, Y, family(W), **options).coef)


def test_a_smooth_has_its_fitted_values_along_the_rows():
    lam, days = WEIGHTS.isel(time=0), xr.DataArray(np.arange(N), {"time": DATES})
    fit, want = ga.smooth(days, CUBE.T, lam=lam, dim="time"), ga.smooth(np.arange(N), Y, lam=lam.values)
    found = fit.to_dataset().transpose("y", "x", ...)
    xr.testing.assert_equal(found.fitted, CUBE.transpose(..., "time").copy(data=want.fitted))
    assert_equal(found.edf.values, want.edf)
    assert (found.coef.dims[-1], found.knots.dims[-1]) == ("term", "knot")
    xr.testing.assert_allclose(fit.predict(days).transpose("y", ...), found.fitted.drop_vars("orbit"))
    assert set(ga.smooth(days, CUBE, keep="lam").to_dataset().variables) == {"lam", "status", "x", "y", "lat", "crs"}
    assert want[0].to_dataset().fitted.dims == ("model", "row")


@pytest.mark.parametrize(
    ("index", "dims"),
    [
        (np.s_[1], ("x", "time")),
        (np.s_[::-1, 2:3], ("y", "x", "time")),
        (np.s_[..., -1], ("y", "x")),
        (np.s_[:, [4, 1]], ("y", "x", "time")),
        (np.s_[0, :, [7, 9]], ("time", "x")),
        (np.s_[[0, 2], [3, 1]], ("model", "time")),
        (np.s_[Y[..., 0] > 6], ("model", "time")),
        (np.s_[None, 2, 3, 8], ("model",)),
        (np.s_[2, 3, 8], ()),
    ],
)
def test_a_part_of_a_fit_has_its_own_coordinates(index, dims):
    fit = ga.lstsq(X, CUBE, dim="time", over=ga.Rolling(5))
    whole, part = fit.to_dataset(), pickle.loads(pickle.dumps(fit[index])).to_dataset()
    assert part.rss.dims == dims
    for name in "rss", "y", "x", "time", "lat", "orbit":
        want = whole[name].broadcast_like(whole.rss).transpose(*whole.rss.dims).values[index]
        assert_equal(part[name].broadcast_like(part.rss).transpose(*dims).values.astype(float), want.astype(float))


def test_an_empty_part():
    assert ga.lstsq(X, CUBE, dim="time")[:0].to_dataset().coef.shape == (0, N, 3)


def other_fits():
    """Fits of anything but a cube, with the dimensions and some coordinates of their `rss`."""
    zoned, arms = DATES.tz_localize("Europe/Paris").rename("day"), np.array(list("ab") * (N // 2))
    frame, genes = pd.DataFrame(A, zoned, TERMS), pd.DataFrame(Y[:, 0], pd.Index(list("pqr"), name="gene"), zoned)
    levels = pd.MultiIndex.from_arrays([list("aab"), [1, 2, 1]], names=["site", "rank"])
    table = frame.assign(y=Y[0, 0], arm=pd.Categorical(arms), when=DATES).reset_index(drop=True)
    variants = xr.DataArray(W[0, :2].T, {"time": DATES, "variant": ["rs1", "rs2"]})
    yield ga.lstsq(A, Y[0, 0]), (), {}
    yield ga.lstsq(A, Y), ("model_0", "model_1"), {}
    yield ga.lstsq(A, Y[0], over=ga.Rolling(5)), ("model", "window"), {}
    yield ga.lstsq(A, Y[0, 0], over=ga.Groups(arms))[::-1], ("group",), {"group": ["b", "a"]}
    yield ga.lstsq(frame, genes)[[2, 0]], ("gene",), {"gene": ["r", "p"]}
    yield ga.lstsq(frame, genes.set_axis(levels)), ("model",), {"site": list("aab"), "rank_key": [1, 2, 1]}
    yield ga.lstsq(frame, genes, over=ga.Rolling(5)), ("gene", "day"), {"day": zoned.tz_convert(None)}
    yield ga.lstsq(X, CUBE[:, 0, 0], dim="time", over=ga.Groups(CUBE.orbit // 2)), ("group",), {"group": [0, 1], "x": 0}
    scan = {"X": X[:, :2], "y": CUBE[..., 0], "dim": "time"}
    yield ga.lstsq(**scan, over=ga.Scan(variants)), ("y", "variant"), {"variant": ["rs1", "rs2"], "y": [30, 20, 10]}
    pairs = ga.Scan(variants, terms="scanned", pairs=([2, 0], [0, 0]))
    yield ga.lstsq(**scan, over=pairs), ("model",), {"variant": ["rs1", "rs1"], "y": [10, 30]}
    yield ga.fit("y ~ dose + age", table, by="arm")[::-1], ("arm",), {"arm": ["b", "a"]}
    yield ga.fit("y ~ dose + age", pl.from_pandas(table), by="arm"), ("arm",), {"arm": ["a", "b"]}
    windows = ga.fit("y ~ dose + age", table, by="arm", order_by="when", over=ga.Rolling(5))
    yield windows, ("window",), {"arm": arms, "when": DATES.values}
    yield ga.fit("y ~ dose + age", table.set_index("when"), over=ga.Rolling(5)), ("window",), {"when": DATES.values}
    yield ga.fit("~ dose + age", frame, response=genes), ("gene",), {"gene": list("pqr")}


def test_the_datasets_of_other_fits_are_named_and_can_be_saved(tmp_path):
    for fit, dims, coords in other_fits():
        found = fit.to_dataset()
        assert (found.status.dims, found.coef.dims) == (dims, (*dims, "term"))
        assert_equal(found.coef.values, fit.coef)
        for name, values in coords.items():
            assert np.array_equal(found[name].values, values)
        found.to_netcdf(tmp_path / "fit.nc")
        xr.testing.assert_equal(xr.load_dataset(tmp_path / "fit.nc"), found)


def test_keep_chooses_the_fields_and_the_dataset_shares_no_memory():
    fit = ga.lstsq(A, CUBE, dim="time", keep=("cov", "rss"))
    found = fit.to_dataset(TERMS)
    assert set(found.data_vars) == {"cov", "rss", "status"}
    assert_equal(found["cov"].sel(term="dose", term_2="age").values, fit.cov[..., 1, 2])
    found.rss.values[...] = found.lat.values[...] = 0
    assert fit.to_dataset().rss.all()
    assert fit.to_dataset().lat.all()


def test_a_lazy_cube_gives_a_lazy_dataset_that_can_be_saved(tmp_path):
    CUBE.chunk(time=5, x=5).to_dataset(name="index").to_zarr(tmp_path / "cube", consolidated=False)
    cube = xr.open_zarr(tmp_path / "cube", consolidated=False)["index"]
    with NothingRuns():
        found = ga.lstsq(X, cube, weights=WEIGHTS.chunk(x=4), dim="time")[:, 1:].to_dataset()
    want = ga.lstsq(X, CUBE, weights=WEIGHTS, dim="time").to_dataset().isel(x=slice(1, None))
    assert all(isinstance(each.data, da.Array) for each in found.data_vars.values())
    found.to_zarr(tmp_path / "fit", consolidated=False)
    saved = xr.open_zarr(tmp_path / "fit", consolidated=False)
    xr.testing.assert_equal(saved.set_coords("crs"), want)
    assert saved.coef.grid_mapping == "crs"
    assert saved.status.flag_meanings.split()[ga.Status.TOO_FEW_ROWS] == "TOO_FEW_ROWS"


def test_chunks_on_a_gpu_give_a_dataset_on_the_host(gpu):
    cube = xr.DataArray(da.from_array(gpu.put(Y), (2, -1, -1), asarray=False), dims=("y", "x", "time"))
    found = ga.lstsq(A, cube, dim="time", keep="coef").to_dataset().compute()
    assert type(found.coef.data) is np.ndarray
    assert_close(found.coef.data, ga.lstsq(A, Y).coef, 1e-11)
