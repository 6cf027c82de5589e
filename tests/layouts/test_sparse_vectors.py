"""Sparse responses and scanned columns give the answers of their dense copies, without ever being dense at once."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.layouts.separately import table
from tests.oracles import exact_fit

FIELDS = ("coef", "stderr", "status", "nobs")


def counts(models=40, n=150):
    values = np.random.default_rng(0).poisson(0.3, (models, n)).astype(float)
    values[3] = 0
    return values


def sparse_on(backend, values):
    return backend.engine.scipy("sparse").csr_array(backend.put(values))


@pytest.mark.parametrize("call", [ga.lstsq, ga.glm])
def test_responses_in_chunks(backend, monkeypatch, call):
    X, Y = table(150)[0], counts()
    options = {"on_status": "ignore"} | ({"family": "poisson"} if call is ga.glm else {})
    want = call(X, Y, **options)
    monkeypatch.setattr(backend.engine, "scratch_size", 1000)
    fit = call(X, sparse_on(backend, Y), **options)
    for name in FIELDS:
        assert_equal(backend.get(getattr(fit, name)), getattr(want, name))


@pytest.mark.parametrize("kind", ["csc_matrix", "coo_array", "lil_array", "dok_matrix", "bsr_array"])
def test_every_format(kind):
    X, Y = table(150)[0], counts()
    matrix = getattr(scipy.sparse, kind)(Y)
    fit = ga.lstsq(X, matrix)
    assert_same_fit(fit, ga.lstsq(X, Y))
    assert_equal(fit.residuals(X, matrix), fit.residuals(X, Y))


def test_repeated_entries_add_up_and_the_matrix_is_not_changed():
    matrix = scipy.sparse.csr_array(([1.0, 2.0, 4.0], [1, 0, 1], [0, 3]), shape=(1, 2))
    assert_equal(ga.lstsq(np.eye(2), matrix).coef, [[2, 5]])
    assert matrix.indices.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "options", [{}, {"terms": "scanned"}, {"pairs": ([4, 0, 0], [9, 39, 3])}], ids=["all", "scanned", "pairs"]
)
@pytest.mark.parametrize("traits", [1, 5])
def test_scans(backend, options, traits):
    X, G = table(150)[0], counts()
    Y, options = G[-5:][:traits] ** 2, options if traits > 1 or "pairs" not in options else {"pairs": ([0, 0], [5, 3])}
    want = ga.lstsq(X, Y, over=ga.Scan(G, **options), on_status="ignore")
    matrices = scipy.sparse.csc_array(Y), scipy.sparse.coo_matrix(G)
    assert_same_fit(
        ga.lstsq(X, matrices[0], over=ga.Scan(matrices[1], **options), on_status="ignore"), want, FIELDS, 1e-13
    )


def hard_counts():
    """Beside ordinary vectors: one of zeros, a column of the design, bad values and extreme scales."""
    values = counts(12)
    values[1], values[4, 7], values[5, 9] = table(150)[0][:, 1], np.nan, np.inf
    values[6:9] *= np.array([[1e-200], [1e200], [1e-5]])
    values[9] += 1e12 * values[1]
    return values


@pytest.mark.parametrize("case", ["responses", "weights", "columns", "aliased", "tiny design", "invalid design"])
@pytest.mark.sampled
def test_vectors_that_their_entries_do_not_settle(backend, monkeypatch, case):
    (X, y, _, weights), values = table(150), hard_counts()
    X[:, 2] *= {"aliased": 0, "tiny design": 1e-200, "invalid design": np.nan}.get(case, 1)
    weights[7] = 0

    def fit(vectors, **options):
        data = {"y": y, "over": ga.Scan(vectors)} if case == "columns" else {"y": vectors}
        return ga.lstsq(X, weights=weights if case == "weights" else None, on_status="ignore", **data, **options)

    want = fit(values, device="numpy")
    monkeypatch.setattr(backend.engine, "scratch_size", 100)
    got = fit(sparse_on(backend, values))
    for name in (*FIELDS, "rss", "r2", "aliased"):
        assert_close(backend.get(getattr(got, name)), getattr(want, name), 1e-13, 1e-13 * (name == "r2"))


@pytest.mark.parametrize(("n", "p", "dtype"), [(150, 3, bool), (150, 21, np.float32), (40_000, 2, np.int8)])
@pytest.mark.sampled
def test_coefficients_are_the_exact_ones_rounded(host, n, p, dtype):
    X, Y = table(n, p=p)[0], counts(4, n)[:2].astype(dtype)
    X[:, -1] += 2000
    assert_close(ga.lstsq(X, scipy.sparse.csr_array(Y)).coef[0], exact_fit(X, Y[0].astype(float)).coef, 2.3e-16)


def test_entries_in_any_order_and_repeated(backend):
    X, Y = table(150)[0], counts()
    halves = scipy.sparse.csr_array(np.hstack([Y[:, ::-1], Y[:, ::-1]]) / 2)
    parts = [backend.put(part) for part in (halves.data, 149 - halves.indices % 150, halves.indptr)]
    matrix = backend.engine.scipy("sparse").csr_array(tuple(parts), shape=Y.shape)
    assert_equal(backend.get(ga.lstsq(X, matrix).coef), ga.lstsq(X, Y).coef)
    assert_equal(backend.get(matrix.indices), 149 - halves.indices % 150)


def test_a_matrix_that_is_80_gigabytes_when_dense():
    n, genes = 100_000, np.arange(100_000)
    matrix = scipy.sparse.csr_array((genes + 1.0, (genes, genes)), shape=(n, n))
    assert_close(ga.lstsq(np.ones((n, 1)), matrix, device="cpu").coef[:, 0], (genes + 1) / n, 2.3e-16)


def test_windows_and_own_designs():
    X, Y = table(150)[0], counts(5)
    for design, over in (X, ga.Rolling(20)), (X + np.arange(5)[:, None, None], None):
        dense, sparse = (ga.lstsq(design, y, over=over, on_status="ignore") for y in (Y, scipy.sparse.csr_array(Y)))
        assert_same_fit(sparse, dense)


def test_cells_by_genes_is_told_to_transpose():
    with pytest.raises(ValueError, match=r"pass y\.T"):
        ga.lstsq(table(150)[0], scipy.sparse.csr_array(counts().T))
    with pytest.raises(TypeError, match="complex"):
        ga.lstsq(table(150)[0], scipy.sparse.csr_array(counts() * 1j))


@pytest.mark.parametrize("scanned", [False, True])
def test_a_matrix_that_is_800_megabytes_when_dense(monkeypatch, scanned):
    monkeypatch.setattr("gpuaurora._device.threads.ALLOWED", 2)
    X, y = table(10_000)[:2]
    matrix = scipy.sparse.vstack([scipy.sparse.csr_array(counts(10, 10_000) > 1, dtype=float)] * 1000)
    tracemalloc.start()
    fit = ga.lstsq(
        X, y if scanned else matrix, over=ga.Scan(matrix) if scanned else None, on_status="ignore", device="cpu"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6
    assert_equal(fit.coef[-10:], fit.coef[:10])
