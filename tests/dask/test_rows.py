"""Chunks along the rows give an ordinary fit, which agrees with one call in memory to rounding."""

import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from dask.sizeof import sizeof

import gpuaurora as ga
from gpuaurora._dask import block_reader
from tests.checks import assert_close, assert_digits, assert_equal
from tests.conftest import CPU, GPU
from tests.dask.helpers import assert_same, cut, on_host, troubled, uneven
from tests.fitting import conditioned, problem, with_ones
from tests.oracles import exact_fit

QUIET = {"on_status": "ignore"}
CLOSE = {"rtol": 1e-9, "atol": 1e-12}
OPTIONS = [
    {},
    {"method": "cholesky"},
    {"method": "svd"},
    {"method": "svd", "tol": 1e-6},
    {"pivoting": "norm"},
    {"refine": False},
    *({"cov_type": f"HC{kind}"} for kind in range(4)),
    {"keep": ("coef", "pvalue"), "min_rows": 90},
]


@pytest.fixture
def passes(monkeypatch):
    """The number of models that each pass over the blocks was for."""
    counts, gather = [], block_reader._gather
    monkeypatch.setattr(block_reader, "_gather", lambda count, results: counts.append(count) or gather(count, results))
    return counts


def along_rows(rng, array, axis, backend):
    chunks = [uneven(rng, size) if rng.random() < 0.5 else -1 for size in array.shape[:axis]]
    return cut(array, *chunks, (31, 0, *uneven(rng, array.shape[axis] - 31)), backend=backend)


@pytest.mark.parametrize(
    ("backend", "seed"), [*((CPU, seed) for seed in range(len(OPTIONS))), (GPU, 0), (GPU, 8)], indirect=["backend"]
)
@pytest.mark.sampled
def test_lstsq_of_troubled_models(backend, seed, passes):
    rng, options = np.random.default_rng(seed), OPTIONS[seed] | QUIET | {"nan_policy": ("omit", "propagate")[seed % 2]}
    X, y, weights = troubled((2, 3), 120, seed)
    fit = ga.lstsq(along_rows(rng, X, -2, backend), along_rows(rng, y, -1, backend), weights=weights, **options)
    assert isinstance(fit.coef, backend.xp.ndarray)
    assert passes
    assert_same(fit, ga.lstsq(X, y, weights=weights, **options), **CLOSE)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_shared_design_whose_responses_have_gaps(options, passes):
    X, y, weights = troubled(n=300)
    y[0, 200] = np.nan
    options = options | QUIET | {"nan_policy": "omit", "weights": weights[0]}
    want = ga.lstsq(X[1], y, **options)
    for design in (cut(X[1], 70, 2), np.broadcast_to(X[1], X.shape)):
        assert_same(ga.lstsq(design, cut(y, 3, 110), **options), want, **CLOSE)
    assert passes


@pytest.mark.parametrize("chunks", [1, 7, (0, 59, 0, 1), 60])
def test_one_ill_conditioned_model_is_exact_at_any_chunking(chunks):
    rng = np.random.default_rng(0)
    X = conditioned(rng, 60, 3, 1e9)
    y = X @ rng.normal(size=3) + 1e-3 * rng.normal(size=60)
    fit = ga.lstsq(cut(X, chunks), cut(y, chunks))
    assert type(fit) is ga.LinearFit
    assert_digits(fit.coef, exact_fit(X, y).coef)


@pytest.mark.parametrize("unit", [1e170, 1e-170])
def test_columns_whose_squares_leave_the_range(unit):
    X, y, _ = problem((2,), 120)
    X[0, :, 1] *= unit
    fit = ga.lstsq(cut(X, 1, 50), y, cov_type="HC1")
    assert_same(fit, ga.lstsq(X, y, cov_type="HC1"), 1e-9, but=("cov", "cov_unscaled"))


def test_rank_is_found_over_all_the_rows():
    first_half = np.arange(100) < 50
    X = with_ones(first_half, ~first_half, np.arange(100.0)).astype(np.float32)
    with pytest.warns(ga.FitWarning, match="1 RANK_DEFICIENT") as caught:
        fit = ga.lstsq(cut(X, 25), 3 + 2 * X[:, 1] + X[:, 3])
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert_equal(fit.coef, [3, 2, 0, 1])


@pytest.mark.parametrize("chunks", [(-1, 60), (-1, 4), (1, 60)], ids=["R factors", "rows", "both"])
def test_statuses_are_reported_as_in_memory(chunks):
    X, y, _ = troubled(n=120)
    with pytest.raises(ga.FitError) as wanted:
        ga.lstsq(X, y, on_status="raise")
    with pytest.raises(ga.FitError) as got:
        ga.lstsq(cut(X, *chunks), y, on_status="raise")
    assert str(got.value) == str(wanted.value)
    with pytest.raises(ValueError, match="contain NaN"):
        ga.lstsq(cut(X, *chunks), y, nan_policy="raise")


def responses(family, rng, eta):
    name = getattr(family, "name", family)
    if name == "binomial":
        return rng.binomial(1, 1 / (1 + np.exp(-eta)))
    if name == "gamma":
        return rng.gamma(8, (1 + np.exp(eta)) / 8)
    return rng.negative_binomial(2, 2 / (2 + np.exp(1 + eta)))


# One of each kind: without a dispersion, with one, with a theta to estimate, and with a theta for each model.
FAMILIES = ["binomial", "gamma", "negative_binomial", ga.families.NegativeBinomial(np.arange(1.0, 6))]


