"""The cases of groups, windows and scans. Shapes are models, rows of a model (or their mean) and columns."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np

import gpuaurora as ga
from bench import reference
from bench.case import Case, Peer, Task, log_uniform
from bench.catalogue.common import designs, our_fit, responses, spoiled
from bench.catalogue.stacks import GLM_COST
from bench.peers import irls, layouts, regression, scans
from bench.peers.libraries import peer_in

MOST_SUMMED = 17  # columns; beyond, a peer's products of each row's columns are far slower than matrix products
MOST_PADDED = 50_000  # groups on a GPU; CuPy's QR loops over them, and sums are then far faster
SCAN_NOTE = "the peers find only the scanned term, and we find every term."


def table(rng, n, p, task):
    """X, y, and the weights or None."""
    X = designs(rng, (n, p), task.design)
    return X.astype(task.dtype, copy=False), *spoiled(rng, responses(rng, X, (n,), task.family or "gaussian"), task)


def on_rows(task, rows, *arrays):
    return reference.regression(task, *(None if array is None else array[rows] for array in arrays))


def _stacking(plan, task, stack, arrays, ragged=False, **fields):
    """The peers that copy the layout into a stack. They take no weights."""
    X, y, weights, *others = arrays
    task, fields["tolerance"] = replace(task, omit=task.omit or ragged), task.peer_tolerance

    def peer(library, name, fit, stable=False):
        function = partial(layouts.stacked, stack, fit)
        return peer_in(library, name, function, [X, y, *others], stable=stable, **fields)

    if task.family:
        return [peer(name, "IRLS", partial(irls.fit, task)) for name in (plan.native, "JAX")]
    if weights is not None:
        return []
    normal, qr = (partial(regression.fit, method, task) for method in (regression.normal, regression.qr))
    if task.bare:
        return [peer("PyTorch", "unfold and lstsq", partial(regression.fit, regression.torch_gels, task), True)]
    return [peer(plan.native, "stacked normal equations", normal), peer(plan.native, "stacked QR", qr, True)]


def groups(plan, rng, shape, task, in_order=False):
    count, n, p = shape
    host = table(rng, count * n, p, task)
    labels = np.concatenate([np.arange(count * (n // 2)) % count, rng.integers(0, count, count * (n - n // 2))])
    labels = np.sort(labels) if in_order else rng.permutation(labels)
    arrays, peers = [plan.place(array) for array in (*host, labels)], []
    if task.summable and p <= MOST_SUMMED:
        sums, tolerance = partial(layouts.group_sums, task.omit, count), task.peer_tolerance
        peers += [peer_in(name, "group sums", sums, arrays, tolerance=tolerance) for name in (plan.native, "JAX")]
    if count <= MOST_PADDED or not task.summable or not plan.gpu:
        stack = partial(layouts.padded_groups, count, int(np.bincount(labels).max()))
        peers += _stacking(plan, task, stack, arrays, ragged=True)
    ours = our_fit(plan, task, *arrays[:3], over=(ga.Groups, arrays[3]))
    return Case(count, lambda group: on_rows(task, labels == group, *host), [ours], peers, arrays)


def rolling(plan, rng, shape, task, expanding=False):
    """Only the windows with at least `first` rows are compared."""
    count, first, p = shape
    host, window = table(rng, count + first - 1, p, task), None if expanding else first
    arrays, peers = [plan.place(array) for array in host], []
    stack = partial(layouts.expanding_windows if expanding else layouts.full_windows, first)
    if not task.summable:
        peers += _stacking(plan, task, stack, arrays, ragged=expanding)
    else:
        sums = partial(layouts.cumulative_sums, task.omit, window, first)
        peers += [peer_in(name, "cumulative sums", sums, arrays) for name in plan.libraries]
    if task.summable and window:  # their time is linear in the windows, so a part will do
        part = min(count, max(plan.size // (4 * window * p), 8))
        some = [array if array is None else array[: part + window - 1] for array in arrays]
        peers += _stacking(plan, task, stack, some, models=part)
    if task == Task(design=task.design) and window and not plan.gpu and find_spec("polars_ols"):
        peers.append(Peer("polars-ols", partial(layouts.polars_ols_windows, *host[:2], window)))
    layout = partial(ga.Rolling, window, first // 3 if task.omit else first)
    ours = our_fit(plan, task, *arrays, over=[layout], pick=np.s_[first - 1 :])
    return Case(count, lambda k: on_rows(task, slice(k if window else 0, k + first), *host), [ours], peers, arrays)


def scan(plan, rng, shape, task, int8=False):
    """The gaps, if any, are in the scanned columns."""
    count, n, p = shape
    X, y, weights = table(rng, n, p - 1, replace(task, omit=False))
    columns = rng.integers(0, 3, (count, n), np.int8) if int8 else rng.standard_normal((count, n))
    missing = scans.MISSING if task.omit else None
    if task.omit:
        columns[rng.random(columns.shape) < 0.3] = missing
    arrays = [plan.place(array) for array in (X, y, weights, columns)]
    if not task.summable:
        peers = _stacking(plan, task, layouts.scanned_designs, arrays)
    elif task.omit:
        inputs = [*arrays[:2], arrays[3]]
        peers = [peer_in(name, "masked products", scans.masked_products, inputs) for name in plan.libraries]
    else:
        explicit = partial(scans.residualised, explicit=True)
        peers = [peer_in(name, "residualising", scans.residualised, arrays) for name in plan.libraries]
        peers += [peer_in(name, "explicit residuals", explicit, arrays, stable=True) for name in plan.libraries[:2]]

    def answer(model):
        return reference.scanned_term(task, X, y, columns[model], missing, weights)

    over, pick = (partial(ga.Scan, missing=missing), arrays[3]), np.s_[:, -1:] if task.summable else None
    ours = our_fit(plan, task, *arrays[:3], over=over, pick=pick)
    return Case(count, answer, [ours], peers, arrays, SCAN_NOTE if task.summable else "")


def fixed(plan):
    centred = Task(design="centred")
    if not plan.gpu:
        yield plan.row("groups", groups, (10_000, 100, 6), Task())
        yield plan.row("windows", rolling, (200_000, 60, 4), Task())
        yield plan.row("windows", rolling, (100_000, 250, 8), Task())
        yield plan.row("rolling", rolling, (100_000, 60, 4), centred)
        return
    # These names count all the rows of the table, and a scan's covariates.
    for name, in_order in [("groups, sorted", True), ("groups, shuffled", False)]:
        yield plan.row(name, groups, (200_000, 100, 6), centred, in_order, shown=(200_000, 20_000_000, 6))
    yield plan.row("rolling 60", rolling, (1_000_000 - 59, 60, 4), replace(centred, bare=True), shown=(1_000_000, 4))
    for n in (1_000_000, 10_000_000):
        yield plan.row("expanding", rolling, (n - 99, 100, 4), centred, True, shown=(n, 4))
    for name, int8 in [("scan", False), ("scan of int8", True)]:
        yield plan.row(name, scan, (200_000, 2000, 11), centred, int8, shown=(200_000, 2000, 10))


TASKS = {"": Task(), ", weights": Task(weights=True), ", 30% missing": Task(omit=True)}
TASKS |= {", HC3": Task(cov_type="HC3"), ", logit": Task("logit")}
GROUPS = TASKS | {", sorted": Task(), ", float32": Task(design="correlated", dtype=np.float32)}
GROUPS |= {", PyTorch": Task(library="PyTorch")}
WINDOWS = TASKS | {", expanding": Task(), ", expanding, poisson": Task("poisson"), ", JAX": Task(library="JAX")}
SCANS = TASKS | {", int8": Task()}


def least_rows(task, p):
    return 24 * p + 80 if task.family else 6 * p + 20


def drawn(plan):
    for name, task in GROUPS.items():
        rng = plan.rng("groups", name)
        for p in [log_uniform(rng, 2, 12), *[log_uniform(rng, 13, 65)] * (not name)]:
            shape = plan.shape(rng, p, least_rows(task, p), 10**4, GLM_COST if task.family else 2)
            yield plan.row(f"groups{name}", groups, shape, task, "sorted" in name)

    yield plan.row("rolling", rolling, (plan.size // 40, 60, 4), Task())
    for name, task in WINDOWS.items():
        rng, expanding = plan.rng("rolling", name), "expanding" in name
        for p in [log_uniform(rng, 2, 9), *[log_uniform(rng, 10, MOST_SUMMED)] * (not name)]:
            window = log_uniform(rng, least_rows(task, p), 2000 if task.summable else 300)
            most = plan.size // (4 * (p + 2) ** 2 if task.summable else 2 * window * p)
            most = int((plan.size / p) ** 0.5) if expanding and not task.summable else most
            yield plan.row(f"rolling{name}", rolling, (log_uniform(rng, most // 4, most), window, p), task, expanding)

    for name, task in SCANS.items():
        rng, int8 = plan.rng("scan", name), task.omit or "int8" in name
        for p in [log_uniform(rng, 2, 16), *[log_uniform(rng, 17, 65)] * (not name)]:
            n = log_uniform(rng, least_rows(task, p), 10**4)
            most = max(plan.size // (n + p * p) // (1 if task.summable else 2 * p), 4)
            yield plan.row(f"scan{name}", scan, (log_uniform(rng, most // 4, most), n, p), task, int8)
