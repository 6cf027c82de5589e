"""Judges each model of a fit by an oracle that shares no code with the library."""

from contextlib import contextmanager
from types import SimpleNamespace

import mpmath as mp
import numpy as np

from gpuaurora import Status
from tests.checks import assert_close, assert_equal
from tests.glm.oracles import exact_glm, exact_theta, vanishing_rows

DIGITS = 150
_precise = np.frompyfunc(mp.mpf, 1, 1)


@contextmanager
def naming(*subjects):
    """Says in a failure which problem and model it was."""
    __tracebackhide__ = True
    try:
        yield
    except AssertionError as error:
        error.add_note(" ".join(map(str, subjects)))
        raise


def _whole(values):
    """Python integers, and for each column the power of two that multiplies them."""
    mantissas, exponents = np.frexp(values)
    lowest = exponents.min(axis=0, initial=0)
    integers = np.ldexp(mantissas, 53).astype(np.int64).astype(object) << (exponents - lowest).astype(object)
    return integers, np.array([mp.ldexp(1, int(power) - 53) for power in lowest])


def exact_products(columns, weights):
    """``columns' W columns``, summed in integers."""
    (A, units), (w, unit) = _whole(columns), _whole(weights[:, None])
    return _precise(A.T @ (A * w)) * np.outer(units, units) * unit[0]


def exact_lstsq(X, y, weights, tol):
    """Gram-Schmidt on the exact cross products, with the documented rule of rank.

    `borderline` says that some column is so near the rule's limit that rounding may decide.
    """
    p = X.shape[1]
    with mp.workdps(DIGITS):
        products = exact_products(np.column_stack([X, y]), weights)
        norms = np.array([mp.sqrt(square) or mp.mpf(1) for square in products.diagonal()])
        G = products / np.outer(norms, norms)
        inverse, kept, lengths = _precise(np.zeros((p, p))), [], []  # of R, on unit-norm columns
        entangled = np.zeros(p, bool)
        for j in range(p):
            before = inverse[:j, :j]
            above = G[j, :j] @ before
            column, square = np.append(-before @ above, 1), G[j, j] - above @ above
            lengths.append(float(mp.sqrt(column @ column / square)) if square > 0 else np.inf)
            if lengths[-1] <= 1 / tol:
                inverse[: j + 1, j] = column / mp.sqrt(square)
                kept.append(j)
            else:
                entangled[: j + 1] |= abs(column).astype(float) > 1e-30
        explained = G[p, :p] @ inverse
        left, df = max(G[p, p] - explained @ explained, 0), len(y) - len(kept)
        spread = np.array([mp.sqrt(row @ row) for row in inverse]) * norms[p] / norms[:p]
        lengths = np.array(lengths)
        return SimpleNamespace(
            aliased=~np.isin(np.arange(p), kept),
            entangled=entangled,  # the columns that take part in a dependence
            borderline=(abs(np.log2(lengths * tol)) < 1).any(),
            condition=lengths[kept].max(initial=1),
            coef=(inverse @ explained * norms[p] / norms[:p]).astype(float),
            unit=(norms[p] / norms[:p]).astype(float),  # the coefficient that would make a column as large as y
            stderr=(spread * mp.sqrt(left / df)).astype(float) if df else np.full(p, np.nan),
            rss=float(left * norms[p] ** 2),
            unexplained=float(mp.sqrt(left)),
        )


def default_tol(stack):
    return 1e-7 if stack.X.dtype == np.float32 else 1e-12


def judge_rows(got, model, stack, in_range=True):
    """Checks the statuses that the rows alone decide. Returns the exact least squares, if there is more to check."""
    if not (model.valid and in_range):
        assert got.status == Status.INVALID_DATA
    elif len(model.y) < stack.min_rows:
        assert got.status == Status.TOO_FEW_ROWS
    else:
        assert got.nobs == len(model.y)
        want = exact_lstsq(model.X, model.y, model.weights, default_tol(stack))
        return None if want.borderline else want
    assert np.isnan(got.coef).all()
    return None


def judge_masks(got, want):
    """Flags for the terms that keep their estimates. Only those in a dependence may lose them."""
    assert not (got._inestimable & ~want.entangled).any()
    assert got._inestimable.any() == (got._inestimable & want.aliased).any()
    assert np.isnan(got.stderr[got._inestimable]).all()
    assert (np.isnan(got.coef) & got._inestimable | (got.coef == got._solution)).all()
    return ~want.aliased & ~got._inestimable


def judge_r2(got, model, want, tol):
    """Where it is clear whether the columns span a constant, and y is not nearly one."""
    ones = np.ones(len(model.y))
    apart = exact_lstsq(model.X[:, ~want.aliased], ones, model.weights, tol).unexplained
    total = exact_lstsq(ones[:, None], model.y, model.weights, tol).unexplained if apart < 1e-50 else 1
    if total > 1e-8 and not 1e-50 <= apart <= 100 * tol * want.condition:
        assert_close(got.r2, 1 - (want.unexplained / total) ** 2, 0, 1e-13 / total)


