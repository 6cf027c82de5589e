"""A model whose own rows have a lower rank than its design reports only what those rows determine."""

import pickle

import dask.array as da
import numpy as np
import pytest
from scipy.linalg import null_space

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.dask.helpers import cut
from tests.execution.helpers import capped
from tests.fitting import OnHost

NAN = np.nan
# The levels that each group has, and what it then cannot estimate of [1, x, b, c].
LEVELS = ([0, 1, 2], [1, 2], [0, 2], [0], [2])
MASKED = np.array([[0, 0, 0, 0], [1, 0, 1, 1], [0, 0, 1, 0], [0, 0, 1, 1], [1, 0, 1, 1]], bool)


def poisson(X, y, **options):
    return ga.glm(X, y, "poisson", **options)


both_calls = pytest.mark.parametrize("call", [ga.lstsq, poisson], ids=["lstsq", "glm"])


def design(x, level):
    return np.column_stack([np.ones(len(x)), x, level == 1, level == 2])


def table(size=12, seed=0):
    rng = np.random.default_rng(seed)
    level = np.concatenate([np.resize(levels, size) for levels in LEVELS])
    order = rng.permutation(len(level))
    X = design(rng.normal(size=len(level)), level)
    y = rng.poisson(np.exp(X @ [2, 0.2, 0.3, 0.6])).astype(float)
    return X[order], y[order], np.repeat(np.arange(len(LEVELS)), size)[order]


def fitted(backend, call, X, y, **options):
    options = {name: backend.put(value) if isinstance(value, np.ndarray) else value for name, value in options.items()}
    return OnHost(backend, call(backend.put(X), backend.put(y), on_status="ignore", **options))


def estimable(X, L):
    """By NumPy's SVD, for the rows of L."""
    return np.linalg.norm(L @ null_space(X, 1e-10), axis=-1) < 1e-8


@both_calls
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3"])
def test_groups_that_lack_a_level(backend, call, cov_type):
    X, y, group = table()
    fit = fitted(backend, call, X, y, over=ga.Groups(group), cov_type=cov_type)
    new = design(np.full(3, 0.7), np.arange(3))
    assert_equal(fit.status, [0, 1, 1, 1, 1])
    for name in ("coef", "stderr", "statistic", "pvalue", "log10_pvalue"):
        assert_equal(np.isnan(getattr(fit, name)), MASKED)
    assert_equal(np.isnan(fit.conf_int()).any(axis=2), MASKED)
    assert_equal(np.isnan(fit.cov), MASKED[:, None] | MASKED[:, :, None])
    residuals = fit.residuals(X, y)
    for g, levels in enumerate(LEVELS):
        rows = group == g
        alone = call(X[rows], y[rows], cov_type=cov_type, on_status="ignore", device="cpu")
        assert_close(fit.coef[g], np.where(MASKED[g], NAN, alone.coef), 1e-7)
        assert_close(fit.stderr[g], np.where(MASKED[g], NAN, alone.stderr), 1e-7)
        assert_close(residuals[rows], alone.residuals(X[rows], y[rows]), 0, 1e-6)
        wanted = np.where(np.isin(range(3), levels), alone.predict(new), NAN)
        assert_close(fit.predict(new, groups=[g] * 3), wanted, 1e-7)
        assert_close(backend.get(pickle.loads(pickle.dumps(fit.raw[g])).predict(new)), wanted, 1e-7)
    assert "(not estimable)" in fit.raw[1].summary()
    assert "(not estimable)" not in fit.raw[0].summary()


@both_calls
def test_a_contrast_that_a_group_can_estimate_is_tested(backend, call):
    X, y, group = table()
    fit = fitted(backend, call, X, y, over=ga.Groups(group))
    test, rows = fit.raw.wald_test([0, 0, -1, 1]), group == 1
    recoded = call(X[rows][:, [0, 1, 3]], y[rows], device="cpu")
    assert_equal(np.isnan(backend.get(test.pvalue)), [0, 0, 1, 1, 1])
    for name, wanted in ("estimate", recoded.coef), ("stderr", recoded.stderr), ("pvalue", recoded.pvalue):
        assert_close(backend.get(getattr(test, name))[1], wanted[2], 1e-6)
    assert_equal(np.isnan(backend.get(fit.raw.wald_test(np.eye(4)[2:]).pvalue)), [0, 1, 1, 1, 1])


@both_calls
def test_keep_changes_nothing(backend, call):
    X, y, group = table()
    whole = fitted(backend, call, X, y, over=ga.Groups(group))
    for keep in ("coef",), ("pvalue", "cov"):
        slim = fitted(backend, call, X, y, over=ga.Groups(group), keep=keep)
        for name in keep:
            assert_equal(getattr(slim, name), getattr(whole, name))
    slim, others = fitted(backend, call, X, y, over=ga.Groups(group), keep="coef"), (group + 1) % 5
    assert_equal(slim.predict(X, groups=others), whole.predict(X, groups=others))
    assert_close(slim.residuals(X, y), whole.residuals(X, y), 0, 1e-12)
    assert np.isfinite(slim.residuals(X, y)).all()


