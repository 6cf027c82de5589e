"""A scan of many traits, of pairs, or of the scanned term alone gives each model its separate fit."""

import os
import tracemalloc
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.layouts.separately import table
from tests.oracles import exact_fit

N = 150
IGNORE = {"on_status": "ignore"}


def study(dtype=np.int8, n=N, count=14):
    """Covariates with a year; traits and columns that are ordinary, and then awkward in every way."""
    rng = np.random.default_rng(4)
    X, _, _, weights = table(n)
    X[:, 2] = 1990 + np.arange(n) % 31
    G = rng.integers(0, 3, (count, n)).astype(dtype)
    if dtype is float:
        G += rng.random(G.shape) * (np.arange(count) % 2)[:, None] / 3
        G[11] += 1e9
    G[5, ::40], G[6, ::2], G[7], G[8], G[9], G[10] = -1, -1, 0, 2, X[:, 1], -1
    Y = rng.standard_normal((10, n))
    Y[2] += 1e9
    Y[3], Y[4], Y[5], Y[6, ::7] = 3, X[:, 2] + 2 * G[0], G[1] + 1e-3 * Y[5], np.nan
    Y[7] *= 1e200
    Y[8] = Y[8] > 0
    return X, Y, G, weights


def separately(call, X, Y, G, **options):
    """The stack of every pair's whole design."""
    designs = np.concatenate([np.broadcast_to(X, (len(G), *X.shape)), np.where(G == -1, np.nan, G)[..., None]], axis=2)
    return call(designs, Y[:, None], device="numpy", **IGNORE, **options)


def assert_as(fit, want, get=np.asarray, rtol=2.3e-16):
    terms = np.s_[..., -fit.coef.shape[-1] :]
    for name in ("status", "nobs", "rank", "df_resid"):
        assert_equal(get(getattr(fit, name)), getattr(want, name))
    assert_equal(get(fit.aliased), want.aliased[terms])
    assert_close(get(fit.coef), want.coef[terms], rtol)
    assert_close(get(fit.rss), want.rss, max(rtol, 1e-14))
    loose = np.where(want.condition > 1e6, 1e-5, 1e-9)[..., None]
    for name in ("stderr", "statistic"):
        assert_close(get(getattr(fit, name)), getattr(want, name)[terms], loose)


@pytest.mark.parametrize("terms", ["all", "scanned"])
@pytest.mark.parametrize(
    ("dtype", "weighted", "nan_policy"),
    [(np.int8, False, "propagate"), (np.int8, False, "omit"), (float, True, "omit")],
)
@pytest.mark.sampled
def test_every_pair_is_its_separate_fit(backend, terms, dtype, weighted, nan_policy):
    X, Y, G, weights = study(dtype)
    options = {"weights": weights if weighted else None, "nan_policy": nan_policy}
    fit = ga.lstsq(backend.put(X), backend.put(Y), over=ga.Scan(backend.put(G), -1, terms), **IGNORE, **options)
    assert fit.coef.shape == (10, 14, 1 if terms == "scanned" else 4)
    assert_as(fit, separately(ga.lstsq, X, Y, G, **options), backend.get)


@pytest.mark.parametrize("terms", ["all", "scanned"])
def test_many_columns_with_gaps_in_small_chunks(host, monkeypatch, terms):
    X, Y, G, _ = study(count=300)
    G[14:][np.random.default_rng(0).random((286, N)) < 0.01] = -1
    want = separately(ga.lstsq, X, Y[:7], G, nan_policy="omit")
    monkeypatch.setattr(host.engine, "scratch_size", 2**13)
    assert_as(ga.lstsq(X, Y[:7], over=ga.Scan(G, -1, terms), nan_policy="omit", **IGNORE), want)


@pytest.mark.parametrize("seed", range(6))
def test_slopes_are_the_exact_ones_rounded(host, seed):
    rng = np.random.default_rng(seed)
    n = [40, 300, 9000][seed % 3]
    X = np.c_[np.ones(n), rng.integers(1990, 2020, n), rng.standard_normal(n)]
    G = (rng.random((3, n)) < [[0.5], [0.1], [0.9]]) + rng.random((3, n)) * (seed % 2)
    Y, weights = rng.standard_normal((4, n)) * 10.0 ** rng.integers(-9, 9) + 10.0**seed, rng.random(n)
    fit = ga.lstsq(X, Y, weights=weights, nan_policy="omit", over=ga.Scan(G, -1, "scanned"))
    for t, b in [(0, 0), (3, 1), (1, 2)][: 1 if n > 1000 else 3]:
        want = exact_fit(np.c_[X, G[b]], Y[t], weights)
        assert_close(fit.coef[t, b, 0], want.coef[-1], 2.3e-16)
        assert_close(fit.stderr[t, b, 0], want.stderr[-1], 1e-13)


