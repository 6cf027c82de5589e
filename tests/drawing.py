"""Random problems from a seed: shapes, dtypes, strides, scales and missing patterns.

``GPUAURORA_TEST_SEEDS=100:400`` runs those seeds on every backend, instead of the few that keep CI short.
"""

import os
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

import gpuaurora as ga
from tests.conftest import CPU, GPU, NUMPY
from tests.fitting import OnHost, conditioned

ARRAYS = ("X", "y", "weights", "offset")


def seeds(quick):
    if asked := os.environ.get("GPUAURORA_TEST_SEEDS"):
        return range(*map(int, asked.split(":")))
    return range(quick)


def on_each_backend(numpy, kernels):
    """Parametrises `backend` and `seed`. Kernels get fewer seeds, since each one compiles its own."""
    cases = [
        (backend, seed) for backend, quick in ((NUMPY, numpy), (CPU, kernels), (GPU, kernels)) for seed in seeds(quick)
    ]
    names = [f"{backend.name}-{seed}" for backend, seed in cases]
    return pytest.mark.parametrize(("backend", "seed"), cases, indirect=["backend"], ids=names)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


# Each puts a host array on a backend with the same values and other strides.
STRIDES = {
    "dense": lambda on, a: on.put(np.ascontiguousarray(a)),
    "fortran": lambda on, a: on.put(np.ascontiguousarray(a.T)).T,
    "reversed": lambda on, a: on.put(np.flip(a).copy())[(slice(None, None, -1),) * a.ndim],
    "alternate": lambda on, a: on.put(np.ascontiguousarray(a.repeat(2, axis=-1)))[..., ::2],
    "unaligned": lambda on, a: on.put(np.concatenate([np.zeros(1, a.dtype), a.ravel()]))[1:].reshape(a.shape),
}


@dataclass(frozen=True)
class Model:
    """One model's rows, in float64."""

    index: tuple
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray

    def rows(self, chosen):
        return Model(self.index, *(getattr(self, name)[chosen] for name in ARRAYS))

    def usable(self, nan_policy):
        gaps = np.isnan(np.column_stack([getattr(self, name) for name in ARRAYS])).any(axis=1)
        return self.rows((self.weights != 0) & ~(gaps & (nan_policy == "omit")))

    @property
    def valid(self):
        return all(np.isfinite(getattr(self, name)).all() for name in ARRAYS) and (self.weights >= 0).all()


@dataclass(frozen=True)
class Stack:
    """The arguments of a call. Changing their values leaves dtypes and strides, and so the kernels, as they were."""

    call: object
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None
    strides: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    def __repr__(self):
        arrays = {name: (a.shape, a.dtype.name, self.strides.get(name)) for name, a in self.arrays.items()}
        return f"{self.call.__name__}({arrays}, {self.options})"

    @property
    def arrays(self):
        return {name: getattr(self, name) for name in ARRAYS if getattr(self, name) is not None}

    @property
    def batch(self):
        return np.broadcast_shapes(*(a.shape[: a.ndim - 1 - (name == "X")] for name, a in self.arrays.items()))

    @property
    def min_rows(self):
        return self.options.get("min_rows", 1)

    def fit(self, backend, **options):
        arrays = {name: STRIDES[self.strides.get(name, "dense")](backend, a) for name, a in self.arrays.items()}
        return OnHost(backend, self.call(**arrays, **self.options, **options, on_status="ignore"))

    def model(self, index):
        n, p = self.X.shape[-2:]
        whole = {"weights": 1, "offset": 0} | self.arrays
        shapes = {name: (*self.batch, n, p) if name == "X" else (*self.batch, n) for name in ARRAYS}
        return Model(index, *(np.broadcast_to(whole[name], shapes[name])[index].astype(float) for name in ARRAYS))

    def models(self):
        return map(self.model, np.ndindex(self.batch))

    def with_rows(self, order):
        return replace(self, **{name: a.take(order, -1 - (name == "X")) for name, a in self.arrays.items()})

    def with_models(self, order):
        """These models of the last batch axis."""
        axes = {name: -2 - (name == "X") for name in self.arrays}
        own = {name: a for name, a in self.arrays.items() if a.ndim >= -axes[name] and a.shape[axes[name]] > 1}
        return replace(self, **{name: a.take(order, axes[name]) for name, a in own.items()})


