"""Run one row: check each answer, then time the call that gave it."""

import math
import traceback
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from bench import machine

SAMPLE = 8  # models checked in each answer, evenly spread from the first to the last
HOPELESS = 3  # a peer that takes this many times as long as a rival is timed only twice


class WrongAnswerError(Exception):
    """An answer differs from the reference."""


@dataclass
class Measurement:
    name: str
    seconds: float | None = None
    threads: float | None = None
    error: float | None = None
    failure: str | None = None


@dataclass
class PeerMeasurement(Measurement):
    stable: bool = False
    fraction: float = 1.0  # of the batch that was run; `seconds` is scaled to all of it
    bare: bool = False  # it returned coefficients without standard errors


@dataclass
class Cell(Measurement):
    """One call of ours, beside the peers of its row."""

    gpu: bool = False
    input_bytes: int = 0
    note: str = ""
    best: PeerMeasurement | None = None
    stable: PeerMeasurement | None = None
    peers: list[PeerMeasurement] = field(default_factory=list)


def relative_error(got, want, least_scale=0.0):
    """The largest difference, over the largest entry of `want` or `least_scale`.

    `got` must be NaN where `want` is masked. Any other entry of either that is not finite makes the error infinite.
    """
    undefined = np.ma.getmaskarray(want)
    if got.shape != want.shape or not np.isnan(got[undefined]).all():
        return math.inf
    got, want = got[~undefined], np.asarray(want)[~undefined]
    if not (want.size and np.isfinite(got).all() and np.isfinite(want).all()):
        return math.inf
    difference, scale = float(abs(got - want).max()), max(float(abs(want).max()), least_scale)
    return difference / scale if scale else math.inf if difference else 0.0


def check(answer, reference, models, tolerance, estimates=False):
    """Return the worst error in a sample of the models, or raise `WrongAnswerError`.

    With `estimates`, coefficients that are all smaller than a standard error are judged on its scale: zero has no
    relative error.
    """
    if not answer or any(len(array) != models for array in answer):
        raise WrongAnswerError(f"the fields do not have {models} models")
    worst = 0.0
    for model in np.unique(np.linspace(0, models - 1, SAMPLE).astype(int)).tolist():
        wanted = reference(model)
        least_scale = float(wanted[1].min()) if estimates and len(wanted) > 1 else 0.0
        for position, array in enumerate(answer):
            got = np.array(array[model].tolist())  # every array library has `tolist`
            error = relative_error(got, wanted[position], 0.0 if position else least_scale)
            if not error <= tolerance:
                raise WrongAnswerError(f"field {position} of model {model} is off by {error:.1e}, over {tolerance:.0e}")
            worst = max(worst, error)
    return worst


def explain(error):
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def fastest(peers, stable=False):
    """Of those that were timed, and so gave a right answer."""
    timed = [peer for peer in peers if peer.seconds and (peer.stable or not stable)]
    return min(timed, key=lambda peer: peer.seconds, default=None)


def measure_ours(ours, case, row, timed):
    cell = Cell(f"{row.name}, {ours.label}" if ours.label else row.name, gpu=row.gpu)
    try:
        answer = case.fields(ours.call())  # also the warm-up
        cell.error = check(answer, case.reference, case.models, ours.tolerance, case.estimates)
        del answer
        if timed:
            cell.seconds, cell.threads = (
                (ours.seconds, None) if ours.seconds else machine.median_time(ours.call, row.gpu)
            )
    except Exception as error:
        traceback.print_exc()
        cell.failure = explain(error)
    return cell


def measure_peer(peer, case, row, timed, rival):
    models, reference = peer.models or case.models, peer.reference or case.reference
    result = PeerMeasurement(peer.name, stable=peer.stable, fraction=models / case.models)
    try:
        machine.release_memory(row.gpu)
        call = peer.prepare()
        answer = case.fields(call())
        result.error = check(answer, reference, models, peer.tolerance, case.estimates)
        result.bare = case.estimates and len(answer) == 1 < len(reference(0))
        del answer
        if timed:
            hopeless = HOPELESS * rival.seconds * result.fraction if rival else math.inf
            seconds, result.threads = machine.median_time(call, row.gpu, hopeless)
            result.seconds = seconds / result.fraction
    except Exception as error:
        result.failure = explain(error)
    return result


def run(row, timed=True, wanted=lambda peer: True):
    """Return a `Cell` for each call of ours in `row`. Failures are recorded in them, never raised."""
    try:
        machine.release_memory(row.gpu)
        case = row.build()
    except Exception as error:
        traceback.print_exc()
        return [Cell(row.name, failure=explain(error), gpu=row.gpu)]
    case.reference = cache(case.reference)
    cells, peers = [measure_ours(ours, case, row, timed) for ours in case.ours], []
    for peer in filter(wanted, case.peers):
        peers.append(measure_peer(peer, case, row, timed, fastest(peers, peer.stable)))
    for cell in cells:
        cell.best, cell.stable, cell.peers = fastest(peers), fastest(peers, stable=True), peers
        cell.input_bytes = sum(array.nbytes for array in case.inputs if array is not None)
    cells[0].note = case.note
    return cells
