"""Weights, offsets, starts, missing values, aliased columns and broadcasting."""

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora import Status
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.fitting import OnHost, with_ones
from tests.glm.fitting import FIELDS, assert_is_maximum, assert_same_answer, glm_on, problem


def offsets(shape, size=0.5):
    return np.random.default_rng(1).uniform(0, size, shape)


@pytest.mark.parametrize(
    ("family", "link", "size"),
    [("poisson", "log", 1), ("binomial", "cloglog", 1), ("gamma", "inverse", 0.03), ("poisson", "identity", 2)],
)
@pytest.mark.sampled
def test_the_null_model_is_an_intercept_and_the_offset(backend, family, link, size):
    X, y, weights = problem(family, link, trials=True)
    offset = offsets(y.shape, size)
    X[1, :, 0] = 2 - X[1, :, 1]  # spans a constant without holding one
    fit = glm_on(backend, X, y, family, link, weights=weights, offset=offset)
    for i in range(3):
        assert_is_maximum(fit[i], X[i], y[i], family, link, weights=weights[i], offset=offset[i])


@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_without_a_constant_the_null_model_is_the_offset_alone(backend, family, has_offset):
    X, y, _ = problem(family, batch=(2,))
    X[0, :, 0] = np.linspace(0.5, 1.5, 40)
    offset = offsets(40) if has_offset else None
    fit = glm_on(backend, X, y, family, offset=offset)
    for i in range(2):
        assert_is_maximum(fit[i], X[i], y[i], family, offset=offset, constant=bool(i))


def test_a_huge_constant_offset_only_moves_the_intercept(backend):
    X, y, _ = problem(batch=())
    fit, want = (
        glm_on(backend, X, y, "poisson", offset=np.full((2, 40), [[900], [-900]])),
        glm_on(backend, X, y, "poisson"),
    )
    assert_close(fit.coef, want.coef + np.array([[-900, 0, 0], [900, 0, 0]]), 0, 1e-9)
    assert_close(fit.null_deviance, want.null_deviance, 1e-9)


@pytest.mark.parametrize("family", ["poisson", "gaussian", "binomial", "gamma", "negative_binomial"])
def test_a_row_of_weight_zero_counts_nowhere(backend, family):
    X, y, weights = problem(family, trials=True)
    want = glm_on(backend, X[:, 5:], y[:, 5:], family, weights=weights[:, 5:])
    weights[:, :5] = 0
    X[:, 0, 1], X[:, 1, 2], y[:, 2], y[:, 3], y[:, 4] = np.nan, 1e300, -5, np.inf, np.nan
    assert_equal(want.status, Status.OK)
    assert_same_answer(glm_on(backend, X, y, family, weights=weights), want)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_the_unit_of_the_weights_does_not_move_the_estimate(backend, family, unit):
    X, y, weights = problem(family)
    fit, want = (glm_on(backend, X, y, family, weights=weights * k) for k in (unit, 1))
    assert_equal(fit.status, Status.OK)
    assert_close(fit.coef, want.coef, 0, 1e-7 * want.stderr)
    assert_close(fit.deviance, want.deviance * unit, 1e-10)


@pytest.mark.parametrize("family", ["poisson", "binomial", "gamma", "negative_binomial"])
def test_any_start_reaches_the_same_answer(backend, family):
    X, y, _ = problem(family, batch=())
    want = glm_on(backend, X, y, family)
    starts = np.array([want.coef, [0, 0, 0], [-1, 5, 5], [30, -30, 30], [-700, 0, 0], [1e6, 1e6, 1e6], [np.nan, 0, 0]])
    fit = glm_on(backend, X, y, family, start=starts)
    assert_equal(fit.status, [Status.OK] * len(starts))
    for i in range(len(starts)):
        assert_same_answer(fit[i], want)


def test_a_start_at_the_answer_saves_the_steps(backend):
    X, y, _ = problem()
    cold = glm_on(backend, X, y, "poisson")
    warm = glm_on(backend, X, y, "poisson", start=cold.coef, max_iter=1)
    assert_equal(warm.status, Status.OK)
    assert warm.n_iter.max() <= 1 < cold.n_iter.min()


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.sampled
def test_omit_drops_each_models_own_rows(backend, family, shared):
    X, y, weights = problem(family, batch=(5,))
    offset = offsets(y.shape)
    X[0, :7, 1], y[1, 30:], weights[2, ::3], offset[3, 4] = [np.nan] * 4
    X = np.broadcast_to(X[0], X.shape) if shared else X
    fit = glm_on(backend, X[0] if shared else X, y, family, weights=weights, offset=offset, nan_policy="omit")
    assert_equal(fit.status, Status.OK)
    for i, used in enumerate(~np.isnan(X.sum(axis=2) + y + weights + offset)):
        want = glm_on(backend, X[i, used], y[i, used], family, weights=weights[i, used], offset=offset[i, used])
        assert_same_answer(fit[i], want)