def draw_shape(rng, widest=70, tallest=70_000):
    """Mostly small, and now and then beyond each width and height at which the kernels change."""
    p = pick(rng, *[rng.integers(1, 9)] * 8, *[rng.integers(9, 20)] * 3, rng.integers(20, 71))
    p = int(min(p, widest))
    short, tall = rng.integers(0, p + 3), 1000 * 70 ** (rng.random() ** 3 / max(p / 3, 1)) if p < 24 else 3 * p
    return int(
        min(pick(rng, short, tall, *[p + rng.integers(2, 40)] * 4, *[p + rng.integers(40, 300)] * 2), tallest)
    ), p


def draw_batches(rng):
    """The batch shapes of X, y and the weights, which are None if there are none."""
    B = int(rng.integers(3, 8))
    X, y, weights = pick(rng, *[((B,), (B,), (B,))] * 3, ((), (B,), ()), ((), (B,), (B,)), ((2, 1), (2, B), (B,)))
    return X, y, pick(rng, weights, None)


def draw_design(rng, n, p, dtype, worst=11):
    """One design, of a kind that users bring, and in one case of four with exact dependences."""
    kind = pick(rng, "whole", "dummies") if dtype.kind != "f" else pick(rng, "normal", "whole", "dummies", "far", "ill")
    X = rng.normal(size=(n, p))
    if kind == "whole":
        X = np.round(4 * X)
    elif kind == "dummies":
        X = 1.0 * (X > 0.3)
    elif kind == "far":
        X += 10 ** rng.uniform(0, worst / 2, p) * (rng.random(p) < 0.5)
    elif kind == "ill" and n >= p:
        X = conditioned(rng, n, p, 10 ** rng.uniform(0, worst))
        X /= np.sqrt((X * X).mean(axis=0))
    if kind != "ill" and rng.random() < 0.7:
        X[:, 0] = 1
    for _ in range(pick(rng, 0, 0, 0, 0, 0, 0, 1, 2)):
        target, first, second = rng.integers(p, size=3)
        X[:, target] = pick(rng, 0, X[:, first], X[:, first] - X[:, second])
    return X.astype(dtype)


def draw_designs(rng, batch, n, p, worst=11):
    dtype = np.dtype(pick(rng, *[np.float64] * 5, np.float32, np.float32, np.int8, np.int64))
    designs = [draw_design(rng, n, p, dtype, worst) for _ in np.ndindex(batch)]
    return np.array(designs).reshape(*batch, n, p)


def draw_weights(rng, shape, spread=3):
    weights = pick(rng, rng.integers(0, 4, shape), rng.random(shape) < 0.8, 10 ** rng.uniform(-spread, spread, shape))
    return weights.astype(pick(rng, weights.dtype, np.float64, np.float64, np.float32))


def draw_powers(rng, array, shape, most):
    """Powers of two by which `array` can be scaled exactly, in its own dtype."""
    most = {"d": most, "f": min(most, 20)}.get(array.dtype.char, 0)
    return rng.integers(-most, most + 1, shape)


def scaled(array, powers):
    return np.ldexp(array, powers).astype(array.dtype) if array.dtype.kind == "f" else array


