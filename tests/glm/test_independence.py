"""A model's bits do not depend on the models beside it."""

import numpy as np
import pytest

from tests.checks import assert_equal
from tests.glm.fitting import glm_on


@pytest.mark.parametrize(("n", "p"), [(9, 1), (40, 3), (90, 9)])
@pytest.mark.parametrize(("family", "link"), [("poisson", "log"), ("binomial", "probit")])
@pytest.mark.sampled
def test_a_model_is_the_same_alone_as_in_a_batch(backend, n, p, family, link):
    rng = np.random.default_rng(p)
    X = rng.standard_normal((9, n, p))
    y = rng.integers(0, 9 if family == "poisson" else 2, X.shape[:2]).astype(float)
    X[1, :, -1], X[2, 3, 0], y[3, ::3] = X[1, :, 0], np.nan, np.nan

    def fields(X, y):
        fit = glm_on(backend, X, y, family, link, nan_policy="omit", cov_type="HC3")
        return np.concatenate([fit.coef, fit.stderr, fit.deviance[..., None], fit.loglik[..., None]], axis=-1)

    whole, shared = fields(X, y), fields(X[0], y)
    assert np.isfinite(whole[[0, 2, 3]]).all()
    for model in range(4):
        assert_equal(fields(X[model], y[model]), whole[model])
        assert_equal(fields(X[0], y[model]), shared[model])
