"""Each row of docs/coming-from.md holds: the tables of expressions are run, and each difference has a test."""

import json
import shutil
import subprocess
import warnings
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import gpuaurora as ga
from tests.pages import ROOT, blocks, tables

PAGE = ROOT / "docs" / "coming-from.md"
POISSON, LOG_GAMMA = sm.families.Poisson(), sm.families.Gamma(sm.families.links.Log())
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")


def pairs(library):
    """Their expressions and ours. A row may hold several of each."""
    (rows,) = [rows for head, *rows in tables(PAGE) if head == [library, "gpuaurora"]]
    return [pair for row in rows for pair in zip(*(cell.split("`")[1::2] for cell in row), strict=True)]


def close(ours, theirs, rtol=1e-6):
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    return ours.shape == theirs.shape and np.isfinite(ours).any() and np.allclose(ours, theirs, rtol, 1e-14, True)


def differ(ours, theirs):
    return bool(np.max(abs(np.asarray(ours) / np.asarray(theirs) - 1)) > 1e-3)


@pytest.fixture(scope="module")
def page():
    """The names that the page's examples define, on the CPU."""
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUAURORA_DEVICE", "cpu")
        for block in blocks(PAGE):
            if find_spec("torch") or "import torch" not in block:
                exec(block, names)
        yield SimpleNamespace(**names)


@pytest.mark.parametrize(
    ("theirs", "ours"), pairs("statsmodels") + [pytest.param(*pair, marks=needs_torch) for pair in pairs("torch")]
)
def test_two_expressions_agree(page, theirs, ours):
    assert close(eval(ours, vars(page)), eval(theirs, vars(page)), 1e-5 if "GLM" in theirs else 1e-6)


@pytest.mark.skipif(not shutil.which("Rscript"), reason="R is not installed")
def test_the_expressions_in_r_agree(page, tmp_path):
    page.d.to_csv(tmp_path / "d.csv", index=False)
    shown = [f'cat("[", paste(sprintf("%.15g", {theirs}), collapse = ","), "]\\n")' for theirs, _ in pairs("R")]
    (tmp_path / "rows.R").write_text("\n".join(['d <- read.csv("d.csv")', *blocks(PAGE, "r"), *shown]))
    run = subprocess.run(["Rscript", "rows.R"], cwd=tmp_path, capture_output=True, text=True, check=False)
    if "there is no package" in run.stderr:
        pytest.skip("R lacks MASS, mgcv, sandwich or lmtest")
    assert run.returncode == 0, run.stderr
    for (_, ours), line in zip(pairs("R"), run.stdout.splitlines(), strict=True):
        # R's iterations stop at about four digits.
        assert close(np.ravel(eval(ours, vars(page)), "F"), json.loads(line), 1e-3), ours