def test_unrefined_slopes_are_within_rounding_of_a_standard_error(backend):
    X, Y, G, _ = study()
    Y, G = Y[[0, 1, 2, 8, 9]], G[:5]
    fit, want = ga.lstsq(X, Y, over=ga.Scan(G, -1, "scanned"), refine=False), separately(ga.lstsq, X, Y, G)
    assert_close(fit.coef, want.coef[..., -1:], 0, 1e-13 * want.stderr[..., -1:])
    assert_close(fit.pvalue, want.pvalue[..., -1:], 1e-11)


def test_a_balanced_design_gives_slopes_of_exactly_zero(host):
    signs = np.array([[1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]).repeat(5, axis=1)
    fit = ga.lstsq(np.ones((20, 1)), signs[[0, 0, 1, 1]] + 0.5, over=ga.Scan(signs[2:] + 1.0, terms="scanned"))
    assert_equal(fit.coef, 0)


@pytest.mark.parametrize("trouble", ["aliased", "invalid", "short"])
def test_covariates_that_are_at_fault(host, trouble):
    X, Y, G, _ = study(n=4 if trouble == "short" else N)
    X[:, 1] = {"aliased": 2 * X[:, 2], "invalid": np.inf, "short": X[:, 1]}[trouble]
    Y, G = Y[[0, 1, 8, 9]], G[:5]
    want, pairs = separately(ga.lstsq, X, Y, G), np.divmod(np.arange(20)[::-1], 5)
    assert_as(ga.lstsq(X, Y, over=ga.Scan(G, -1, "scanned"), **IGNORE), want)
    assert_as(ga.lstsq(X, Y, over=ga.Scan(G, -1, "scanned", pairs), **IGNORE), want[pairs])


@pytest.mark.parametrize("terms", ["all", "scanned"])
def test_pairs_in_any_order_with_each_trait_its_weights(backend, terms):
    X, Y, G, weights = study(float)
    rng = np.random.default_rng(1)
    pairs, weights = (rng.integers(0, 10, 60), rng.integers(0, 14, 60)), weights * rng.random((10, N))
    over = ga.Scan(backend.put(G), -1, terms, pairs=tuple(map(backend.put, pairs)))
    fit = ga.lstsq(X, backend.put(Y), weights=weights, over=over, nan_policy="omit", **IGNORE)
    assert_as(fit, separately(ga.lstsq, X, Y, G, weights=weights[:, None], nan_policy="omit")[pairs], backend.get)


@pytest.mark.parametrize(("dtype", "weighted"), [(np.int8, False), (float, True)])
@pytest.mark.sampled
def test_many_pairs_for_each_trait(backend, dtype, weighted):
    X, Y, G, weights = study(dtype)
    pairs = np.divmod(np.random.default_rng(1).integers(0, 140, 300), 14)
    options = {"weights": weights if weighted else None, "nan_policy": "omit"}
    over = ga.Scan(backend.put(np.asfortranarray(G)), -1, "scanned", pairs)
    fit = ga.lstsq(X, backend.put(Y), over=over, **IGNORE, **options)
    assert_as(fit, separately(ga.lstsq, X, Y, G, **options)[pairs], backend.get)


@pytest.mark.parametrize("refine", [True, False])
def test_pairs_in_several_chunks_blocks_and_tiles(host, monkeypatch, refine):
    rng = np.random.default_rng(2)
    X, Y, G = table(70)[0], rng.standard_normal((45, 70)), rng.integers(0, 3, (2500, 70), np.int8)
    Y[7, 3] = np.nan
    pairs = rng.integers(2, 45, 9000), rng.integers(0, 2500, 9000)
    want = ga.lstsq(np.dstack([np.tile(X, (9000, 1, 1)), G[pairs[1]]]), Y[pairs[0]], nan_policy="omit")
    monkeypatch.setattr(host.engine, "scratch_size", 2**8)
    monkeypatch.setattr("gpuaurora._api.many_traits._MOST_PAIRS", 4 * 7000)
    monkeypatch.setattr("gpuaurora._least_squares.traits._TILE_ROWS", 37)
    fit = ga.lstsq(X, Y, over=ga.Scan(G, terms="scanned", pairs=pairs), nan_policy="omit", refine=refine)
    assert_close(fit.coef, want.coef[:, -1:], 2.3e-16, 0 if refine else 1e-13 * want.stderr[:, -1:])
    assert_close(fit.stderr, want.stderr[:, -1:], 1e-13)


@pytest.mark.parametrize("kind", ["all", "scanned", "pairs"])
@pytest.mark.sampled
def test_generalised_models(backend, kind):
    X, _, G, _ = study()
    X[:, 2] -= 2000
    Y = np.random.default_rng(2).poisson(2, (3, N)).astype(float)
    Y[2] = 0
    pairs = (np.array([1, 0, 2, 1]), np.array([3, 3, 0, 8])) if kind == "pairs" else None
    over = ga.Scan(G, -1, "scanned" if kind == "scanned" else "all", pairs)
    fit = ga.glm(X, Y, "poisson", over=over, nan_policy="omit", **IGNORE)
    want = separately(ga.glm, X, Y, G, family="poisson", nan_policy="omit")[pairs or ...]
    assert_equal(fit.status, want.status)
    solved, terms = want.status <= ga.Status.RANK_DEFICIENT, np.s_[..., -fit.coef.shape[-1] :]
    assert_close(fit.coef[solved], want.coef[terms][solved], 0, 1e-7)
    assert_close(fit.pvalue[solved], want.pvalue[terms][solved], 1e-6)


def test_what_a_fit_of_the_scanned_term_offers():
    X, Y, G, _ = study()
    Y, G = Y[[0, 1, 8, 9]], G[:4]
    fit, whole = (ga.lstsq(X, Y, over=ga.Scan(G, terms=terms)) for terms in ("scanned", "all"))
    assert_close(fit.conf_int(), whole.conf_int()[..., -1:, :], 1e-11)
    assert_close(fit.dispersion, whole.dispersion)
    assert fit.to_frame()["term"].tolist() == ["(scanned)"] * 16
    assert "4 columns" in fit[0, 0].summary()
    null = ga.lstsq(X, Y)
    assert_close(ga.lr_test(fit, null[:, None]).pvalue, whole.pvalue[..., -1], 1e-9)
    with pytest.raises(ValueError, match=r"reduced\[:, None\]"):
        ga.lr_test(fit, null)
    for use in (lambda: fit.predict(X[:, :1]), lambda: fit.r2, lambda: fit.wald_test([1])):
        with pytest.raises(AttributeError, match='terms="scanned"'):
            use()
    more = ga.lstsq(X, Y, over=ga.Scan(G, terms="scanned"), keep=("r2", "cov", "pvalue"))
    assert_equal(more.cov, whole.cov[..., -1:, -1:])
    assert_equal(more.r2, whole.r2)
    assert_close(ga.lstsq(X, Y, over=ga.Scan(G, terms="scanned"), keep="pvalue").pvalue, more.pvalue, 1e-11)


def test_residuals_go_with_their_traits():
    X, Y, G, _ = study()
    fit = ga.lstsq(X, Y[:2], over=ga.Scan(G[:2]))
    assert_close((fit.residuals(X, Y[:2], columns=G[:2]) ** 2).sum(axis=-1), fit.rss)
    assert_close((fit[:, 1].residuals(X, Y[:2], columns=G[[1, 1]]) ** 2).sum(axis=-1), fit.rss[:, 1])


def test_traits_and_columns_keep_their_own_labels():
    X, Y, G, _ = study()
    Y, G, people = Y[:2], G[:2], [f"p{i}" for i in range(N)]
    want = ga.lstsq(X, Y, over=ga.Scan(G)).coef
    frames = pd.DataFrame(Y, ["a", "b"], people), pd.DataFrame(G, ["b", "a"], people).iloc[:, ::-1]
    assert_equal(ga.lstsq(pd.DataFrame(X, people), frames[0], over=ga.Scan(frames[1])).coef, want)
    cubes = [xr.DataArray(a, dims=dims) for a, dims in [(X, ("who", "term")), (Y.T, ("who", "t")), (G, ("v", "who"))]]
    assert_equal(ga.lstsq(*cubes[:2], over=ga.Scan(cubes[2])).coef, want)


@pytest.mark.parametrize("terms", ["all", "scanned"])
def test_dask_blocks_of_traits_and_of_columns(terms):
    X, Y, G, _ = study()
    fit = ga.lstsq(X, da.from_array(Y, (6, 70)), over=ga.Scan(da.from_array(G, (5, -1)), -1, terms))
    want = separately(ga.lstsq, X, Y, G)
    assert_as(fit.compute(), want)
    assert_close(fit.pvalue[:2].compute(), want.pvalue[:2, :, -fit.coef.shape[-1] :], 1e-9)


def test_nan_policy_raise_sees_a_gap_among_many_traits():
    X, Y, G, _ = study()
    with pytest.raises(ValueError, match="NaN"):
        ga.lstsq(X, Y[[0, 1, 8, 9]], over=ga.Scan(G, -1, "scanned"), nan_policy="raise")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"terms": "last"}, "terms must be"),
        ({"pairs": np.zeros((2, 2), int)}, "two arrays"),
        ({"pairs": ([0], [0, 1])}, "one length"),
        ({"pairs": ([0.0], [1.0])}, "integers"),
        ({"pairs": ([10], [0])}, "number 10 of the 10 traits"),
        ({"pairs": ([0], [-1])}, "number -1 of the 14 columns"),
        ({"pairs": ([-1], [0]), "terms": "scanned"}, "number -1 of the 10 traits"),
        ({"pairs": ([2**50], [0]), "terms": "scanned"}, f"number {2**50} of the 10 traits"),
    ],
)
def test_bad_arguments(options, message):
    X, Y, G, _ = study()
    with pytest.raises((TypeError, ValueError), match=message):
        ga.lstsq(X, Y, over=ga.Scan(G, **options))


