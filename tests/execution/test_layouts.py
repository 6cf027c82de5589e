"""Tables that do not fit on the GPU are cut to the row ranges that each batch chunk reads."""

from dataclasses import replace

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora._batch.broadcasting import batch_chunks
from gpuaurora._batch.rows import Rows
from gpuaurora._device.cpu.backend import CPU
from gpuaurora._execution.row_range import gathered, to_row_range
from tests.checks import assert_equal, assert_same_fit
from tests.execution.helpers import assert_same_bits, capped, poisson, resident
from tests.fitting import problem


def table(n, batch=()):
    X, y, _ = problem(batch, n)
    y = np.round(abs(y))
    y[..., ::50] = np.nan
    X[..., 100:160, 2] = 1
    return X, y


def assert_streams(gpu, call, X, y, over, cap):
    want = resident(gpu, call, X, y, over=over, nan_policy="omit")
    with capped(gpu, cap):
        got = call(X, y, over=over, nan_policy="omit", on_status="ignore")
    assert_same_bits(got, want)
    return got, want


@pytest.mark.parametrize("call", [ga.lstsq, poisson])
@pytest.mark.parametrize("shuffled", [False, True], ids=["sorted", "shuffled"])
def test_uneven_groups_of_which_one_is_taller_than_memory(gpu, call, shuffled):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(61.0), [*rng.integers(1, 150, 30), 9000, *rng.integers(1, 150, 30)])
    labels[-5:] = np.nan
    X, y = table(len(labels))
    got, want = assert_streams(gpu, call, X, y, ga.Groups(rng.permutation(labels) if shuffled else labels), 200_000)
    assert_equal(got.groups, gpu.get(want.groups))


@pytest.mark.parametrize(
    ("call", "window", "batch", "series"),
    [
        (ga.lstsq, 20, (), 0),
        (ga.lstsq, 20, (3,), 0),
        (ga.lstsq, 300, (), 0),
        (ga.lstsq, 300, (), 2),
        (poisson, 20, (), 4),
    ],
)
def test_windows(gpu, call, window, batch, series):
    n = 3000 if call is ga.lstsq and not batch else 1200
    over = ga.Rolling(window, 5, np.arange(n) % series if series else None)
    assert_streams(gpu, call, *table(n, batch), over, 250_000 if window > 256 else 100_000)


@pytest.mark.parametrize("length", [{"window": "600h"}, {"halflife": "40min"}, {"halflife": 0.7}], ids=str)
@pytest.mark.sampled
def test_windows_in_time(gpu, length):
    times = np.random.default_rng(0).integers(0, 3, 2400).cumsum() * np.timedelta64(1, "h")
    over = ga.Rolling(**length, groups=np.arange(2400) % 2, times=None if 0.7 in length.values() else times)
    assert_streams(gpu, ga.lstsq, *table(2400), over, 400_000)


@pytest.mark.parametrize("length", [{"window": "600h"}, {"halflife": "30h"}, {"halflife": "20min"}], ids=str)
@pytest.mark.parametrize("shuffled", [False, True])
def test_windows_keep_their_bits_however_the_cpu_cuts_them(monkeypatch, length, shuffled):
    rng, (X, y) = np.random.default_rng(0), table(1000, (2,))
    times = rng.integers(0, 3, 1000).cumsum() * np.timedelta64(1, "h")
    over = ga.Rolling(**length, groups=np.arange(1000) // 700, times=rng.permutation(times) if shuffled else times)
    options = {"over": over, "weights": np.ones(1000), "nan_policy": "omit", "on_status": "ignore", "device": "cpu"}
    want = ga.lstsq(X, y, **options)
    monkeypatch.setattr(CPU, "scratch_size", 4000)
    fields = "coef", "stderr", "rss", "nobs", "pvalue"
    assert_same_fit(ga.lstsq(X, y, keep=fields, **options), want, fields)


def test_expanding_windows_take_a_series_at_a_time(gpu):
    assert_streams(gpu, ga.lstsq, *table(400, (8,)), ga.Rolling(None), 250_000)


def test_an_expanding_series_that_cannot_fit_is_refused(gpu):
    with capped(gpu, 60_000), pytest.raises(MemoryError, match="lacks memory"):
        ga.lstsq(*table(3000), over=ga.Rolling(None), nan_policy="omit")


@pytest.mark.parametrize("call", [ga.lstsq, poisson])
@pytest.mark.parametrize(("count", "n", "cap"), [(900, 200, 100_000), (3, 5000, 1_500_000)], ids=["many", "tall"])
def test_scans(gpu, call, count, n, cap):
    columns = np.random.default_rng(0).integers(0, 3, (count, n)).astype(np.int8)
    columns[::9, 3] = -1
    X, y = table(n)
    assert_streams(gpu, call, X[:, :2], y, ga.Scan(columns, missing=-1), cap if call is ga.lstsq else cap // 5 + 53_000)


@pytest.mark.parametrize("seed", range(40))
def test_a_row_range_leaves_every_model_its_rows_in_their_places(seed):
    rng = np.random.default_rng(seed)
    n, count, grain = rng.integers(1, 200), rng.integers(1, 12), rng.choice([1, 8, 24])
    begin = rng.integers(0, n + 1, (count, 1))
    spans = {"begin": begin, "end": np.minimum(begin + rng.integers(0, 30, begin.shape), n)}
    rows = Rows(rng.random((n, 2)), rng.random(n), None, (count,), **spans, height=30)
    rows = replace(rows, order=rng.permutation(n) if seed % 2 else None)
    restricted = gathered(to_row_range(rows, grain))
    before, after = rows.flat(np), restricted.flat(np)
    live = before.weights > 0
    assert (after.weights == live).all()
    assert (after.X[live] == before.X[live]).all()
    assert not ((restricted.begin - begin) % grain)[live[:, :1]].any()
    assert len(restricted.y) <= live.sum() + 2 * (grain - 1) * count


@pytest.mark.parametrize("batch", [(), (0,), (7,), (3, 0), (4, 5), (2, 1, 3, 4)])
@pytest.mark.parametrize("limit", [0, 1, 3, 5, 13, 100])
def test_chunks_cover_a_batch_once_and_in_order(batch, limit):
    numbers, seen = np.arange(np.prod(batch, dtype=int)).reshape(batch), []
    for flat, chunk in batch_chunks(batch, limit):
        assert np.ravel(numbers[chunk]).tolist() == list(range(flat.start, flat.stop))
        assert flat.stop - flat.start <= max(limit, 1)
        seen += range(flat.start, flat.stop)
    assert seen == numbers.ravel().tolist()


def test_short_groups_keep_their_bits_when_the_host_sorts_them(gpu):
    X, y = table(6000)
    assert_streams(gpu, poisson, X * 1e-200, y, ga.Groups(np.arange(6000) % 80), 600_000)


def test_a_scan_of_no_columns_beside_covariates_that_do_not_fit(gpu):
    X, y = table(12_000)
    over = ga.Scan(np.ones((0, 12_000), np.int8))
    got, _ = assert_streams(gpu, ga.lstsq, X, y, over, 250_000)
    assert got.coef.shape == (0, 4)
    assert got.predict(X[:5], columns=np.ones((0, 5))).shape == (0, 5)
