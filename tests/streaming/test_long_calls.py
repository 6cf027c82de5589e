"""Host memory, threads, progress bars and Ctrl-C."""

import io
import os
import sys
import threading
import tracemalloc
from concurrent.futures import Future

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora import _lstsq, _threads
from gpuaurora._backend.cuda import transfer
from gpuaurora._rows import Rows
from gpuaurora._run import appetite, cores, progress
from tests.api.test_memory_and_chunks import limit_scratch
from tests.fitting import assert_matches_lapack, problem
from tests.streaming.helpers import poisson


def before_each_run(monkeypatch, action):
    fit_linear = _lstsq.fit_linear

    def watched(*arguments):
        action()
        return fit_linear(*arguments)

    monkeypatch.setattr(_lstsq, "fit_linear", watched)


@pytest.mark.parametrize("case", ["stack", "one model", "other byte order", "glm", "groups", "one group", "smooth"])
def test_a_memory_map_is_never_read_whole(monkeypatch, tmp_path, case):
    """In miniature: runs and pieces are a thirty-second of their usual size."""
    monkeypatch.setattr("gpuaurora._threads.ALLOWED", 2)
    monkeypatch.setenv("GPUAURORA_DEVICE", "cpu")
    monkeypatch.setattr(ga._dispatch.CPU, "scratch_size", 2**14)
    monkeypatch.setattr(appetite, "PIECE", 2**14)
    shape = (300_000, 9) if case in ("one model", "groups", "one group") else (1500, 200, 9)
    data = np.lib.format.open_memmap(tmp_path / "data.npy", "w+", ">f8" if "byte" in case else float, shape)
    data[...] = np.random.default_rng(0).random(shape)
    X, y, options = data[..., 1:], data[..., 0], {"keep": "coef"}
    if case == "groups":
        options["over"] = ga.Groups(np.arange(len(y)) // 200)
    if case == "one group":
        options |= {"over": ga.Groups(np.zeros(len(y), int)), "cov_type": "HC1"}
    call = {"glm": poisson, "smooth": ga.smooth}.get(case, ga.lstsq)
    inputs = (np.arange(200), data.swapaxes(1, 2)) if case == "smooth" else (X, y)
    options |= {"lam": 1.0, "n_basis": 8} if case == "smooth" else {}
    call(*(array[:200] for array in inputs), keep="coef")  # imports are no part of it
    tracemalloc.start()
    fit = call(*inputs, **options)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not fit.status.any()
    assert peak - held < data.nbytes / 3


@pytest.mark.parametrize(("allowed", "wanted"), [(None, 6), ("3", 3), ("64", 6), ("2,1", 2), ("", 6), ("0", 6)])
def test_the_cpu_takes_a_thread_for_each_core_that_it_may_use(monkeypatch, allowed, wanted):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if allowed is not None:
        monkeypatch.setenv("OMP_NUM_THREADS", allowed)
    monkeypatch.setattr(_threads, "ALLOWED", _threads._allowed())
    monkeypatch.setattr(ga._dispatch.CPU, "scratch_size", 2000)
    together, seen = threading.Barrier(wanted, timeout=60), set()

    def meet():
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            together.wait()

    before_each_run(monkeypatch, meet)
    X, y, _ = problem((200,))
    assert_matches_lapack(ga.lstsq(X, y, device="cpu"), X, y)
    assert len(seen) == wanted


def test_ctrl_c_stops_the_call_and_frees_its_buffers(backend, monkeypatch):
    monkeypatch.setattr(transfer, "DIRECT", 2**10)
    monkeypatch.setattr("gpuaurora._threads.ALLOWED", 2)
    limit_scratch(monkeypatch, backend, 2000)
    X, y, _ = problem((3000,))
    used, runs = (lambda: 0) if backend.xp is np else backend.xp.get_default_memory_pool().used_bytes, []

    def interrupt():
        runs.append(used())
        if len(runs) == 3:
            raise KeyboardInterrupt

    before_each_run(monkeypatch, interrupt)
    start = used()
    with pytest.raises(KeyboardInterrupt) as caught:
        ga.lstsq(X[0], y)
    assert caught.tb is not None  # which a notebook would keep
    assert (backend.xp is np or max(runs) > start) and used() <= start
    assert len(runs) < 50
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gpuaurora")]


@pytest.mark.parametrize("layout", ["windows", "tall groups"])
def test_ctrl_c_stops_a_long_run_on_another_thread(monkeypatch, layout):
    monkeypatch.setattr(cores, "threads", lambda: 2)
    monkeypatch.setattr(appetite, "PIECE", 500)
    monkeypatch.setattr(ga._dispatch.CPU, "scratch_size", 2**14)
    X, y, _ = problem((), 6000)
    over = ga.Rolling(200) if layout == "windows" else ga.Groups(np.arange(6000) % 2)
    copies, gather, begun = [], Rows.gather, threading.Event()

    def watched(*arguments):
        begun.set()
        copies.append(_threads._pool_ended.get().wait(60))
        return gather(*arguments)

    def interrupted(*_):
        begun.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(Rows, "gather", watched)
    monkeypatch.setattr(Future, "result", interrupted)
    with pytest.raises(KeyboardInterrupt):
        poisson(X, np.round(abs(y)), over=over, device="cpu")
    assert copies in ([True], [True, True])  # the one that each thread had begun


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("wanted", "stream", "delay", "shown"),
    [
        (True, io.StringIO, 1e9, True),
        (False, Terminal, 0, False),
        (None, Terminal, 0, True),
        (None, Terminal, 1e9, False),
        (None, io.StringIO, 0, False),
    ],
)
def test_a_bar_shows_when_asked_for_or_late_on_a_terminal(backend, monkeypatch, wanted, stream, delay, shown):
    limit_scratch(monkeypatch, backend, 2000)
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "DELAY", delay)
    X, y, _ = problem((90,))
    ga.lstsq(X, y, progress=wanted)
    assert "90/90" in sys.stderr.getvalue() if shown else not sys.stderr.getvalue()


def test_every_call_takes_progress(backend, capsys):
    X, y, _ = problem((7,))
    poisson(backend.put(X), backend.put(abs(y)), progress=True)
    ga.smooth(X[0, :, 1], y[:6], lam=1.0, progress=True)
    ga.lstsq(X[0], y[0], over=ga.Rolling(8), progress=True)
    shown = capsys.readouterr()
    assert all(count in shown.err for count in ("7/7", "6/6", "40/40"))
    assert not shown.out
    with pytest.raises(ValueError, match="progress must be"):
        ga.lstsq(X, y, progress="yes")


def test_a_tall_model_counts_its_rows_and_a_worker_shows_nothing(monkeypatch, capsys):
    monkeypatch.setattr(appetite, "PIECE", 2000)
    X, y, _ = problem((), 3000)
    ga.lstsq(X, y, device="cpu", progress=True)
    assert ",000 rows read" in capsys.readouterr().err
    with _threads.inside_worker():
        ga.lstsq(X, y, device="cpu", progress=True)
    assert not capsys.readouterr().err
