"""The cases of `lstsq` on a stack of models."""

from dataclasses import replace
from functools import partial

import numpy as np

import gpuaurora as ga
from bench import reference
from bench.case import MOST_MODELS, MOST_ROWS, Case, Ours, Peer, Task, log_uniform
from bench.catalogue.common import designs, our_fit, stack, stacked_case
from bench.peers import regression
from bench.peers.libraries import CHUNKS, library_named, peer_in

WIDTHS = (1, 2, 3, 5, 9, 17, 33, 65, 200)
SLOW_ENTRIES = 2**19  # of X, in the part of a batch that a peer which loops over its models is timed on

PLAIN = Task(design="random")
TASKS = {
    "uncentred": Task(),
    "correlated": Task(design="correlated"),
    "year and square": Task(design="year and square"),
    "timestamps": Task(design="timestamps"),
    "weights": replace(PLAIN, weights=True),
    "30% missing": replace(PLAIN, omit=True),
    "aliased": Task(design="aliased"),
    "HC0": replace(PLAIN, cov_type="HC0"),
    "HC3": replace(PLAIN, cov_type="HC3"),
    "float32": replace(PLAIN, dtype=np.float32),
    "transposed": replace(PLAIN, layout="transposed"),
    "Fortran": replace(PLAIN, layout="Fortran"),
    "shared": Task(shared=True),
    "shared, 30% missing": Task(shared=True, omit=True),
    "pvalue": replace(PLAIN, pvalue=True),
    "PyTorch": replace(PLAIN, library="PyTorch"),
    "JAX": replace(PLAIN, library="JAX"),
}
UPLOAD = replace(PLAIN, library="NumPy", upload=True)


