"""Chunks along the batch give lazy fields, which equal those of one call in memory to the last bit."""

import inspect
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc
import typing
from pathlib import Path

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

import gpuaurora as ga
from gpuaurora._dask import partial_call
from tests.checks import assert_equal
from tests.dask.helpers import NothingRuns, assert_lazy, assert_same, cut, troubled, uneven
from tests.fitting import problem

QUIET = {"on_status": "ignore"}


@pytest.fixture
def fitted(monkeypatch):
    """The batch shape of each block that has been fitted."""
    shapes, run = [], partial_call.run
    monkeypatch.setattr(partial_call, "run", lambda plan: shapes.append(plan.rows.batch) or run(plan))
    return shapes


def test_lstsq_has_the_library_of_its_chunks(backend):
    X, y, weights = troubled()
    with NothingRuns():
        fit = ga.lstsq(cut(X, 3, backend=backend), cut(y, (1, 0, 6), backend=backend), weights=weights)
    want = ga.lstsq(backend.put(X), backend.put(y), weights=weights, **QUIET)
    assert_same(fit, want)
    assert_lazy(fit.coef, want.coef, backend)
    whole = fit.compute()
    assert (type(whole), whole.device) == (ga.LinearFit, want.device)
    assert_equal(backend.get(whole.cov), backend.get(want.cov))


def test_host_chunks_can_be_fitted_on_the_gpu_and_device_arrays_can_join_them(gpu):
    X, y, _ = problem()
    fit = ga.lstsq(cut(X, 2), y)
    assert_lazy(fit.stderr, ga.lstsq(X, y).stderr)
    assert fit.compute().device == "cuda:0"
    assert_lazy(ga.lstsq(cut(X, 2), gpu.put(y)).coef, ga.lstsq(X, y).coef, gpu)


SHAPES = [  # the batch axes of X, y and the weights
    ((6,), (6,), None),
    ((), (6,), None),
    ((), (6,), ()),
    ((), (), (6,)),
    ((3, 1), (3, 4), None),
    ((1, 4), (3, 1), (4,)),
    ((1, 1), (3, 4), (1,)),
]
OPTIONS = [{}, {"method": "svd"}, {"method": "cholesky", "cov_type": "HC3"}, {"pivoting": "norm"}, {"refine": False}]


@pytest.mark.parametrize("seed", range(14))
def test_any_mix_of_chunkings_and_broadcasts(seed):
    rng = np.random.default_rng(seed)
    shapes = SHAPES[seed % len(SHAPES)]
    arrays = [None if shape is None else problem(shape, seed=seed)[role] for role, shape in enumerate(shapes)]
    if seed % 2:
        arrays[0][..., 2] = 1 - arrays[0][..., 1]
    arrays[1].flat[7] = np.nan
    options = OPTIONS[seed % len(OPTIONS)] | {"nan_policy": rng.choice(["omit", "propagate"]).item()}
    lazy = [
        array
        if shape is None or (role != 1 and rng.random() < 0.3)
        else cut(array, *(1 if seed < 7 else uneven(rng, size) for size in shape))
        for role, (shape, array) in enumerate(zip(shapes, arrays, strict=True))
    ]
    fit = ga.lstsq(*lazy[:2], weights=lazy[2], **options)
    want = ga.lstsq(*arrays[:2], weights=arrays[2], **options, **QUIET)
    assert_same(fit, want)
    assert_same(fit.compute(), want)


def test_chunks_that_dask_broadcasts_do_not_pass_for_a_shared_design():
    X, y, _ = problem((6,))
    fit = ga.lstsq(X[0], cut(y, 3), weights=da.full(y.shape, 0.7, chunks=(3, -1)), refine=False)
    assert_same(fit, ga.lstsq(X[0], y, weights=np.full(y.shape, 0.7), refine=False))


def test_a_shared_design_stays_one_factor():
    X, y, _ = problem((7,))
    for design in (X[0], np.broadcast_to(X[0], X.shape), cut(X[0], -1, 1)):
        # As between processes, where a broadcast array arrives as a full one.
        whole = ga.lstsq(design, cut(y, 3)).compute(scheduler="sync", dumps=cloudpickle.dumps, loads=pickle.loads)
        assert whole.cov_unscaled.strides[0] == 0
        assert_same(whole, ga.lstsq(X[0], y))


def test_glm_with_a_start_and_a_theta_for_each_model(backend):
    X, y, _ = problem((4,))
    counts, theta, start = np.round(abs(y)), np.array([0.5, 2, np.inf, 7]), np.linspace(0, 0.3, 12).reshape(4, 3)
    with NothingRuns():
        family = ga.families.NegativeBinomial(cut(theta, 3))
        fit = ga.glm(X, cut(counts, 2, backend=backend), family, start=cut(start, 1, 2))
    assert (fit.family, fit.link) == ("negative_binomial", "log")
    assert_same(fit, ga.glm(X, backend.put(counts), ga.families.NegativeBinomial(theta), start=start))


