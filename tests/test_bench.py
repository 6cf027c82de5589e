"""A sample of the benchmark's rows gives right answers at a small size, and its checks and tables are sound."""

import json
import math
import re
import shutil
import sys

import numpy as np
import pytest

import gpuaurora as ga
from bench import catalogue, chart, command, reference, report
from bench.case import Case, Peer, Plan, Row, Task, our_call
from bench.catalogue import genetics, splines
from bench.run import WrongAnswerError, check, run

PLAN = Plan(seed=1, gpu=False, size=20_000, small=True)
ROWS = catalogue.fixed(PLAN) + catalogue.drawn(PLAN)
SAMPLE = ["CPU lstsq 50000x64x8", "CPU 30% missing", "CPU HC3", "CPU shared design", "CPU regress out", "CPU groups"]
SAMPLE += ["CPU windows", "CPU logit", "CPU smooth", "CPU sparse curve", "lstsq, aliased", "linalg.exact_xtr", "scan "]
SAMPLE += ["CPU curve_fit, logistic", "CPU weighted betas, shuffled"]
SAMPLE += ["lstsq, xarray cube", "genes, moderate", "scan of pairs"]
SCANS = list(genetics.fixed(PLAN))


def named(start):
    return next(row for row in ROWS if row.name.startswith(start))


def is_light(peer):
    """The others are slow to import, and JAX's would leave the process in 64-bit mode."""
    return not peer.name.startswith(("PyTorch", "JAX", "statsmodels", "polars"))


def failures(row):
    cells = run(row, timed=False, wanted=is_light)
    assert cells[0]["peers"] or row.name.startswith("logistic scan")  # whose only peer is PLINK
    return {found["name"]: found["failure"] for found in [*cells, *cells[0]["peers"]] if found["failure"]}


@pytest.mark.parametrize("name", SAMPLE)
def test_a_row_and_its_peers_agree_with_the_reference(name):
    assert not failures(named(name))


@pytest.mark.parametrize("row", SCANS, ids=lambda row: row.name)
def test_a_scan_of_genotypes_agrees_with_the_reference(row):
    assert not failures(row)


@pytest.mark.parametrize("row", [row for row in SCANS if "logistic" not in row.name], ids=lambda row: row.name)
def test_the_reference_and_peers_of_a_scan_of_genotypes_agree_with_plain_scans(row):
    case = row.build()
    X, Y, genotypes = case.inputs
    fits = [ga.lstsq(X, y, over=ga.Scan(genotypes, missing=-1), nan_policy="omit") for y in np.atleast_2d(Y)]
    looped = [np.concatenate([getattr(fit, name)[:, -1:] for fit in fits]) for name in ("coef", "stderr")]
    check(looped, case.reference, case.models, 1e-10, estimates=True)
    for peer in filter(is_light, case.peers):
        for got, want in zip(case.fields(peer.prepare()()), looped, strict=True):
            np.testing.assert_allclose(got, want, rtol=peer.tolerance)
    assert any("plink2" in peer.name for peer in case.peers) == bool(shutil.which("plink2") and Y.ndim == 1)


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("rows", [catalogue.fixed, catalogue.drawn])
def test_rows_have_distinct_names_that_checking_does_not_change(rows, gpu):
    full, small = ([row.name for row in rows(Plan(0, gpu, 4_000_000, small))] for small in (False, True))
    assert full == small
    assert len(set(full)) == len(full)


@pytest.mark.parametrize(
    ("got", "want"),
    [
        ([1, np.nan], np.array([1.0, 2.0])),
        ([1, np.nan], np.array([1.0, np.nan])),
        ([1, 2], np.array([1.0, np.inf])),
        ([1, 2], np.ma.array([1.0, 2.0], mask=[False, True])),
        ([1], np.array([1.0, 1.0])),
        ([1e-32], np.array([0.0])),
    ],
)
def test_a_check_refuses_nan_and_other_wrong_answers(got, want):
    with pytest.raises(WrongAnswerError):
        check((np.array([got]),), lambda _: (want,), 1, 1e-3)


def test_a_coefficient_of_zero_is_judged_by_its_standard_error():
    def error(coef):
        return check(np.array([[[coef]], [[0.2]]]), lambda _: np.array([[0.0], [0.2]]), 1, 1e-6, estimates=True)

    assert error(4e-32) < 1e-30
    with pytest.raises(WrongAnswerError):
        error(1e-6)


def test_the_reference_finds_a_valley_of_gcv_at_a_tiny_lambda():
    name = "smooth by GCV, 30% missing 1327x81x19"
    case = splines.smooth(plan := Plan(3, False, 0), plan.rng(name), (1327, 81, 19), Task(omit=True), "gcv")
    x, y, _ = case.inputs
    fit = ga.smooth(x, y[1136], n_basis=19, lam="gcv")
    assert reference.SMOOTHING_GRID[0] < math.log(fit.lam) < -12
    np.testing.assert_allclose(case.reference(1136)[0], fit.fitted, atol=1e-3)


def test_only_right_answers_are_timed_and_the_best_peer_is_of_any_kind():
    right, wrong, calls = (np.ones((1, 2)), np.ones((1, 2))), (np.zeros((1, 2)),), []
    peers = [
        Peer.calling("wrong", lambda: calls.append(1) or wrong),
        Peer.calling("stable", lambda: np.ones(10**6).sum() and right, stable=True),
        Peer.calling("inexact", lambda: right[:1]),
    ]
    case = Case(1, lambda _: (np.ones(2), np.ones(2)), [our_call(lambda: right, 0)], peers)
    (cell,) = run(Row("row", lambda: case, gpu=False))
    assert (cell["best"]["name"], cell["stable"]["name"], calls) == ("inexact", "stable", [1])
    assert [peer["bare"] for peer in cell["peers"]] == [False, False, True]


def test_the_chart_shows_the_ratios_of_the_manual():
    wanted = [f"{chart.ratios(section)[job]:.1f}" for section, (_, jobs) in chart.PANELS.items() for job in jobs]
    assert re.findall(r">([\d.]+)x<", (chart.DOCS / "speed.svg").read_text("utf-8")) == wanted, "python -m bench.chart"


def test_cells_are_ranked_worst_first_and_compared_by_name():
    def cell(name, seconds):
        return {"name": name, "seconds": seconds, "failure": None, "best": {"seconds": 1.0}, "stable": None}

    cells = [cell("quick", 0.125), cell("slow", 2.0)]
    assert report.worst_first(cells) == cells[::-1]
    assert "| **all** | 2 | 2.00x | 0.50x | 1 |" in report.summary(cells)
    assert "| slow | 2.00 s | 500 ms | 0.50x | 2.00x |" in report.comparison(cells, [cell("slow", 0.5)])


@pytest.mark.parametrize(("drawn", "name"), [(False, "CPU lstsq 50000x64x8"), (True, "lstsq 1x20x3")])
def test_both_commands_save_what_they_print(drawn, name, tmp_path, monkeypatch, capsys):
    path = tmp_path / "run.json"
    monkeypatch.setattr(sys, "argv", ["bench", "--cpu", "--check", "--ours-only", "--json", str(path), name])
    assert command.main("bench", "", drawn) == 0
    assert f"| {name} |" in capsys.readouterr().out
    assert [cell["name"] for cell in json.loads(path.read_text())["cells"]] == [name]
