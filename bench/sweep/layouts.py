"""The cells of groups, windows and scans. Shapes are models, rows of a model (or their mean) and columns."""

from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np

import gpuaurora as ga
from bench.case import Case, Ours, Peer
from bench.peers import irls
from bench.sweep import glm, lstsq
from bench.sweep.interfaces import as_library, finished
from bench.sweep.plan import INEXACT, STABLE, log_uniform

MISSING = -1  # in a scanned column
MOST_SUMMED = 17  # columns; beyond, a peer's products of each row's columns are far slower than matrix products
PEER_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Variant:
    family: str | None = None
    weights: bool = False
    omit: bool = False
    cov_type: str = "nonrobust"
    dtype: type = np.float64
    library: str | None = None
    special: bool = False  # groups are sorted; windows expand; scanned columns are int8

    @property
    def task(self):
        return irls.Task(omit=self.omit, cov_type=self.cov_type, family=self.family)

    @property
    def summable(self):
        return self.family is None and self.cov_type == "nonrobust"


def table(rng, n, p, variant):
    X = lstsq.designs(rng, (n, p), "uncentred" if variant.dtype == np.float64 else "correlated")
    y = glm.responses(rng, X, (n,), variant.family or "gaussian")
    if variant.omit:
        y[rng.random(n) < 0.3] = np.nan
    return X.astype(variant.dtype), y.astype(variant.dtype), rng.uniform(0.5, 1.5, n) if variant.weights else None


def answer(variant, rows, X, y, weights):
    own = X[rows], y[rows], None if weights is None else weights[rows]
    return glm.answer(variant.task, *own) if variant.family else lstsq.answer(*own, variant.cov_type)


def ours(plan, variant, arrays, layout, pick=np.s_[:], omit=False):
    """The layout is made in the call, so that sorting its labels is timed too."""
    library = variant.library or plan.native
    X, y, weights, *more = (as_library(library, array) for array in arrays)
    options = {"weights": weights, "cov_type": variant.cov_type, "on_status": "ignore", "device": plan.device}
    options["nan_policy"] = "omit" if variant.omit or omit else "propagate"

    def call():
        if variant.family:
            fit = ga.glm(X, y, *glm.FAMILIES[variant.family], over=layout(*more), **options)
        else:
            fit = ga.lstsq(X, y, over=layout(*more), **options)
        return finished(library, fit.coef[pick], fit.stderr[pick])

    return [Ours(call, tolerance=glm.TOLERANCE if variant.family else 1e-8)]


def peer(function, kind, library, options, arrays, **more):
    name, tolerance = f"{library} {function.replace('_', ' ')}", PEER_TOLERANCE if arrays[0].itemsize == 8 else 1e-2
    return Peer(name, kind, f"layouts.{function}", (library, options, *arrays), tolerance=tolerance, **more)


def stacked(libraries, variant, stack, arrays, ragged, **more):
    """The peers that copy the layout into a stack. They take no weights."""
    X, y, weights, *others = arrays
    task = replace(variant.task, omit=variant.omit or ragged)
    if variant.family:
        return glm.batched(libraries, replace(task, stack=stack), [X, y, None, None, *others], **more)
    methods = [("stacked_normal", INEXACT), ("stacked_qr", STABLE)] if weights is None else []
    return [peer(*method, libraries[0], (task, stack), [X, y, *others], **more) for method in methods]