def test_a_lazy_theta_alone_makes_the_batch():
    X, y, _ = problem(())
    counts, theta, offset = np.round(abs(y)), np.array([0.5, 2, 7]), np.linspace(0, 1, 40)
    fit = ga.glm(X, counts, ga.families.NegativeBinomial(cut(theta, 2)), offset=offset)
    assert_same(fit, ga.glm(X, counts, ga.families.NegativeBinomial(theta), offset=offset))


@pytest.mark.parametrize("lam", ["reml", 0.5, np.geomspace(0.01, 10, 7)], ids=["reml", "one", "each"])
@pytest.mark.parametrize("shared", [True, False])
def test_smooth_takes_whole_series_however_they_were_cut(lam, shared):
    X, y, _ = troubled()
    x = X[0, :, 1] if shared else X[..., 1]
    with NothingRuns():
        fit = ga.smooth(x, cut(y, (3, 1, 3), 11), n_basis=8, lam=cut(lam, 2) if np.ndim(lam) else lam)
    want = ga.smooth(x, y, n_basis=8, lam=lam, **QUIET)
    assert_same(fit, want)
    assert_same(fit.compute(), want)


def test_smooth_of_device_chunks(gpu):
    X, y, _ = problem((3,))
    fit, want = ga.smooth(X[0, :, 1], cut(y, 2, 25, backend=gpu), lam=1.0), ga.smooth(X[0, :, 1], y, lam=1.0)
    assert_lazy(fit.fitted, want.fitted, gpu)
    assert_lazy(fit.edf, want.edf, gpu)


@pytest.mark.parametrize(("window", "n"), [(6, 40), (None, 300)])
@pytest.mark.sampled
def test_rolling_windows_of_a_stack(window, n):
    X, y, _ = troubled((5,), n)
    for groups in (None, np.arange(n) % 2):
        over = ga.Rolling(window, groups=groups)
        with NothingRuns():
            fit = ga.lstsq(cut(X, 2, 17), cut(y, 3), over=over)
        assert_same(fit, ga.lstsq(X, y, over=over, **QUIET))


def test_rolling_glm_with_a_start_for_each_window():
    X, y, _ = problem((3,), 20)
    start, options = np.random.default_rng(0).normal(0, 0.1, (3, 20, 3)), {"over": ga.Rolling(12)}
    for given in (start, start[0], start[0, 0]):
        fit = ga.glm(X, cut(abs(y), 2), "poisson", start=cut(given, 2), **options)
        assert_same(fit, ga.glm(X, abs(y), "poisson", start=given, **options, **QUIET))


@pytest.mark.parametrize("call", [ga.lstsq, ga.glm])
def test_a_scan_of_lazy_columns(call):
    X, y, _ = problem(())
    columns = np.random.default_rng(0).integers(-1, 3, (7, 40), np.int8)
    columns[:3], columns[3] = abs(columns[:3]), 1
    with NothingRuns():
        fit = call(cut(X, 15), y, over=ga.Scan(cut(columns, 3, 25), missing=-1), nan_policy="omit")
    assert_same(fit, call(X, y, over=ga.Scan(columns, missing=-1), nan_policy="omit", **QUIET))


def test_blocks_stay_bounded_when_rows_are_brought_together():
    y = da.ones((200, 300, 5000), chunks=(200, 300, 10))
    with dask.config.set({"array.chunk-size": "16MiB"}):
        fit = ga.smooth(np.arange(5000), y)
    assert 2**22 < np.prod(fit.fitted.chunksize) * 8 <= 2**24


@pytest.mark.parametrize(("batch", "n"), [((0,), 5), ((3, 0), 5), ((4,), 0), ((4,), 2)])
def test_empty_batches_and_too_few_rows(batch, n):
    X, y, _ = problem(batch, n)
    fit, want = ga.lstsq(cut(X, 2), cut(y, 2)), ga.lstsq(X, y, **QUIET)
    assert_same(fit, want)
    assert_same(fit.compute(), want)


def test_masked_and_narrow_chunks():
    X, y, _ = problem()
    X, y = X.astype(np.float32), np.ma.masked_greater(y, 3)
    assert_same(ga.lstsq(cut(X, 2), cut(y, 3, -1), nan_policy="omit"), ga.lstsq(X, y, nan_policy="omit"))


