"""Threads, forks and Ctrl-C: the caller's process is left as it was."""

import os
import sys
import threading
import time

import pytest

from gpuaurora._device import threads
from tests.device.cpu.processes import run

SET_UP = """
import os, signal, sys, threading, time, warnings
import numpy as np, gpuaurora as ga
warnings.simplefilter("ignore", DeprecationWarning)
rng = np.random.default_rng(0)
X, y = rng.normal(size=(3000, 60, 4)), rng.normal(size=(3000, 60))
want = ga.lstsq(X, y, device="cpu").coef
def right():
    return np.array_equal(ga.lstsq(X, y, device="cpu").coef, want)
"""


@pytest.mark.parametrize(("allowed", "wanted"), [(None, 6), ("3", 3), ("64", 6), ("2,1", 2), ("", 6), ("0", 6)])
def test_there_is_a_thread_for_each_core_that_may_be_used(monkeypatch, allowed, wanted):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if allowed is not None:
        monkeypatch.setenv("OMP_NUM_THREADS", allowed)
    monkeypatch.setattr(threads, "ALLOWED", threads._allowed())
    meeting, met = threading.Barrier(wanted, timeout=60), []
    threads.together(lambda: met.append(meeting.wait()), threads.threads())
    assert sorted(met) == list(range(wanted))


def test_no_helper_is_still_at_work_after_an_interrupt():
    begun, busy = threading.Event(), []

    def work():
        if threading.current_thread() is threading.main_thread():
            begun.wait(60)
            raise KeyboardInterrupt
        busy.append(True)
        begun.set()
        time.sleep(0.05)
        return busy.pop()

    with pytest.raises(KeyboardInterrupt):
        threads.together(work, 2)
    assert begun.is_set()
    assert not busy


def test_a_helper_that_fails_fails_the_launch():
    meeting = threading.Barrier(2, timeout=60)

    def work():
        meeting.wait()
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError

    with pytest.raises(MemoryError):
        threads.together(work, 2)


def test_ctrl_c_stops_one_long_launch():
    """Every window of this GLM reads a thousand rows, so the whole call would take minutes."""
    program = """
rows, counts = rng.normal(size=(600_000, 12)) / 9, rng.poisson(2, 600_000)
def windows(n):
    return ga.glm(rows[:n], counts[:n], "poisson", over=ga.Rolling(1000), device="cpu", on_status="ignore")
windows(1010)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    windows(None)
except KeyboardInterrupt:
    before = time.process_time()
    time.sleep(0.3)
    print(before < 15, time.process_time() - before < 0.1, right())
"""
    assert run(SET_UP + program) == "True True True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_other_threads_fit():
    program = """
going = True
def keep_fitting():
    while going:
        assert right()
others = [threading.Thread(target=keep_fitting) for _ in range(2)]
[thread.start() for thread in others]
for _ in range(12):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(0 if right() else 1)
    print(os.waitpid(child, 0)[1], end="")
going = False
"""
    assert run(SET_UP + program) == "0" * 12


def test_a_fit_while_the_interpreter_closes():
    assert run(SET_UP + "import atexit; atexit.register(lambda: print(right()))") == "True"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_allocator_and_blas_are_left_alone():
    program = """
import numpy as np, scipy.linalg, threadpoolctl
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
def threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
usual = threads()
import gpuaurora as ga
ga.lstsq(np.ones((2000, 9, 1)), np.ones(9), device="cpu").pvalue
before = resident()
arrays = [np.ones(2_500_000) for _ in range(15)]
last = np.ones(20_000)
del arrays
print(resident() - before < 50e6, threads() == usual)
"""
    assert run(program) == "True True"
