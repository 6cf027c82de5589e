"""Bad arguments raise, and the message names the argument."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.glm.fitting import problem


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"family": "poison"}, ValueError, "family must be one of.*'poisson'"),
        ({"family": "tweedie"}, ValueError, r"Tweedie\(power"),
        ({"family": None}, TypeError, "family"),
        ({"family": ga.families.Poisson}, TypeError, "family"),
        ({"family": ga.families.Family()}, TypeError, "family"),
        ({"link": "logistic"}, ValueError, "link must be one of.*'logit'"),
        ({"link": np.log}, TypeError, "link"),
        ({"link": ga.links.Link()}, TypeError, "link"),
        ({"max_iter": 0}, ValueError, "max_iter"),
        ({"max_iter": 2.5}, (TypeError, ValueError), "max_iter"),
        ({"min_rows": 0}, ValueError, "min_rows"),
        ({"tol": -1}, ValueError, "tol"),
        ({"tol": np.nan}, ValueError, "tol"),
        ({"cov_type": "HC4"}, ValueError, "cov_type"),
        ({"nan_policy": "drop"}, ValueError, "nan_policy"),
        ({"on_status": "quiet"}, ValueError, "on_status"),
        ({"keep": ["rss"]}, ValueError, "keep"),
        ({"y": np.ones((40, 3))}, ValueError, r"y\.T"),
        ({"offset": np.ones((40, 1))}, ValueError, r"offset\.ravel\(\)"),
        ({"offset": np.ones((2, 40))}, ValueError, r"offset \(2, 40\)"),
        ({"offset": np.ones(40, complex)}, TypeError, "offset"),
        ({"weights": np.ones(39)}, ValueError, "weights has shape"),
        ({"start": np.ones(4)}, ValueError, "start has shape.*3 columns"),
        ({"start": np.ones((2, 3))}, ValueError, r"start \(2, 3\)"),
        ({"start": ["a", "b", "c"]}, TypeError, "start"),
        ({"family": ga.families.NegativeBinomial([1, 2])}, ValueError, r"theta \(2,\)"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_glm(options, error, message):
    X, y, _ = problem()
    with pytest.raises(error, match=message):
        ga.glm(**{"X": X, "y": y, "family": "poisson", **options})


@pytest.mark.parametrize("theta", [0, -1.0, np.nan])
def test_theta_must_be_positive(theta):
    with pytest.raises(ValueError, match="theta must be positive"):
        ga.families.NegativeBinomial(theta)


@pytest.mark.parametrize("power", [0, 0.5, np.inf, np.nan, "1.5", [1.5]])
def test_tweedies_power_is_a_number_of_at_least_one(power):
    with pytest.raises(ValueError, match="power must be"):
        ga.families.Tweedie(power)


def test_links_refuse_text():
    with pytest.raises(TypeError, match="mu"):
        ga.links.Logit().link("half")