def peers(plan, task, host, arrays):
    (models, n), p = host[1].shape, host[0].shape[-1]
    libraries = ["Dask"] if task.library == "Dask" else ["uploading PyTorch"] if task.upload else plan.libraries
    if task.pvalue:
        libraries.remove("PyTorch")  # which has no incomplete beta function
    # On the CPU a factorisation is a loop over the models. On the GPU it is one for tall models, and always in CuPy.
    looped = min(models, max(SLOW_ENTRIES // (n * p), 4))
    batched = task.shared or task.layout == "Fortran" or task.library == "Dask"
    part = models if batched or (plan.gpu and n <= 256 and not task.aliased) else looped

    def peer(library, name, method, stable=False, count=models):
        inputs = [array if array is None or count == models else array[:count] for array in arrays[:3]]
        return peer_in(library, name, partial(regression.fit, method, task), inputs, stable=stable, models=count)

    # On the CPU, JAX calls the LAPACK that NumPy does; but it fuses the residuals of a shared design.
    skipped = [] if task.shared and not task.omit else ["CuPy"] if plan.gpu else ["JAX"]
    factorising = [name for name in libraries if name not in skipped]
    if task.aliased:
        found = [peer(name, "eigenvalues of X'X", regression.eigen, count=part) for name in libraries]
        return found + [peer(name, "SVD", regression.svd, True, part) for name in factorising]
    normal = partial(regression.normal, bare=task.bare)
    found = [peer(name, "normal equations", normal) for name in libraries]
    if "JAX" in libraries and p <= 8 and not task.shared:
        found.append(peer("JAX", "fused normal equations", partial(normal, fused=True)))
    if not task.bare:
        found += [peer(name, "QR", regression.qr, True, part) for name in factorising]
    else:
        found.append(peer(factorising[0], "linalg.lstsq", regression.torch_gels, True, part))
    if task.bare and models > 1 and not task.upload:  # cuBLAS cannot spread one model over the GPU
        found.append(peer("CuPy", "with cuBLAS gelsBatched", regression.cublas_gels, True))
    if task == PLAIN and models == 1 and n > p >= 100 and not plan.gpu:
        found.append(peer("NumPy", "with LAPACK's gels", regression.lapack_gels, True))
    return found


def stacked(plan, rng, shape, task, unrefined_too=False):
    well_conditioned = task.design == "random" and shape[1] >= 2 * shape[2] + 2 and not task.pvalue
    case = stacked_case(plan, task, stack(rng, shape, task), peers, tolerance=1e-11 if well_conditioned else 1e-8)
    if unrefined_too:
        options = {"method": "cholesky", "refine": False, "label": "Cholesky, unrefined", "tolerance": 1e-11}
        case.ours.append(our_fit(plan, task, *case.inputs, **options))
    return case


def regress_out(plan, rng, shape):
    host = stack(rng, shape, Task(design="centred", shared=True))
    (design,), responses = host[:2]
    X, Y = plan.place(design), plan.place(responses)

    def residuals(model):
        return (responses[model] - design @ reference.regression(PLAIN, design, responses[model])[0],)

    ours = Ours(lambda: (ga.lstsq(X, Y, device=plan.device).residuals(X, Y),), 1e-11)
    others = [
        peer_in(name, "Y - (Y @ Q) @ Q.T", regression.regress_out, (X, Y), stable=True) for name in plan.libraries
    ]
    note = "one design for all. Both sides return the residuals, and only ours has a fit too."
    return Case(len(Y), residuals, [ours], others, (X, Y), note, estimates=False)


def one_model(plan, rng, shape, chunks=None):
    """From a Dask array in `chunks` of rows, or else from a frame by a formula."""
    X, y = designs(rng, shape, "uncentred")[0], rng.standard_normal(shape[1])
    if chunks:
        inputs, function = [library_named("Dask").view(plan.place(array), chunks) for array in (X, y)], ga.lstsq
        others = [
            Peer.calling("Dask normal equations", regression.dask_normal, *inputs),
            Peer.calling("Dask tsqr", regression.dask_qr, *inputs, stable=True),
        ]
    else:
        import pandas as pd

        frame = pd.DataFrame({f"x{j}": X[:, j] for j in range(1, shape[2])} | {"y": y})
        inputs, function = (f"y ~ {' + '.join(frame.columns[:-1])}", frame), ga.fit
        others = [
            Peer.calling("NumPy normal equations", regression.from_frame, regression.normal, frame),
            Peer.calling("NumPy QR", regression.from_frame, regression.qr, frame, stable=True),
        ]

    def call():
        fit = function(*inputs, device=plan.device)
        return fit.coef[None], fit.stderr[None]

    note = f"{chunks} blocks of rows, on the threaded scheduler." if chunks else ""
    return Case(1, lambda _: reference.regression(PLAIN, X, y), [Ours(call, 1e-8)], others, note=note)


def _fixed_on_gpu(plan):
    bare = replace(PLAIN, bare=True)
    narrow = [(1_000_000, 32, 4), (200_000, 64, 8), (50_000, 256, 16)]
    for shape in [*narrow, (5_000, 1024, 32), (500, 4096, 64), (1, 4_000_000, 32)]:
        yield plan.row("lstsq", stacked, shape, bare, True)
    yield plan.row("shared design", stacked, (1_000_000, 200, 10), replace(PLAIN, shared=True))
    yield plan.row("shared design, years", stacked, (1_000_000, 200, 10), Task(design="year", shared=True))
    yield plan.row("regress out", regress_out, (200_000, 1000, 10))
    for shape in [(300_000, 50, 5), (30_000, 333, 11), (4_000, 1500, 23)]:
        yield plan.row("untuned", stacked, shape, bare)
    for shape in [(1_000, 600, 150), (1, 5_000, 500)]:
        yield plan.row("wide", stacked, shape, bare, shrink=lambda shape: (min(shape[0], 2), 300, 140))
    for name in ("weights", "30% missing", "aliased", "float32", "HC3"):
        yield plan.row(name, stacked, (200_000, 64, 8), replace(TASKS[name], bare=name != "HC3"))
    yield plan.row("small call", stacked, (100, 64, 8), bare)


def _fixed_on_cpu(plan):
    narrow = [(400_000, 12, 3), (25_000, 32, 4), (200_000, 32, 4), (25_000, 64, 8), (50_000, 64, 8), (6_000, 256, 16)]
    for shape in [*narrow, (1, 4_000_000, 8), (800, 1024, 32), (100, 4096, 64)]:
        yield plan.row("lstsq", stacked, shape, PLAIN)
    for name in ("weights", "30% missing", "HC3"):
        yield plan.row(name, stacked, (50_000, 64, 8), TASKS[name])
    yield plan.row("shared design, years", stacked, (100_000, 200, 10), Task(design="year", shared=True))
    yield plan.row("regress out", regress_out, (20_000, 1000, 10))
    yield plan.row("wide", stacked, (1, 5_000, 500), PLAIN, shrink=lambda _: (1, 300, 140))
    for shape in [(1, 4_000_000, 8), (1, 1_000_000, 32)]:
        yield plan.row("Dask, row chunks", one_model, shape, 16)


def fixed(plan):
    return _fixed_on_gpu(plan) if plan.gpu else _fixed_on_cpu(plan)


def drawn(plan):
    rng = plan.rng("lstsq")
    for p in (*WIDTHS, log_uniform(rng, 4, 16), log_uniform(rng, 17, 200)):
        yield plan.row("lstsq", stacked, plan.shape(rng, p), PLAIN)
    most = min(MOST_MODELS, plan.size // 4)
    for shape in [(1, 20, 3), (plan.size // 256, 8, 8), (most, 3, 1), (1, min(MOST_ROWS, 5 * plan.size // 2), 2)]:
        yield plan.row("lstsq", stacked, shape, PLAIN)

    for name, task in (TASKS | ({"NumPy in and out": UPLOAD} if plan.gpu else {})).items():
        rng = plan.rng("lstsq", name)
        for p in (rng.choice([3, 5, 9, log_uniform(rng, 3, 16)]), rng.choice([17, 33, 65, log_uniform(rng, 10, 100)])):
            # Enough rows that no model loses rank to its gaps.
            shape = plan.shape(rng, int(p), least_rows=2 * p + 20 if task.omit else 2 * p + 2)
            if task.shared and not task.omit:  # a model is then only its response, for the peers too
                shape = (shape[0] * shape[2], *shape[1:])
            yield plan.row(f"lstsq, {name}", stacked, shape, task)

    rng = plan.rng("lstsq", "tables")
    _, n, p = plan.shape(rng, log_uniform(rng, 3, 16), least_rows=32, most_rows=1000)
    yield plan.row("lstsq, Dask by models", stacked, (max(plan.size // (n * p), CHUNKS), n, p), Task(library="Dask"))
    for name, chunks in [("Dask by rows", CHUNKS), ("formula", None)]:
        p = log_uniform(rng, 3, 33)
        yield plan.row(f"lstsq, {name}", one_model, (1, min(MOST_ROWS, plan.size // p), p), chunks)
