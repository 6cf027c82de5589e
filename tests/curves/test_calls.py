"""The rules for every call: shapes, gaps, statuses, layouts, chunks and errors."""

from collections import namedtuple

import numpy as np
import pytest
from scipy import optimize, sparse

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.curves.fitting import FIELDS, START, by_scipy, decay, decays, fit_on
from tests.execution.helpers import assert_same_bits, capped


def test_bad_data_set_their_own_models_status_and_change_no_other(backend):
    t, y, _ = decays(11)
    clean, p0, upper = fit_on(backend, t, y), np.tile(START, (11, 1)), np.full((11, 3), np.inf)
    y[1, 4], y[3, 0], p0[4, 1], p0[6, 1], upper[9, 0] = np.nan, np.inf, np.nan, -1e4, -20
    fit, bad = (
        fit_on(backend, t, y, p0, bounds=(-10 * abs(np.nan_to_num(p0)) / 3 - 1e4 * (p0 < 0), upper)),
        [1, 3, 4, 6, 9],
    )
    assert_equal(fit.status, np.isin(range(11), bad) * ga.Status.INVALID_DATA)
    assert np.isnan([fit.coef[bad], fit.stderr[bad], fit.conf_int()[bad, :, 0]]).all()
    assert_same_fit(fit[fit.status == 0], clean[fit.status == 0], FIELDS)


def test_gaps_and_rows_of_weight_0_count_nowhere(backend):
    t, y, w = decays()
    t = np.tile(t, (5, 1))
    y[0, 3], t[1, 0], w[2, 7], w[3, 1:], w[4, 2:9], y[4, 5], t[4, 6] = np.nan, np.nan, np.nan, 0, 0, np.inf, -1e300
    fit = fit_on(backend, t, y, weights=w, nan_policy="omit", min_rows=4)
    assert_equal([fit.status, fit.nobs], [[0, 0, 0, ga.Status.TOO_FEW_ROWS, 0], [22, 22, 22, 1, 16]])
    for model in 0, 1, 2, 4:
        used = ~np.isnan(t[model] + y[model]) & (w[model] > 0)
        assert_close([fit.coef[model], fit.stderr[model]], by_scipy(*(a[model, used] for a in (t, y, w))), 1e-7)


def test_statuses_warn_or_raise():
    t, y, _ = decays()
    y[2, 2] = np.nan
    with pytest.warns(ga.FitWarning, match=r"1 of 5.*a p0 at which.*fit\[2\]"):
        fit = ga.curve_fit(decay, t, y, START)
    assert np.isnan([fit.predict(t)[2], fit.predict_stderr(t)[2]]).all()
    with pytest.raises(ga.FitError):
        ga.curve_fit(decay, t, y, START, on_status="raise")
    with pytest.raises(ValueError, match="contain NaN"):
        ga.curve_fit(decay, t, y, START, nan_policy="raise")
    assert ga.curve_fit(decay, t, -t, START, family="poisson", on_status="ignore").status == ga.Status.INVALID_DATA


@pytest.mark.parametrize(("count", "n", "status"), [(2, 0, 2), (0, 23, 0), (2, 2, 1), (2, 3, 0)])
def test_empty_and_short_batches_are_ordinary(backend, count, n, status):
    t = np.arange(float(n))
    fit = fit_on(backend, t, np.tile(decay(t, 4, 0.8, 1), (count, 1)))
    assert (fit.coef.shape, fit.status.tolist()) == ((count, 3), [status] * count)
    assert np.isnan(fit.stderr).all()


def test_every_input_broadcasts_and_predictors_come_as_a_tuple():
    t, y, _ = decays()
    speed, starts = np.arange(1, 6)[:, None], np.array([START, 2 * START])[:, None]
    fit = ga.curve_fit(lambda x, a, k, c: decay(x[0] * x[1] * x[2], a, k / 3, c), (t, speed, 2), y, starts)
    want = ga.curve_fit(decay, t, y, START)
    assert_close(fit.coef[..., 1], [want.coef[:, 1] * 1.5 / speed[:, 0]] * 2, 1e-7)
    assert_close(fit.predict((t, speed, 2))[1], want.predict(t), 1e-7)
    assert fit[0, 0].predict((0, 1, 2)).shape == ()
    with pytest.raises(ValueError, match="3 predictors and x has 1"):
        fit.predict(t)


def test_a_named_tuple_keeps_its_names_and_none_is_no_bound():
    t, y, _ = decays()
    x, bounds = namedtuple("Rows", "t delay")(t + 1, 1), ([0, None, None], [None, 1, None])
    fit = ga.curve_fit(lambda x, a, k, c: decay(x.t - x.delay, a, k, c), x, y, START, bounds=bounds)
    assert_same_fit(fit, ga.curve_fit(decay, t, y, START, bounds=([0, -99, -99], [99, 1, 99])), FIELDS, 1e-7)