@pytest.mark.parametrize("seed", range(len(FAMILIES)), ids=[getattr(each, "name", each) for each in FAMILIES])
@pytest.mark.sampled
def test_each_kind_of_family(seed, passes):
    rng, family = np.random.default_rng(seed), FAMILIES[seed]
    X, gaps, weights = troubled((5,), 150, seed)
    y = responses(family, rng, 0.4 * X[..., 1]) + 0 * gaps
    options = {"nan_policy": "omit", "cov_type": ("nonrobust", "HC0", "HC3")[seed % 3], **QUIET}
    options |= {"weights": np.ceil(weights), "offset": 0.01 * X[0, :, 2]} if seed % 2 else {"start": np.full(3, 0.1)}
    fit = ga.glm(cut(X, 3, (60, 0, 90)), cut(y, -1, 100), family, **options)
    assert passes
    assert_same(fit, ga.glm(X, y, family, **options), 1e-6, 1e-9, but=("n_iter",))


def test_glm_of_device_chunks_with_separation(gpu):
    X, y, _ = problem((3,), 120)
    y = (y > 1).astype(float)
    y[1], X[2, :, 2] = X[1, :, 1] > 0, X[2, :, 1]
    fit, want = (ga.glm(design, y, "binomial", **QUIET) for design in (cut(X, 2, 50, backend=gpu), X))
    assert gpu.get(fit.status).tolist() == [ga.Status.OK, ga.Status.SEPARATED, ga.Status.RANK_DEFICIENT]
    assert_same(fit[::2], want[::2], 1e-7, 1e-9, but=("n_iter",))


def test_host_chunks_on_the_gpu(gpu):
    X, y, _ = problem((), 120)
    fit = ga.lstsq(cut(X, 50), y)
    assert (fit.device, type(fit.coef)) == ("cuda:0", np.ndarray)
    assert_same(fit, ga.lstsq(X, y), **CLOSE)


@pytest.mark.parametrize(("order", "options"), [("sorted", {}), ("shuffled", {"cov_type": "HC2", "method": "svd"})])
@pytest.mark.sampled
def test_groups_of_a_long_table(backend, order, options):
    rng = np.random.default_rng(0)
    labels = np.repeat([3.0, 5, 6, 7, 8, 9, np.nan], [150, 1, 2, 30, 20, 40, 7])
    labels = rng.permutation(labels) if order == "shuffled" else labels
    X, y, weights = problem((), len(labels))
    X[labels == 7, 2], y[labels == 8], y[::17] = 5, np.nan, np.nan
    X[labels == 9, 1] *= 1e170
    options = options | QUIET | {"nan_policy": "omit", "weights": weights}
    fit = ga.lstsq(cut(X, (0, *[26] * 9, 16), backend=backend), y, over=ga.Groups(cut(labels, 99)), **options)
    want = ga.lstsq(X, y, over=ga.Groups(labels), **options)
    assert_same(fit, want, **CLOSE)
    assert_equal(on_host(fit.groups), [3, 5, 6, 7, 8, 9])
    assert_close(on_host(fit.residuals(X, y)), want.residuals(X, y), 1e-9, 1e-12)


def test_glm_by_named_groups_with_a_lazy_theta():
    rng = np.random.default_rng(1)
    labels, X = rng.choice(["north", "south", "east"], 200), problem((), 200)[0]
    y, theta, over = responses("poisson", rng, 0.3 * X[:, 1]), np.array([1.0, 2, 3]), ga.Groups(labels)
    want = ga.glm(X, y, ga.families.NegativeBinomial(theta), over=over, cov_type="HC1")
    for design in (cut(X, 60), X):
        fit = ga.glm(design, y, ga.families.NegativeBinomial(cut(theta, 2)), over=over, cov_type="HC1")
        assert fit.groups.tolist() == ["east", "north", "south"]
        assert_same(fit, want, 1e-7, 1e-9, but=("n_iter",))


@pytest.mark.parametrize("labels", [np.zeros(0), np.full(6, np.nan)], ids=["no rows", "no labels"])
def test_a_table_with_no_groups(labels):
    X, y, _ = problem((), len(labels))
    for call in (ga.lstsq, ga.glm):
        fit = call(cut(X, 2), y, over=ga.Groups(labels), cov_type="HC0")
        assert_same(fit, call(X, y, over=ga.Groups(labels), cov_type="HC0"))


def test_only_records_leave_a_block_and_one_pass_is_enough(passes):
    rng = da.random.default_rng(0)
    X, y = rng.normal(size=(100_000, 3), chunks=(5000, -1)), rng.normal(size=100_000, chunks=5000)
    sent, inputs = [], []

    def note(key, result, graph, state, worker):
        if isinstance(result, block_reader.Records):
            sent.append(sizeof(result))
            inputs.append(len(state["dependencies"][key]))

    with Callback(posttask=note):
        fit = ga.lstsq(X, y)
    assert passes == [1]
    assert len(sent) > 20
    assert max(sent) < 1000
    assert max(inputs) <= block_reader.FAN_IN + 1
    assert_close(fit.coef, np.linalg.lstsq(X.compute(), y.compute())[0], 1e-10)


def test_short_series_are_brought_together_since_their_r_factors_would_be_larger(passes):
    X, y, _ = problem((50,))
    fit = ga.lstsq(X[0], cut(y, -1, 10))
    assert (type(fit), passes) == (ga.LinearFit, [])
    assert_same(fit, ga.lstsq(X[0], y))


def test_a_batch_that_only_theta_makes(passes):
    X, y, _ = problem((), 400)
    counts, theta = np.round(abs(y)), np.array([[0.5], [2], [7]]) * [1, 2]
    fit = ga.glm(cut(X, 200), counts, ga.families.NegativeBinomial(cut(theta, 2, 1)))
    assert passes
    assert_same(fit, ga.glm(X, counts, ga.families.NegativeBinomial(theta)), 1e-7, but=("n_iter",))
