"""The CPU's shortcuts, which depend on how many models and rows are at hand, change no bit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuaurora as ga
from gpuaurora._backend.numpy.printed import printed
from gpuaurora._irls.rows import ROWS
from gpuaurora._irls.state import Scheme
from gpuaurora._irls.steps import DECISIONS

SCHEMES = [
    Scheme(ga.families.Binomial()._distribution, ga.links.Logit._mean),
    Scheme(ga.families.Poisson()._distribution, ga.links.Log._mean, has_offset=True),
    Scheme(ga.families.Gamma()._distribution, ga.links.Log._mean, careful=True),
    Scheme(ga.families.NegativeBinomial()._distribution, ga.links.Log._mean, estimates_theta=True, careful=True),
]


def leaves(value):
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, tuple) else [value]


@pytest.mark.parametrize("function", [*ROWS.values(), *DECISIONS.values()], ids=lambda function: function.__name__)
def test_printed_formulas_give_what_calling_them_gives(function):
    rng, count = np.random.default_rng(0), 5000
    kinds = list(function.__annotations__.values())[1:-1]
    usual = [0.0, 1.0, 2.0, 3.0, 0.5, 1e-9, 20.0, -1.0, np.inf, np.nan]
    arguments = [kind(*rng.choice(usual, (len(kind._fields), count))) for kind in kinds]
    with np.errstate(all="ignore"):
        for scheme in SCHEMES:
            expected = np.array([np.broadcast_to(leaf, count) for leaf in leaves(function(scheme, *arguments))], float)
            found = [np.broadcast_to(leaf, count) for leaf in leaves(printed(function, scheme)(*arguments))]
            assert_array_equal(np.array(found, float), expected)
            for k in range(50):
                one = [type(each)(*(values[k] for values in each)) for each in arguments]
                assert_array_equal(leaves(printed(function, scheme, scalars=True)(*one)), expected[:, k])


@pytest.mark.parametrize(("n", "p"), [(9, 1), (40, 3), (90, 9), (150, 13), (1100, 17)])
@pytest.mark.parametrize(("family", "link"), [("poisson", "log"), ("binomial", "probit")])
def test_a_model_is_the_same_alone_in_a_batch_and_read_anew_for_each_sweep(n, p, family, link, monkeypatch):
    rng = np.random.default_rng(p)
    X = rng.standard_normal((8192 // n + 4, n, p))
    y = rng.integers(0, 9 if family == "poisson" else 2, X.shape[:2]).astype(float)
    X[1, :, -1], X[2, 3, 0], y[3, ::3] = X[1, :, 0], np.nan, np.nan

    def fields(X, y):
        fit = ga.glm(X, y, family, link, nan_policy="omit", cov_type="HC3", on_status="ignore", device="cpu")
        return np.concatenate([fit.coef, fit.stderr, fit.deviance[..., None], fit.loglik[..., None]], axis=-1)

    whole, shared = fields(X, y), fields(X[0], y)
    assert np.isfinite(whole[[0, 2, 3]]).all()
    for model in range(4):
        assert_array_equal(fields(X[model], y[model]), whole[model])
        assert_array_equal(fields(X[0], y[model]), shared[model])
    monkeypatch.setattr("gpuaurora._backend.numpy.irls._HELD_ENTRIES", 0)
    assert_array_equal(fields(X, y), whole)
