"""Calls whose time goes mostly to launches or compilation."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench import data, reference
from bench.case import Case, Job, Ours, Peer
from bench.jobs.lstsq import QR, fit


def small_call(shape):
    X, y = data.gaussian(shape, data.generator())
    peer = Peer("torch.linalg.lstsq", QR, "with_torch.lstsq", (X, y))
    return Case(len(y), reference.each_model(X, y), [Ours(fit(X, y), {QR: 1})], [peer])


def first_call(shape, device, limit, cached=False):
    with tempfile.TemporaryDirectory() as folder:
        path, cache = Path(folder, "fit.npz"), str(Path(folder, "cache"))
        for _ in range(1 + cached):
            subprocess.run(
                [sys.executable, "-m", "bench.first_call", path, device, *map(str, shape)],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"CUPY_CACHE_DIR": cache, "GPUAURORA_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"},
                check=True,
            )
        with np.load(path) as file:
            saved = dict(file)
    ours = Ours(lambda: (saved["coef"], saved["stderr"]), limit=limit, seconds=float(saved["seconds"]))
    state = "its kernels on disk" if cached else "empty compiler caches"
    note = f"timed once, in a fresh process with {state} and the data already on the device."
    return Case(len(saved["y"]), reference.each_model(saved["X"], saved["y"]), [ours], note=note)


JOBS = [
    Job.sized("small call", small_call, (100, 64, 8)),
    Job.sized("first call", first_call, (20_000, 64, 8), "cuda", 5),
    Job.sized("CPU first call", first_call, (20_000, 64, 8), "cpu", 2, gpu=False),
    Job.sized("CPU first call, cached", first_call, (20_000, 64, 8), "cpu", 0.2, True, gpu=False),
]
