"""Host memory, progress bars and Ctrl-C."""

import io
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora._device import threads as _threads
from gpuaurora._device.cuda import transfer
from gpuaurora._execution import progress
from gpuaurora._least_squares import routes
from tests.conftest import CPU
from tests.execution.helpers import poisson
from tests.execution.test_memory_and_chunks import limit_scratch
from tests.fitting import problem


def before_each_chunk(monkeypatch, action):
    fit_linear = routes.fit_linear

    def watched(*arguments):
        action()
        return fit_linear(*arguments)

    monkeypatch.setattr(routes, "fit_linear", watched)


@pytest.mark.parametrize(
    "case", ["stack", "one model", "other byte order", "glm", "groups", "byte-swapped groups", "one group", "smooth"]
)
@pytest.mark.parametrize("host", [CPU], ids=["cpu"], indirect=True)
@pytest.mark.sampled
def test_a_memory_map_is_never_read_whole(host, monkeypatch, tmp_path, case):
    """In miniature: batch chunks and row chunks are a thirty-second of their usual size."""
    monkeypatch.setattr("gpuaurora._device.threads.ALLOWED", 2)
    limit_scratch(monkeypatch, host, 2**14)
    shape = (300_000, 9) if case in ("one model", "groups", "byte-swapped groups", "one group") else (1500, 200, 9)
    data = np.lib.format.open_memmap(tmp_path / "data.npy", "w+", ">f8" if "byte" in case else float, shape)
    data[...] = np.random.default_rng(0).random(shape)
    X, y, options = data[..., 1:], data[..., 0], {"keep": "coef"}
    if case.endswith("groups"):
        options["over"] = ga.Groups(np.arange(len(y)) // 200)
    if case == "one group":
        options |= {"over": ga.Groups(np.zeros(len(y), int)), "cov_type": "HC1"}
    call = {"glm": poisson, "smooth": ga.smooth}.get(case, ga.lstsq)
    inputs = (np.arange(200), data.swapaxes(1, 2)) if case == "smooth" else (X, y)
    options |= {"lam": 1.0, "n_basis": 8} if case == "smooth" else {}
    call(
        *(array[:200] for array in inputs), **{name: value for name, value in options.items() if name != "over"}
    )  # imports are no part of it
    tracemalloc.start()
    fit = call(*inputs, **options)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not fit.status.any()
    assert peak - held < data.nbytes / 3


def test_ctrl_c_stops_the_call_and_frees_its_buffers(backend, monkeypatch):
    monkeypatch.setattr(transfer, "DIRECT", 2**10)
    monkeypatch.setattr("gpuaurora._device.threads.ALLOWED", 2)
    monkeypatch.setattr("gpuaurora._execution.chunk_size.BETWEEN_REPORTS", 2000)
    limit_scratch(monkeypatch, backend, 2000)
    X, y, _ = problem((3000,))
    used, chunks = (lambda: 0) if backend.xp is np else backend.xp.get_default_memory_pool().used_bytes, []

    def interrupt():
        chunks.append(used())
        if len(chunks) == 3:
            raise KeyboardInterrupt

    before_each_chunk(monkeypatch, interrupt)
    start = used()
    with pytest.raises(KeyboardInterrupt) as caught:
        ga.lstsq(X[0], y)
    assert caught.tb is not None  # which a notebook would keep
    assert (backend.xp is np or max(chunks) > start) and used() <= start
    assert len(chunks) < 50
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gpuaurora_")]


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


def test_a_tall_model_counts_its_rows_and_a_worker_shows_nothing(host, monkeypatch, capsys):
    limit_scratch(monkeypatch, host, 2000)
    monkeypatch.setattr("gpuaurora._device.threads.ALLOWED", 1)
    X, y, _ = problem((), 41_000)
    ga.lstsq(X, y, progress=True)
    assert ",000 rows read" in capsys.readouterr().err
    with _threads.inside_worker():
        ga.lstsq(X, y, progress=True)
    assert not capsys.readouterr().err