def test_keep():
    X, y, _ = problem()
    fit, want = ga.lstsq(cut(X, 2), y, keep=iter(["coef", "pvalue"])), ga.lstsq(X, y, keep=["coef", "pvalue"])
    assert_same(fit, want)
    for slim in (fit, fit.compute()):
        with pytest.raises(AttributeError, match="keep="):
            slim.cov  # noqa: B018


def test_xarray_stays_lazy():
    X, y, _ = problem((4, 3))
    cube = xr.DataArray(np.moveaxis(y, -1, 0), dims=("time", "y", "x")).chunk(y=2)
    with NothingRuns():
        fit = ga.lstsq(X[0, 0], cube.transpose(..., "time"))
        scan = ga.lstsq(X[0, 0], y[0, 0], over=ga.Scan(cube[:, 1].T))
    assert_same(fit, ga.lstsq(X[0, 0], y))
    assert_same(scan, ga.lstsq(X[0, 0], y[0, 0], over=ga.Scan(y[1])))


def test_each_block_is_fitted_once_whatever_is_computed_with_it(fitted):
    X, y, _ = problem((6,))
    fit = ga.lstsq(cut(X, 2) + 0, y)
    spread_wide = fit.rss * da.ones((4, 6), chunks=(1, 2))
    for together in (
        (fit.coef, fit.pvalue, fit.status, fit.conf_int(), fit.wald_test([0, 1, 1]).pvalue, fit),
        (fit.coef, xr.DataArray(fit.stderr)),
        (fit.predict(cut(X[0], 10)),),
        (spread_wide,),
    ):
        fitted.clear()
        dask.compute(*together)
        assert fitted == [(2,)] * 3


def test_persist_fits_once_and_compute_shares_no_memory_with_it(fitted):
    X, y, _ = problem((6,))
    want = ga.lstsq(X, y)
    for chunks in (2, 6):
        fitted.clear()
        kept = ga.lstsq(cut(X, chunks), y).persist()
        kept.compute().coef[...] = kept.coef.compute()[...] = 0
        assert_same(kept, want)
        assert_same(dask.compute({"fit": kept})[0]["fit"], want)
        assert len(fitted) == 6 // chunks


def test_statuses_neither_warn_nor_raise():
    X, y, _ = troubled()
    fit = ga.lstsq(cut(X, 2), y, on_status="raise")
    assert fit.compute().status.tolist() == [0, 1, 3, 0, 3, 0, 0]
    refusing = ga.lstsq(cut(X, 2), y, nan_policy="raise")
    with pytest.raises(ValueError, match="contain NaN"):
        refusing.compute()


X, y, _ = (cut(array, 2) for array in problem())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ga.lstsq(X, y.T), ValueError, r"y has shape \(40, 5\) and X has shape \(5, 40, 3\).*y\.T"),
        (lambda: ga.lstsq(X, y[:4]), ValueError, "do not broadcast"),
        (lambda: ga.lstsq(y[0], y), ValueError, r"\(\.\.\., n, p\)"),
        (lambda: ga.lstsq(X, y + 1j), TypeError, "y must hold real numbers"),
        (lambda: ga.lstsq(X, y, method="lu"), ValueError, "method must be"),
        (lambda: ga.lstsq(X, y, device="gpu"), ValueError, "device must be"),
        (lambda: ga.lstsq(X, y, keep="slope"), ValueError, "keep"),
        (lambda: ga.lstsq(X, y, over=3), TypeError, "over must be"),
        (lambda: ga.lstsq(X, y, wieghts=y), TypeError, "wieghts"),
        (lambda: ga.lstsq(X, y[y[:, 0] > 0]), ValueError, "y has chunks of unknown size.*compute_chunk_sizes"),
        (lambda: ga.lstsq(X[0], y[0], over=ga.Scan(y[:, 1:])), ValueError, "columns has shape"),
        (lambda: ga.lstsq(X, y, over=ga.Groups(np.arange(40))), ValueError, "one long table"),
        (lambda: ga.glm(X, y, "poison"), ValueError, "family must be"),
        (lambda: ga.glm(X, y, start=y), ValueError, "start has shape"),
        (lambda: ga.glm(X, y, start=np.ones((2, 5, 40, 3)), over=ga.Rolling(9)), ValueError, "start and theta"),
        (lambda: ga.smooth(y[0], y, lam=-1), ValueError, "lam must be"),
        (lambda: ga.smooth(y[0], y, lam=y[:3, 0]), ValueError, "do not broadcast"),
    ],
)
def test_bad_arguments_raise_at_the_call(call, error, words):
    with NothingRuns(), pytest.raises(error, match=words):
        call()