@pytest.mark.parametrize("whole", [True, False], ids=["a group is whole", "no group is"])
def test_aliasing_in_the_whole_table_stays_as_in_r(backend, whole):
    X, y, group = table()
    X = np.column_stack([X, 3 * X[:, 1] + X[:, 3]])[whole | (group > 0)]
    y, group = y[whole | (group > 0)], group[whole | (group > 0)]
    fit = fitted(backend, ga.lstsq, X, y, over=ga.Groups(group))
    assert_equal(np.isnan(fit.coef[:, :4]), MASKED[1 - whole :])
    assert_equal(fit.coef[:, 4], 0)
    assert_equal(fit.stderr[:, 4], NAN)
    assert np.isfinite(fit.residuals(X, y)).all()


@pytest.mark.parametrize("seed", range(6))
def test_random_designs_in_any_units(backend, seed):
    """Groups of few rows, drawn from a few patterns, so that their columns depend on each other in many ways."""
    rng = np.random.default_rng(seed)
    X = rng.integers(-1, 3, (200, 5)) * (rng.random((200, 5)) < 0.5)
    group, units = rng.integers(0, 60, 200), 10.0 ** rng.uniform(-120, 120, 5) if seed % 2 else np.ones(5)
    options = {"pivoting": "norm"} if seed % 3 == 2 else {}
    y, weights = rng.normal(size=200), rng.uniform(0.1, 9, 200)
    fit = fitted(backend, ga.lstsq, X * units, y, weights=weights, over=ga.Groups(group), **options)
    labels = np.unique(group)
    assert_equal(np.isfinite(fit.coef), [estimable(X[group == g], np.eye(5)) for g in labels])
    for meets in group, np.roll(group, 1):
        got = fit.predict(X * units, groups=meets)
        for g in labels:
            own, root = group == g, np.sqrt(weights[group == g])
            wanted = X[meets == g] @ np.linalg.lstsq(X[own] * root[:, None], y[own] * root, rcond=1e-10)[0]
            assert_close(got[meets == g], np.where(estimable(X[own], X[meets == g]), wanted, NAN), 0, 1e-9)


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_a_column_that_is_constant_in_a_group_beside_an_uncentred_one(backend, dtype):
    rng = np.random.default_rng(0)
    group, origin = np.arange(60) % 3, 1.7e9 if dtype is float else 2000
    dose = np.where(group == 0, rng.random(60), 0.1 * group)
    X = np.column_stack([np.ones(60), origin + np.arange(60), dose]).astype(dtype)
    fit = fitted(backend, ga.lstsq, X, rng.normal(size=60), over=ga.Groups(group))
    assert_equal(np.isnan(fit.coef), [[0, 0, 0], [1, 0, 1], [1, 0, 1]])
    assert np.isfinite(fit.predict(X + np.array([0, 100, 0], dtype))).all()
    assert_equal(np.isnan(fit.predict(X + np.array([0, 0, 0.05], dtype))), group > 0)


@pytest.mark.parametrize(("call", "window"), [(ga.lstsq, 8), (ga.lstsq, None), (poisson, 8)])
def test_each_series_of_windows_is_held_against_its_own_table(backend, call, window):
    """The first series never has the baseline, so there the last column is aliased as in R."""
    rng = np.random.default_rng(0)
    n = 24 if window else 300
    level = np.arange(n) % 2 + 1
    late = np.where(np.arange(n) >= n - 6, np.arange(n) % 3, level)
    X = np.stack([design(rng.normal(size=n), levels) for levels in (level, late)])
    y = rng.poisson(20, (2, n)).astype(float)
    fit = fitted(backend, call, X, y, over=ga.Rolling(window, min_rows=8))
    assert_equal(np.isnan(fit.coef[0, 7:]), 0)
    assert_equal(np.isnan(fit.coef[1, 7:]), (np.arange(7, n) < n - 6)[:, None] & MASKED[1])
    assert np.isfinite(fit.residuals(X, y)[:, 7:]).all()
    baseline = np.broadcast_to([1.0, 0, 0, 0], X.shape)
    assert_equal(np.isnan(fit.predict(baseline)[1]), np.arange(n) < n - 6)


@both_calls
@pytest.mark.parametrize("gap", ["y", "x", "weights", "shared weights", "a design each"])
def test_gaps_that_take_away_a_level(backend, call, gap):
    rng = np.random.default_rng(0)
    level = np.arange(18) // 6
    X, y = design(rng.normal(size=18), level), rng.poisson(20, (5, 18)).astype(float)
    present, masked = np.array([np.isin(level, levels) for levels in LEVELS]), MASKED
    if gap == "shared weights":
        present, masked = present[[1] * 5], MASKED[[1] * 5]
    given, options = np.array([X] * 5) if gap in ("x", "a design each") else X, {"nan_policy": "omit"}
    if gap == "x":
        given[..., 1][~present] = NAN
    elif "weights" in gap:
        options = {"weights": present[0] * 1.0 if gap == "shared weights" else present * 1.0}
    fit = fitted(backend, call, given, y if gap == "x" or "weights" in gap else np.where(present, y, NAN), **options)
    assert_equal(np.isnan(fit.pvalue), masked)
    assert_equal(np.isnan(backend.get(fit.raw.wald_test([0, 0, 1, 0]).pvalue)), masked[:, 2])
    for b, rows in enumerate(present):
        alone = call(X[rows], y[b, rows], on_status="ignore", device="cpu")
        assert_close(fit.coef[b], alone.coef, 1e-7)
        assert_close(fit.stderr[b], np.where(masked[b], NAN, alone.stderr), 1e-7)
        assert_close(fit.predict(X)[b], np.where(rows, alone.predict(X), NAN), 1e-7)


