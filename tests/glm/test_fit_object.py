"""A GLMFit as text, as a frame, cut down by keep, indexed and pickled."""

import pickle

import numpy as np
import pytest

from tests.checks import assert_equal, assert_same_fit
from tests.fitting import OnHost
from tests.glm.fitting import FIELDS, glm_on, problem

NB, OFFSET = "negative_binomial", np.linspace(0, 1, 40)


@pytest.fixture
def mixed():
    """2 x 3 models, of which one is aliased, one separated and one invalid."""
    X, y, _ = problem(NB, batch=(2, 3))
    X[0, 1, :, 2], y[1, 0], y[1, 2, 0] = 1, 0, -1
    return X, y


@pytest.mark.parametrize(("family", "letter"), [("poisson", "z"), ("quasipoisson", "t"), (NB, "t")])
def test_the_summary_of_one_model_is_rs_table(backend, family, letter):
    fit = glm_on(backend, *problem(family, batch=())[:2], family)
    text = fit.summary(["one", "dose", "age"])
    row = next(line for line in text.splitlines() if line.startswith("dose")).split()
    assert row[1:5] == [f"{getattr(fit, name)[1]:.5g}" for name in ("coef", "stderr", "statistic", "pvalue")]
    for part in (f"{family} with the log link", f"Pr(>|{letter}|)", f"null_deviance {fit.null_deviance:.5g}"):
        assert part in text
    assert ("theta" in text) == (family == NB)


def test_the_summary_and_repr_of_a_batch_count_the_statuses(backend, mixed):
    fit = glm_on(backend, *mixed, NB)
    for text in (fit.summary(), repr(fit.raw)):
        assert "3 OK, 1 RANK_DEFICIENT, 1 INVALID_DATA, 1 SEPARATED" in text


def test_frames(backend, mixed):
    fit = glm_on(backend, *mixed, NB)
    long, wide = fit.to_frame(), fit.to_frame(["a", "b", "c"], wide=True)
    assert_equal(long["pvalue"], fit.pvalue.ravel())
    assert_equal(wide["coef_b"], fit.coef[..., 1].ravel())
    for name in ("deviance", "null_deviance", "theta", "aic", "n_iter"):
        assert_equal(wide[name], getattr(fit, name).ravel())
    assert list(wide["status"]) == ["OK", "RANK_DEFICIENT", "OK", "SEPARATED", "OK", "INVALID_DATA"]


@pytest.mark.parametrize("name", FIELDS)
def test_each_field_can_be_kept_alone(backend, mixed, name):
    whole, kept = (glm_on(backend, *mixed, NB, offset=OFFSET, keep=keep) for keep in (None, [name]))
    assert_same_fit(kept, whole, [name, "status"])
    with pytest.raises(AttributeError, match="keep"):
        getattr(kept, "deviance" if name == "coef" else "coef")


def test_kept_coefficients_still_predict(backend, mixed):
    whole, kept = (glm_on(backend, *mixed, NB, keep=keep) for keep in (None, ["coef"]))
    assert_equal(kept.predict(mixed[0]), whole.predict(mixed[0]))
    assert "3 OK" in kept.summary()
    with pytest.raises(AttributeError, match="keep"):
        kept.leverage(mixed[0])


@pytest.mark.parametrize("index", [1, (0, 1), np.s_[:, ::-1], np.s_[..., None], np.eye(2, 3, dtype=bool)], ids=str)
def test_indexing_chooses_models(backend, mixed, index):
    fit = glm_on(backend, *mixed, NB)
    chosen = np.arange(6).reshape(2, 3)[index]
    for name in FIELDS:
        values = getattr(fit, name)
        assert_equal(getattr(fit[index], name), values.reshape(6, *values.shape[2:])[chosen])


def test_pickling(backend, mixed):
    fit = glm_on(backend, *mixed, NB, offset=OFFSET)
    copy = OnHost(backend, pickle.loads(pickle.dumps(fit.raw)))
    assert_same_fit(copy, fit, FIELDS)
    assert_equal(copy.predict(mixed[0], OFFSET), fit.predict(mixed[0], OFFSET))
    assert copy.summary() == fit.summary()
