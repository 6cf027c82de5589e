"""Every public call gives, for PyTorch's and JAX's arrays, the bits that it gives for NumPy's or CuPy's."""

import copy
import inspect
import pickle

import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from gpuaurora.optimization import irls, solve_sparse_penalized_ls
from gpuaurora.splines import BSplineBasis, tensor_basis, tensor_penalty
from tests.checks import assert_close, assert_equal
from tests.fitting import assert_matches_lapack, problem

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC) tensor support is in beta")

X, Y, W = problem()
COUNTS = np.random.default_rng(1).poisson(3, Y.shape)
LABELS = np.random.default_rng(2).permutation(np.arange(40) % 3) + 2**40
COLUMNS = np.random.default_rng(3).integers(-1, 3, (4, 40)).astype(np.int8)
POINTS = np.linspace(0, 1, 40)
FITS = {
    "stack": lambda a: ga.lstsq(a(X), a(Y)),
    "one model": lambda a: ga.lstsq(a(X[0]), a(Y[0])),
    "shared design": lambda a: ga.lstsq(a(X[0]), a(Y)),
    "no models": lambda a: ga.lstsq(a(X[:0]), a(Y[:0])),
    "no rows": lambda a: ga.lstsq(a(X[:, :0]), a(Y[:, :0]), on_status="ignore"),
    "kept": lambda a: ga.lstsq(a(X), a(Y), keep=("pvalue", "cov")),
    "svd": lambda a: ga.lstsq(X=a(X), y=a(Y), method="svd", cov_type="HC3"),
    "float32": lambda a: ga.lstsq(a(X.astype(np.float32)), a(Y > 1)),
    "weights alone": lambda a: ga.lstsq(X, Y, weights=a(W)),
    "labels alone": lambda a: ga.lstsq(X[0], Y[0], over=ga.Groups(a(LABELS))),
    "window labels alone": lambda a: ga.lstsq(X[0], Y[0], over=ga.Rolling(8, groups=a(LABELS))),
    "columns alone": lambda a: ga.lstsq(X[0], Y[0], over=ga.Scan(a(COLUMNS), missing=-1), nan_policy="omit"),
    "glm": lambda a: ga.glm(a(X), a(COUNTS), "poisson", weights=a(W), offset=a(W / 9)),
    "binomial": lambda a: ga.glm(a(X), a(COUNTS > 2), "binomial"),
    "start alone": lambda a: ga.glm(X, COUNTS, "poisson", start=a(np.zeros(3))),
    "theta alone": lambda a: ga.glm(X, COUNTS, ga.families.NegativeBinomial(a(W[:, 0]))),
    "smooth": lambda a: ga.smooth(a(POINTS), a(Y), weights=a(W), n_basis=8),
    "one series": lambda a: ga.smooth(a(POINTS), a(Y[0]), n_basis=8, lam=a(np.float64(2))),
    "lam alone": lambda a: ga.smooth(POINTS, Y, n_basis=8, lam=a(W[:, 0])),
    "knots": lambda a: ga.smooth(POINTS, a(Y), knots=a(np.linspace(-1, 2, 10)), lam=1),
}


@pytest.mark.parametrize("case", FITS)
def test_every_field_before_and_after_pickling(library, case):
    fit, want = FITS[case](library.put), FITS[case](library.own)
    library.check_fit(fit, want)
    library.check_fit(pickle.loads(pickle.dumps(fit)), want)
    assert repr(fit) == repr(want)


def test_the_answer_is_lapacks(library):
    fit = ga.lstsq(library.put(X), library.put(Y), weights=library.put(W))
    host = type("OnHost", (), {name: library.get(getattr(fit, name)) for name in fit.field_names()})
    assert_matches_lapack(host, X, Y, W)
    assert fit.coef is fit.coef


