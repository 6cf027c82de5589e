"""What must hold of any `smooth`."""

from dataclasses import dataclass, replace

import mpmath as mp
import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora import Status
from tests.checks import assert_close, assert_equal
from tests.conftest import NUMPY
from tests.drawing import STRIDES, draw_weights, on_each_backend, pick, seeds
from tests.fitting import OnHost
from tests.judging import DIGITS, exact_products, naming
from tests.pspline.helpers import dense_basis, dense_fit, differences, uniform_knots

NUMPY_SEEDS, KERNEL_SEEDS = 10, 1
FIELDS = ("status", "nobs", "fitted", "coef", "lam", "edf", "rss", "dispersion")


@dataclass(frozen=True)
class Series:
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    strides: tuple
    options: dict

    def __repr__(self):
        arrays = [(a.shape, a.dtype.name) for a in (self.x, self.y, self.weights) if a is not None]
        return f"smooth({arrays}, {self.strides}, {self.options})"

    def fit(self, backend, **options):
        arrays = zip((self.x, self.y, self.weights), self.strides, strict=True)
        x, y, weights = (None if a is None else STRIDES[strides](backend, a) for a, strides in arrays)
        return OnHost(backend, ga.smooth(x, y, weights=weights, on_status="ignore", **self.options, **options))

    def changed(self, change):
        return replace(self, **{name: change(a) for name, a in vars(self).items() if isinstance(a, np.ndarray)})

    def each(self):
        arrays = np.broadcast_arrays(self.x, self.y, 1 if self.weights is None else self.weights)
        return zip(*(a.astype(float) for a in arrays), strict=True)


def draw(seed):
    rng = np.random.default_rng([6, seed])
    B, n = rng.integers(2, 6), pick(rng, rng.integers(2, 12), *[rng.integers(12, 200)] * 5, rng.integers(1030, 1400))
    degree, order = pick(rng, (3, 2), (3, 2), (3, 2), (rng.integers(1, 6), rng.integers(0, 4)))
    shape = pick(rng, (n,), (B, n))
    t = pick(rng, rng.random(shape), np.sort(rng.random(shape)), rng.random(shape) ** 4, rng.integers(0, 9, shape) / 8)
    t[..., 0], t[..., -1] = 0, 1
    x = pick(rng, t, t.astype(np.float32), np.round(1000 * t).astype(np.int32), 1.7e9 + 1e6 * t, 1e-9 * t)
    y = np.sin(t * rng.uniform(0, 12, (B, 1))) + 10 ** rng.uniform(-3, 0, (B, 1)) * rng.normal(size=(B, n))
    y = pick(rng, y, y.astype(np.float32), y + 1000, np.ldexp(y, rng.integers(-200, 200, (B, 1))))
    start = rng.integers(0, n, (B, 1))
    run = (np.arange(n) >= start) & (np.arange(n) < start + rng.integers(0, n, (B, 1)))
    y[pick(rng, False, rng.random((B, n)) < 0.3, run, rng.random((B, n)) < rng.random((B, 1)) ** 0.3)] = np.nan
    if rng.random() < 0.15:
        y[0, rng.integers(n)] = np.inf
    weights = pick(rng, None, draw_weights(rng, pick(rng, (n,), (B, n))))
    options = {"degree": int(degree), "order": int(order), "n_basis": int(max(degree, order) + rng.integers(1, 24))}
    options["lam"] = pick(rng, "reml", "reml", "gcv", 10 ** rng.uniform(-6, 6), 10 ** rng.uniform(-10, 18))
    return Series(x, y, weights, tuple(pick(rng, "dense", *STRIDES) for _ in range(3)), options)


def exact_fit(B, y, weights, lam, order):
    """`coef` and `edf`, from exact normal equations."""
    k = B.shape[1]
    with mp.workdps(DIGITS):
        products, D = exact_products(np.column_stack([B, y]), weights), differences(k, order)
        inverse = np.array(mp.inverse(mp.matrix((products[:k, :k] + (D.T @ D) * mp.mpf(lam)).tolist())).tolist())
        return (inverse @ products[:k, k]).astype(float), float((inverse * products[:k, :k]).sum())