@pytest.mark.parametrize("traits", [(), (8,)])
def test_the_scanned_term_takes_its_results_and_a_bounded_chunk(traits):
    rng = np.random.default_rng(0)
    X, y, G = rng.normal(size=(60, 3)), rng.normal(size=(*traits, 60)), rng.integers(0, 3, (400_000, 60), np.int8)
    ga.lstsq(X, y, over=ga.Scan(G[:200], terms="scanned"), device="cpu")
    tracemalloc.start()
    fit = ga.lstsq(X, y, over=ga.Scan(G, terms="scanned"), device="cpu")
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 51 * fit.status.size + 2**22
    assert peak < held + 2**25 * len(os.sched_getaffinity(0))


def test_single_precision_columns_do_not_drop_a_covariate(host):
    X, Y, G, _ = study()
    X = np.c_[X[:, ::2], (X[:, 2] // 2 + 1000) ** 2 + X[:, 1] * 1e-2, (X[:, 2] // 2 + 1000) ** 2]
    fit = ga.lstsq(X, Y[0], over=ga.Scan(G[:3].astype(np.float32)))
    assert_equal(fit.coef, ga.lstsq(X, Y[0], over=ga.Scan(G[:3])).coef)


@pytest.mark.parametrize("family", [None, "poisson"])
@pytest.mark.parametrize("slip", ["weights", "scale", "order"])
def test_lr_test_sees_a_null_model_of_other_data(family, slip):
    X, _, G, _ = study()
    rng, call = np.random.default_rng(0), ga.lstsq if family is None else partial(ga.glm, family=family)
    Y, weights = rng.poisson(8, (4, N)).astype(float), rng.uniform(0.3, 1, N)
    scan = call(X, Y, weights=weights, over=ga.Scan(G[:4], terms="scanned"))
    assert np.isfinite(ga.lr_test(scan, call(X, Y, weights=weights)[:, None]).pvalue).all()
    null = call(
        X, {"scale": 2 * Y, "order": Y[::-1]}.get(slip, Y), weights=np.ones(N) if slip == "weights" else weights
    )
    with pytest.warns(ga.FitWarning, match="different"):
        assert np.isnan(ga.lr_test(scan, null[:, None]).pvalue).all()


def test_a_theta_goes_with_its_trait():
    X, _, G, _ = study()
    counts = pd.DataFrame(np.random.default_rng(0).poisson(8, (3, N)), list("abc"))
    theta, columns = pd.Series([1.0, 10, 100], list("abc")), pd.DataFrame(G[:3], list("xyz"))
    fit = partial(ga.glm, X, counts)
    family = ga.families.NegativeBinomial(theta.to_frame()[::-1])
    assert_equal(fit(family, over=ga.Scan(columns)).theta, np.tile(theta, (3, 1)).T)
    assert_equal(fit(family, over=ga.Scan(columns, pairs=([2, 1, 0], [0, 0, 1]))).theta, [100, 10, 1])
    with pytest.raises(ValueError, match=r"theta\[:, None\]"):
        fit(ga.families.NegativeBinomial(theta), over=ga.Scan(G[:3]))


def test_masks_go_by_the_labels_of_traits_and_of_columns():
    X, Y, G, _ = study()
    fit = ga.lstsq(X, pd.DataFrame(Y[:2], list("ab")), over=ga.Scan(pd.DataFrame(G[:2], list("xy"))))
    assert_equal(fit[pd.Series({"b": False, "a": True})].coef, fit.coef[:1])
    assert_equal(fit[1][pd.Series({"y": True, "x": False})].coef, fit.coef[1, 1:])