def test_gaps_that_leave_the_rank_alone_mask_nothing(backend):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=12), rng.normal(size=(3, 12))
    y[1, :3] = x[5] = NAN
    fit = fitted(backend, ga.lstsq, np.column_stack([np.ones(12), x, x + 5]), y, nan_policy="omit")
    assert_equal(np.isnan(fit.stderr), [[0, 0, 1]] * 3)


@both_calls
@pytest.mark.sampled
def test_a_scan_with_gaps(backend, call):
    rng = np.random.default_rng(0)
    level = np.arange(30) % 3
    X, y = design(rng.normal(size=30), level), rng.poisson(20, 30).astype(float)
    columns = rng.integers(0, 3, (4, 30)).astype(np.int8)
    columns[1, level == 0] = -1
    columns[2:] = 2
    columns[2, :4], columns[3, 0], y[0] = -1, 0, NAN  # one is constant throughout, and the other only where y is known
    fit = fitted(backend, call, X, y, over=ga.Scan(backend.put(columns), missing=-1), nan_policy="omit")
    assert_equal(np.isnan(fit.stderr), [[0] * 5, [1, 0, 1, 1, 0], [0, 0, 0, 0, 1], [1, 0, 0, 0, 1]])
    assert np.isfinite(fit.coef).all()


def many_groups(count, size):
    """None has every level, so the table's own rank is needed."""
    parts = [table(size, seed) for seed in range(count)]
    X, y, group = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    labels, used = group + 5 * np.repeat(np.arange(count), 5 * size), group > 0
    return X[used], y[used], labels[used], np.tile(MASKED[1:], (count, 1))


def test_a_table_that_streams(gpu):
    X, y, labels, masked = many_groups(30, 60)
    want = ga.lstsq(X, y, over=ga.Groups(labels), on_status="ignore", device="cpu")
    with capped(gpu, 500_000):
        fit = ga.lstsq(X, y, over=ga.Groups(labels), on_status="ignore", keep="coef")
    assert_equal(np.isnan(fit.coef), masked)
    assert_close(fit.predict(X, groups=labels[::-1]), want.predict(X, groups=labels[::-1]), 1e-10)


def test_more_models_than_one_chunk_takes():
    rng = np.random.default_rng(0)
    level, kind = np.arange(18) // 6, rng.integers(0, 5, 20_000) * (np.arange(20_000) > 12_000)
    present = np.array([np.isin(level, levels) for levels in LEVELS])[kind]
    X, y = design(rng.normal(size=18), level), np.where(present, rng.normal(size=present.shape), NAN)
    fit = ga.lstsq(X, y, nan_policy="omit", keep=("coef", "stderr"), on_status="ignore", device="cpu")
    assert_equal(np.isnan(fit.stderr), MASKED[kind])
    assert_equal(np.isfinite(fit.predict(X)), present)
    assert len(pickle.dumps(fit[-3:])) < 3000


@both_calls
def test_groups_in_dask_blocks(call):
    X, y, labels, masked = many_groups(2, 9)
    want = call(X, y, over=ga.Groups(labels), on_status="ignore")
    fit = call(cut(X, 30), cut(y, 30), over=ga.Groups(labels), on_status="ignore")
    assert_equal(np.isnan(fit.coef), masked)
    assert_close(fit.predict(cut(X, 30), groups=labels[::-1]).compute(), want.predict(X, groups=labels[::-1]), 1e-7)


@pytest.mark.parametrize("chunks", [(2, -1), (3, 100)], ids=["batch", "rows"])
def test_gaps_in_dask_blocks(chunks):
    rng = np.random.default_rng(0)
    level, kind = np.arange(300) % 3, np.array([0, 0, 1, 2, 0, 0, 3, 4, 1])
    present = np.array([np.isin(level, levels) for levels in LEVELS])[kind]
    X, y = design(rng.normal(size=300), level), np.where(present, rng.normal(size=present.shape), NAN)
    fit = ga.lstsq(X, da.from_array(y, chunks), nan_policy="omit", on_status="ignore")
    order = [8, 0, 6, 3]
    for each, models in (fit, slice(None)), (fit[order], order):
        for form in each, *da.compute(each, traverse=False):
            assert_equal(np.isnan(np.asarray(form.stderr)), MASKED[kind][models])
            assert_equal(np.isfinite(np.asarray(form.predict(X))), present[models])
