"""What compiling, small calls, uploads, files, cores and workers cost or gain. Most peers are other calls of ours."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
import weakref
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

import gpuaurora as ga
from bench import machine, reference, report
from bench.case import Case, Peer, our_call
from bench.catalogue.common import each_model, stack
from bench.catalogue.stacks import PLAIN, UPLOAD, stacked

BLOCKS = 16  # of a Dask array
TOLERANCE = 1e-11


def _fit(X, y, device="cpu"):
    fit = ga.lstsq(X, y, device=device)
    return fit.coef, fit.stderr


def _case(X, y, peers, note, device="cpu"):
    return Case(len(y), each_model(PLAIN, (X, y)), [our_call(lambda: _fit(X, y, device), TOLERANCE)], peers, note=note)


def small_call(plan, rng, shape):
    """One model, without a batch axis."""
    case = stacked(plan, rng, shape, PLAIN)
    X, y = (array[0] for array in case.inputs[:2])
    return replace(case, ours=[our_call(lambda: [field[None] for field in _fit(X, y)], TOLERANCE)])


def first_call(plan, rng, shape, cached=False):
    with tempfile.TemporaryDirectory() as folder:
        path, cache = Path(folder, "fit.npz"), str(Path(folder, "cache"))
        settings = {"CUPY_CACHE_DIR": cache, "GPUAURORA_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        search = [str(Path(ga.__file__).parents[1]), os.environ.get("PYTHONPATH")]
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, search))
        command = [sys.executable, "-P", Path(__file__).parents[1] / "first_call.py", path, plan.device]
        for _ in range(1 + cached):
            subprocess.run([*command, *map(str, shape)], env=os.environ | settings, check=True)
        with np.load(path) as file:
            saved = dict(file)
    ours = our_call(lambda: (saved["coef"], saved["stderr"]), TOLERANCE)
    state = "its kernels on disk" if cached else "empty compiler caches"
    note = f"timed once, in a fresh process with {state} and the data already on the device."
    answer = each_model(PLAIN, (saved["X"], saved["y"]))
    return Case(len(saved["y"]), answer, [ours], note=note, seconds=float(saved["seconds"]))


def host_arrays(plan, rng, shape):
    import cupy as cp
    import cupyx

    case = stacked(plan, rng, shape, replace(UPLOAD, bare=True))
    size, whole = shape[0] * shape[1] * (shape[2] + 1), case.ours[0].prepare()

    def in_a_capped_pool():
        pool = cp.get_default_memory_pool()
        if pool.total_bytes() > (limit := pool.used_bytes() + max(8 * size // 4, 2**26)):
            pool.free_all_blocks()
        pool.set_limit(limit)
        try:
            return whole()
        finally:
            pool.set_limit(0)

    case.ours.append(our_call(in_a_capped_pool, TOLERANCE, "in a pool of a quarter of that"))
    pinned, target = cupyx.zeros_pinned(size), cp.empty(size)
    seconds, _ = machine.median_time(lambda: target.set(pinned), gpu=True)
    return replace(case, note=f"a bare copy of as many bytes from pinned memory takes {report.duration(seconds)}.")


def choice(plan, rng, shape):
    X, y, *_ = stack(rng, shape, PLAIN)
    _fit(X, y, "cuda")
    peers = [Peer.calling(f"ours on {device}", _fit, X, y, device) for device in ("cpu", "cuda")]
    return _case(X, y, peers, "with the kernels compiled. The row `first call` has the cost before that.", device=None)


def cores(plan, rng, shape):
    X, y, *_ = stack(rng, shape, PLAIN)

    def on_one_core():
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(allowed)})
        try:
            return _fit(X, y)
        finally:
            os.sched_setaffinity(0, allowed)

    return _case(X, y, [Peer.calling("ours on one core", on_one_core)], "the ratio is what the other cores gain.")


def memory_map(plan, rng, shape):
    models, n, p = shape
    with tempfile.TemporaryFile() as file:
        both = np.memmap(file, float, "w+", shape=(models, n, p + 1))
    rng.standard_normal(out=np.asarray(both))
    both.flush()  # or writing it out would take a core from the first timings
    X, y = both[..., 1:], both[..., 0]
    tracemalloc.start()
    result = ga.lstsq(X, y, device="cpu")
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result

    def in_tenths():
        fits = [_fit(X[start:stop], y[start:stop]) for start, stop in pairwise(np.linspace(0, models, 11, dtype=int))]
        return [np.concatenate(field) for field in zip(*fits, strict=True)]

    note = f"a file of {both.nbytes / 1e6:,.0f} MB took {(peak - held) / 1e6:.0f} MB of allocations beyond the results."
    return _case(X, y, [Peer.calling("ours on each tenth", in_tenths)], note)


class Cluster:
    """Worker processes of one thread each, which hold an array of ``[y | X]`` and end with the case."""

    def __init__(self, workers, array):
        from distributed import Client, LocalCluster, wait

        private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
        cluster = LocalCluster(n_workers=workers, threads_per_worker=1, **private)
        self.client = client = Client(cluster, set_as_default=False)
        weakref.finalize(self, lambda: (client.close(), cluster.close()))
        held = client.persist(array)
        with client.as_current():
            wait(held)
        self.X, self.y = held[..., 1:], held[..., 0]  # as views, each block of X is on the same worker as its y

    def fit(self):
        return self.client.compute(list(_fit(self.X, self.y)), sync=True)

    def reference(self, model):
        return reference.regression(PLAIN, *self.client.compute([self.X[model], self.y[model]], sync=True))


def workers(plan, rng, shape):
    import dask.array as da

    models, n, p = shape
    both = da.random.default_rng(plan.seed).standard_normal((models, n, p + 1), chunks=(-(-models // BLOCKS), -1, -1))
    two, peer = Cluster(2, both), Peer("ours on one worker", lambda: Cluster(1, both).fit)
    note = f"{BLOCKS} blocks held by the workers. Times include gathering coef and stderr; threads are the client's."
    return Case(models, two.reference, [our_call(two.fit, TOLERANCE)], [peer], note=note)


def fixed(plan):
    yield plan.row("first call", first_call, (20_000, 64, 8))
    if plan.gpu:
        yield plan.row("NumPy in and out", host_arrays, (200_000, 64, 8))
        for models in (1, 30, 300, 3000, 30_000, 300_000):
            yield plan.row("choice of device", choice, (models, 64, 8))
    else:
        yield plan.row("first call, cached", first_call, (20_000, 64, 8), True)
        yield plan.row("small call", small_call, (1, 40, 3))
        yield plan.row("cores", cores, (50_000, 64, 8))
        yield plan.row("memory map", memory_map, (200_000, 64, 8))
        yield plan.row("Dask, two workers", workers, (200_000, 64, 8))
