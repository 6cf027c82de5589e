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


def first_call(shape):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fit.npz")
        subprocess.run(
            [sys.executable, "-m", "bench.first_call", path, *map(str, shape)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"CUPY_CACHE_DIR": str(Path(folder, "cache")), "CUDA_CACHE_DISABLE": "1"},
            check=True,
        )
        with np.load(path) as file:
            saved = dict(file)
    ours = Ours(lambda: (saved["coef"], saved["stderr"]), limit=5, seconds=float(saved["seconds"]))
    note = "timed once, in a fresh process with empty compiler caches and the data already on the GPU."
    return Case(len(saved["y"]), reference.each_model(saved["X"], saved["y"]), [ours], note=note)


JOBS = [
    Job.sized("small call", small_call, (100, 64, 8)),
    Job.sized("first call", first_call, (20_000, 64, 8)),
]