def groups(plan, rng, shape, variant):
    count, n, p = shape
    host = table(rng, count * n, p, variant)
    labels = np.concatenate([np.arange(count * (n // 2)) % count, rng.integers(0, count, count * (n - n // 2))])
    labels = np.sort(labels) if variant.special else rng.permutation(labels)
    arrays, libraries = [plan.place(array) for array in (*host, labels)], [plan.native, "JAX"]
    peers = stacked(libraries, variant, ("groups", count, int(np.bincount(labels).max())), arrays, True)
    if variant.summable and p <= MOST_SUMMED:
        peers += [peer("group_sums", INEXACT, name, (variant.omit, count), arrays) for name in libraries]
    return Case(count, lambda g: answer(variant, labels == g, *host), ours(plan, variant, arrays, ga.Groups), peers)


def rolling(plan, rng, shape, variant):
    """Only the windows with at least `first` rows are compared."""
    count, first, p = shape
    host, window = table(rng, count + first - 1, p, variant), None if variant.special else first
    arrays, libraries = [plan.place(array) for array in host], [plan.native, "PyTorch", "JAX"]
    peers = []
    if window and variant.summable:  # their time is linear in the windows, so a part will do
        part = min(count, max(plan.size // (4 * window * p), 8))
        some = [array if array is None else array[: part + window - 1] for array in arrays]
        peers += stacked(libraries, variant, ("windows", window), some, False, models=part)
    elif not variant.summable:
        peers += stacked(libraries[::2], variant, ("windows" if window else "expanding", first), arrays, not window)
    if variant.summable:
        peers += [peer("cumulative_sums", INEXACT, name, (variant.omit, window, first), arrays) for name in libraries]
    if variant == Variant() and not plan.gpu and find_spec("polars_ols"):
        import pandas as pd

        frame = pd.DataFrame({f"x{j}": host[0][:, j] for j in range(p)} | {"y": host[1]})
        inputs = frame, list(frame.columns[:-1]), window
        peers.append(Peer("polars-ols", INEXACT, "frames_polars.rolling", inputs, tolerance=PEER_TOLERANCE))

    def reference(model):
        return answer(variant, slice(model if window else 0, model + first), *host)

    least = first // 3 if variant.omit else first
    return Case(
        count, reference, ours(plan, variant, arrays, lambda: ga.Rolling(window, least), np.s_[first - 1 :]), peers
    )


def scan(plan, rng, shape, variant):
    """Least-squares peers give only the scanned term, and so only that is compared."""
    count, n, p = shape
    X, y, weights = table(rng, n, p - 1, replace(variant, omit=False))
    columns = rng.integers(0, 3, (count, n), np.int8) if variant.special else rng.standard_normal((count, n))
    missing = MISSING if variant.omit else None
    if variant.omit:
        columns[rng.random(columns.shape) < 0.3] = missing
    arrays, libraries = [plan.place(array) for array in (X, y, weights, columns)], [plan.native, "PyTorch", "JAX"]
    pick = np.s_[-1:] if variant.summable else np.s_[:]

    def reference(model):
        design = np.column_stack([X, columns[model]])
        return tuple(field[pick] for field in answer(variant, columns[model] != missing, design, y, weights))

    if not variant.summable:
        peers = stacked(libraries[::2], variant, ("scan", missing), arrays, False)
    elif variant.omit:
        peers = [peer("masked_products", INEXACT, name, (missing,), [*arrays[:2], arrays[3]]) for name in libraries]
    else:
        peers = [peer("residualised", INEXACT, name, (False,), arrays) for name in libraries]
        peers += [
            replace(peer("residualised", STABLE, name, (True,), arrays), name=f"{name} explicit residuals")
            for name in libraries[:2]
        ]
    calls = ours(plan, variant, arrays, lambda columns: ga.Scan(columns, missing), np.s_[:, pick])
    return Case(count, reference, calls, peers)


COMMON = {
    ", weights": Variant(weights=True),
    ", 30% missing": Variant(omit=True),
    ", HC3": Variant(cov_type="HC3"),
    ", logit": Variant("logit"),
}
GROUPS = {"": Variant(), ", sorted": Variant(special=True), ", float32": Variant(dtype=np.float32), **COMMON}
GROUPS[", PyTorch"] = Variant(library="PyTorch")
WINDOWS = {"": Variant(), ", expanding": Variant(special=True), **COMMON}
WINDOWS |= {", expanding, poisson": Variant("poisson", special=True), ", JAX": Variant(library="JAX")}
SCANS = {"": Variant(), ", int8": Variant(special=True), **COMMON, ", 30% missing": Variant(omit=True, special=True)}


def _least_rows(variant, p):
    return 24 * p + 80 if variant.family else 6 * p + 20


def cells(plan):
    for name, variant in GROUPS.items():
        rng = plan.rng("groups", name)
        for p in [log_uniform(rng, 2, 12), *[log_uniform(rng, 13, 65)] * (not name)]:
            cost = glm.COST if variant.family else 2
            yield plan.job(f"groups{name}", groups, plan.shape(rng, p, _least_rows(variant, p), 10**4, cost), variant)

    yield plan.job("rolling", rolling, (plan.size // 40, 60, 4), Variant())
    for name, variant in WINDOWS.items():
        rng = plan.rng("rolling", name)
        for p in [log_uniform(rng, 2, 9), *[log_uniform(rng, 10, MOST_SUMMED)] * (not name)]:
            window = log_uniform(rng, _least_rows(variant, p), 2000 if variant.summable else 300)
            most = plan.size // (4 * (p + 2) ** 2 if variant.summable else 2 * window * p)
            most = int((plan.size / p) ** 0.5) if variant.special and not variant.summable else most
            yield plan.job(f"rolling{name}", rolling, (log_uniform(rng, most // 4, most), window, p), variant)

    for name, variant in SCANS.items():
        rng = plan.rng("scan", name)
        for p in [log_uniform(rng, 2, 16), *[log_uniform(rng, 17, 65)] * (not name)]:
            n = log_uniform(rng, _least_rows(variant, p), 10**4)
            most = max(plan.size // (n + p * p) // (1 if variant.summable else 2 * p), 4)
            yield plan.job(f"scan{name}", scan, (log_uniform(rng, most // 4, most), n, p), variant)