METHODS = {
    "stack": [
        lambda fit, a: fit.predict(a(X)),
        lambda fit, a: fit.predict(X_new=X.tolist()),
        lambda fit, a: fit.residuals(a(X), y=a(Y)),
        lambda fit, a: fit.leverage(a(X)),
        lambda fit, a: fit.conf_int(0.9),
        lambda fit, a: fit.wald_test(a([0, 1, 0]), a(np.float64(1))),
        lambda fit, a: fit.wald_test(a(np.eye(3)[1:])),
        lambda fit, a: ga.lr_test(fit, ga.lstsq(X[..., :2], Y)),
        lambda fit, a: ga.lr_test(fit[0], reduced=ga.lstsq(a(X[0, :, :2]), a(Y[0]))),
    ],
    "labels alone": [
        lambda fit, a: fit.groups,
        lambda fit, a: fit[a([2, 0])].groups,
        lambda fit, a: fit[1].groups,
        lambda fit, a: fit.residuals(a(X[0]), a(Y[0])),
        lambda fit, a: fit.predict(X[1], groups=a(LABELS + 1)),
        lambda fit, a: ga.lr_test(fit, ga.lstsq(X[0, :, :2], Y[0], over=ga.Groups(a(LABELS)))),
    ],
    "window labels alone": [lambda fit, a: fit.predict(a(X[0])), lambda fit, a: fit[a([39, 38])].predict(X[0, :2])],
    "columns alone": [lambda fit, a: fit.predict(a(X[0]), columns=a(COLUMNS))],
    "glm": [
        lambda fit, a: fit.predict(a(X), a(W), which="linear"),
        lambda fit, a: fit.residuals(a(X), a(COUNTS), "deviance", weights=a(W), offset=a(W / 9)),
        lambda fit, a: fit.leverage(a(X), a(W), offset=a(W / 9)),
    ],
    "smooth": [
        lambda fit, a: fit.predict(a(POINTS), derivative=1),
        lambda fit, a: fit.stderr(a(POINTS)),
        lambda fit, a: fit[0].predict(0.5),
    ],
}


@pytest.mark.parametrize("case", METHODS)
def test_methods(library, case):
    fit, want = FITS[case](library.put), FITS[case](library.own)
    for method in METHODS[case]:
        library.check(method(fit, library.put), method(want, library.own))


@pytest.mark.parametrize("case", ["stack", "one model", "labels alone", "glm"])
def test_text_and_frames(library, case):
    fit, want = FITS[case](library.put), FITS[case](library.own)
    assert (fit.summary(), fit._repr_html_(), fit.names) == (want.summary(), want._repr_html_(), want.names)
    pd.testing.assert_frame_equal(fit.to_frame(wide=True), want.to_frame(wide=True), check_exact=True)


def test_indexing(library):
    def fit_of(a):
        return ga.lstsq(a(X[0]), a(np.stack([Y, -Y])))

    fit, want = fit_of(library.put), fit_of(library.own)
    for index in (
        lambda a: 1,
        lambda a: (..., slice(None, None, -1)),  # PyTorch has no negative strides
        lambda a: (None, 0, slice(None, None, 2)),
        lambda a: a(np.int64(1)),
        lambda a: a(Y[:2, :5] > 1),
        lambda a: (a([1, 0]), a(np.array([4, -1], np.int32))),
        lambda a: (0, a(np.zeros(5, bool))),
    ):
        library.check_fit(fit[index(library.put)], want[index(library.own)])
    for one, other in zip(fit, want, strict=True):
        library.check_fit(copy.deepcopy(one), other)


def test_an_index_leaves_a_fit_in_its_own_library_but_data_do_not(library):
    fit = ga.lstsq(X, Y)
    assert type(fit[library.put([1, 2])].coef) is np.ndarray
    assert_equal(library.get(fit.predict(library.put(X))), fit.predict(X))


def test_what_was_not_kept_is_refused_by_name(library):
    with pytest.raises(AttributeError, match="keep="):
        _ = FITS["kept"](library.put).coef
    assert not hasattr(FITS["stack"](library.put), "groups")


def test_a_warning_blames_the_caller(library):
    with pytest.warns(ga.FitWarning, match="5 RANK_DEFICIENT") as caught:
        ga.lstsq(library.put(X * [1, 1, 0]), library.put(Y))
    assert [warning.filename for warning in caught] == [__file__]


def test_text_labels_stay_in_numpy(library):
    fit = ga.lstsq(library.put(X[0]), library.put(Y[0]), over=ga.Groups(list("ab") * 20))
    assert fit.groups.tolist() == ["a", "b"]
    assert library.get(fit.coef).shape == (2, 3)


def test_a_formula_beside_scanned_columns(library):
    data = pd.DataFrame({"x": X[0, :, 1], "y": Y[0]})
    fit, want = (ga.fit("y ~ x", data, over=ga.Scan(a(COLUMNS))) for a in (library.put, library.own))
    library.check_fit(fit, want)
    library.check(fit.predict(data, columns=COLUMNS), want.predict(data, columns=COLUMNS))
    pd.testing.assert_frame_equal(fit.to_frame(), want.to_frame())


def test_layouts_and_families_can_be_pickled(library):
    def fit_of(a):
        over, family = pickle.loads(pickle.dumps((ga.Groups(a(LABELS)), ga.families.NegativeBinomial(a(W[0, :3])))))
        return ga.glm(X[0], COUNTS[0], family, over=over), family.theta

    (fit, theta), want = fit_of(library.put), fit_of(library.own)
    library.check_fit(fit, want[0])
    library.check(theta, want[1])


