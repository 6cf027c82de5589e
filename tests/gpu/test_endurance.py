"""A program may call for days, from any thread and on any stream. GPUAURORA_TEST_CALLS sets the number of calls."""

import gc
import os
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from unittest import mock

import numpy as np
import pytest

from gpuaurora._device.cuda.launch import CudaKernel
from tests.checks import assert_close
from tests.fitting import REAL_GPU
from tests.gpu.calls import CALLS, sparse

STALL = """
extern "C" __global__ void stall() {
    const long long start = clock64();
    while (clock64() - start < 20000000) {}
}
"""


def caches(bounded):
    kind, modules = type(cache(print)), [m for name, m in list(sys.modules.items()) if name.startswith("gpuaurora")]
    found = {value for module in modules for value in vars(module).values() if isinstance(value, kind)}
    return [function for function in found if (function.cache_info().maxsize is not None) == bounded]


def unbounded_sizes():
    return {f"{f.__module__}.{f.__name__}": f.cache_info().currsize for f in caches(bounded=False)}


def device_bytes(backend):
    return 0 if backend.xp is np else backend.xp.get_default_memory_pool().used_bytes()


def test_calls_leave_no_memory_behind(backend):
    """The collector is off, since a cycle would hold device memory until it happened to run."""
    rounds = int(os.environ.get("GPUAURORA_TEST_CALLS") or (10_000 if backend.name == "cuda" else 60)) // len(CALLS)

    def run(numbers):
        for number in numbers:
            for call in CALLS:
                call(backend, number)

    run([0, 1, 199])
    gc.collect()
    gc.disable()
    try:
        device, sizes = device_bytes(backend), unbounded_sizes()
        run(range(2, 2 + rounds // 2))
        assert device_bytes(backend) == device
        tracemalloc.start()
        run(range(2 + rounds // 2, 2 + rounds))
        assert device_bytes(backend) == device
        for function in caches(bounded=True):
            function.cache_clear()
        gc.collect()
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/gpuaurora/*")])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert unbounded_sizes() == sizes
    assert sum(trace.size for trace in held.traces) < 50_000, held.statistics("lineno")[:3]


def assert_same_answer(call, got, want):
    assert_close(got, want, 0, 1e-9 if call is sparse else 0)  # its sums are added in no fixed order


def test_threads_on_their_own_streams_get_the_answers_of_one_thread(backend):
    threads, jobs = 4, [(call, number) for number in range(8 if backend.name == "cuda" else 1) for call in CALLS]
    wanted = [backend.get(call(backend, number)) for call, number in jobs]
    together = threading.Barrier(threads)

    def work(thread):
        together.wait()
        with nullcontext() if backend.xp is np else backend.xp.cuda.Stream(non_blocking=True):
            for place in np.random.default_rng(thread).permutation(len(jobs)):
                call, number = jobs[place]
                assert_same_answer(call, backend.get(call(backend, number)), wanted[place])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_every_launch_is_on_the_current_stream(gpu, call):
    """On a real GPU each launch also waits behind a slow kernel, so that work on another stream would read too soon."""
    want, streams, launch = gpu.get(call(gpu, 0)), set(), CudaKernel.__call__

    def watched(kernel, *arguments, **options):
        streams.add(gpu.xp.cuda.get_current_stream().ptr)
        if REAL_GPU:
            gpu.xp.RawKernel(STALL, "stall")((1,), (1,), ())
        launch(kernel, *arguments, **options)

    with mock.patch.object(CudaKernel, "__call__", watched), gpu.xp.cuda.Stream(non_blocking=True) as stream:
        assert_same_answer(call, gpu.get(call(gpu, 0)), want)
    assert streams == {stream.ptr}
