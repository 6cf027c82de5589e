"""The sweep's cells of least squares and linear algebra give right answers, for us and for a peer. Nothing is timed."""

from importlib import import_module

import pytest

from bench.run import check
from bench.sweep import linalg, lstsq, table
from bench.sweep.plan import Plan

PLAN = Plan(seed=1, gpu=False, size=20_000)
OTHER_LIBRARIES = ("PyTorch", "JAX", "Dask")
JOBS = [job for call in (lstsq, linalg) for job in call.cells(PLAN) if not any(map(job.name.count, OTHER_LIBRARIES))]


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_a_cell_and_its_stable_peer_agree_with_the_reference(job):
    case = job.build()
    assert check(case.ours[0].call(), case.reference, case.models, case.ours[0].tolerance) < 1e-8
    peer = next(peer for peer in case.peers if peer.kind == "stable" and not peer.name.startswith(OTHER_LIBRARIES))
    module, function = peer.function.split(".")
    module = import_module(f"bench.peers.{module}")
    answer = module.bind(getattr(module, function), *peer.inputs)()
    assert check(answer, peer.reference or case.reference, peer.models or case.models, peer.tolerance) <= 1e-2


def test_cells_are_ranked_worst_first_and_compared_by_name():
    def cell(name, seconds):
        peer = {"name": "peer", "seconds": 1.0}
        return {"name": name, "seconds": seconds, "failure": None, "best": peer, "stable": None}

    text = table.ranking([cell("quick", 0.125), cell("slow", 2.0)])
    assert text.index("slow") < text.index("quick")
    assert "geometric mean 2.00x; 1 of 2 cells are below 1x" in text
    assert "| slow | 2.00 s | 500 ms | 0.50x | 2.00x |" in table.comparison([cell("slow", 2.0)], [cell("slow", 0.5)])