def test_linalg(library):
    def results(a):
        factors = ga.linalg.qr(a(X))
        again = pickle.loads(pickle.dumps(factors))
        yield from (factors, again, factors.q, factors.r, again.apply_q(Y), factors.apply_qt(a(Y)))
        yield ga.linalg.QR(factors.reflectors, factors.tau, factors.pivot).q
        yield from (ga.linalg.fsum(a(X), axis=1), ga.linalg.fsum(a(X), axis=None))
        yield from (ga.linalg.exact_residual(X, Y, a(W[:, :3])), ga.linalg.exact_xtr(a(X), Y))

    for got, want in zip(results(library.put), results(library.own), strict=True):
        library.check(got, want)


@pytest.mark.parametrize("link", [ga.links.Identity(), ga.links.Probit()], ids=lambda link: link.name)
def test_links(library, link):
    for values in (POINTS, np.float32(0.25)):
        for method in (link.link, link.inverse, link.derivative):
            given = library.put(values)
            library.check(result := method(given), method(library.own(values)))
            assert library.address(result) != library.address(given)


def test_bases(library):
    def results(a):
        basis = BSplineBasis(knots := BSplineBasis.create_knots(a(POINTS), 6))
        return knots, pickle.loads(pickle.dumps(basis)).knots, basis.basis_matrix(POINTS), basis.penalty_matrix()

    for got, want in zip(results(library.put), results(library.own), strict=True):
        library.check(got, want)


def test_sparse_matrices_in_and_out(library):
    host = BSplineBasis(knots := BSplineBasis.create_knots(POINTS, 6))
    B, S, basis = host.basis_matrix(POINTS), host.penalty_matrix(), BSplineBasis(library.put(knots))
    sparse_B, sparse_S = basis.basis_matrix(POINTS, sparse=True), basis.penalty_matrix(sparse=True)
    for got, want in (
        (sparse_B, B),
        (sparse_S, S),
        (tensor_basis(sparse_B, B), (B[:, :, None] * B[:, None]).reshape(40, 36)),
        (tensor_penalty(S, sparse_S), np.kron(S, np.eye(6)) + np.kron(np.eye(6), S)),
    ):
        assert_close(library.get(library.dense(got)), want, atol=1e-15)
    want = np.linalg.solve(B.T @ B + 2 * S, B.T @ Y.T).T
    for matrix in (library.put(B), sparse_B, *library.sparse_forms(B)):
        beta, info = solve_sparse_penalized_ls(matrix, Y, None, S, library.put(2))
        assert_close(library.get(beta), want, 1e-10)
        assert library.get(info["success"]).tolist() == [True] * 5
    beta, info = solve_sparse_penalized_ls(B, library.put(Y[0]), np.ones(40), penalty=sparse_S, lambda_=2)
    assert_close(library.get(beta), want[0], 1e-10)
    assert info["success"] is True


def test_irls_takes_a_sparse_design(library):
    fit = irls(
        lambda b: ((X[0] @ b - Y[0]) ** 2).sum(),
        np.zeros(3),
        design_matrix=library.sparse_forms(X[0])[0],
        response=library.put(Y[0]),
        link=ga.links.Identity(),
        variance_fn=np.ones_like,
    )
    assert_close(fit.x, np.linalg.lstsq(X[0], Y[0])[0], 1e-9)


def test_no_public_call_that_takes_or_gives_arrays_is_left_out():
    def members(owner, names):
        for name in names:
            member = inspect.getattr_static(owner, name)
            if inspect.isclass(member):
                yield from members(member, [name for name in dir(member) if name[0] != "_"] + ["__init__"])
            else:
                yield getattr(member, "fget", getattr(member, "func", getattr(member, "__func__", member)))

    found = [
        f for module in (ga, ga.linalg, ga.links, ga.families, ga.splines) for f in members(module, module.__all__)
    ]
    # Fits are built by the package alone.
    functions = [f for f in found if inspect.isfunction(f) and f is not ga.LinearFit.__init__]
    hints = {f: inspect.get_annotations(f) for f in functions if f.__name__ not in ("arrays", "arrange", "assemble")}
    takers = [f for f, hint in hints.items() if "Any" in str(hint)]
    assert len(takers) > 25
    # Those of curves first join a tuple of predictors, and then call a function that converts.
    files = "boundary.py", "curve_fit.py", "curve.py"
    assert [f.__qualname__ for f in takers if not f.__code__.co_filename.endswith(files)] == []


def test_a_curve_and_its_methods(library):
    def results(a):
        x = a(POINTS), a(POINTS**2)
        fit = ga.curve_fit(lambda x, b, c: b * x[0] + c * x[1], x, a(Y), a(np.ones(2)))
        at_x = fit.predict(x), fit.predict_stderr(x), *fit.predict_interval(x), fit.leverage(x)
        return fit.coef, fit.stderr, fit.residuals(x, a(Y)), *at_x

    for got, want in zip(results(library.put), results(library.own), strict=True):
        library.check(got, want)