@pytest.mark.parametrize("which", ["X", "y", "weights", "offset"])
def test_raise_refuses_a_nan(backend, which):
    arrays = dict(zip(["X", "y", "weights", "offset"], [*problem(), offsets((3, 40))], strict=True))
    arrays[which][2, 17] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*nan_policy"):
        glm_on(backend, **arrays, family="poisson", nan_policy="raise")


@pytest.mark.parametrize("family", ["poisson", "binomial", "gamma", "negative_binomial"])
@pytest.mark.sampled
def test_a_dependent_column_gives_the_fit_without_it(backend, family):
    X, y, _ = problem(family, batch=())
    x, z = X[:, 1], X[:, 2]
    designs = [with_ones(x, x, z), with_ones(x, z, x + z), with_ones(0 * x, x, z), with_ones(x, 3 * x - 7, z)]
    fit, want = glm_on(backend, np.array(designs), y, family, start=[0.1] * 4), glm_on(backend, X, y, family)
    assert_equal(fit.status, Status.RANK_DEFICIENT)
    for i, dropped in enumerate([2, 3, 1, 2]):
        kept = np.delete(np.arange(4), dropped)
        assert_equal(fit.aliased[i], np.arange(4) == dropped)
        assert_equal(fit.pivot[i], [*kept, dropped])
        assert_close(fit.coef[i], np.insert(want.coef, dropped, 0), 1e-6)
        assert_close(fit.pvalue[i], np.insert(want.pvalue, dropped, np.nan), 1e-5)
        assert_close(fit.cov[i], np.insert(np.insert(want.cov, dropped, np.nan, 0), dropped, np.nan, 1), 1e-6)
        assert_same_fit(fit[i], want, ["rank", "df_resid", "deviance", "null_deviance", "aic", "theta"], 1e-7)


def test_rank_is_judged_on_the_rows_that_count(backend):
    X, y, weights = problem(batch=())
    X[10:, 2], weights[:10] = 0, 0
    fit = glm_on(backend, X, y, "poisson", weights=weights)
    assert (fit.status, fit.rank, fit.df_resid) == (Status.RANK_DEFICIENT, 2, 28)


def test_a_design_of_zeros_leaves_the_null_model(backend):
    fit = glm_on(backend, np.zeros((4, 3)), [0, 1, 1, 1], "binomial")
    assert (fit.status, fit.rank) == (Status.RANK_DEFICIENT, 0)
    assert_equal(fit.coef, 0)
    assert_close([fit.deviance, fit.null_deviance], 8 * np.log(2))


def test_leading_axes_broadcast(backend):
    X, y, weights = problem()
    offset = offsets((2, 1, 1, 40))
    fit = glm_on(backend, X[0], y[:, None], "poisson", weights=weights[:2], offset=offset)
    assert fit.shape == (2, 3, 2)
    assert_equal(fit.status, Status.OK)
    for i, j, k in np.ndindex(fit.shape):
        assert_same_answer(
            fit[i, j, k], glm_on(backend, X[0], y[j], "poisson", weights=weights[k], offset=offset[i, 0, 0])
        )


def test_narrow_types_and_strides_are_read_as_their_values(backend):
    X, y, _ = problem("binomial")
    X = X.astype(np.float32)
    want = glm_on(backend, X.astype(float), y, "binomial")
    reversed_X, reversed_y = backend.put(np.asfortranarray(X[:, ::-1])), backend.put(y[:, ::-1].astype(bool))
    assert_same_answer(OnHost(backend, ga.glm(reversed_X[:, ::-1], reversed_y[:, ::-1], "binomial")), want)


def test_inputs_are_not_written_to_or_held(backend):
    X, y, weights = problem()
    given = {"X": X, "y": y, "weights": weights, "offset": offsets(y.shape), "start": np.ones((3, 3))}
    arrays = {name: backend.put(values) for name, values in given.items()}
    fit = OnHost(backend, ga.glm(family="poisson", **arrays))
    for name, values in arrays.items():
        assert_equal(backend.get(values), given[name])
        values[...] = np.nan
    assert_same_fit(fit, glm_on(backend, family="poisson", **given), FIELDS)