def spoil(rng, stack):
    """Adds gaps, in one of several patterns, and now and then a value that no policy forgives."""
    arrays = {name: a.copy() for name, a in stack.arrays.items()}
    pattern = pick(rng, "none", "none", "scattered", "scattered", "runs", "rare")
    for name, array in arrays.items():
        if array.dtype.kind != "f" or not array.size:
            continue
        rows = array[..., rng.integers(array.shape[-1])] if name == "X" else array
        n = rows.shape[-1]
        if pattern == "scattered":
            rows[rng.random(rows.shape) < (0.3 if name == "y" else 0.03)] = np.nan
        elif pattern == "runs" and name == "y":
            start = rng.integers(-n // 2, n, (*rows.shape[:-1], 1))
            rows[(np.arange(n) >= start) & (np.arange(n) < start + rng.integers(0, 1.5 * n, start.shape))] = np.nan
        elif pattern == "rare" and rng.random() < 0.6:
            rows[tuple(map(rng.integers, rows.shape))] = pick(rng, np.nan, np.inf, -np.inf, -1)
    policy = "omit" if pattern in ("scattered", "runs") else pick(rng, "omit", "propagate")
    strides = {name: pick(rng, "dense", "dense", *STRIDES) for name in arrays}
    return replace(stack, **arrays, strides=strides, options=stack.options | {"nan_policy": policy})


def draw_response(rng, X, shape):
    """Noise of any size about the columns, and now and then none at all."""
    X = np.broadcast_to(X, (*shape, X.shape[-1])).astype(float)
    coef = rng.integers(-3, 4, (*shape[:-1], X.shape[-1], 1))
    noise = 10 ** rng.uniform(-6, 2, (*shape[:-1], 1)) * (rng.random((*shape[:-1], 1)) < 0.85)
    y = (X @ coef)[..., 0] + noise * rng.normal(size=shape)
    return y.astype(pick(rng, *[np.float64] * 4, np.float32, np.int64))


def draw_lstsq(seed):
    rng = np.random.default_rng([1, seed])
    (n, p), (designs, responses, weighted) = draw_shape(rng), draw_batches(rng)
    X = draw_designs(rng, designs, n, p)
    y = draw_response(rng, X, (*responses, n))
    weights = None if weighted is None else draw_weights(rng, (*weighted, n))
    most = pick(rng, 0, 30, 30, 200)
    X, y = scaled(X, draw_powers(rng, X, (*designs, 1, p), most)), scaled(y, draw_powers(rng, y, (*responses, 1), most))
    options = pick(rng, {}, {}, {}, {"method": "qr"}, {"method": "cholesky"}) | pick(rng, {}, {}, {"min_rows": p + 2})
    return spoil(rng, Stack(ga.lstsq, X, y, weights, options=options))


# Each link's mean, from a linear predictor of about unit size.
_MEANS = {
    "identity": lambda z: 12 + 2 * z,
    "log": lambda z: np.exp(1 + z),
    "inverse": lambda z: 1 / (0.2 + 0.03 * z),
    "inverse_squared": lambda z: (0.04 + 0.005 * z) ** -0.5,
    "sqrt": lambda z: (4 + z / 2) ** 2,
}
FAMILIES = (
    *[("binomial", link) for link in ("logit", "logit", "logit", "probit", "cloglog", "cauchit")],
    *[("poisson", link) for link in ("log", "log", "sqrt", "identity")],
    *[("gamma", link) for link in ("inverse", "log")],
    *[("gaussian", link) for link in ("identity", "log")],
    ("quasipoisson", "log"),
    ("negative_binomial", "log"),
    ("inverse_gaussian", "inverse_squared"),
)


def draw_outcome(rng, X, shape, family, link):
    X = np.broadcast_to(X, (*shape, X.shape[-1])).astype(float)
    z = np.zeros(shape)
    if shape[-1]:
        z = (X / np.fmax(abs(X).max(axis=-2, keepdims=True), 1) @ rng.normal(size=(*shape[:-1], X.shape[-1], 1)))[
            ..., 0
        ]
        z = np.clip(z, -4, 4)
    if family == "binomial":
        return (rng.logistic(size=shape) < z).astype(pick(rng, bool, np.float32, np.float64, np.float64))
    mu = _MEANS[link](z)
    if "poisson" in family or family == "negative_binomial":
        counts = rng.poisson(mu if family == "poisson" else rng.gamma(2, mu / 2))
        return counts.astype(pick(rng, np.int32, np.float32, np.float64, np.float64))
    return {"gaussian": rng.normal(mu, 0.3), "gamma": rng.gamma(8, mu / 8)}.get(family, rng.wald(mu, 80))


def draw_glm(seed):
    rng = np.random.default_rng([2, seed])
    (n, p), (designs, responses, weighted) = draw_shape(rng, 14, 1100), draw_batches(rng)
    family, link = pick(rng, *FAMILIES)
    X = draw_designs(rng, designs, n, p, worst=8)
    if link not in ("logit", "probit", "cloglog", "cauchit", "log"):
        X[..., 0] = 1  # without a constant there may be no valid means at all
    y = draw_outcome(rng, X, (*responses, n), family, link)
    weights = None if weighted is None else draw_weights(rng, (*weighted, n), spread=1)
    offset = rng.normal(0, 0.3, pick(rng, y.shape, n)) if link in ("logit", "log") and rng.random() < 0.3 else None
    X = scaled(X, draw_powers(rng, X, (*designs, 1, p), pick(rng, 0, 30, 100)))
    return spoil(rng, Stack(ga.glm, X, y, weights, offset, options={"family": family, "link": link}))
