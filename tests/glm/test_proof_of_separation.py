"""Far outliers and slight overlaps look like separation to the iteration, and are told from it."""

import dask.array as da
import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora import Status
from tests.checks import assert_close, assert_equal
from tests.fitting import with_ones
from tests.glm.fitting import glm_on, problem
from tests.glm.oracles import is_separated_exactly, newton_decrement

SIZES = np.array([1e12, 1e15, 1e20, 9.97e36, 1e200])


def with_outlier(X, y, sizes, response):
    """A model for each size, which is the second column of one more row."""
    last = np.c_[np.ones(len(sizes)), sizes, np.zeros(len(sizes))][:, None]
    return np.concatenate([np.broadcast_to(X, (len(sizes), *X.shape)), last], axis=1), np.r_[y, response]


@pytest.mark.parametrize(
    ("family", "link", "response"),
    [
        *(("binomial", link, 1) for link in ("logit", "probit", "cloglog", "cauchit")),
        *((family, "log", 0) for family in ("poisson", "negative_binomial", "gaussian")),
    ],
)
@pytest.mark.sampled
def test_a_far_outlier_is_not_separation(backend, family, link, response):
    X, y, _ = problem(family, link, batch=())
    rest, way = glm_on(backend, X, y, family, link), 1 if response else -1
    assert rest.coef[1] > 0
    agreeing = glm_on(backend, *with_outlier(X, y, way * SIZES, response), family, link)
    assert_equal(agreeing.status, [Status.OK] * 4 + [Status.NOT_CONVERGED])
    assert_close(agreeing.coef[:4], np.tile(rest.coef, (4, 1)), 1e-6)
    assert_close(agreeing.deviance[:4], np.full(4, rest.deviance), 1e-6)

    # On the other side it holds its coefficient at all but 0.
    holding = glm_on(backend, *with_outlier(X, y, -way * SIZES, response), family, link)
    assert_equal(holding.status[:3], Status.OK)
    assert np.isin(holding.status, [Status.OK, Status.NOT_CONVERGED]).all()
    without = glm_on(backend, X * [1, 0, 1], y, family, link)
    assert_close(holding.coef[:3], np.tile(without.coef, (3, 1)), 0, 1e-4)


@pytest.mark.parametrize(("family", "link"), [("binomial", "logit"), ("binomial", "probit"), ("poisson", "log")])
def test_no_status_contradicts_exact_arithmetic_whatever_the_outlier(backend, family, link):
    rng = np.random.default_rng(0)
    X = with_ones(rng.normal(size=(60, 10)), rng.permuted(np.tile(np.arange(10) < 3, (60, 1)), axis=1))
    X[:, 0, 1] *= np.geomspace(1e3, 1e40, 60)
    y = 1.0 * (rng.random((60, 10)) < 0.4)
    separated = np.array([is_separated_exactly(*model, family) for model in zip(X, y, strict=True)])
    status = glm_on(backend, X, y, family, link).status
    decided = status != Status.NOT_CONVERGED
    assert_equal(status[decided], np.where(separated, Status.SEPARATED, Status.OK)[decided])
    assert min((decided & separated).sum(), (decided & ~separated).sum()) >= 10 and decided.mean() > 0.7


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize("overlap", [1e-13, 1e-20])
@pytest.mark.sampled
def test_an_overlap_far_below_the_spread_gives_a_finite_estimate(backend, link, overlap):
    X, y = with_ones([-2, -1, overlap, -overlap, 1, 2]), np.repeat([0.0, 1], 3)
    fit = glm_on(backend, X, y, "binomial", link)
    assert fit.status == Status.OK
    assert newton_decrement(X, y, fit.coef, "binomial", link) < 2e-8


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_rows_that_are_tied_just_off_zero_are_still_separated(backend, link):
    dose, origins = np.repeat([-1, 0, 1], [3, 6, 4]), np.r_[0, np.geomspace(1e-3, 1e-19, 9)][:, None]
    X = with_ones(dose + origins, np.tile(np.random.default_rng(0).normal(size=13), (10, 1)))
    fit = glm_on(backend, X, np.where(dose == 0, np.arange(13) % 3 > 0, dose > 0), "binomial", link)
    assert_equal(fit.status, Status.SEPARATED)
    assert_close(fit.stderr[:, 2], np.full(10, fit.stderr[0, 2]), 1e-7)


def test_an_outlier_beside_a_cell_of_zeros_costs_no_coefficient(backend):
    X, y, _ = problem(batch=())
    X[:, 2], y[:8] = np.arange(40) < 8, 0
    fit, rest = glm_on(backend, *with_outlier(X, y, -SIZES[:4], 0), "poisson"), glm_on(backend, X, y, "poisson")
    assert_equal(fit.status, Status.SEPARATED)
    assert_close(fit.coef[:, :2], np.tile(rest.coef[:2], (4, 1)), 1e-7)
    assert_close(fit.stderr, np.tile(rest.stderr, (4, 1)), 1e-7)


def test_the_proof_reads_gaps_weights_layouts_and_chunks_of_rows():
    X, y, _ = problem("binomial", batch=())
    X, y = with_outlier(X, y, np.array([1e20, 1e20, 1]), 1)
    X[2, :, 1] = np.where(np.arange(41) < 9, 1e-17, 2 * y - 1)
    # Three more rows would undo the separation, if they counted.
    X, y = (
        np.concatenate([X, np.tile([[1, 1, np.nan], [1, 1, 0], [1, 1, 0]], (3, 1, 1))], axis=1),
        np.r_[y, 0, np.nan, 0],
    )
    weights, options = 1.0 * (np.arange(44) < 43), {"family": "binomial", "nan_policy": "omit", "on_status": "ignore"}
    want = ga.glm(X[:, :41], y[:41], **options)
    assert_equal(want.status, [Status.OK, Status.OK, Status.SEPARATED])
    long = {"y": np.tile(y, 3), "weights": np.tile(weights, 3), "over": ga.Groups(np.arange(132) // 44)}
    for fit in (
        ga.glm(X, y, weights=weights, **options),
        ga.glm(X.reshape(-1, 3), **long, **options),
        ga.glm(X[0][:, [0, 2]], y, weights=weights, over=ga.Scan(X[..., 1]), **options),
        ga.glm(da.from_array(X, (-1, 25, -1)), y, weights=weights, **options),
    ):
        assert_equal(fit.status, want.status)
        assert_close(fit.deviance, want.deviance, 1e-8, atol=1e-12)  # a separated model's tends to 0
