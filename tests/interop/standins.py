"""PyTorch's and JAX's GPU arrays for the emulator, and a record of what each stream has waited for.

They refuse what the real ones refuse, and make DLPack's exchange of streams. In place of a capsule they pass the
emulator's array.
"""

import collections
import contextlib
import dataclasses

import numpy as np
import pytest

from tests.emulator import arrays, cupy, memory, meter
from tests.interop.libraries import Jax, Torch

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
CUDA, LEGACY_STREAM = 2, 1  # DLPack's numbers


class Order:
    """Gives each stream the set of all the work that must end before its next work starts."""

    def __init__(self, monkeypatch):
        self.before, self.launches, self.finished = collections.defaultdict(set), [], set()
        self._events = {}
        for owner, name, after in (
            (meter, "count_launch", lambda _, name: self.launches.append(self.work(cupy.cuda.get_current_stream()))),
            (cupy.cuda.Stream, "record", self._record),
            (cupy.cuda.Stream, "wait_event", lambda _, stream, event: self._wait(stream, event)),
            (cupy.cuda.Stream, "synchronize", lambda _, stream: self.finished.update(self.before[stream.ptr])),
            (cupy.cuda.Device, "synchronize", lambda _, device: self.finished.update(*self.before.values())),
        ):
            monkeypatch.setattr(owner, name, _followed(getattr(owner, name), after))

    def work(self, stream):
        """Queues a unit of work, and returns it."""
        work = Work(stream.ptr, frozenset(self.before[stream.ptr] | self.finished))
        self.before[stream.ptr].add(work)
        return work

    def _record(self, event, stream, *_):
        self._events[event] = set(self.before[stream.ptr])

    def _wait(self, stream, event):
        self.before[stream.ptr] |= self._events.get(event, set())

    def take_launches(self):
        launches, self.launches = self.launches, []
        assert launches
        return launches


@dataclasses.dataclass(eq=False, repr=False)
class Work:
    stream: int
    follows: frozenset


def _followed(function, after):
    def both(*args, **kwargs):
        after(result := function(*args, **kwargs), *args)
        return result

    return both


def _hand_over(producer, consumer):
    if producer.ptr != consumer.ptr:
        consumer.wait_event(producer.record())


def _from_dlpack(array):
    kind, number = array.__dlpack_device__()
    assert kind == CUDA
    with cupy.cuda.Device(number):
        return array.__dlpack__(stream=cupy.cuda.get_current_stream().ptr or LEGACY_STREAM)


class _Tensor(torch.Tensor):
    """A host tensor on the emulator's memory. Views and conversions keep its class, and so its device."""

    owner = None

    @property
    def device(self):
        return torch.device("cuda", self.owner.number)

    def to(self, target):
        return self if target == self.device else super().to(target)

    def __dlpack_device__(self):
        return CUDA, self.owner.number

    def __dlpack__(self, *, stream):
        assert (self.requires_grad, self.owner.active) == (False, self.device)
        consumer = cupy.cuda.get_current_stream()
        assert stream == (consumer.ptr or LEGACY_STREAM)
        _hand_over(self.owner.stream, consumer)
        values = self.as_subclass(torch.Tensor).numpy()
        whole = self.owner.shared.get(self.untyped_storage().data_ptr())
        if whole is None or not values.size:
            return cupy.array(values)
        allocation = memory.allocation_of(whole._values)
        offset = values.ctypes.data - np.frombuffer(allocation, np.uint8).ctypes.data
        return arrays.ndarray(np.ndarray(values.shape, values.dtype, allocation, offset, values.strides))


class CudaTorch(Torch):
    """`stream` is PyTorch's current one."""

    def __init__(self, monkeypatch, number=0):
        super().__init__("cpu")
        self.place, self.number, self.active, self.shared = "cuda", number, None, {}
        self.stream, self.kind = cupy.cuda.Stream.null, type("Tensor", (_Tensor,), {"owner": self})
        self._from_host = torch.from_dlpack
        monkeypatch.setattr(cupy, "from_dlpack", _from_dlpack)
        monkeypatch.setattr(torch, "from_dlpack", self._from_dlpack)
        monkeypatch.setattr(torch.cuda, "device", self._activate)
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda _: type("Stream", (), {"cuda_stream": self.stream.ptr})
        )

    @contextlib.contextmanager
    def _activate(self, device):
        self.active = device
        yield
        self.active = None

    def _from_dlpack(self, array):
        if isinstance(array, np.ndarray):
            return self._from_host(array) if array.size else self.put(array)
        assert (array.device.id, array.size > 0) == (self.number, True)
        _hand_over(cupy.cuda.get_current_stream(), self.stream)
        return self._on(array)

    def _on(self, array):
        self.shared[array.data.ptr] = array
        values = array._values.view()
        values.flags.writeable = True  # as all of CuPy's arrays are
        return torch.from_numpy(values).as_subclass(self.kind)  # which refuses negative strides

    def own(self, values):
        with cupy.cuda.Device(self.number):
            return cupy.array(values)

    def put(self, values):
        return self._on(self.own(values))

    def get(self, tensor):
        assert type(tensor) is self.kind
        return tensor.as_subclass(torch.Tensor).numpy()


@dataclasses.dataclass(frozen=True)
class _JaxDevice:
    platform = "gpu"
    local_hardware_id = 0


class _Array(jax.Array):
    shape = dtype = None

    def __init__(self, array, stream):
        self.array, self.stream, self.shape, self.dtype = array, stream, array.shape, array.dtype

    def devices(self):
        return {_JaxDevice()}

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, *, stream):
        _hand_over(self.stream, cupy.cuda.get_current_stream())
        return self.array.view()


class CudaJax(Jax):
    """`stream` is the one that JAX computes on."""

    def __init__(self, monkeypatch):
        super().__init__("cpu")
        self.place, self.stream = "cuda", cupy.cuda.Stream(non_blocking=True)
        on_host = jax.device_put
        monkeypatch.setattr(cupy, "from_dlpack", _from_dlpack)
        monkeypatch.setattr(jax, "local_devices", lambda backend: [_JaxDevice()])
        monkeypatch.setattr(jax.dlpack, "from_dlpack", self._from_dlpack)
        monkeypatch.setattr(jax, "device_put", lambda x, at: self.put(x) if at == _JaxDevice() else on_host(x, at))

    def _from_dlpack(self, array):
        assert (array.flags.c_contiguous, array.size > 0, jax.config.jax_enable_x64) == (True, True, True)
        assert array.data.ptr % 16 == 0
        _hand_over(cupy.cuda.get_current_stream(), self.stream)
        return _Array(array, self.stream)

    def put(self, values):
        return _Array(cupy.array(values), self.stream)

    def get(self, array):
        assert type(array) is _Array
        return array.array.get()

    def address(self, array):
        return array.array.data.ptr
