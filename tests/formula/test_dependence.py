"""Clusters and the order of time, as columns of a frame."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gpuaurora as ga
from tests.checks import assert_close
from tests.covariance.dependence import FROM_R, PANEL

FRAME = pd.DataFrame(PANEL).assign(date=pd.date_range("2020-03-01", periods=90, tz="Europe/Paris"))
SHUFFLED = FRAME.sample(frac=1, random_state=0)
SERIAL = {"plain HAC": {"cov_type": "HAC", "lags": 5}, "y cov": {"errors": "ar1"}}


@pytest.fixture(autouse=True)
def plain_numpy(monkeypatch):
    monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")


def test_a_row_without_a_cluster_is_dropped():
    columns = {name: SHUFFLED[name].tolist() for name in ("row", "x", "y")}
    columns["firm"] = [None if np.isnan(row.gappy) else f"firm {row.firm}" for row in SHUFFLED.itertuples()]
    fit = ga.fit("y ~ row + x", pl.DataFrame(columns), cov_type="cluster", cluster="firm")
    assert_close(fit.cov.ravel(), FROM_R["gappy cluster"], 1e-10)


@pytest.mark.parametrize("name", SERIAL)
def test_shuffled_rows_are_put_in_order(name):
    options, want = {"order_by": "date", **SERIAL[name]}, FROM_R[name].reshape(3, 3)
    panel = pd.concat([FRAME.assign(id=1), FRAME.assign(id=2, y=2 * FRAME.y)]).sample(frac=1, random_state=1)
    by_group = ga.fit("y ~ row + x", panel, by="id", **options)
    assert_close(by_group.cov, [want, 4 * want], 5e-5)
    assert_close(by_group.residuals(panel), panel.y - by_group.predict(panel), 1e-9)
    assert_close(ga.fit("~ row + x", SHUFFLED, response=FRAME[["y"]].T, **options).cov, [want], 5e-5)
    assert_close(ga.fit("y ~ row", SHUFFLED, over=ga.Scan(SHUFFLED.x.to_numpy()[None]), **options).cov, [want], 5e-5)
    assert_close(ga.fit("y ~ row + x", SHUFFLED, over=ga.Rolling(90), **options).cov[SHUFFLED.row == 90], [want], 5e-5)
    with pytest.raises(ValueError, match="have the same 'date'"):
        ga.fit("y ~ row + x", panel, **options)


def test_an_index_of_dates_out_of_order_is_noticed():
    frame = SHUFFLED.set_index("date")
    with pytest.warns(UserWarning, match="dates out of order"):
        ga.fit("y ~ x", frame, errors="ar1")
    with pytest.warns(UserWarning, match="dates out of order"):
        ga.lstsq(frame[["x"]], frame.y, cov_type="HAC", lags=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cluster": "firm", "by": "firm"}, "one cluster"), ({"cluster": ["firm", "date"]}, "two ways")],
)
def test_clusters_that_cannot_serve(options, message):
    with pytest.raises(ValueError, match=message):
        ga.fit("y ~ x", FRAME, cov_type="cluster", **options)
