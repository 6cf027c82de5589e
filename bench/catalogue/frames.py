"""The cases of `fit` by group. Frames live on the host, so every peer runs on the CPU."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product

import numpy as np
import pandas as pd

import gpuaurora as ga
from bench.case import Case, Peer, Task, log_uniform, our_call
from bench.catalogue import layouts
from bench.catalogue.common import GLM_TOLERANCE
from bench.peers import frames, irls, regression

LEVELS = 4  # of a categorical term


def _converted(frame, library):
    frame = frame if library == "pandas" else import_module("polars").from_pandas(frame)
    return frame.to_arrow() if library == "Arrow" else frame


def _peers(frame, library, kind, task, terms, window):
    data, padded = _converted(frame, "pandas" if library == "pandas" else "Polars"), replace(task, omit=True)
    if kind == "rolling":
        return [Peer.calling("NumPy cumulative sums", frames.cumulative_sums, data, terms, window)]
    if kind == "logit":
        fit = partial(irls.fit, padded)
        return [Peer.calling("NumPy IRLS", frames.padded, fit, data, terms, tolerance=task.peer_tolerance)]
    qr = partial(regression.fit, regression.qr, padded)
    peers = [
        Peer.calling("NumPy group sums", frames.group_sums, data, terms),
        Peer.calling("NumPy stacked QR", frames.padded, qr, data, terms, stable=True),
    ]
    if kind in ("", "text keys"):
        peers.append(Peer.calling("Polars group sums", frames.polars_sums, data, terms))
    return peers


def by_group(plan, rng, shape, library, kind):
    """The rows are shuffled."""
    count, n, p = shape
    task = Task("logit" if kind == "logit" else None, omit=kind == "30% missing")
    dummies = (LEVELS - 1) * (kind == "categorical term")
    X, y, _ = layouts.table(rng, count * n, p - dummies, task)
    labels, time = np.divmod(rng.permutation(count * n), n)
    terms = [f"x{j}" for j in range(1, p - dummies)]
    keys = np.char.zfill(np.arange(count).astype(str), 8)[labels] if kind == "text keys" else labels
    frame = pd.DataFrame(dict(zip(terms, X.T[1:], strict=True)) | {"y": y, "key": keys, "time": time})
    if dummies:
        frame["arm"] = pd.Categorical.from_codes(time % LEVELS, list("abcd"))
        X = np.column_stack([X, time[:, None] % LEVELS == np.arange(1, LEVELS)])
    formula, data = f"y ~ {' + '.join([*terms, *['arm'] * bool(dummies)])}", _converted(frame, library)
    options = {"by": "key", "family": task.family and "binomial", "on_status": "ignore", "device": plan.device}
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

    ours = our_call(call, GLM_TOLERANCE if task.family else 1e-8)
    peers, models = _peers(frame, library, kind, task, terms, window), len(pick) if kind == "rolling" else count
    return Case(models, lambda model: layouts.on_rows(task, rows_of(model), X, y), [ours], peers)


def betas(plan, rng, shape, weighted, order):
    """Each stock's slope on the market, for every day. The second half of the days is compared."""
    stocks, days, _ = shape
    window, halflife = (None, days / 40) if weighted else (days // 10, None)
    market = rng.standard_normal(days)
    returns = market[:, None] * rng.normal(1, 0.3, stocks) + rng.standard_normal((days, stocks))
    places = np.arange(days * stocks)
    places = {
        "by date": places,
        "by stock": places.reshape(days, stocks).T.ravel(),
        "shuffled": rng.permutation(places),
    }
    day, stock = np.divmod(places[order], stocks)
    keys = {
        "stock": pd.Index([f"S{number:04}" for number in range(stocks)])[stock],
        "date": pd.bdate_range("2015-01-01", periods=days)[day],
    }
    frame, late = (
        pd.DataFrame(keys | {"market": market[day], "y": returns[day, stock]}),
        np.flatnonzero(day >= days // 2),
    )

    def answer(model):
        end, own = day[late[model]] + 1, stock[late[model]]
        rows = slice(end - (window or end), end)
        X, y = np.c_[np.ones(days), market][rows], returns[rows, own]
        discounts = 0.5 ** (np.arange(len(y))[::-1] / (halflife or np.inf))
        influence = np.linalg.solve(X.T * discounts @ X, X.T * discounts)
        divisor = discounts @ (1 - np.vecdot(X, influence.T))
        variance = discounts @ (y - X @ (influence @ y)) ** 2 / divisor
        return influence[1:] @ y, np.sqrt(variance) * np.linalg.norm(influence[1:], axis=1)

    def call():
        over = ga.Rolling(window, halflife=halflife)
        fit = ga.fit("y ~ market", frame, by="stock", order_by="date", over=over, device=plan.device)
        return fit.coef[:, 1], fit.stderr[:, 1]

    def compared(fields):
        return tuple((each[late] if each.ndim == 1 else each[day[late], stock[late]])[:, None] for each in fields)

    peers = [Peer.calling("pandas covariance", frames.pandas_betas, frame, window, halflife)]
    if find_spec("polars_ols"):
        peers.append(Peer("polars-ols", partial(frames.polars_ols_betas, frame, window, halflife, order != "shuffled")))
    return Case(len(late), answer, [our_call(call, 1e-10)], peers, fields=compared)


def fixed(plan):
    if plan.gpu:
        return
    for n in (30, 100):
        yield plan.row("fit by group", by_group, (10_000, n, 4), "pandas", "")
    for name, order in product(("rolling", "weighted"), ("by stock", "by date", "shuffled")):
        yield plan.row(f"{name} betas, {order}", betas, (2000, 2500, 2), name == "weighted", order)


def drawn(plan):
    kinds = [("pandas", kind) for kind in ("", "text keys", "30% missing", "categorical term", "logit", "rolling")]
    for library, kind in [*kinds, ("Polars", ""), ("Polars", "text keys"), ("Arrow", "")]:
        rng = plan.rng("frames", library, kind)
        p = log_uniform(rng, 2, 9) + (LEVELS - 1) * (kind == "categorical term")
        n = log_uniform(rng, 24 * p + 80 if kind in ("logit", "rolling") else 6 * p + 20, 2000)
        most = max(min(plan.size, 2 * 10**7) // (n * (p + 2) * {"logit": 2, "rolling": 2 * p}.get(kind, 1)), 4)
        name = ", ".join(filter(None, ["fit by group", library, kind]))
        yield plan.row(name, by_group, (log_uniform(rng, most // 4, most), n, p), library, kind)