class TestStatsmodels:
    def test_intercept(self, page):
        assert close(ga.lstsq(page.X[:, 1:], page.y).coef, sm.OLS(page.y, page.X[:, 1:]).fit().params)
        assert ga.fit("y ~ a", page.d).names == list(smf.ols("y ~ a", page.d).fit().params.index) == ["Intercept", "a"]

    def test_dependent_columns(self, page):
        X = page.X[:, [0, 1, 1]]
        with warnings.catch_warnings(action="ignore"):
            theirs, ours = sm.OLS(page.y, X).fit(), ga.lstsq(X, page.y)
            assert np.isfinite(theirs.bse).all()
        assert close(ours.coef, [theirs.params[0], theirs.params[1:].sum(), 0])
        assert np.isnan(ours.stderr).tolist() == [False, False, True]
        assert close(ga.lstsq(X, page.y, method="svd", on_status="ignore").coef, theirs.params)

    def test_units_of_a_column(self, page):
        X = page.X * [1, 1e-16, 1]
        with warnings.catch_warnings(action="ignore"):
            assert abs(sm.OLS(page.y, X).fit().params[1]) < 1
        assert close(ga.lstsq(X, page.y).coef * [1, 1e-16, 1], page.ols.params)

    def test_missing_values(self, page):
        y = np.where(page.w == 1, np.nan, page.y)
        theirs = sm.OLS(y, page.X, missing="drop").fit().bse
        assert close(ga.lstsq(page.X, y, nan_policy="omit").stderr, theirs)
        assert close(ga.fit("y ~ a + b", page.d.assign(y=y)).stderr, theirs)
        assert close(smf.ols("y ~ a + b", page.d.assign(y=y)).fit().bse, theirs)

    def test_weights_of_0(self, page):
        used = page.w > 1
        theirs, ours = sm.WLS(page.y, page.X, weights=1.0 * used).fit(), ga.lstsq(page.X, page.y, weights=used)
        assert (theirs.nobs, theirs.df_resid, ours.nobs, ours.df_resid) == (80, 77, used.sum(), used.sum() - 3)
        assert close(ours.stderr, sm.OLS(page.y[used], page.X[used]).fit().bse)

    def test_frequency_weights(self, page):
        theirs = sm.GLM(page.y, page.X, freq_weights=page.w).fit()
        assert (theirs.df_resid, ga.glm(page.X, page.y, weights=page.w).df_resid) == (page.w.sum() - 3, 77)
        assert close(ga.glm(page.X.repeat(page.w, axis=0), page.y.repeat(page.w)).stderr, theirs.bse)

    def test_aic(self, page):
        assert close(ga.glm(page.X, page.y).aic, sm.GLM(page.y, page.X).fit().aic + 2)

    def test_gammas_log_likelihood(self, page):
        theirs, ours = sm.GLM(page.y, page.X, LOG_GAMMA).fit(), ga.glm(page.X, page.y, "gamma", "log")
        assert close(theirs.llf, LOG_GAMMA.loglike(page.y, theirs.mu, scale=ours.dispersion))
        assert close(ours.loglik, LOG_GAMMA.loglike(page.y, theirs.mu, scale=ours.deviance / ours.nobs))

    def test_tests(self, page):
        for model, options, ours in (
            (sm.GLM(page.y, page.X), {}, ga.glm(page.X, page.y)),
            (sm.OLS(page.y, page.X), {"cov_type": "HC1"}, ga.lstsq(page.X, page.y, cov_type="HC1")),
        ):
            assert not model.fit(**options).use_t
            assert close(ours.pvalue, model.fit(use_t=True, **options).pvalues)

    @pytest.mark.parametrize("kind", ["HC1", "HC2", "HC3"])
    def test_a_glms_corrections(self, page, kind):
        theirs = sm.GLM(page.k, page.X, POISSON).fit(cov_type=kind).bse
        assert close(ga.glm(page.X, page.k, "poisson", cov_type="HC0").stderr, theirs)
        assert (ga.glm(page.X, page.k, "poisson", cov_type=kind).stderr > 1.01 * theirs).all()

    def test_a_glms_sandwich(self, page):
        model = sm.GLM(page.y, page.X, LOG_GAMMA)
        theirs, ours = model.fit(cov_type="HC0", tol=1e-13), ga.glm(page.X, page.y, "gamma", "log", cov_type="HC0")
        scores = model.score_obs(ours.coef, scale=1)
        for observed, cov in (True, theirs.cov_params()), (False, ours.cov):
            bread = np.linalg.inv(model.hessian(ours.coef, scale=1, observed=observed))
            assert close(cov, bread @ scores.T @ scores @ bread, 1e-5)
        assert differ(ours.stderr, theirs.bse)

    def test_negative_binomial(self, page):
        ours = ga.glm(page.X, page.k, "negative_binomial")
        assert differ(ours.stderr, sm.NegativeBinomial(page.k, page.X).fit(method="newton", disp=0).bse[:-1])
        model = sm.GLM(page.k, page.X, sm.families.NegativeBinomial(alpha=1 / ours.theta))
        scale = max(1.0, float(model.fit().pearson_chi2 / ours.df_resid))
        assert close(ours.pvalue, model.fit(scale=scale, use_t=True).pvalues, 1e-4)
        assert close(ga.glm(page.X, page.k, "negative_binomial", dispersion=1).stderr, model.fit().bse)

    def test_separation(self, page):
        X, y = np.c_[np.ones(6), [0, 0, 0, 1, 1, 1]], [2, 3, 4, 0, 0, 0]
        with warnings.catch_warnings(action="ignore"):
            theirs, ours = sm.GLM(y, X, POISSON).fit(), ga.glm(X, y, "poisson")
        assert theirs.params[1] < -15 and 1e3 < theirs.bse[1] < np.inf
        assert ours.status == ga.Status.SEPARATED and close(ours.stderr, [theirs.bse[0], np.nan])

    def test_order_of_terms(self, page):
        theirs, ours = smf.ols("y ~ a + g", page.d).fit().params, ga.fit("y ~ a + g", page.d)
        assert (theirs.index[-1], ours.names[1]) == ("a", "a")
        assert close(ours.coef, theirs[ours.names])

    def test_condition_number(self, page):
        X = page.X * [1, 1e3, 1]
        assert close(sm.OLS(page.y, X).fit().condition_number, np.linalg.cond(X))
        assert close(ga.lstsq(X, page.y).condition, np.linalg.cond(X / np.linalg.norm(X, axis=0)), 0.2)


@needs_torch
class TestTorch:
    def test_gradients(self, page):
        A = page.A.clone().requires_grad_()
        assert page.torch.linalg.lstsq(A, page.b).solution.requires_grad and page.torch.linalg.qr(A).R.requires_grad
        assert not ga.lstsq(A, page.b).coef.requires_grad and not ga.linalg.qr(A).r.requires_grad

    def test_dtype(self, page):
        torch, A, b = page.torch, page.A.float(), page.b.float()
        assert torch.linalg.lstsq(A, b).solution.dtype == torch.float32
        assert close(ga.lstsq(A, b).coef, torch.linalg.lstsq(A.double(), b.double()).solution, 1e-10)

    def test_dependent_columns(self, page):
        theirs = page.torch.linalg.lstsq(page.twice, page.b, driver="gelsd").solution
        with pytest.warns(ga.FitWarning):
            ours = ga.lstsq(page.twice, page.b).coef
        assert close(ours, page.torch.cat([2 * theirs[:, 3:], 0 * theirs[:, 3:]], dim=-1))

    def test_rank_tolerance(self, page):
        units = page.A.new_tensor([1, 1e-17, 1])
        assert (page.torch.linalg.lstsq(page.A * units, page.b, driver="gelsd").rank == 2).all()
        assert close(ga.lstsq(page.A * units, page.b).coef * units, page.torch.linalg.lstsq(page.A, page.b).solution)

    def test_a_singular_matrix(self, page):
        A, b = page.A[:, :3].clone(), page.b[:, :3]
        A[0] = 1
        with pytest.raises(page.torch.linalg.LinAlgError):
            page.torch.linalg.solve(A, b)
        ours = ga.lstsq(A, b, on_status="ignore")
        assert ours.status[0] == ga.Status.RANK_DEFICIENT
        assert close(ours.coef[1:], page.torch.linalg.solve(A[1:], b[1:]))

    def test_qr_pivots(self, page):
        ours = ga.linalg.qr(page.A * page.A.new_tensor([1, 100, 10_000]))
        assert (ours.pivot == ours.pivot.new_tensor([2, 1, 0])).all()
        assert close(ours.q, page.torch.linalg.qr(page.A.flip(-1)).Q)
