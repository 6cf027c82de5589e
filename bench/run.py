"""Run one job: check each answer, then time the call that gave it."""

import time
import traceback
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module

import numpy as np

from bench import machine
from bench.timing import median_time

SAMPLE = 8  # models checked in each answer, evenly spread from the first to the last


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
class OurMeasurement(Measurement):
    against: dict[str, float | None] = field(default_factory=dict)
    limit: float | None = None


@dataclass
class PeerMeasurement(Measurement):
    kind: str = ""
    fraction: float = 1.0  # of the batch that was run; `seconds` is scaled to all of it


@dataclass
class Outcome:
    job: str
    gpu: bool
    ours: list[OurMeasurement] = field(default_factory=list)
    peers: list[PeerMeasurement] = field(default_factory=list)
    input_bytes: int = 0
    note: str = ""
    elapsed: float = 0.0  # with data, compilation and checks

    @property
    def failed(self):
        return any(ours.failure for ours in self.ours)


def relative_error(got, want):
    """The largest difference over the largest entry; infinite unless the shapes and the NaNs match."""
    if got.shape != want.shape or (np.isnan(got) != np.isnan(want)).any():
        return np.inf
    return float(np.nanmax(np.abs(got - want)) / np.nanmax(np.abs(want)))


def check(answer, reference, models, tolerance):
    """Return the worst error in a sample of the models, or raise `WrongAnswerError`."""
    worst = 0.0
    for model in np.unique(np.linspace(0, models - 1, SAMPLE).astype(int)).tolist():
        for position, array in enumerate(answer):
            got = np.array(array[model].tolist())  # every array library has `tolist`
            error = relative_error(got, reference(model)[position])
            if not error <= tolerance:
                raise WrongAnswerError(f"field {position} of model {model} is off by {error:.1e}, over {tolerance:.0e}")
            worst = max(worst, error)
    return worst


def explain(error):
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def measure_ours(ours, case, synchronize):
    result = OurMeasurement(ours.label, seconds=ours.seconds, against=ours.against, limit=ours.limit)
    try:
        result.error = check(ours.call(), case.reference, case.models, ours.tolerance)  # also the warm-up
        if result.seconds is None:
            result.seconds, result.threads = median_time(ours.call, synchronize)
    except Exception as error:
        traceback.print_exc()
        result.failure = explain(error)
    return result


def measure_peer(peer, case, synchronize):
    models = peer.models or case.models
    result = PeerMeasurement(peer.name, kind=peer.kind, fraction=models / case.models)
    try:
        module_name, function_name = peer.function.split(".")
        module = import_module(f"bench.peers.{module_name}")
        call = module.bind(getattr(module, function_name), *peer.inputs)
        result.error = check(call(), peer.reference or case.reference, models, peer.tolerance)
        seconds, result.threads = median_time(call, synchronize)
        result.seconds = seconds / result.fraction
    except Exception as error:
        result.failure = explain(error)
    return result


def run_job(job, with_peers):
    """Measure everything in `job`. Failures are recorded in the outcome, never raised."""
    start = time.perf_counter()
    outcome = Outcome(job.name, job.gpu)
    synchronize = machine.synchronize if job.gpu else lambda: None
    try:
        if job.gpu:
            machine.release_memory()
        case = job.build()
    except Exception as error:
        traceback.print_exc()
        outcome.ours = [OurMeasurement("", failure=explain(error))]
    else:
        case.reference = cache(case.reference)
        outcome.input_bytes = sum(array.nbytes for array in case.device_inputs)
        outcome.note = case.note
        outcome.ours = [measure_ours(ours, case, synchronize) for ours in case.ours]
        outcome.peers = [measure_peer(peer, case, synchronize) for peer in case.peers if with_peers]
    outcome.elapsed = time.perf_counter() - start
    return outcome
