"""The cells of `fit` by group. Frames live on the host, so every peer runs on the CPU."""

from importlib.util import find_spec

import numpy as np
import pandas as pd

import gpuaurora as ga
from bench.case import Case, Ours, Peer
from bench.sweep import glm, layouts
from bench.sweep.plan import INEXACT, STABLE, log_uniform

LEVELS = 4  # of a categorical term


def _converted(frame, library):
    if library == "pandas":
        return frame
    import polars as pl

    return pl.from_pandas(frame) if library == "Polars" else pl.from_pandas(frame).to_arrow()


def by_group(plan, rng, shape, library, kind):
    count, n, p = shape
    variant = layouts.Variant("logit" if kind == "logit" else None, omit=kind == "30% missing")
    dummies = (LEVELS - 1) * (kind == "categorical term")
    X, y, _ = layouts.table(rng, count * n, p - dummies, variant)
    labels, time = np.divmod(rng.permutation(count * n), n)
    terms = [f"x{j}" for j in range(1, p - dummies)]
    keys = np.char.zfill(np.arange(count).astype(str), 8)[labels] if kind == "text keys" else labels
    frame = pd.DataFrame(dict(zip(terms, X.T[1:], strict=True)) | {"y": y, "key": keys, "time": time})
    if dummies:
        frame["arm"] = pd.Categorical.from_codes(time % LEVELS, list("abcd"))
        X = np.column_stack([X, time[:, None] % LEVELS == np.arange(1, LEVELS)])
    formula, data = f"y ~ {' + '.join([*terms, *['arm'] * bool(dummies)])}", _converted(frame, library)
    options = {"by": "key", "family": variant.family and "binomial", "on_status": "ignore", "device": plan.device}
    window, pick, rows_of = n // 4, np.s_[:], labels.__eq__
    if kind == "rolling":
        options |= {"over": ga.Rolling(window), "order_by": "time"}
        pick = np.flatnonzero(time >= window - 1)

        def rows_of(model):
            age = time[pick[model]] - time
            return (labels == labels[pick[model]]) & (age >= 0) & (age < window)

    def call():
        fit = ga.fit(formula, data, **options)
        return fit.coef[pick], fit.stderr[pick]

    def peer(name, peer_kind, function, *inputs):
        tolerance = glm.PEER_TOLERANCE if variant.family else layouts.PEER_TOLERANCE
        return Peer(name, peer_kind, function, inputs, tolerance=tolerance)

    readable = _converted(frame, "Polars") if library == "Arrow" else data
    if kind == "rolling":
        peers = [peer("NumPy cumulative sums", INEXACT, "frames.rolling", readable, terms, window)]
    elif kind == "logit":
        peers = [peer("NumPy IRLS", INEXACT, "frames.padded_logit", readable, terms)]
    else:
        peers = [
            peer("NumPy group sums", INEXACT, "frames.counted", readable, terms),
            peer("NumPy stacked qr", STABLE, "frames.padded_qr", readable, terms),
        ]
    if library != "pandas":
        peers.append(peer("Polars group sums", INEXACT, "frames.aggregated", readable, terms))
    if library == "Polars" and not kind and find_spec("polars_ols"):
        peers.append(peer("polars-ols", STABLE, "frames_polars.groups", frame, terms))
    ours = Ours(call, tolerance=glm.TOLERANCE if variant.family else 1e-8)
    models = len(pick) if kind == "rolling" else count
    return Case(models, lambda model: layouts.answer(variant, rows_of(model), X, y, None), [ours], peers)


def cells(plan):
    kinds = [("pandas", kind) for kind in ("", "text keys", "30% missing", "categorical term", "logit", "rolling")]
    for library, kind in [*kinds, ("Polars", ""), ("Polars", "text keys"), ("Arrow", "")]:
        rng = plan.rng("frames", library, kind)
        p = log_uniform(rng, 2, 9) + (LEVELS - 1) * (kind == "categorical term")
        n = log_uniform(rng, 24 * p + 80 if kind in ("logit", "rolling") else 6 * p + 20, 2000)
        most = max(min(plan.size, 2 * 10**7) // (n * (p + 2) * {"logit": 2, "rolling": 2 * p}.get(kind, 1)), 4)
        name = ", ".join(filter(None, ["fit by group", library, kind]))
        yield plan.job(name, by_group, (log_uniform(rng, most // 4, most), n, p), library, kind)
