"""A bad argument raises an error that names it, and the likely remedy."""

import re

import numpy as np
import pytest
from scipy import sparse

import gpuaurora as ga
from tests.fitting import fit_on, problem

X, Y, WEIGHTS = problem()

BAD_OPTIONS = {
    "method": ["lu", None, 1, ["qr"]],
    "pivoting": ["rows", None, True],
    "cov_type": ["HC4", None],
    "tol": [-1e-9, 1, np.nan, np.inf, "1e-9", [1e-9]],
    "refine": ["no", None, 2],
    "nan_policy": ["drop", None],
    "min_rows": [0, -1, 2.5, True, "3"],
    "keep": [("coef", "slope"), "predict", [1]],
    "on_status": ["silent", None],
    "device": ["gpu", "cuda:", "cuda:-1", "", 0],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, bad in BAD_OPTIONS.items() for value in bad])
def test_bad_options(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        ga.lstsq(X, Y, **{name: value})


@pytest.mark.parametrize(
    ("shapes", "parts"),
    [
        (((40, 3), (40, 5)), ["(40, 3)", "(40, 5)", "y.T"]),
        (((40, 3), (40, 1)), ["(40, 3)", "(40, 1)", "y.ravel()"]),
        (((5, 40, 3), (5, 40, 1)), ["y[..., 0]"]),
        (((3, 40), (40,)), ["X.T"]),
        (((40, 3), (39,)), ["(40, 3)", "(39,)"]),
        (((40, 3), ()), ["y has shape ()"]),
        (((40,), (40,)), ["X[:, None]"]),
        (((40, 0), (40,)), ["no columns"]),
        (((5, 40, 3), (4, 40)), ["(5, 40, 3)", "(4, 40)", "broadcast"]),
        (((40, 3), (40,), (40, 5)), ["weights.T"]),
        (((40, 3), (5, 40), (4, 40)), ["weights (4, 40)"]),
    ],
)
def test_mismatched_shapes(backend, shapes, parts):
    arrays = dict(zip(("X", "y", "weights"), map(backend.xp.ones, shapes), strict=False))
    with pytest.raises(ValueError, match=".*".join(f"(?=.*{re.escape(part)})" for part in parts)):
        ga.lstsq(**arrays)


@pytest.mark.parametrize("name", ["X", "y", "weights"])
@pytest.mark.parametrize("dtype", [complex, str, "S8", "datetime64[s]"])
def test_values_that_are_not_real_numbers(name, dtype):
    arrays = {"X": X, "y": Y, "weights": WEIGHTS}
    arrays[name] = arrays[name].astype(int).astype(dtype)
    with pytest.raises(TypeError, match=f"{name} must hold real numbers"):
        ga.lstsq(**arrays)


def test_text_among_objects_is_not_parsed():
    with pytest.raises(TypeError, match="holds str"):
        ga.lstsq(np.array([[1.0], ["2"]], object), [1, 2])


def test_sparse_and_ragged_inputs():
    with pytest.raises(TypeError, match="toarray"):
        ga.lstsq(sparse.csr_array(X[0]), Y[0])
    with pytest.raises(ValueError, match="not a rectangular array"):
        ga.lstsq(X[0], [[1, 2], [1, 2, 3]])


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("predict", [X[0, 0]], r"X_new\[None\]"),
        ("predict", [X[..., :2]], r"\(\.\.\., n, 3\)"),
        ("predict", [X[:4]], "broadcast"),
        ("residuals", [X, Y.T], r"y\.T"),
        ("residuals", [X[0], Y[:4]], "broadcast"),
        ("leverage", [X, WEIGHTS[:, 1:]], "weights has shape"),
        ("conf_int", [95], "level must be"),
        ("conf_int", [np.nan], "level must be"),
        ("wald_test", [[1, 0]], "L must have shape"),
        ("wald_test", [np.empty((0, 3))], "L must have shape"),
        ("wald_test", [[1, 0, np.nan]], "L contains NaN"),
        ("wald_test", [np.eye(3), [1, 2]], "value"),
        ("summary", [["a", "b"]], "terms must"),
        ("to_frame", [["a", "b", "a"]], "terms must"),
    ],
)
def test_bad_arguments_of_methods(backend, method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(fit_on(backend, X, Y), method)(*arguments)


def test_bad_arguments_of_lr_test():
    full, reduced = ga.lstsq(X, Y), ga.lstsq(X[..., :2], Y)
    with pytest.raises(TypeError, match="two fits"):
        ga.lr_test(full, reduced.coef)
    with pytest.raises(ValueError, match="larger model first"):
        ga.lr_test(reduced, full)
    with pytest.raises(ValueError, match="broadcast"):
        ga.lr_test(full, reduced[:4])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (ga.linalg.qr, [X, "rows"], "pivoting must be"),
        (ga.linalg.qr, [Y[0]], "A must have shape"),
        (ga.linalg.fsum, [Y, 2], "axis 2"),
        (ga.linalg.exact_residual, [X, Y, np.ones(4)], "3 columns"),
        (ga.linalg.exact_residual, [X, Y, np.ones((4, 3))], "broadcast"),
        (ga.linalg.exact_xtr, [X, Y[:, 1:]], "40 rows"),
        (lambda A, v: ga.linalg.qr(A).apply_q(v), [X, np.ones(3)], "40 rows"),
    ],
)
def test_bad_arguments_in_linalg(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