@pytest.mark.parametrize("bounds", [[(0, 0.1), (9, 5)], [(0, 0.1), (5, 9)], ([0, 0.1], [5, 9])])
def test_bounds_of_two_parameters_that_hold_the_start_are_lower_and_upper(bounds):
    t = np.arange(5.0)
    assert_close(ga.curve_fit(lambda t, a, b: a + b * t, t, 2 + 3 * t, [1, 1], bounds=bounds).coef, [2, 3])


def test_sparse_counts_whole_numbers_and_lists():
    t, counts = np.arange(8), np.array([[9, 5, 4, 1, 0, 1, 0, 1], [20, 9, 6, 2, 3, 0, 1, 2]])
    want = ga.curve_fit(decay, t * 1.0, counts * 1.0, START)
    for x, y in (t, sparse.csr_array(counts)), (tuple(t.tolist()), counts.tolist()), (t, counts.astype(np.float32)):
        assert_same_fit(ga.curve_fit(decay, x, y, START), want, FIELDS)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC3"])
def test_groups_are_fitted_as_if_alone(cov_type):
    t, y, _ = decays(3, 40)
    rows = np.random.default_rng(0).permutation(120)[:90]
    labels, t, y = np.repeat(["b", "a", "c"], 40)[rows], np.tile(t, 3)[rows], y.ravel()[rows]
    fit = ga.curve_fit(decay, t, y, np.outer([1, 2, 3], START), over=ga.Groups(labels), cov_type=cov_type)
    for own, label in zip(fit, "abc", strict=True):
        want = ga.curve_fit(decay, t[labels == label], y[labels == label], START, cov_type=cov_type)
        assert_same_fit(own, want, FIELDS, 1e-7)
        assert_close(fit.predict_interval(t)[0][labels == label], want.predict_interval(t[labels == label])[0], 1e-7)
    assert_close(fit.predict([1, 1], groups=["c", "z"]), [want.predict(1), np.nan], 1e-7)
    with pytest.raises(ValueError, match=r"fit\[None\].predict\(grid\)\[0\]"):
        fit.predict([0, 1])
    assert_close(fit[None].predict([0, 1])[0], decay(np.arange(2), *fit.coef.T[..., None]))
    with pytest.raises(ValueError, match="batch shape"):
        ga.curve_fit(decay, t, y, np.outer([1, 2], START)[:, None], over=ga.Groups(labels))


def test_a_group_has_the_same_bits_beside_any_others(kernels):
    lengths = [5, 40, 33, 1100, 17, 64]
    t, y = (np.concatenate([decays(1, n, n)[which].ravel() for n in lengths]) for which in (0, 1))
    labels = np.repeat(range(6), lengths)
    fit = fit_on(kernels, t, y, over=ga.Groups(labels))
    for group in 1, 3, 4:
        own = labels == group
        assert_same_fit(fit_on(kernels, t[own], y[own], over=ga.Groups(labels[own]))[0], fit[group], FIELDS)
        assert_close(fit.coef[group], by_scipy(t[own], y[own])[0], 1e-7)


def test_windows_are_fitted_as_if_alone(host):
    t, y, _ = decays(2)
    t, y = np.tile(t, 2), y.ravel()
    fit = fit_on(host, t, y, over=ga.Rolling(23))
    assert (fit.status[:22] == ga.Status.TOO_FEW_ROWS).all()
    assert_close([fit.coef[30], fit.stderr[30]], by_scipy(t[8:31], y[8:31]), 1e-7)


def test_a_tall_model_is_summed_by_segments(backend):
    t, y, _ = decays(2, 1100)
    fit = fit_on(backend, t, y)
    assert_close(np.stack([fit.coef, fit.stderr], 1), [by_scipy(t, each) for each in y], 1e-7)


def test_chunks_of_models_and_of_rows_change_nothing(backend, monkeypatch):
    for t, y, _ in decays(70), decays(2, 5000):
        whole = fit_on(backend, t, y)
        with monkeypatch.context() as patch:
            patch.setattr(backend.engine, "scratch_size", 1500)
            assert_same_fit(fit_on(backend, t, y), whole, FIELDS, 1e-9 * (backend.name == "numpy"))


def test_host_arrays_stream_through_little_memory(gpu):
    t, y, _ = decays(250)
    p0 = START + np.linspace(0, 0.1, 250)[:, None]
    want = ga.curve_fit(decay, *map(gpu.put, (t, y, p0)), bounds=(0, gpu.put(p0 + 1.2)))
    with capped(gpu, 150_000):
        assert_same_bits(ga.curve_fit(decay, t, y, p0, bounds=(0, p0 + 1.2)), want)


