"""Inputs that start on the host or on disk, and the choice of a device for them."""

import tempfile
import tracemalloc

import numpy as np

import gpuaurora as ga
from bench import data, reference
from bench.case import Case, Job, Ours, Peer
from bench.jobs.lstsq import NORMAL, QR, fit

BUS, BETTER, TENTHS = "pinned copy", "the better device", "ten calls"


def host_arrays(shape):
    import cupy as cp
    import cupyx

    X, y = map(data.to_host, data.gaussian(shape, data.generator()))
    size, whole = X.size + y.size, fit(X, y, device="cuda")

    def in_a_capped_pool():
        pool = cp.get_default_memory_pool()
        if pool.total_bytes() > (limit := pool.used_bytes() + 8 * size // 4):
            pool.free_all_blocks()
        pool.set_limit(limit)
        try:
            return whole()
        finally:
            pool.set_limit(0)

    ours = [
        Ours(whole, {QR: 3, NORMAL: None, BUS: 0.7}),
        Ours(in_a_capped_pool, {BUS: 0.7}, "in a pool of a quarter of that"),
    ]
    peers = [
        Peer("torch.linalg.lstsq", QR, "with_torch.uploaded_lstsq", (X, y)),
        Peer("PyTorch normal equations", NORMAL, "with_torch.uploaded_normal", (X, y)),
        Peer("a pinned copy of the inputs", BUS, "ourselves.pinned_copy", (cupyx.zeros_pinned(size), cp.empty(size))),
    ]
    return Case(len(y), reference.each_model(X, y), ours, peers)


def choice(shape):
    X, y = map(data.to_host, data.gaussian(shape, data.generator()))

    def call(device=None):
        return fit(X, y, device=device)()

    call("cuda")
    peers = [Peer(f"ours on {device}", BETTER, "ourselves.on_device", (call, device)) for device in ("cpu", "cuda")]
    note = "with the kernels compiled. The job `first call` measures what it costs before that."
    return Case(len(y), reference.each_model(X, y), [Ours(call, {BETTER: 0.67})], peers, note=note)


def memory_map(shape):
    models, n, p = shape
    with tempfile.TemporaryFile() as file:
        both = np.memmap(file, float, "w+", shape=(models, n, p + 1))
    data.generator(gpu=False).standard_normal(out=np.asarray(both))
    both.flush()  # or writing it out would take a core from the first timings
    X, y = both[..., 1:], both[..., 0]
    tracemalloc.start()
    result = ga.lstsq(X, y, device="cpu")
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del result
    note = f"a file of {both.nbytes / 1e6:,.0f} MB took {(peak - held) / 1e6:.0f} MB of allocations beyond the results."
    peers = [Peer("ours on each tenth", TENTHS, "ourselves.in_tenths", (X, y))]
    return Case(models, reference.each_model(X, y), [Ours(fit(X, y, device="cpu"), {TENTHS: 0.67})], peers, note=note)


JOBS = [
    Job.sized("NumPy in and out", host_arrays, (200_000, 64, 8)),
    *(Job.sized("choice of device", choice, (models, 64, 8)) for models in (1, 30, 300, 3000, 30_000, 300_000)),
    Job.sized("CPU memory map", memory_map, (200_000, 64, 8), gpu=False),
]
