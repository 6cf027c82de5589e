"""The formulas of every family and link agree with one another. A new family or link is found here unaided."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close
from tests.glm.fitting import glm_on

FAMILIES = [kind() for kind in ga.families.Family.__subclasses__()]
LINKS = {link.name: link for link in (kind() for kind in ga.links.Link.__subclasses__())}
# These are in the range of every family and link.
MU, Y, ALPHA = np.array([0.1, 0.4, 0.8]), np.array([0.3, 0.2, 0.95]), 0.7
# Each family with its default link, and each link with the gamma family.
PAIRS = [(family, LINKS[family.default_link]) for family in FAMILIES]
PAIRS += [(ga.families.Gamma(), link) for link in LINKS.values() if link.name != "inverse"]


def name(value):
    return value.name


def derivative(function, x):
    """By central differences, whose relative error is about 1e-10."""
    step = 1e-5 * abs(x)
    return (function(x + step) - function(x - step)) / (2 * step)


@pytest.mark.parametrize("link", LINKS.values(), ids=name)
def test_a_link_has_its_inverse_and_derivative(link):
    assert_close(link.inverse(link.link(MU)), MU, 1e-13)
    assert_close(link.derivative(MU), derivative(link.link, MU), 1e-7)


@pytest.mark.parametrize("link", LINKS.values(), ids=name)
@pytest.mark.parametrize("family", FAMILIES, ids=name)
def test_the_score_and_the_information_are_derivatives_of_the_deviance(family, link):
    formulas = family._distribution

    def at(method, y=Y):
        return lambda eta: method(y, link._mean(eta), ALPHA)

    with np.errstate(all="ignore"):  # both sides of a branch are evaluated
        eta = link._mean.link(MU)
        score, expected, observed = at(formulas.slopes)(eta)
        assert_close(at(formulas.deviance, MU)(eta), 0, atol=1e-14)
        assert_close(score, -derivative(at(formulas.deviance), eta) / 2, 1e-7)
        assert_close(score, -derivative(at(formulas.loss), eta), 1e-7)
        assert_close(observed, -derivative(lambda eta: at(formulas.slopes)(eta).score, eta), 1e-6, 1e-9)
        assert_close(at(formulas.slopes, MU)(eta).observed, expected, 1e-12)
        assert_close(at(formulas.pearson)(eta), score**2 / expected, 1e-12)


@pytest.mark.parametrize(("family", "link"), PAIRS, ids=name)
def test_a_model_of_two_groups_fits_their_means(backend, family, link):
    y = np.array([[0.2, 0.3, 0.45], [0.5, 0.6, 0.85]])
    fit = glm_on(backend, np.repeat([[1.0, 0], [1, 1]], 3, axis=0), y.ravel(), family, link)
    assert_close(link.inverse(np.cumsum(fit.coef)), y.mean(axis=1), 1e-7)


@pytest.mark.parametrize("link", [link for link in LINKS.values() if all(link._mean.asymptotes)], ids=name)
def test_a_link_to_the_unit_interval_holds_in_its_tails(link):
    """Two rows that are predicted perfectly change next to nothing, and separation is seen."""
    x, y = np.array([-1, -0.5, 0, 0.5, 1, 1.5, -1e9, 1e9]), np.array([0, 1, 0, 1, 0.5, 1, 0, 1])
    X, options = np.c_[np.ones(8), x], {"family": "binomial", "link": link, "device": "numpy", "on_status": "ignore"}
    near, far = ga.glm(X[:6], y[:6], **options), ga.glm(X, y, **options)
    assert far.status == ga.Status.OK
    assert_close(far.coef, near.coef, 1e-6)
    assert ga.glm(X[:6], x[:6] > 0.2, **options).status == ga.Status.SEPARATED
