"""Counts of launches and device memory, for tests of what a call costs."""

import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

_lock = threading.RLock()  # re-entrant, since the garbage collector can free an array at any point
_running = []
held = Counter()  # bytes, by device


@dataclass(eq=False)
class Meter:
    launches: list[str] = field(default_factory=list)  # kernel names, in order
    live_bytes: int = 0  # relative to the start
    peak_bytes: int = 0
    pinned_bytes: int = 0
    peak_pinned_bytes: int = 0


@contextmanager
def metered():
    """Yield a `Meter` of the raw-kernel launches and device allocations within the ``with`` block."""
    meter = Meter()
    _running.append(meter)
    try:
        yield meter
    finally:
        _running.remove(meter)


def count_launch(name):
    for meter in _running:
        meter.launches.append(name)


def count_pinned(change):
    with _lock:
        for meter in _running:
            meter.pinned_bytes += change
            meter.peak_pinned_bytes = max(meter.peak_pinned_bytes, meter.pinned_bytes)


def count_bytes(change, device_id):
    with _lock:
        held[device_id] += change
        for meter in _running:
            meter.live_bytes += change
            meter.peak_bytes = max(meter.peak_bytes, meter.live_bytes)
