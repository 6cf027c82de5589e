"""Run one row: check each answer, then time the call that gave it."""

import math
import traceback
from dataclasses import asdict, dataclass
from functools import cache

import numpy as np

from bench import machine
from bench.case import Case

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
    fraction: float = 1.0  # of the batch that was run; `seconds` is scaled to all of it
    bare: bool = False  # it returned coefficients without standard errors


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
    if not len(answer) or any(len(array) != models for array in answer):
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
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]


def measure(entrant, case, gpu, timed, rival=None):
    """Check the answer of our call or a peer's, which also warms it up, and then time it."""
    models, reference = entrant.models or case.models, entrant.reference or case.reference
    result = Measurement(entrant.name, fraction=models / case.models)
    try:
        machine.release_memory(gpu)
        call = entrant.prepare()
        answer = case.fields(call())
        result.error = check(answer, reference, models, entrant.tolerance, case.estimates)
        result.bare = case.estimates and len(answer) == 1 < len(reference(0))
        del answer
        if timed and case.seconds:
            result.seconds = case.seconds
        elif timed:
            hopeless = HOPELESS * rival["seconds"] * result.fraction if rival else math.inf
            seconds, result.threads = machine.median_time(call, gpu, hopeless)
            result.seconds = seconds / result.fraction
    except Exception as error:
        if not isinstance(error, WrongAnswerError | ImportError):
            traceback.print_exc()
        result.failure = explain(error)
    return asdict(result)


def fastest(peers, stable=False):
    """Of those that were timed, and so gave a right answer."""
    timed = [peer for peer in peers if peer["seconds"] and (peer["stable"] or not stable)]
    return min(timed, key=lambda peer: peer["seconds"], default=None)


def run(row, timed=True, wanted=lambda peer: True):
    """Return a cell for each call of ours: its `Measurement` as a dictionary, with the peers'. Failures go in them."""
    try:
        case = row.build()
    except Exception as error:
        traceback.print_exc()
        case, ours = Case(0, None, []), [asdict(Measurement("", failure=explain(error)))]
    else:
        case.reference = cache(case.reference)
        ours = [measure(own, case, row.gpu, timed) for own in case.ours]
    peers = []
    for peer in filter(wanted, case.peers):
        peers.append(measure(peer, case, row.gpu, timed, fastest(peers, peer.stable)) | {"stable": peer.stable})
    shared = {"gpu": row.gpu, "note": case.note, "input_bytes": sum(a.nbytes for a in case.inputs if a is not None)}
    shared |= {"best": fastest(peers), "stable": fastest(peers, stable=True), "peers": peers}
    return [own | shared | {"name": ", ".join(filter(None, [row.name, own["name"]]))} for own in ours]
