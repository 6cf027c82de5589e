"""The adapter for PyTorch's tensors."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from gpuaurora._batch.broadcasting import collapse
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.choice import gpu
from gpuaurora._device.cpu.backend import CPU
from gpuaurora._interop.base import Library
from gpuaurora._interop.streams import borrowed
from gpuaurora._types import Array, Shape


def _lacks_memory(tensor: Any) -> bool:
    try:
        return not tensor.untyped_storage().data_ptr() and tensor.numel() > 0
    except RuntimeError:
        return True


def _readable(tensor: Any, name: str) -> Any:
    """`tensor` as a plain one that DLPack can export, widened if necessary to a dtype that NumPy has."""
    if tensor.is_complex():
        raise TypeError(f"{name} must hold real numbers, but is complex ({tensor.dtype})")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # DLPack would give stray bytes
        raise TypeError(f"{name} is a {type(tensor).__name__}, which only stands for values: pass a plain tensor")
    tensor = tensor.detach().resolve_neg()  # DLPack would lose a pending change of sign
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    # Autograd's zero tensors get storage when cloned.
    if _lacks_memory(tensor) and _lacks_memory(tensor := tensor.clone()):
        raise TypeError(
            f"{name} has no memory of its own to read, as under torch.vmap and torch.func: call gpuaurora outside "
            "them, with the batch on the leading axes"
        )
    return tensor


def _is_shareable(array: Array) -> bool:
    """Whether a tensor may share this array's memory. PyTorch has no negative strides or read-only tensors.

    A view with gaps is refused too: it is part of a fit's records, which the tensor would keep alive and `torch.save`
    would write whole.
    """
    longest_first = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    is_dense = array.transpose(longest_first).flags.c_contiguous and min(array.strides, default=0) >= 0
    return is_dense and (not isinstance(array, np.ndarray) or array.flags.writeable)


class Torch(Library):
    def __init__(self, device: torch.device) -> None:
        super().__init__("torch", gpu(device.index) if device.type == "cuda" else CPU)
        self.device = device

    def __reduce__(self) -> tuple[Any, ...]:
        return _on, (self.device,)

    def context(self) -> AbstractContextManager[Any]:
        # A tensor that was made in inference mode could never take part in autograd.
        return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()

    def stream(self) -> Any:
        return borrowed(self.backend, torch.cuda.current_stream(self.device).cuda_stream)

    def view(self, value: Any, name: str) -> Array:
        if value.is_nested:
            raise TypeError(f"{name} is a nested tensor: pad short models with rows of weight 0, or use ga.Groups")
        if value.layout != torch.strided:
            raise TypeError(f"{name} must be dense, but its layout is {value.layout}: pass {name}.to_dense()")
        value = _readable(value, name)
        if self.backend.on_host:
            return np.from_dlpack(value.cpu())
        with torch.cuda.device(self.device):  # PyTorch exports only from its current device
            return self.backend.xp.from_dlpack(value)

    def view_matrix(self, value: Any, name: str) -> Any:
        if value.is_nested or value.layout == torch.strided:
            return self.view(value, name)
        if value.ndim != 2 or value.dense_dim():
            raise ValueError(f"{name} must be a matrix with both axes sparse, but has shape {tuple(value.shape)}")
        value, sparse = value.detach(), self.backend.scipy("sparse")
        if value.layout == torch.sparse_csr:
            data, *places = (self.view(v, name) for v in (value.values(), value.col_indices(), value.crow_indices()))
            return sparse.csr_array((as_float64(data), *places), shape=tuple(value.shape))
        value = value.to_sparse_coo().coalesce()
        data, (rows, columns) = self.view(value.values(), name), self.view(value.indices(), name)
        return sparse.coo_array((as_float64(data), (rows, columns)), shape=tuple(value.shape))

    def give(self, array: Array) -> Any:
        return torch.from_dlpack(array).to(self.device)

    def export(self, array: Array) -> Any:
        stored = collapse(array) if array.size else array  # broadcast axes are not materialised
        with self.context():
            tensor = self.give(stored if _is_shareable(stored) else stored.copy())
            return tensor if stored.shape == array.shape else tensor.expand(array.shape)

    def matrix(self, data: Any, indices: Any, indptr: Any, shape: Shape) -> Any:
        with self.context():
            return torch.sparse_csr_tensor(indptr, indices, data, shape, device=self.device, check_invariants=False)


@cache
def _on(device: torch.device) -> Torch:
    return Torch(device)


def torch_library(example: Any, name: str) -> Library:
    device = (torch.empty(()) if example is None else example).device
    if device.type == "meta":
        raise TypeError(f"{name} is a meta tensor, which has a shape but no values")
    if device.type == "mps":
        raise TypeError(f"{name} is on {device}, which cannot hold float64 results: pass {name}.cpu()")
    return _on(device)
