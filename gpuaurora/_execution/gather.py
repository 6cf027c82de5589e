"""Collects the results of batch chunks into arrays for the whole batch, on the device that is to hold them."""

import threading
from collections.abc import Callable
from typing import cast

from gpuaurora._batch.outcome import Outcome
from gpuaurora._device.backend import Backend
from gpuaurora._device.gpu import Gpu
from gpuaurora._device.host import is_on_host
from gpuaurora._types import Array


def move(array: Array, source: Backend, target: Backend) -> Array:
    """`array` on `target`, by way of the host. It is not copied if it is there already."""
    if target.holds(array):
        return array
    with source.activate():
        host = source.get(array) if source.holds(array) else array
    with target.activate():
        return target.put(host)


class Gatherer:
    """The results of `count` models, computed on `backend` and held on `destination`."""

    def __init__(self, backend: Backend, destination: Backend, count: int) -> None:
        self.backend, self.destination, self.count = backend, destination, count
        self.own: dict[str, Array] = {}
        self.common: dict[str, Array] = {}
        self.using_common: list[slice | Array] = []
        self.flagged = False
        self.lock = threading.Lock()

    def _array_for(self, name: str, like: Array) -> Array:
        with self.lock, self.destination.activate():
            if name not in self.own:
                try:
                    self.own[name] = self.destination.xp.empty((self.count, *like.shape[1:]), like.dtype)
                except MemoryError as error:
                    error.add_note('The results do not fit in memory: keep=("coef", "stderr"), say, holds far less.')
                    raise
            return self.own[name]

    def add(self, flat: slice | Array, outcome: Outcome) -> list[Callable[[], None]]:
        """Store the results of the models in `flat`. Returns the downloads from a GPU, which the caller must run."""
        backend, destination, copies = self.backend, self.destination, []
        with self.lock:
            self.flagged |= outcome.flagged
            if outcome.common:
                self.using_common.append(flat)
                self.common = self.common or {name: move(a, backend, destination) for name, a in outcome.common.items()}
        for name, values in outcome.own.items():
            if destination.on_host and not is_on_host(values):
                copies += cast(Gpu, backend).download(values, self._array_for(name, values)[flat])
            elif isinstance(flat, slice) and flat.stop - flat.start == self.count:
                self.own[name] = move(values, backend, destination)
            else:
                with destination.activate():
                    places = flat if isinstance(flat, slice) else destination.put(flat)
                    self._array_for(name, values)[places] = move(values, backend, destination)
        return copies

    def finish(self) -> Outcome:
        """An array stays common to all models only if it was common in every chunk."""
        for name in self.common.keys() & self.own.keys():
            values = self.common.pop(name)
            for flat in self.using_common:
                with self.destination.activate():
                    self.own[name][flat] = values
        return Outcome(self.own, self.common, self.flagged)
