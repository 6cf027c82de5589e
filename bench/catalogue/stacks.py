"""The cases of `lstsq` and `glm` on a stack of models."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

import gpuaurora as ga
from bench import reference
from bench.case import CLUSTER_ROWS, MOST_MODELS, MOST_ROWS, Case, Peer, Task, log_uniform, our_call
from bench.catalogue.common import designs, each_model, our_fit, stack
from bench.peers import irls, regression
from bench.peers.libraries import CHUNKS, library_named, peer_in

WIDTHS = (1, 2, 3, 5, 9, 17, 33, 65, 200)
SLOW_ENTRIES = 2**19  # of X, in the part of a batch that a peer which loops over its models is timed on
LOOP_ENTRIES = 2**14  # the same, for statsmodels
GLM_COST = 4

PLAIN = Task(design="random")
LEAST_SQUARES = {
    "uncentred": Task(),
    "correlated": Task(design="correlated"),
    "year and square": Task(design="year and square"),
    "timestamps": Task(design="timestamps"),
    "weights": replace(PLAIN, weights=True),
    "30% missing": replace(PLAIN, omit=True),
    "aliased": Task(design="aliased"),
    "HC0": replace(PLAIN, cov_type="HC0"),
    "HC3": replace(PLAIN, cov_type="HC3"),
    "clustered": replace(PLAIN, cov_type="cluster"),
    "Newey-West": replace(PLAIN, cov_type="HAC"),
    "AR(1)": replace(PLAIN, ar1=True),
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
LOGIT, POISSON = Task("logit"), Task("poisson")
CENTRED_LOGIT, SHARED_POISSON = Task("logit", "centred"), Task("poisson", "centred", shared=True)
GLMS = {
    **{family: Task(family) for family in list(irls.FAMILIES)[1:]},
    "poisson, weights and offset": Task("poisson", weights=True, offset=True),
    "logit, 30% missing": Task("logit", omit=True),
    "poisson, aliased": Task("poisson", "aliased"),
    "logit, HC0": Task("logit", cov_type="HC0"),
    "poisson, HC3": Task("poisson", cov_type="HC3"),
    "poisson, clustered": Task("poisson", cov_type="cluster"),
    "logit, Newey-West": Task("logit", cov_type="HAC"),
    "logit, Firth": Task("logit", firth=True),
    "logit, float32": Task("logit", "random", dtype=np.float32),
    "poisson, Fortran": Task("poisson", layout="Fortran"),
    "poisson, shared": Task("poisson", shared=True),
    "logit, PyTorch": Task("logit", library="PyTorch"),
    "poisson, JAX": Task("poisson", library="JAX"),
}


def _least_squares_peers(plan, task, host, arrays):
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

    if task.ar1:
        return [peer(name, "REML from sums", regression.ar1) for name in libraries[:2]]
    # On the CPU, JAX calls the LAPACK that NumPy does; but it fuses the residuals of a shared design.
    skipped = [] if task.shared and not task.omit else ["CuPy"] if plan.gpu else ["JAX"]
    factorising = [name for name in libraries if name not in skipped]
    normal = partial(regression.normal, aliased=task.aliased, bare=task.bare)
    found = [peer(name, "normal equations", normal, count=part if task.aliased else models) for name in libraries]
    if "JAX" in libraries and p <= 8 and not (task.shared or task.aliased):
        found.append(peer("JAX", "fused normal equations", partial(normal, fused=True)))
    if task.shared and task.omit:
        found += [peer_in(name, "masked products", regression.masked_products, arrays[:2]) for name in libraries]
    if task.bare:
        found += [peer(name, "lstsq", regression.torch_gels, True, part) for name in libraries if "PyTorch" in name]
    else:
        found += [peer(name, "QR", partial(regression.qr, aliased=task.aliased), True, part) for name in factorising]
    if task.bare and models > 1 and not task.upload:  # cuBLAS cannot spread one model over the GPU
        found.append(peer("CuPy", "with cuBLAS gelsBatched", regression.cublas_gels, True))
    if task == PLAIN and models == 1 and n > p >= 100 and not plan.gpu:
        found.append(peer("NumPy", "with LAPACK's gels", regression.lapack_gels, True))
    return found


def _glm_peers(plan, task, host, arrays):
    libraries = ["Dask"] if task.library == "Dask" else plan.libraries
    plain = replace(task, design=LOGIT.design, library=None)
    if "PyTorch" in libraries and not (plan.gpu or plain == LOGIT or task.shared):
        libraries.remove("PyTorch")  # on the CPU it trails NumPy on the same code
    found = [peer_in(name, "IRLS", partial(irls.fit, task), arrays) for name in libraries]
    usual = task.cov_type == "nonrobust" and not (task.weights or task.omit or task.aliased or task.firth)
    if task.family in ("logit", "poisson") and usual and not plan.gpu:
        X, y = host[:2]
        part = min(len(y), max(LOOP_ENTRIES // X[0].size, 1))
        loop = partial(irls.statsmodels_loop, task.family, X[:part], y[:part])
        found.append(Peer.calling("statsmodels loop", loop, stable=True, models=part))
    return found


def stacked(plan, rng, shape, task, unrefined_too=False):
    if task.cov_type == "cluster":  # whole clusters, and at least three
        shape = shape[0], CLUSTER_ROWS * max(-(-shape[1] // CLUSTER_ROWS), 3), shape[2]
    host = X, *others = stack(rng, shape, task)
    stored = X[0] if task.shared else np.ascontiguousarray(X.transpose(regression.LAYOUTS[task.layout]))
    arrays = [array if task.upload else plan.place(array) for array in (stored, *others)]
    well_conditioned = task.design == "random" and shape[1] >= 2 * shape[2] + 2 and not task.pvalue
    fit = partial(our_fit, plan, task, *arrays, tolerance=1e-11 if well_conditioned else 1e-8)
    ours = [fit(), fit(method="cholesky", refine=False, label="Cholesky, unrefined")] if unrefined_too else [fit()]
    peers = (_glm_peers if task.family else _least_squares_peers)(plan, task, host, arrays)
    for peer in peers:
        peer.tolerance = task.peer_tolerance
        peer.reference = each_model(task, host, least_norm=True) if task.aliased else None
    note = "one column is the sum of two others. We drop it, and the peers give the solution of least norm."
    return Case(shape[0], each_model(task, host), ours, peers, () if task.upload else arrays, note * task.aliased)


def one_separated(plan, rng, shape, task):
    case, slow = stacked(plan, rng, shape, task), 1  # not among the models that are compared with the reference
    X, y = case.inputs[0], case.inputs[1].copy()
    y[slow] = X[slow, :, 1] > 0
    status = int(ga.glm(X, y, "binomial", on_status="ignore").status[slow])
    if status != ga.Status.SEPARATED:
        raise AssertionError(f"the separated model is reported as {ga.Status(status).name}")
    peer = replace(case.ours[0], name="ours, without that model")
    note = "a ratio of 1 means that the other models pay nothing for the slow one."
    return replace(case, ours=[our_fit(plan, task, X, y)], peers=[peer], note=note)


def regress_out(plan, rng, shape):
    host = stack(rng, shape, Task(design="centred", shared=True))
    (design,), responses = host[:2]
    X, Y = plan.place(design), plan.place(responses)

    def residuals(model):
        return (responses[model] - design @ reference.regression(PLAIN, design, responses[model])[0],)

    ours = our_call(lambda: (ga.lstsq(X, Y, device=plan.device).residuals(X, Y),), 1e-11)
    peers = [peer_in(name, "Y - (Y @ Q) @ Q.T", regression.regress_out, (X, Y)) for name in plan.libraries]
    note = "one design for all. Both sides return the residuals, and only ours has a fit too."
    return Case(len(Y), residuals, [ours], peers, (X, Y), note, estimates=False)


def one_model(plan, rng, shape, chunks=None):
    """From a Dask array in `chunks` of rows, or else from a frame by a formula."""
    X, y = designs(rng, shape, "uncentred")[0], rng.standard_normal(shape[1])
    name = "Dask" if chunks else "NumPy"
    if chunks:
        inputs, function = [library_named(name).chunked(plan.place(array), chunks) for array in (X, y)], ga.lstsq
    else:
        frame = pd.DataFrame({f"x{j}": X[:, j] for j in range(1, shape[2])} | {"y": y})
        inputs, function = (f"y ~ {' + '.join(frame.columns[:-1])}", frame), ga.fit

    def call():
        fit = function(*inputs, device=plan.device)
        return fit.coef[None], fit.stderr[None]

    def by(method):
        if chunks:
            return regression.fit(method, PLAIN, library_named(name), *inputs)
        values = frame.to_numpy()
        design = np.column_stack([np.ones(len(values)), values[:, :-1]])
        return regression.fit(method, PLAIN, library_named(name), design[None], values[None, :, -1])

    normal, qr = (regression.dask_normal, regression.dask_qr) if chunks else (regression.normal, regression.qr)
    peers = [Peer.calling(f"{name} normal equations", by, normal), Peer.calling(f"{name} QR", by, qr, stable=True)]
    note = f"{chunks} blocks of rows, on the threaded scheduler." if chunks else ""
    return Case(1, lambda _: reference.regression(PLAIN, X, y), [our_call(call, 1e-8)], peers, note=note)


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
        task = replace(LEAST_SQUARES[name], bare=name not in ("aliased", "HC3"))
        yield plan.row(name, stacked, (200_000, 64, 8), task)
    yield plan.row("small call", stacked, (100, 64, 8), bare)
    yield plan.row("glm logit", stacked, (200_000, 128, 8), CENTRED_LOGIT)
    yield plan.row("glm shared Poisson", stacked, (200_000, 200, 6), SHARED_POISSON)
    yield plan.row("glm logit", stacked, (10_000, 1000, 16), CENTRED_LOGIT)
    counts = replace(SHARED_POISSON, family="negative binomial", offset=True)
    yield plan.row("glm negative binomial", stacked, (20_000, 100, 4), counts)
    yield plan.row("glm one separated", one_separated, (200_000, 128, 8), CENTRED_LOGIT)


def _fixed_on_cpu(plan):
    narrow = [(400_000, 12, 3), (200_000, 32, 4), (50_000, 64, 8), (6_000, 256, 16)]
    for shape in [*narrow, (1, 4_000_000, 8), (800, 1024, 32), (100, 4096, 64)]:
        yield plan.row("lstsq", stacked, shape, PLAIN)
    for name in ("weights", "30% missing", "HC3"):
        yield plan.row(name, stacked, (50_000, 64, 8), LEAST_SQUARES[name])
    yield plan.row("shared design, years", stacked, (100_000, 200, 10), Task(design="year", shared=True))
    yield plan.row("regress out", regress_out, (20_000, 1000, 10))
    yield plan.row("wide", stacked, (1, 5_000, 500), PLAIN, shrink=lambda _: (1, 300, 140))
    for shape in [(1, 4_000_000, 8), (1, 1_000_000, 32)]:
        yield plan.row("Dask, row chunks", one_model, shape, 16)
    yield plan.row("glm logit", stacked, (5_000, 128, 8), CENTRED_LOGIT)
    yield plan.row("glm shared Poisson", stacked, (5_000, 200, 6), SHARED_POISSON)
    yield plan.row("logit", stacked, (5_000, 128, 8), LOGIT)
    yield plan.row("logit", stacked, (500, 1000, 16), LOGIT)
    yield plan.row("Poisson", stacked, (5_000, 200, 6), POISSON)


def _drawn_least_squares(plan):
    rng = plan.rng("lstsq")
    for p in (*WIDTHS, log_uniform(rng, 4, 16), log_uniform(rng, 17, 200)):
        yield plan.row("lstsq", stacked, plan.shape(rng, p), PLAIN)
    most = min(MOST_MODELS, plan.size // 4)
    for shape in [(1, 20, 3), (plan.size // 256, 8, 8), (most, 3, 1), (1, min(MOST_ROWS, 5 * plan.size // 2), 2)]:
        yield plan.row("lstsq", stacked, shape, PLAIN)

    for name, task in (LEAST_SQUARES | ({"NumPy in and out": UPLOAD} if plan.gpu else {})).items():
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


def _drawn_glms(plan):
    def draw(rng, p, most_rows=MOST_ROWS):
        """Enough rows that hardly any model is separated."""
        return plan.shape(rng, p, 12 * p + 40, most_rows, GLM_COST)

    rng = plan.rng("glm")
    tall = log_uniform(rng, 2, 12)
    shapes = [draw(rng, p) for p in (1, 5, 9, 17, 33, 65)]
    for shape in [*shapes, (1, 100, 4), (1, min(plan.size // (2 * tall), 10**7), tall)]:
        yield plan.row("glm logit", stacked, shape, LOGIT)
    for name, task in GLMS.items():
        rng = plan.rng("glm", name)
        yield plan.row(f"glm {name}", stacked, draw(rng, log_uniform(rng, 3, 33)), task)
    _, n, p = draw(rng, log_uniform(rng, 3, 16), 1000)
    shape = max(plan.size // (GLM_COST * n * p), CHUNKS), n, p
    yield plan.row("glm poisson, Dask by models", stacked, shape, Task("poisson", library="Dask"))


def fixed(plan):
    return _fixed_on_gpu(plan) if plan.gpu else _fixed_on_cpu(plan)


def drawn(plan):
    return [*_drawn_least_squares(plan), *_drawn_glms(plan)]
