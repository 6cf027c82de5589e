"""`Groups` gives the fits of separate calls, whatever the labels and however uneven the groups."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpuaurora as ga
from gpuaurora._device.host import NUMPY
from gpuaurora._layouts.labels import as_labels, sort_rows
from tests.checks import assert_close, assert_equal
from tests.layouts.separately import assert_as_separate, fit_over, table, with_gaps

SIZES = [1, 2, 3, 9, 40, 33, 200, 1025, 5, 2600]


def labelled(shuffled):
    labels = np.repeat(np.arange(len(SIZES)) * 7 - 20, SIZES)
    return np.random.default_rng(2).permutation(labels) if shuffled else labels


def each_group(X, y, labels):
    return ((g, X[labels == label], y[labels == label], labels == label) for g, label in enumerate(np.unique(labels)))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"cov_type": "HC1"}, {"method": "cholesky"}, {"method": "svd"}, {"pivoting": "norm"}, {"min_rows": 5}],
    ids=str,
)
def test_least_squares_with_weights_gaps_and_absent_levels(backend, shuffled, options):
    labels = labelled(shuffled)
    X, y, _, weights = table(len(labels))
    X, y = with_gaps(X, y)
    X[labels == 8, 1] = 0
    options = {"weights": weights, "nan_policy": "omit", **options}
    fit = fit_over(backend, ga.lstsq, X, y, ga.Groups(backend.put(labels)), **options)
    assert_equal(backend.get(fit.groups), np.unique(labels))
    assert_as_separate(backend, fit, ga.lstsq, each_group(X, y, labels), **options)


@pytest.mark.parametrize(("family", "cov_type"), [("poisson", "HC0"), ("negative_binomial", "nonrobust")])
@pytest.mark.sampled
def test_generalised_models_with_an_offset(backend, family, cov_type):
    labels = labelled(shuffled=True)
    X, _, y, weights = table(len(labels))
    X, y = with_gaps(X, y)
    X[labels == 8, 1] = 0
    options = {"family": family, "weights": weights, "offset": weights / 9, "nan_policy": "omit", "cov_type": cov_type}
    fit = fit_over(backend, ga.glm, X, y, ga.Groups(labels), min_rows=6, **options)
    assert_as_separate(backend, fit, ga.glm, each_group(X, y, labels), 1e-6, min_rows=6, **options)


def test_hard_groups_are_refined_rescaled_or_refused_alone(backend):
    labels, t = np.repeat(np.arange(4), [1500, 30, 30, 30]), np.r_[np.arange(1500) / 50, np.tile(np.arange(30.0), 3)]
    X, y = np.vander(t + 1990, 3, increasing=True), np.sin(t)
    X[labels == 2] *= 1e160
    y[-1] = np.inf
    fit = fit_over(backend, ga.lstsq, X, y, ga.Groups(labels))
    assert_equal(backend.get(fit.status), [0, 0, 0, ga.Status.INVALID_DATA])
    assert_as_separate(backend, fit, ga.lstsq, each_group(X, y, labels), 1e-7)


def test_a_group_is_independent_of_the_others(backend):
    labels = labelled(shuffled=False)
    X, y, _, _ = table(len(labels))
    every, few = (fit_over(backend, ga.lstsq, X[:n], y[:n], ga.Groups(labels[:n])) for n in (len(y), sum(SIZES[:6])))
    assert_equal(backend.get(every.stderr)[:6], backend.get(few.stderr))


DAYS = np.array(["2020-03-01", "NaT", "2019-01-01"], "datetime64[D]")


@pytest.mark.parametrize(
    "three",
    [
        ["b", None, "a"],
        [2.5, np.nan, -1.0],
        DAYS,
        pd.Series(["b", pd.NA, "a"], dtype="string"),
        pd.Categorical(["b", None, "a"]),
        [datetime.date(2020, 1, 2), None, datetime.date(2020, 1, 1)],
        [(1, "z"), None, (1, "a")],
        np.ma.masked_array([7, 5, 3], [False, True, False]),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_labels_of_any_type_are_sorted_and_missing_ones_dropped(backend, three):
    picks = np.arange(30) % 3
    labels = [three[i] for i in picks] if isinstance(three, list) else three[picks]
    X, y, _, _ = table(30)
    X[:, 1] = np.arange(30) % 2
    fit = ga.lstsq(X, y, over=ga.Groups(labels))
    assert list(fit.groups) == [three[2], three[0]]
    assert_close(fit.coef, [ga.lstsq(X[picks == i], y[picks == i]).coef for i in (2, 0)], 1e-14)
    want = np.where(picks == 1, np.nan, (X * fit.coef[1 - picks // 2]).sum(axis=1))
    assert_close([fit.predict(X), fit.predict(X, groups=labels)], [want, want], 1e-12)


def test_rows_are_matched_with_their_own_group(backend):
    X, y, counts, _ = table(90)
    labels = np.random.default_rng(0).permutation(np.arange(90) % 3) * 10
    linear, counted = (
        fit_over(backend, ga.lstsq, X, y, ga.Groups(labels)),
        ga.glm(X, counts, "poisson", over=ga.Groups(labels)),
    )
    rows = labels == 10
    alone, counted_alone = ga.lstsq(X[rows], y[rows]), ga.glm(X[rows], counts[rows], "poisson")
    assert_close(backend.get(linear.residuals(X, y))[rows], alone.residuals(X[rows], y[rows]), 1e-12)
    assert_close(backend.get(linear.leverage(X))[rows], alone.leverage(X[rows]), 1e-12)
    deviance = counted_alone.residuals(X[rows], counts[rows], "deviance")
    assert_close(counted.residuals(X, counts, "deviance")[rows], deviance, 1e-6)
    for fit in (linear, linear[::-1][:2], pickle.loads(pickle.dumps(linear)), linear[1]):
        assert_close(backend.get(fit.predict(X[:2], groups=[10, 15])), [alone.predict(X[:1])[0], np.nan], 1e-12)
    assert_close(backend.get(linear[1].predict(X)), alone.predict(X), 1e-12)
    with pytest.raises(ValueError, match="groups="):
        linear.predict(X[:5])
    with pytest.raises(ValueError, match=r"over=ga\.Groups"):
        alone.predict(X, groups=labels)


@pytest.mark.parametrize("labels", [[], [None, None]], ids=["no rows", "no labels"])
@pytest.mark.parametrize("call", [ga.lstsq, ga.glm])
def test_no_groups_is_an_empty_fit(backend, call, labels):
    X, y = np.ones((len(labels), 3)), np.ones(len(labels))
    fit = call(X, y, over=ga.Groups(labels))
    assert (fit.coef.shape, len(fit.groups)) == ((0, 3), 0)
    assert np.isnan(fit.predict(np.ones((2, 3)), groups=[1, 2])).all()


def test_bad_arguments_name_their_cause():
    X, y, _, _ = table(6)
    with pytest.raises(ValueError, match="5 labels"):
        ga.lstsq(X, y, over=ga.Groups(np.arange(5)))
    with pytest.raises(ValueError, match="long table"):
        ga.lstsq(X, [y, y], over=ga.Groups(np.arange(6)))
    with pytest.raises(TypeError, match="mix int and str"):
        ga.Groups([1, "1"])
    with pytest.raises(TypeError, match=r"over must be ga\.Groups"):
        ga.lstsq(X, y, over=np.arange(6))
    with pytest.raises(ValueError, match="NaN"):
        ga.lstsq(X, y * np.nan, over=ga.Groups(np.arange(6) % 2), nan_policy="raise")


@pytest.mark.parametrize(
    "hold",
    [
        lambda ids: [np.nan if i is None else i for i in ids],
        lambda ids: pd.Series(ids, dtype="Int64"),
        pl.Series,
        pa.array,
    ],
)
def test_large_integer_labels_stay_apart_beside_a_gap(hold):
    X, y, labels = np.ones((3, 1)), [1, 2, 3], hold([2**53 + 1, None, 2**53])
    fit = ga.lstsq(X, y, over=ga.Groups(labels))
    assert fit.groups.tolist() == [2**53, 2**53 + 1]
    assert_equal(fit.predict(X, groups=labels), [1, np.nan, 3])


def test_signed_and_unsigned_labels_match_exactly(backend):
    X, labels = np.ones((2, 1)), np.array([2**53 + 1, 2**53])
    fit = fit_over(backend, ga.lstsq, X, np.array([1.0, 2.0]), ga.Groups(labels))
    assert_equal(backend.get(fit.predict(X, groups=labels.astype(np.uint64))), [1, 2])


def test_a_tuple_with_a_gap_is_no_label():
    labels = [(1, "a"), (1, None), (float("nan"), "a"), (float("nan"), "a"), (0, "b")]
    fit = ga.lstsq(np.ones((5, 1)), np.arange(5), over=ga.Groups(labels))
    assert fit.groups.tolist() == [(0, "b"), (1, "a")]
    assert_equal(fit.coef[:, 0], [4, 0])


@pytest.mark.parametrize("names", [[0, 1, 2], ["a", "b", "c"]])
def test_lr_test_compares_each_group_with_itself(backend, names):
    X, y, _, _ = table(60)
    labels = np.tile(names, 20)
    full, reduced = (fit_over(backend, ga.lstsq, X[:, :p], y, ga.Groups(labels)) for p in (3, 2))
    assert_close(backend.get(ga.lr_test(full, reduced).pvalue), backend.get(full.pvalue)[:, 2], 1e-9)
    with pytest.raises(ValueError, match=f"full has {names[0]} where reduced has {names[2]}"):
        ga.lr_test(full, reduced[::-1])


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64", "float32", "float64", "bool"])
@pytest.mark.parametrize("wide", [False, True])
def test_labels_of_any_range_keep_each_groups_rows_in_order(dtype, wide):
    rng = np.random.default_rng(4)
    limits = np.iinfo(dtype) if np.dtype(dtype).kind in "iu" else np.iinfo("int8")
    values = [limits.min, limits.max, 0, 3] if wide else [limits.max - step for step in range(4)]
    labels = rng.choice(np.array(values).astype(dtype) if dtype == "bool" else np.array(values, dtype), 300)
    if labels.dtype.kind == "f":
        labels[::7] = np.nan
    found = sort_rows(NUMPY, as_labels(labels, "labels"))
    assert_equal(np.arange(300) if found.order is None else found.order, np.argsort(labels, kind="stable"))
