"""`irls`, against statsmodels and closed forms."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import statsmodels.api as sm

import gpuaurora as ga
from gpuaurora.optimization import IRLS, irls, optimize
from tests.checks import assert_close, assert_equal
from tests.optimization.problems import Counted

LOG = SimpleNamespace(inverse=np.exp, derivative=lambda mu: 1 / mu)
LOGIT = SimpleNamespace(inverse=lambda eta: 1 / (1 + np.exp(-eta)), derivative=lambda mu: 1 / (mu * (1 - mu)))
INVERSE = SimpleNamespace(inverse=lambda eta: 1 / eta, derivative=lambda mu: -1 / mu**2)
IDENTITY = SimpleNamespace(inverse=lambda eta: eta, derivative=lambda mu: 1)

# The link, the variance, and each row's loss from its response and eta.
MODELS = {
    "poisson": (LOG, lambda mu: mu, lambda y, eta: np.exp(eta) - y * eta),
    "logit": (LOGIT, lambda mu: mu * (1 - mu), lambda y, eta: np.logaddexp(0, eta) - y * eta),
    "gamma": (INVERSE, lambda mu: mu**2, lambda y, eta: y * eta - np.log(eta)),
    "log-gamma": (LOG, lambda mu: mu**2, lambda y, eta: y * np.exp(-eta) + eta),
    "gaussian": (IDENTITY, lambda mu: 1, lambda y, eta: (y - eta) ** 2),
}
FAMILIES = {
    "poisson": sm.families.Poisson(),
    "logit": sm.families.Binomial(),
    "log-gamma": sm.families.Gamma(sm.families.links.Log()),
    "gaussian": sm.families.Gaussian(),
}


def fit(backend, model, X, y, start, offset=None, sparse=False, **options):
    link, variance, row_loss = MODELS[model]
    dense, y = backend.put(np.array(X, float)), backend.put(np.array(y, float))
    offset = None if offset is None else backend.put(offset)

    def loss(b):
        return row_loss(y, (dense * b[..., None, :]).sum(-1) + (0 if offset is None else offset)).sum(-1)

    data = {"design_matrix": scipy.sparse.coo_matrix(X) if sparse else dense, "response": y, "offset": offset}
    return irls(loss, backend.put(np.array(start)), **data, **{"link": link, "variance_fn": variance} | options)


def simulate(model, batch=(), n=60):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(n), rng.standard_normal((n, 2))])
    mu = np.broadcast_to(MODELS[model][0].inverse(X @ [0.5, -0.7, 0.3]), (*batch, n))
    draw = {"poisson": rng.poisson, "logit": lambda mu: rng.binomial(1, mu), "gaussian": rng.normal}
    return X, draw.get(model, lambda mu: rng.gamma(2, mu / 2))(mu)


def with_ones(x):
    return np.column_stack([np.ones(len(x)), x])


both_designs = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])


@both_designs
@pytest.mark.parametrize("model", FAMILIES)
def test_fits_agree_with_statsmodels(backend, model, sparse):
    (X, y), offset = simulate(model), np.linspace(0, 0.5, 60)
    result = fit(backend, model, X, y, [0, 0, 0], offset, sparse, tol=1e-10)
    assert result.success, result.message
    want = sm.GLM(y, X, FAMILIES[model], offset=offset).fit(tol=1e-13, tol_criterion="params").params
    assert_close(backend.get(result.x), want, 1e-9)


@pytest.mark.parametrize("link", [ga.links.Logit(), ga.links.Probit(), ga.links.CLogLog()], ids=lambda link: link.name)
def test_our_links_give_the_fits_of_glm(backend, link):
    X, y = map(backend.put, simulate("logit"))

    def loss(b):
        mu = link.inverse(X @ b)
        return -np.log(np.where(y > 0, mu, 1 - mu)).sum()

    data = {"design_matrix": X, "response": y, "link": link, "variance_fn": lambda mu: mu * (1 - mu)}
    result = irls(loss, backend.put(np.zeros(3)), tol=1e-10, **data)
    assert result.success, result.message
    assert_close(backend.get(result.x), ga.glm(*simulate("logit"), "binomial", link, device="cpu").coef, 1e-7)


@both_designs
def test_a_batch_matches_its_problems_alone_and_survives_a_bad_one(backend, sparse):
    X, y = simulate("poisson", (4,))
    y = y * np.array([1, np.nan, 1000, 3])[:, None]
    batch = fit(backend, "poisson", X, y, np.zeros((4, 3)), sparse=sparse)
    assert_equal(backend.get(batch.success), [1, 0, 1, 1])
    for i in range(4):
        alone = fit(backend, "poisson", X, y[i], np.zeros(3), sparse=sparse)
        assert_close(backend.get(batch.x)[i], backend.get(alone.x), 1e-13)
        assert (batch.nit[i], batch.message[i]) == (alone.nit, alone.message)


def test_a_design_for_each_problem(backend):
    rng = np.random.default_rng(1)
    X, y = rng.standard_normal((3, 20, 3)), rng.standard_normal((3, 20))
    result = fit(backend, "gaussian", X, y, np.zeros((3, 3)))
    assert_close(backend.get(result.x), [np.linalg.lstsq(*pair)[0] for pair in zip(X, y, strict=True)])


@both_designs
@pytest.mark.parametrize(("model", "scale", "start"), [("poisson", 1e4, 0), ("logit", 1, 10), ("logit", 1, -200)])
def test_a_far_start_is_halved_into_the_optimum(backend, model, scale, start, sparse):
    X, y = simulate(model)
    result = fit(backend, model, X, scale * y, [start] * 3, sparse=sparse)
    assert result.success, result.message
    assert result.backtrack_iterations > 0
    assert_close(backend.get(result.x), sm.GLM(scale * y, X, FAMILIES[model]).fit(tol=1e-12).params, 1e-7)


@pytest.mark.parametrize("unit", [1, 1e7, 1e-12])
def test_gamma_stays_in_its_domain_in_any_unit(backend, unit):
    result = fit(backend, "gamma", with_ones(np.arange(4)), unit * np.array([1, 1, 50, 2]), [0.07 / unit, 0])
    assert result.success, result.message
    assert_close(backend.get(result.x) * unit, [0.135043400323, -0.030769566518], 1e-9)


@both_designs
@pytest.mark.parametrize(
    ("model", "x", "y"),
    [
        ("logit", [-2, -1, 0, 0, 1, 2], [0, 0, 0, 1, 1, 1]),
        ("logit", [-3, -2, -1, 1, 2, 3], [0, 0, 0, 1, 1, 1]),
        ("logit", [0, 0, 0, 1, 1, 1], [0, 1, 0, 1, 1, 1]),
        ("poisson", [0, 0, 0, 1, 1, 1], [2, 3, 4, 0, 0, 0]),
        ("poisson", [1, 1, 1, 0, 0, 0], [2, 3, 4, 0, 0, 0]),
    ],
)
def test_separation_is_no_success(model, x, y, sparse):
    on_cpu = SimpleNamespace(put=np.asarray)
    assert not fit(on_cpu, model, with_ones(x), y, [0, 0], sparse=sparse, max_iter=1000).success


def test_dependent_columns(backend):
    X, y = simulate("poisson")
    twice = X[:, [0, 1, 1]]
    dense, sparse = (fit(backend, "poisson", twice, y, [0, 0, 0], sparse=sparse) for sparse in (False, True))
    assert dense.success
    assert_close(backend.get(dense.x), [*sm.GLM(y, X[:, :2], FAMILIES["poisson"]).fit().params, 0], 1e-7)
    assert dense.condition_number == np.inf
    assert not sparse.success
    assert "singular" in sparse.message


def test_a_cubic_in_the_year_stops_at_rounding(backend):
    year = np.arange(1990.0, 2020)
    y = np.random.default_rng(0).poisson(20, len(year))
    result = fit(backend, "poisson", year[:, None] ** np.arange(4), y, [3, 0, 0, 0], tol=1e-12)
    assert result.success, result.message
    centred = sm.GLM(y, (year[:, None] - 2005) ** np.arange(4), FAMILIES["poisson"]).fit()
    assert_close(np.exp(year[:, None] ** np.arange(4) @ backend.get(result.x)), centred.mu, 1e-7)


def test_counts_callbacks_and_the_condition_number():
    (X, y), seen = simulate("gaussian"), []
    link, variance, _ = MODELS["gaussian"]
    loss = Counted(lambda b, power: ((y - X @ b) ** power).sum())
    data = {"design_matrix": X.tolist(), "response": y, "link": link, "variance_fn": variance, "args": (2,)}
    result = irls(loss, [0, 0, 0], callback=lambda *found: seen.append(found), **data)
    assert [iteration for iteration, _, _ in seen] == list(range(result.nit)) == [0, 1]
    assert (result.nfev, result.fun) == (loss.calls, seen[-1][2])
    assert_close(result.condition_number, np.linalg.cond(X.T @ X))
    assert_equal(optimize(loss, [0, 0, 0], "IRLS", **data).x, result.x)
    assert "Maximum iterations" in IRLS(**data).minimize(loss, [0, 0, 0], max_iter=1).message


def test_a_loss_of_another_model_is_no_success():
    X, y = simulate("poisson")
    result = irls(lambda b: 1 + abs(b).sum(), [0, 0, 0], design_matrix=X, response=y, link=LOG, variance_fn=abs)
    assert not result.success
    assert "check that loss_fn" in result.message


@both_designs
@pytest.mark.parametrize("bad", ["X", "y", "start", "variance"])
def test_bad_data_are_no_success(backend, bad, sparse):
    X, y = simulate("gaussian")
    data = {"X": X, "y": y, "start": np.zeros(3), "variance": np.ones(1)}
    data[bad].flat[0] = -1 if bad == "variance" else np.nan
    result = fit(backend, "gaussian", X, y, data["start"], sparse=sparse, variance_fn=lambda mu: data["variance"][0])
    assert (result.success, result.nit) == (False, 0)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"response": None, "link": None}, ValueError, "irls needs response, link"),
        ({"link": np.log}, TypeError, "link must have the methods"),
        ({"response": np.ones(4)}, ValueError, "must be the 3 rows of design_matrix"),
        ({"offset": np.ones(4)}, ValueError, "offset has shape"),
        ({"init_params": [0]}, ValueError, "must be the 2 columns of design_matrix"),
        ({"response": np.ones((5, 3))}, ValueError, "one row for each problem"),
        ({"variance_fn": lambda mu: mu[:2]}, ValueError, "variance_fn must return shape"),
    ],
)
def test_bad_arguments_are_named(change, kind, message):
    good = {"init_params": [0, 0], "design_matrix": np.ones((3, 2)), "response": np.ones(3), "variance_fn": abs}
    with pytest.raises(kind, match=message):
        irls(np.sum, **good | {"link": LOG} | change)


def test_a_sparse_design_stays_sparse(monkeypatch):
    monkeypatch.setenv("GPUAURORA_DEVICE", "cpu")
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((50_000, 500), density=0.02, format="csr", random_state=rng)
    y = rng.poisson(np.exp(X @ rng.normal(0, 0.2, 500)))
    tracemalloc.start()
    result = irls(
        lambda b: (np.exp(X @ b) - y * (X @ b)).sum(),
        np.zeros(500),
        design_matrix=X,
        response=y,
        link=LOG,
        variance_fn=lambda mu: mu,
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.success
    assert abs(X.T @ (y - np.exp(X @ result.x))).max() < 1e-8
    assert peak < 100e6


STORAGES = {
    "columns first": np.asfortranarray,
    "every other": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "padded problems": lambda array: np.concatenate([array, array], axis=1)[:, : array.shape[1]],
}


@pytest.mark.parametrize("store", STORAGES.values(), ids=STORAGES)
def test_the_bits_of_a_problem_depend_on_neither_strides_nor_its_batch(store):
    rng = np.random.default_rng(0)
    X, y, offset = rng.standard_normal((3, 60, 6)) / 3, rng.poisson(2, (3, 60)).astype(float), rng.random((3, 60))

    def solve(at, store):
        def loss(b):
            eta = (X[at] * np.ascontiguousarray(b)[..., None, :]).sum(-1) + offset[at]
            return (np.exp(eta) - y[at] * eta).sum(-1)

        data = {"design_matrix": store(X[at]), "response": store(y[at]), "offset": store(offset[at])}
        return irls(loss, store(np.zeros((3, 6))[at]), **data, link=LOG, variance_fn=lambda mu: mu)

    batch = solve(slice(None), store)
    assert batch.success.all()
    assert_equal(batch.x, [solve(i, np.asarray).x for i in range(3)])


@pytest.mark.parametrize("model", ["poisson", "logit", "log-gamma"])
def test_the_units_of_the_loss_and_of_the_columns_change_nothing(model):
    (X, y), (link, variance, row_loss) = simulate(model), MODELS[model]
    factors = 10.0 ** np.linspace(-14, 9, 12)
    units = 10 ** np.random.default_rng(3).uniform(-12, 12, (12, 3))
    data = {"design_matrix": X / units[:, None], "response": y, "link": link, "variance_fn": variance}
    result = irls(lambda b: factors * row_loss(y, (b / units) @ X.T).sum(1), 3 * units, **data)
    assert result.success.all(), result.message
    want = sm.GLM(y, X, FAMILIES[model]).fit(tol=1e-13, tol_criterion="params").params
    assert_close(result.x / units, np.tile(want, (12, 1)), atol=2e-6)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_separation_is_no_success_in_any_unit(unit):
    on_cpu, x = SimpleNamespace(put=np.asarray), unit * np.array([0, 0, 0, 1, 1, 1])
    assert not fit(on_cpu, "poisson", with_ones(x), [2, 3, 4, 0, 0, 0], [0, 0]).success


def test_a_small_loss_of_another_model_is_no_success():
    X, y = simulate("poisson")
    assert not irls(lambda b: 1e-14 * b @ b, [0, 0, 0], design_matrix=X, response=y, link=LOG, variance_fn=abs).success


def huber(residuals):
    return np.where(abs(residuals) < 1, residuals**2 / 2, abs(residuals) - 0.5).sum(-1)


@pytest.mark.parametrize("start", [0, 2, 21.2, 50])
def test_the_mean_is_no_minimum_of_a_robust_loss(backend, start):
    X, y = backend.put(np.ones((5, 1))), backend.put(np.array([0.0, 1, 2, 3, 100]))
    data = {"design_matrix": X, "response": y, "link": IDENTITY, "variance_fn": lambda mu: 1}
    result = irls(lambda b: huber(y - X @ b), backend.put(np.array([start], float)), **data)
    assert not result.success
    assert "check that loss_fn" in result.message


@pytest.mark.parametrize("n", [30, 3000])
def test_a_robust_loss_succeeds_only_with_its_own_weights(n):
    rng = np.random.default_rng(0)
    X = with_ones(rng.standard_normal((n, 2)))
    y = X @ [1, 2, -1] + rng.standard_t(2, (40, n))

    def solve(variance):
        data = {"design_matrix": X, "response": y, "link": IDENTITY, "variance_fn": variance}
        return irls(lambda b: huber(y - b @ X.T), np.zeros((40, 3)), **data)

    assert not solve(lambda mu: 1).success.any()
    result = solve(lambda mu: np.maximum(abs(y - mu), 1))
    assert result.success.all()
    assert_close(np.clip(y - result.x @ X.T, -1, 1) @ X / n, np.zeros((40, 3)), atol=1e-5)


def test_a_huge_weight_at_a_kink_is_no_success():
    X, y = np.ones((5, 1)), np.array([5.0, 15, 25, 35, 105])
    data = {"design_matrix": X, "response": y, "link": IDENTITY, "variance_fn": lambda mu: abs(y - mu).clip(1e-8)}
    stuck, free = (irls(lambda b: abs(y - X @ b).sum(), [start], **data) for start in (5, 6))
    assert (stuck.success, free.success) == (False, True)
    assert "kink" in stuck.message
    assert_close(free.x, [25], 1e-6)


@pytest.mark.parametrize("mean", [1, 50, 1e9])
def test_the_rounding_of_an_exact_fit_s_deviance_is_no_slope(mean):
    rng = np.random.default_rng(0)
    X, want = with_ones(rng.standard_normal(20)), rng.normal([np.log(mean), 0], 0.2, (500, 2))
    y = np.exp(want @ X.T)

    def deviance(b):
        return (y * (np.log(y) - b @ X.T) - y + np.exp(b @ X.T)).sum(-1)

    result = irls(deviance, want + 0.1, design_matrix=X, response=y, link=LOG, variance_fn=abs)
    assert result.success.all()
    assert_close(result.x, want, atol=1e-9)


@pytest.mark.parametrize("total", [np.float32, np.float64])
def test_the_rounding_of_a_float32_loss_is_no_slope(total):
    X, y = simulate("poisson", (500,), n=200)

    def loss(b):
        eta = (b @ X.T).astype(np.float32)
        return (np.exp(eta) - y.astype(np.float32) * eta).sum(-1, dtype=total)

    exact = ga.glm(X, y, "poisson").coef
    assert irls(loss, exact, design_matrix=X, response=y, link=LOG, variance_fn=abs).success.all()


def test_a_prior_weight_of_zero_drops_its_row(backend):
    X, y = simulate("poisson")
    weights = np.arange(60.0) % 3
    design, response, prior = map(backend.put, (X, y.astype(float), weights))

    def loss(b):
        return (prior * (np.exp(design @ b) - response * (design @ b))).sum()

    data = {"design_matrix": design, "response": response, "link": LOG, "variance_fn": lambda mu: mu / prior}
    result = irls(loss, backend.put(np.zeros(3)), **data)
    assert result.success, result.message
    assert_close(backend.get(result.x), sm.GLM(y, X, FAMILIES["poisson"], freq_weights=weights).fit().params, 1e-7)