def test_a_lazy_fit_describes_itself_and_pickles_without_computing():
    with NothingRuns():
        fit = pickle.loads(pickle.dumps(ga.lstsq(X, y, cov_type="HC1")))
        assert repr(fit) == "<lazy LinearFit: 5 models in 3 blocks>"
        assert (fit.shape, fit.chunks, len(fit), fit.cov_type) == ((5,), ((2, 2, 1),), 5, "HC1")
        assert fit.names == ["x0", "x1", "x2"]
        assert {"coef", "predict", "compute"} <= set(dir(fit))
        assert not hasattr(fit, "deviance")
    assert_same(fit, ga.lstsq(X.compute(), y.compute(), cov_type="HC1"))


def test_keys_follow_the_values_and_the_options():
    design = problem((), 3)[0]
    responses = y[:, :3]
    calls = [
        (design, {}),
        (design.T, {}),
        (design + 1, {}),
        (design, {"refine": False}),
        (design, {"weights": [1, 2, 3]}),
    ]
    with dask.config.set({"tokenize.ensure-deterministic": True}):
        first, again = ([ga.lstsq(A.copy("K"), responses, **rest).coef.name for A, rest in calls] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(calls)


def test_inputs_in_memory_are_in_the_graph_once_and_as_they_were():
    design, labels = problem((), 20_000)[0], np.arange(20_000) % 3
    responses = da.random.default_rng(0).random((50, 20_000), chunks=(1, -1))
    fit = ga.lstsq(np.broadcast_to(design, (50, 20_000, 3)), responses, over=ga.Rolling(9, groups=labels))
    assert sum(len(pickle.dumps(task)) for task in dict(fit.coef.dask).values()) < 2 * (design.nbytes + labels.nbytes)
    fit, want = ga.lstsq(design, responses[:2]), ga.lstsq(design, responses[:2].compute())
    design[...] = 0
    assert_lazy(fit.coef, want.coef)


@pytest.mark.parametrize("dtype", ["f8", ">f8", "f2"])
def test_a_memory_map_beside_dask_arrays_is_not_loaded(tmp_path, dtype):
    designs = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", dtype, (400, 1000, 3))
    designs[...], responses, _ = problem((400,), 1000)
    responses = cut(responses, 20)
    ga.lstsq(designs[:1], responses[:1])
    tracemalloc.start()
    fit = ga.lstsq(designs, responses)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < designs.nbytes / 4
    assert_lazy(fit[-1].coef, ga.lstsq(designs[-1], responses[-1].compute()).coef)


def test_a_task_starts_no_threads_and_shows_no_bar(monkeypatch, capsys):
    designs, responses, _ = problem((20_000,))
    fit = ga.lstsq(cut(designs, 10_000), responses, progress=True)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail("a thread was started"))
    fit.compute(scheduler="synchronous")
    assert capsys.readouterr() == ("", "")


def test_blocks_go_to_the_gpu_together_and_only_if_the_whole_job_repays_it(gpu, monkeypatch):
    monkeypatch.delenv("GPUAURORA_DEVICE")
    assert ga.smooth(np.arange(40), y).compute().device == "cpu"
    designs, responses, _ = problem(())
    many = da.broadcast_to(responses, (50_000_001, 40), chunks=(1_000_000, 40))
    last_block = ga.lstsq(designs, many, cov_type="HC0")[-1]
    assert last_block.compute().device == "cuda:0"


def test_a_public_call_shows_its_fit_and_pickles_by_name():
    for call, fit_type in ((ga.lstsq, ga.LinearFit), (ga.glm, ga.GLMFit), (ga.smooth, ga.SmoothFit)):
        assert inspect.signature(call).return_annotation is typing.get_type_hints(call)["return"] is fit_type
        assert pickle.loads(pickle.dumps(call)) is call


def test_dask_is_not_imported_unless_it_is_used():
    script = "import sys, gpuaurora as ga; ga.lstsq([[1.0]], [2.0]); assert 'dask' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": str(Path(ga.__file__).parents[1])}
    )


@pytest.mark.parametrize("batch", [(), (6,)], ids=str)
def test_the_start_of_a_scan_counts_the_scanned_column(batch):
    X, y, _ = problem(())
    y, columns, start = np.round(abs(y)), problem((6,))[1], np.full((*batch, 4), 0.1)
    want = ga.glm(X, y, "poisson", over=ga.Scan(columns), start=start)
    assert_same(ga.glm(X, y, "poisson", over=ga.Scan(cut(columns, 4)), start=start), want)
    with pytest.raises(ValueError, match="the 4 columns"):
        ga.glm(X, y, "poisson", over=ga.Scan(cut(columns, 4)), start=start[..., :3])
