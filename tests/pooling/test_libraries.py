"""The three calls on other libraries' arrays, on labelled ones and on Dask's."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.dask.helpers import NothingRuns, assert_lazy, assert_same, cut
from tests.interop.libraries import Jax, Torch
from tests.pooling.studies import few_counts, linear, load, quasi, without_estimates

X, COUNTS, OFFSET = few_counts()
TREND = np.log(COUNTS.mean(axis=1))


def recipe(X, counts, offset, trend):
    theta = ga.pooled_theta(X, counts, offset=offset)
    fit = quasi(X, counts, offset, theta).moderate(trend)
    return theta, fit, ga.fdr(fit.pvalue)


@pytest.mark.parametrize("kind", [Torch, Jax])
def test_results_are_in_the_library_of_the_inputs(kind):
    library = kind("cpu")
    got, want = recipe(*map(library.put, (X, COUNTS, OFFSET, TREND))), recipe(X, COUNTS, OFFSET, TREND)
    library.check(got[0], want[0])
    library.check_fit(got[1], want[1])
    library.check(got[2], want[2])


def test_pandas_labels_are_matched_and_kept():
    counts = pd.DataFrame(COUNTS, [f"g{gene}" for gene in range(60)], list("abcdef"))
    design, offset = pd.DataFrame(X, counts.columns), pd.Series(OFFSET, counts.columns)
    theta, fit, _ = recipe(design, counts.iloc[:, ::-1], offset.sort_values(), pd.Series(TREND, counts.index)[::-1])
    want = recipe(X, COUNTS, OFFSET, TREND)
    pd.testing.assert_series_equal(theta, pd.Series(want[0], counts.index, name="theta"))
    pvalues = pd.DataFrame(fit.pvalue, counts.index, ["one", "batch", "arm"]).astype("Float64")
    adjusted = pd.DataFrame(want[2], pvalues.index, pvalues.columns)
    pd.testing.assert_frame_equal(ga.fdr(pvalues), adjusted)
    pd.testing.assert_series_equal(ga.fdr(pvalues.arm), adjusted.arm)


@pytest.mark.parametrize("lazy", [False, True])
def test_xarray_dimensions_are_matched_and_kept(lazy):
    xr = pytest.importorskip("xarray")
    counts = xr.DataArray(COUNTS.T, {"gene": np.arange(60) + 100}, ("sample", "gene"))
    design, offset = xr.DataArray(X, dims=("sample", "term")), xr.DataArray(OFFSET, dims="sample")
    counts = counts.chunk(gene=25) if lazy else counts
    theta, fit, _ = recipe(design, counts, offset, np.log(counts.mean("sample"))[::-1])
    want = recipe(X, COUNTS, OFFSET, TREND)
    assert isinstance(theta.data, da.Array) == lazy
    xr.testing.assert_allclose(theta, xr.DataArray(want[0], counts.gene.coords))
    pvalues = xr.DataArray(fit.pvalue, counts.gene.coords, ("gene", "term"))
    xr.testing.assert_allclose(ga.fdr(pvalues.T, "gene").T, pvalues.copy(data=want[2]))


def test_the_recipe_is_lazy_and_ignores_the_blocks(gpu):
    counts = np.vstack([without_estimates(), COUNTS])
    trend = np.append(np.ones(5), TREND)
    want = recipe(*map(gpu.put, (X, counts, OFFSET, trend)))
    with NothingRuns():
        lazy = cut(counts, (1, 40, 24), backend=gpu), cut(trend, 50, backend=gpu)
        theta, fit, adjusted = recipe(gpu.put(X), lazy[0], gpu.put(OFFSET), lazy[1])
    assert_lazy(theta, want[0], gpu)
    assert_lazy(adjusted, want[2], gpu)
    assert_same(fit.compute(), want[1])


def test_a_lazy_moderated_fit_has_every_method():
    study = load("limma_300")
    want = linear(study).moderate(study.trend)
    fit = ga.lstsq(study.X, cut(study.y, 70), nan_policy="omit").moderate(study.trend)
    assert_lazy(fit.conf_int(), want.conf_int())
    assert_lazy(fit.wald_test([0, 1, 1]).pvalue, want.wald_test([0, 1, 1]).pvalue)
    assert_lazy(fit[[200, 4]].pvalue, want.pvalue[[200, 4]])
    reduced = ga.lstsq(study.X[:, :1], study.y, nan_policy="omit", on_status="ignore")
    assert_lazy(ga.lr_test(fit, reduced).pvalue, ga.lr_test(want, reduced).pvalue)
    assert_lazy(ga.fdr(fit.pvalue, None), ga.fdr(want.pvalue, None))
    assert fit.summary() == want.summary()
    assert_equal(linear(study).moderate(cut(study.trend, 70)).pvalue, want.pvalue)
    with NothingRuns(), pytest.raises(ValueError, match="moderated already"):
        fit.moderate()
    slim = ga.lstsq(study.X, cut(study.y, 70), nan_policy="omit", keep=("statistic", "rss", "df_resid"))
    assert_close(slim.moderate(study.trend).pvalue.compute()[3:], want.pvalue[3:], 1e-11)


def test_counts_in_blocks_of_samples():
    theta = ga.pooled_theta(X, cut(COUNTS, 25, 3), offset=OFFSET)
    assert_close(theta, ga.pooled_theta(X, COUNTS, offset=OFFSET), 1e-9)
