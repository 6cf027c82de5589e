"""Worker processes on this machine give the same answers, even when one of them dies."""

import os
import signal
from functools import partial

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

import gpuaurora as ga
from gpuaurora._device import threads as _threads
from tests import emulator
from tests.dask.helpers import assert_lazy, assert_same, cut, troubled
from tests.fitting import REAL_GPU, problem

QUIET = {"on_status": "ignore"}


@pytest.fixture(scope="module")
def client():
    # Even without a dashboard the scheduler serves a few pages, so it gets a free port of the loopback.
    private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, silence_logs=50, **private) as cluster,
        Client(cluster) as client,
    ):
        yield client


def fatal(array, after, folder):
    """The same values, but the worker that comes to read them for time number `after` dies, once."""

    def read(block):
        for number in range(after + 1):
            try:
                (folder / str(number)).touch(exist_ok=False)
            except FileExistsError:
                continue
            if number == after:
                os.kill(os.getpid(), signal.SIGKILL)
            break
        return block

    return array.map_blocks(read, meta=array._meta)


def test_a_lazy_fit(client):
    X, y, weights = troubled()
    fit, want = ga.lstsq(cut(X, 3), y, weights=weights), ga.lstsq(X, y, weights=weights, **QUIET)
    assert_same(client.compute(fit).result(), want)
    kept = fit.persist()
    assert_same(kept[::-2], want[::-2])
    assert_lazy(kept.predict(cut(X, 2, 25)), want.predict(X))
    assert sum(client.nbytes(summary=False).values()) >= want._stored["factor"].nbytes


def test_series_that_were_cut_along_time(client):
    _, y, _ = troubled()
    fit, want = ga.smooth(np.arange(40), cut(y, 4, 9)), ga.smooth(np.arange(40), y, **QUIET)
    assert_lazy(fit.fitted, want.fitted)


def test_device_chunks(client, gpu):
    if not REAL_GPU:
        client.run(emulator.install)
    X, y, _ = problem((3,), 120)
    want = ga.lstsq(gpu.put(X), y)
    assert_lazy(ga.lstsq(cut(X, 2, backend=gpu), y).stderr, want.stderr, gpu)
    assert_same(ga.lstsq(cut(X, 2, 50, backend=gpu), y), want, 1e-9)


def test_a_worker_dies_among_the_blocks_of_a_batch(client, tmp_path):
    X, y, _ = troubled((12,))
    assert_same(ga.lstsq(fatal(cut(X, 1), 7, tmp_path), y).compute(), ga.lstsq(X, y, **QUIET))
    assert (tmp_path / "7").exists()


@pytest.mark.parametrize(
    "fit",
    [partial(ga.glm, family="poisson"), partial(ga.lstsq, over=ga.Groups(np.arange(600) % 3), cov_type="HC1")],
    ids=["one glm", "groups"],
)
@pytest.mark.sampled
def test_a_worker_dies_in_a_later_pass_over_the_rows(client, tmp_path, fit):
    client.wait_for_workers(2)
    X, y, _ = problem((), 600)
    y = np.round(abs(y))
    disturbed = fit(fatal(cut(X, 60), 16, tmp_path), y)
    assert (tmp_path / "16").exists()
    with dask.config.set(scheduler="threads"):
        assert_same(disturbed, fit(cut(X, 60), y))
    assert_same(disturbed, fit(X, y), 1e-9)


def test_what_a_cluster_sets_for_its_workers_does_not_slow_this_process(monkeypatch):
    before = _threads.threads()
    for name, value in dask.config.get("distributed.nanny.pre-spawn-environ").items():
        monkeypatch.setenv(name, str(value))
    assert _threads.threads() == before