def judge_lstsq(got, model, stack):
    if (want := judge_rows(got, model, stack)) is None:
        return
    kept = ~want.aliased
    assert_equal(got.aliased, want.aliased)
    assert got.status == (Status.OK if kept.all() else Status.RANK_DEFICIENT)
    shown = judge_masks(got, want)
    # Residuals are resolved to 1e-30 of the terms, and the condition number magnifies that.
    terms = 1 + (abs(want.coef) / want.unit).sum()
    assert_close(got._solution, want.coef, 1e-15, 1e-28 * terms * want.condition**2 * want.unit)
    if want.unexplained > 1e-13 * terms:
        assert_close(got.rss, want.rss, 1e-12)
        judge_r2(got, model, want, default_tol(stack))
        lost = want.condition ** (2 if stack.options.get("method") == "cholesky" and want.condition < 1e5 else 1)
        assert_close(got.stderr[shown], want.stderr[shown], 1e-12 + 1e-14 * lost)


def judge_glm(got, model, stack):
    family, link, y = stack.options["family"], stack.options["link"], model.y
    in_range = {"gaussian": True, "binomial": (y >= 0) & (y <= 1), "gamma": y > 0, "inverse_gaussian": y > 0}
    if (linear := judge_rows(got, model, stack, np.all(in_range.get(family, y >= 0)))) is None:
        return
    kept = ~linear.aliased
    assert_equal(got.aliased, linear.aliased)
    if not kept.any():
        return
    powers = np.frexp(abs(model.X[:, kept]).max(axis=0))[1]
    X, coef = np.ldexp(model.X[:, kept], -powers), np.ldexp(got._solution[kept], powers)
    if link in ("logit", "probit", "cloglog") or (link == "log" and family != "gaussian"):
        # These likelihoods are concave, so there is an answer or a proof of none. The linear program rounds.
        assert got.status != Status.NOT_CONVERGED
        if linear.condition < 1e4:
            assert (got.status == Status.SEPARATED) == vanishing_rows(X, y, family).any()
    if got.status > Status.RANK_DEFICIENT or len(y) == kept.sum():
        return
    assert got.status == (Status.OK if kept.all() else Status.RANK_DEFICIENT)
    widening = np.sqrt(got.dispersion) if family == "negative_binomial" else 1
    theta = got.theta if family == "negative_binomial" and np.isfinite(got.theta) else None
    family = "poisson" if family == "negative_binomial" and theta is None else family
    want = exact_glm(X, y, family, link, coef, model.weights, model.offset, theta, constant=None)
    if got.dispersion == 0:
        assert_close(want.mu, y, 1e-13 * linear.condition)
        return
    assert_close(coef, want.coef, 1e-15, 2e-8 * want.stderr + 1e-14 * np.sqrt(want.cov_unscaled.diagonal()))
    shown = judge_masks(got, linear)[kept]
    assert_close(
        np.ldexp(got.stderr[kept], powers)[shown], want.stderr[shown] * widening, 1e-6 + 1e-14 * linear.condition
    )
    assert_close(got.deviance, want.deviance, 1e-8, 1e-12)
    if theta is not None and theta < 1e4:
        assert_close(theta, exact_theta(y, want.mu, theta, model.weights), 1e-5)


def judge(fit, stack, models, most=8):
    """Checks `most` of the models, evenly spread."""
    names = ("status", "nobs", "aliased", "coef", "stderr", "dispersion", "_solution")
    names += ("deviance", "theta") if "family" in stack.options else ("rss", "r2")
    fields, models = {name: getattr(fit, name) for name in names}, list(models)
    fields["_inestimable"] = np.broadcast_to(fit._inestimable, fields["coef"].shape)
    assert len(models) == fields["status"].size > 0
    for model in models[:: -(-len(models) // most)]:
        got = SimpleNamespace(**{name: values[model.index] for name, values in fields.items()})
        with naming(stack, "model", model.index):
            rule = judge_glm if "family" in stack.options else judge_lstsq
            rule(got, model.usable(stack.options["nan_policy"]), stack)


def assert_same_answers(got, want, stack, units=1):
    """Two fits of the same models agree as closely as each is promised to be right. `units` scales `got`."""
    __tracebackhide__ = True
    generalised, condition = "family" in stack.options, np.fmax(got.condition, want.condition)
    clear = ~(condition > 0.01 / default_tol(stack))
    with naming(stack):
        for name in ("status", "nobs", "aliased"):
            assert_equal(getattr(got, name)[clear], getattr(want, name)[clear])
        fitted = clear & (want.status <= Status.RANK_DEFICIENT) & (want.dispersion > 0) & (got.dispersion > 0)
        stderr, lost = np.nan_to_num(want.stderr[fitted]), condition[fitted][:, None]
        slack = 1e-7 if generalised else 1e-12
        assert_close((got.coef * units)[fitted], want.coef[fitted], 2e-15 + 1e-14 * generalised, slack * stderr)
        lost = np.where(lost < 1e5, lost**2, lost) if stack.options.get("method") == "cholesky" else lost
        assert_close((got.stderr * units)[fitted], want.stderr[fitted], 10 * slack + 2e-14 * lost)