def test_a_model_taller_than_memory_streams_in_row_chunks(gpu):
    t, (y,), _ = decays(1, 30_000)
    with capped(gpu, 400_000):
        fit = ga.curve_fit(decay, t, y, [4, 1, 1.5], cov_type="HC1")
    assert_same_fit(fit, ga.curve_fit(decay, t, y, START, cov_type="HC1", device="numpy"), FIELDS, 1e-8)


def test_device_arrays_stay_on_the_device(gpu):
    t, y, _ = decays()
    fit, want = ga.curve_fit(decay, *map(gpu.put, (t, y, START))), ga.curve_fit(decay, t, y, START, device="numpy")
    assert_close(gpu.get(fit.predict_interval(gpu.put(t))[1]), want.predict_interval(t)[1], 1e-8)


def test_keep_holds_only_what_it_names():
    t, y, _ = decays()
    slim, whole = (ga.curve_fit(decay, t, y, START, keep=keep) for keep in (("coef", "pvalue"), None))
    assert_equal(slim.predict(t), whole.predict(t))
    assert_equal(slim.pvalue, whole.pvalue)
    with pytest.raises(AttributeError, match="keep"):
        slim.predict_interval(t)
    for name in ga.CurveFit.field_names():
        assert_same_fit(ga.curve_fit(decay, t, y[:1], START, keep=name), whole[:1], [name])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"p0": [1, 1]}, "2 parameters, but it takes"),
        ({"p0": [1, np.nan, 1]}, "p0 must be a number"),
        ({"p0": [np.ones(5), 1, 1]}, "np.stack"),
        ({"p0": {"size": 1}}, "pd.Series"),
        ({"p0": np.ones((4, 3))}, "do not broadcast"),
        ({"y": np.ones((23, 5))}, "pass y.T"),
        ({"x": np.ones((23, 2)), "y": np.ones(23)}, "tuple of arrays"),
        ({"x": np.ones((23, 1)), "y": np.ones((23, 1))}, "ravel"),
        ({"bounds": (1, 0)}, "bounds of size are 1 and 0"),
        ({"bounds": [(0, 1)] * 3}, r"\(lower, upper\)"),
        ({"bounds": ([0, 0], 9)}, "lower has shape"),
        ({"model": lambda t, a, b: a + b * t, "p0": [1, 1], "bounds": [(0, 5), (0, 9)]}, "a pair for each"),
        ({"model": lambda t, a, b: a + b * t, "p0": [1, 1], "bounds": [(0, 5), (0.1, 9)]}, "a pair for each"),
        ({"model": lambda t, a, b: a + b * t, "p0": [1, 1], "bounds": ([0, 5], [0.1, 9])}, "a pair for each"),
        ({"model": lambda t, a, b: a + b * t, "p0": [1, 1], "bounds": [(0, None), (0, None)]}, "a pair for each"),
        ({"model": lambda t, a: a * t, "p0": [1], "x": np.ones((23, 1)), "y": np.ones((23, 1))}, "ravel"),
        ({"p0": None}, "p0 has no default"),
        ({"weights": 4.0}, r"x has shape \(23,\).*np.full"),
        ({"sigma": 1, "absolute_sigma": True, "maxfev": 9}, r"1 / sigma\*\*2.*cov_unscaled.*max_iter"),
        ({"family": "binomial"}, "family must be"),
        ({"cov_type": "cluster"}, "cov_type must be"),
        ({"over": ga.Scan(np.ones((2, 23)))}, "no columns to scan"),
        ({"over": ga.Rolling(halflife=5)}, "halflife"),
        ({"model": np.ones(3)}, "must be a function"),
    ],
)
def test_bad_arguments_say_what_to_do(change, message):
    t, y, _ = decays()
    with pytest.raises((ValueError, TypeError), match=message):
        ga.curve_fit(**{"model": decay, "x": t, "y": y, "p0": START} | change)


def test_methods_refuse_what_has_no_meaning():
    t, y, w = decays()
    counts = ga.curve_fit(decay, t, y, START, family="poisson", weights=w, bounds=optimize.Bounds(0, 50))
    for call, message in [
        (lambda: counts.predict_interval(t, kind="prediction"), "not normal"),
        (lambda: counts.predict_interval(t, 95), "between 0 and 1"),
        (lambda: counts.predict(t, groups=t), "ga.Groups"),
        (lambda: counts.leverage(t), "had weights"),
        (counts.moderate, "Poisson curve"),
        (lambda: ga.lr_test(counts, ga.lstsq(t[:, None], y)), "not nested"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_minimiser_that_is_given_residuals_points_here():
    with pytest.raises(ValueError, match=r"ga\.curve_fit"):
        ga.optimization.optimize(lambda b: b[0] * np.arange(5) - b[1], [1, 1], method="levenberg-marquardt")