def check_series(got, x, y, weights, n_basis, degree, order, lam):
    used = (weights != 0) & ~np.isnan(y)
    if np.isinf(y[used]).any() or not used.any():
        assert got["status"] == (Status.INVALID_DATA if used.any() else Status.TOO_FEW_ROWS)
        assert np.isnan(got["fitted"]).all()
        return
    assert got["nobs"] == used.sum()
    if len(np.unique(x[used])) < order:
        assert got["status"] == Status.RANK_DEFICIENT
    elif order <= degree:  # a higher order can leave free what the points do not reach
        assert got["status"] == Status.OK
    if got["status"] != Status.OK:
        return
    # Knots far from zero are rounded, and the spline is that of the knots as they are reported.
    assert_close(got["knots"], uniform_knots(x, n_basis, degree, weights), 0, 1e-14 * abs(x).max())
    B, size = dense_basis(x, got["knots"], degree), abs(y[used]).max()
    coef, edf = exact_fit(B[used], y[used], weights[used], got["lam"], order)
    assert_close(got["fitted"][used], (B @ coef)[used], 0, slack := 1e-10 * size + 1e-13 * abs(coef).max())
    assert_close(got["fitted"], B @ coef, 0, 1e-6 * max(size, abs(coef).max()))
    assert_close(got["edf"], edf, 1e-7, 1e-12)
    residuals = (y - B @ coef)[used]
    assert_close(np.sqrt(got["rss"]), np.sqrt(weights[used] @ residuals**2), 1e-9, slack * weights.sum() ** 0.5)
    if not isinstance(lam, str):
        assert got["lam"] == lam
    elif len(np.unique(x[used])) > n_basis:
        others = weights[used].mean() * np.geomspace(1e-5, 1e7, 25)
        fits = (dense_fit(x, y / size, trial, weights, None, degree, order, got["knots"]) for trial in others)
        chosen = dense_fit(x, y / size, got["lam"], weights, None, degree, order, got["knots"])
        assert getattr(chosen, lam) <= min(getattr(fit, lam) for fit in fits) + 1e-3


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_every_status_and_curve_is_right(backend, seed):
    series = draw(seed)
    fit = series.fit(backend)
    fields = {name: getattr(fit, name) for name in (*FIELDS, "knots")}
    for index, arrays in list(enumerate(series.each()))[:3]:
        with naming(series, "series", index):
            check_series({name: values[index] for name, values in fields.items()}, *arrays, **series.options)


def assert_same_curves(got, want, series, rows=slice(None), unit=1):
    """At the data. A lambda that is searched for has four digits."""
    __tracebackhide__ = True
    _, y, weights = (np.array(arrays) for arrays in zip(*series.each(), strict=True))
    used = np.isfinite(y) & (weights != 0) & (want.status == Status.OK)[:, None]
    size = np.broadcast_to(np.where(used, abs(y), 0).max(axis=1, keepdims=True), y.shape)
    with naming(series):
        assert_equal(got.status, want.status)
        assert_equal(got.nobs, want.nobs)
        slack = 1e-4 if isinstance(series.options["lam"], str) else 1e-10
        assert_close(got.fitted[:, rows][used] / unit, want.fitted[used], 0, slack * size[used])


@pytest.mark.parametrize("seed", seeds(KERNEL_SEEDS))
def test_the_backends_agree(kernels, seed):
    series = draw(seed)
    assert_same_curves(series.fit(kernels), series.fit(NUMPY, device="numpy"), series)


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_the_units_of_x_and_y_do_not_matter(backend, seed):
    series, rng = draw(seed), np.random.default_rng(seed)
    of_x, of_y = (2.0 ** rng.integers(-300, 300) if a.dtype == float else 4 for a in (series.x, series.y))
    rescaled = replace(series, x=series.x * of_x, y=series.y * of_y)
    assert_same_curves(rescaled.fit(backend), series.fit(backend), series, unit=of_y)


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_the_order_of_the_points_does_not_matter(backend, seed):
    series = draw(seed)
    order = np.random.default_rng(seed).permutation(series.y.shape[1])
    shuffled = series.changed(lambda a: a[..., order])
    assert_same_curves(shuffled.fit(backend), series.fit(backend), series, rows=np.argsort(order))


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_a_series_has_the_same_bits_among_any_others(backend, seed):
    series, rng = draw(seed), np.random.default_rng(seed)
    order = rng.integers(len(series.y), size=rng.integers(2, 40))
    whole, chosen = series.fit(backend), series.changed(lambda a: a[order] if a.ndim == 2 else a).fit(backend)
    for name in FIELDS:
        with naming(series, name):
            assert_equal(getattr(chosen, name), getattr(whole, name)[order])
