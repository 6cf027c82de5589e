"""The adapter for JAX's arrays."""

import importlib
import queue
import weakref
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.choice import gpu
from gpuaurora._device.cpu.backend import CPU
from gpuaurora._interop.base import Library
from gpuaurora._types import Array, Shape

_GPU_ALIGNMENT = 256  # bytes, as of a new allocation: XLA's kernels refuse a slice that starts anywhere


def _sparse() -> Any:
    return importlib.import_module("jax.experimental.sparse")


def _readable(array: Any, name: str) -> Any:
    """`array`, widened if necessary to a dtype that NumPy has."""
    dtype = array.dtype
    if jnp.issubdtype(dtype, jnp.floating):
        wider: Any = np.float32 if dtype.itemsize < 4 else None
    elif jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_:
        wider = None if dtype.kind in "iub" else np.int8  # from 2 or 4 bits
    else:
        kind = "complex" if jnp.issubdtype(dtype, jnp.complexfloating) else "of another kind"
        raise TypeError(f"{name} must hold real numbers, but is {kind} ({dtype})")
    if wider is None:
        return array
    with jax.ensure_compile_time_eval():
        return array.astype(wider)


class Jax(Library):
    """JAX on one device. It does not expose its streams. DLPack orders each exchange, but not the freeing of memory."""

    def __init__(self, device: Any) -> None:
        super().__init__("jax", gpu(device.local_hardware_id) if device.platform == "gpu" else CPU)
        self.device = device
        # JAX releases an array once its last kernel is queued, but CuPy's pool must not reuse the memory until that has
        # run. Released arrays wait here until `synchronize`.
        self._dropped: queue.SimpleQueue[Array] = queue.SimpleQueue()

    def __reduce__(self) -> tuple[Any, ...]:
        platform = self.device.platform
        return _numbered, (platform, jax.local_devices(backend=platform).index(self.device))

    def context(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(True)

    def synchronize(self) -> None:
        dropped = []
        with suppress(queue.Empty):
            while True:
                dropped.append(self._dropped.get_nowait())
        with self.backend.activate():
            (self.backend.xp.cuda.Device() if dropped else self.stream()).synchronize()

    def view(self, value: Any, name: str) -> Array:
        if not isinstance(value, jax.Array):
            raise TypeError(f"{name} must be dense, but is a {type(value).__name__}: pass {name}.todense()")
        value = _readable(value, name)
        return np.asarray(value) if self.backend.on_host else self.backend.xp.from_dlpack(value)

    def view_matrix(self, value: Any, name: str) -> Any:
        if isinstance(value, jax.Array):
            return self.view(value, name)
        if not isinstance(value, _sparse().BCSR | _sparse().BCOO) or not value.ndim == value.n_sparse == 2:
            raise ValueError(f"{name} must be a BCSR or BCOO matrix with both axes sparse, but is {value!r}")
        sparse = self.backend.scipy("sparse")
        data, places = as_float64(self.view(value.data, name)), self.view(value.indices, name)
        # Either format may end in padding, whose indices are out of range.
        if isinstance(value, _sparse().BCSR):
            starts = self.view(value.indptr, name)
            return sparse.csr_array((data[: int(starts[-1])], places[: int(starts[-1])], starts), shape=value.shape)
        real = (places[:, 0] < value.shape[0]) & (places[:, 1] < value.shape[1])
        return sparse.coo_array((data[real], (places[real, 0], places[real, 1])), shape=value.shape)

    def give(self, array: Array) -> Any:
        # On the host, JAX shares memory that is aligned to 64 bytes, and copies any other.
        return jax.device_put(array, self.device) if isinstance(array, np.ndarray) else jax.dlpack.from_dlpack(array)

    def export(self, array: Array) -> Any:
        lent = compact = array.ravel().reshape(array.shape)  # JAX has no strides
        if not isinstance(compact, np.ndarray):
            compact = compact.copy() if compact.data.ptr % _GPU_ALIGNMENT else compact
            lent = compact.view()
            weakref.finalize(lent, self._dropped.put, compact).atexit = False
        # Under jax.jit a result would otherwise be a tracer, and a fit would keep it.
        with self.context(), jax.ensure_compile_time_eval():
            return self.give(lent)

    def matrix(self, data: Any, indices: Any, indptr: Any, shape: Shape) -> Any:
        with self.context(), jax.ensure_compile_time_eval():
            return _sparse().BCSR((data, indices, indptr), shape=shape, indices_sorted=True, unique_indices=True)


@cache
def _on(device: Any) -> Jax:
    return Jax(device)


def _numbered(platform: str, number: int) -> Jax:
    return _on(jax.local_devices(backend=platform)[number])


def jax_library(example: Any, name: str) -> Library:
    array = jnp.zeros(()) if example is None else jax.tree.leaves(example)[0]  # a sparse matrix has several
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"{name} is a JAX tracer, which has no values: call gpuaurora outside jax.jit, jax.vmap and jax.grad, with "
            "the batch on the leading axes, or through jax.pure_callback"
        )
    device, *others = array.devices()
    if others:
        raise ValueError(
            f"{name} is spread over {len(others) + 1} devices: pass jax.device_put({name}, jax.devices()[0]), "
            f"or fit each of {name}.addressable_shards"
        )
    return _on(device)
