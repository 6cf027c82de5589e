"""Bad data, too little data, the iteration limit, and the independence of models."""

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora import Status
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.glm.fitting import FIELDS, glm_on, problem

ESTIMATES = ("coef", "stderr", "pvalue", "cov", "deviance", "null_deviance", "dispersion", "loglik", "aic", "theta")


@pytest.mark.parametrize(
    ("family", "outside"),
    [
        ("gaussian", [np.inf, -np.inf]),
        ("binomial", [-1e-300, 1 + 1e-15]),
        ("quasibinomial", [-1, 2]),
        ("poisson", [-1e-300, np.inf]),
        ("negative_binomial", [-1, np.inf]),
        ("gamma", [0, -1]),
        ("inverse_gaussian", [0, np.inf]),
        (ga.families.Tweedie(1.5), [-1, np.inf]),
        (ga.families.Tweedie(2.5), [0, -1]),
    ],
    ids=str,
)
def test_a_response_outside_the_familys_range(backend, family, outside):
    X, y, _ = problem(family if isinstance(family, str) else "gamma", batch=(4,))
    y[:3, 39] = *outside, np.nan
    fit = glm_on(backend, X, y, family)
    assert_equal(fit.status, [Status.INVALID_DATA] * 3 + [Status.OK])
    for name in ESTIMATES:
        assert_equal(getattr(fit, name)[:3], np.nan)
    assert_equal(fit.predict(X)[:3], np.nan)


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_bad_columns_weights_and_offsets(backend, nan_policy):
    X, y, weights = problem(batch=(9,))
    offset = np.zeros_like(y)
    X[0, 0, 1], weights[1, 5], offset[2, 39] = [np.nan] * 3
    X[3, 0, 2], weights[4, 0], weights[5, 0], offset[6, 0], y[7, 0] = np.inf, np.inf, -1e-300, -np.inf, -1
    fit = glm_on(backend, X, y, "poisson", weights=weights, offset=offset, nan_policy=nan_policy)
    gap = Status.OK if nan_policy == "omit" else Status.INVALID_DATA
    assert_equal(fit.status, [gap] * 3 + [Status.INVALID_DATA] * 5 + [Status.OK])


def test_min_rows_counts_usable_rows(backend):
    X, y, weights = problem()
    weights[0, 10:] = weights[1, 9:] = weights[2] = 0
    fit = glm_on(backend, X, y, "poisson", weights=weights, min_rows=10)
    assert_equal(fit.status, [Status.OK, Status.TOO_FEW_ROWS, Status.TOO_FEW_ROWS])
    assert_equal(fit.nobs, [10, 9, 0])
    for name in ESTIMATES:
        assert_equal(getattr(fit, name)[1:], np.nan)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3"}, {"offset": np.zeros(40)}], ids=["plain", "HC3", "offset"])
@pytest.mark.parametrize("batch", [(0,), (2, 0)], ids=str)
def test_an_empty_batch(backend, batch, options):
    X, y, _ = problem(batch=batch)
    fit = glm_on(backend, X, y, "negative_binomial", on_status="raise", **options)
    assert all(getattr(fit, name).shape[: len(batch)] == batch for name in FIELDS)
    assert fit.cov.shape == (*batch, 3, 3)
    assert len(fit.to_frame()) == 0


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3"}, {"offset": np.zeros(0)}], ids=["plain", "HC3", "offset"])
def test_no_rows(backend, options):
    fit = glm_on(backend, *problem(n=0)[:2], "poisson", **options)
    assert_equal(fit.status, [Status.TOO_FEW_ROWS] * 3)
    for name in ESTIMATES:
        assert_equal(getattr(fit, name), np.nan)


@pytest.mark.parametrize("family", ["poisson", "gamma", "negative_binomial"])
@pytest.mark.parametrize("n", [1, 2])
def test_fewer_rows_than_columns(backend, family, n):
    X, y, _ = problem(family, n=n)
    fit = glm_on(backend, X, y + 1, family)
    assert_equal(fit.status, Status.RANK_DEFICIENT)
    assert_equal(fit.rank, n)
    assert_equal(fit.coef[:, n:], 0)
    assert_close(fit.predict(X), y + 1, 1e-8)


@pytest.mark.parametrize("family", ["binomial", "gamma", "negative_binomial"])
def test_the_iteration_limit_gives_the_last_iterate(backend, family):
    X, y, _ = problem(family)
    stopped, done = glm_on(backend, X, y, family, max_iter=1), glm_on(backend, X, y, family)
    assert_equal(stopped.status, Status.NOT_CONVERGED)
    assert_equal(stopped.n_iter, 1)
    assert_close(stopped.coef, done.coef, 0, 2 * done.stderr)
    assert (stopped.loglik < done.loglik).all()


def test_more_steps_never_raise_the_deviance(backend):
    X, y, _ = problem("gamma", "identity", batch=(20,))
    fits = [glm_on(backend, X, y**3, "gamma", "identity", max_iter=steps) for steps in range(1, 9)]
    deviances = np.array([fit.deviance for fit in fits])
    assert (deviances[1:] <= deviances[:-1] * (1 + 1e-12)).all()


def test_one_warning_names_separation_and_its_mend(backend):
    X, y, _ = problem()
    y[1], y[2, 0] = 0, -1
    with pytest.warns(ga.FitWarning) as caught:
        glm_on(backend, X, y, "poisson", on_status="warn")
    (warning,) = caught
    for part in ("2 of 3", "1 SEPARATED", "1 INVALID_DATA", "fit[1]", "lr_test"):
        assert part in str(warning.message)
    assert warning.filename == glm_on.__code__.co_filename
    with pytest.raises(ga.FitError, match="SEPARATED"):
        glm_on(backend, X[:2], y[:2], "poisson", on_status="raise")


def test_a_good_but_ill_conditioned_model_does_not_warn(backend):
    X, y, _ = problem()
    X[1, :, 1] += 1e6
    assert_equal(glm_on(backend, X, y, "poisson", on_status="raise").status, Status.OK)


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
@pytest.mark.parametrize(
    ("family", "options"),
    [("binomial", {}), ("poisson", {"cov_type": "HC3"}), ("negative_binomial", {"offset": np.linspace(0, 1, 40)})],
    ids=["binomial", "robust", "theta"],
)
def test_neighbours_never_change_a_models_bits(backend, family, options, shared):
    X, y, _ = problem(family, batch=(14,))
    X[2, :, 1] += 1e5
    y[4] = X[0 if shared else 4, :, 1] > 0
    clean = glm_on(backend, X[0] if shared else X, y, family, **options)
    y[1, 0], y[3], y[5, 0], X[7, :, 2], X[9, 0, 1] = np.nan, 0, 1e200, 1, np.inf
    X[11] *= 1e200
    X[13, :, 1] += 1e7
    assert_same_fit(glm_on(backend, X[0] if shared else X, y, family, **options)[::2], clean[::2], FIELDS)
    for i in (0, 2, 4):
        alone = glm_on(backend, X[0 if shared else i], y[i], family, **options)
        assert_same_fit(alone, clean[i], ["coef", "stderr", "deviance", "null_deviance", "theta", "n_iter"])
