"""The check of a GPU keeps to its time, and loses no output."""

from fnmatch import fnmatch
from pathlib import Path

from bench import catalogue
from bench.case import Plan
from tests.gpu.checkup import BENCH, STEPS, check


def test_the_report_has_each_step_whatever_becomes_of_it(tmp_path):
    steps = [
        ("Slow", 1, ("-c", "import time; print('begun'); time.sleep(99)")),
        ("Bad", 20, ("-c", "raise SystemExit('wrong')")),
        ("Good", 20, ("-c", "print('right')")),
    ]
    assert not check(steps, path := tmp_path / "report.md", 41)
    words = ["begun", "unfinished", "wrong", "FAILED", "right", "passed"]
    assert [word for word in path.read_text().split() if word in words] == words
    assert check(steps[2:], path, 41)


def test_the_steps_name_jobs_and_tests_that_exist():
    rows = catalogue.fixed(Plan(seed=0, gpu=True, size=0))
    for _, _, arguments in STEPS:
        if arguments[:3] == BENCH:
            assert all(any(fnmatch(row.name, f"*{part}*") for row in rows) for part in arguments[3:])
        assert all((Path(__file__).parents[2] / part).exists() for part in arguments if part.startswith("tests/"))
