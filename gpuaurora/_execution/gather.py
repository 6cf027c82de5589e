"""Collects the results of runs of models where they belong."""

import threading
from collections.abc import Callable
from typing import cast

from gpuaurora._batch.outcome import Outcome
from gpuaurora._device.backend import Backend
from gpuaurora._device.gpu import Gpu
from gpuaurora._device.host import is_on_host
from gpuaurora._types import Array


def move(array: Array, source: Backend, target: Backend) -> Array:
    if target.holds(array):
        return array
    with source.activate():
        host = source.get(array) if source.holds(array) else array
    with target.activate():
        return target.put(host)


class Gatherer:
    """The results of a whole batch, on the `home` device."""

    def __init__(self, backend: Backend, home: Backend, count: int) -> None:
        self.backend, self.home, self.count = backend, home, count
        self.own: dict[str, Array] = {}
        self.common: dict[str, Array] = {}
        self.using_common: list[slice] = []
        self.flagged = False
        self.lock = threading.Lock()

    def _room_for(self, name: str, like: Array) -> Array:
        with self.lock, self.home.activate():
            if name not in self.own:
                try:
                    self.own[name] = self.home.xp.empty((self.count, *like.shape[1:]), like.dtype)
                except MemoryError as error:
                    error.add_note('The results do not fit in memory: keep=("coef", "stderr"), say, holds far less.')
                    raise
            return self.own[name]

    def add(self, flat: slice, outcome: Outcome) -> list[Callable[[], None]]:
        """Take the results of these models. Returns the downloads that are still to be run."""
        backend, home, copies = self.backend, self.home, []
        with self.lock:
            self.flagged |= outcome.flagged
            if outcome.common:
                self.using_common.append(flat)
                self.common = self.common or {name: move(a, backend, home) for name, a in outcome.common.items()}
        for name, values in outcome.own.items():
            if home.on_host and not is_on_host(values):
                copies += cast(Gpu, backend).download(values, self._room_for(name, values)[flat])
            elif flat.stop - flat.start == self.count:
                self.own[name] = move(values, backend, home)
            else:
                with home.activate():
                    self._room_for(name, values)[flat] = move(values, backend, home)
        return copies

    def finish(self) -> Outcome:
        for name in self.common.keys() & self.own.keys():
            values = self.common.pop(name)
            for flat in self.using_common:
                with self.home.activate():
                    self.own[name][flat] = values
        return Outcome(self.own, self.common, self.flagged)
