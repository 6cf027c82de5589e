"""Losses written in PyTorch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from gpuaurora._backend.numpy import CPU
from gpuaurora._dispatch import gpu
from gpuaurora._types import Array
from gpuaurora.optimization._library import Library


def _widened(value: Any) -> Any:
    return value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _gradient(value: Any, x: Any, again: bool = False) -> Any:
    # Each problem's loss depends on its own row alone, so one backward pass gives all the gradients.
    tracked = isinstance(value, torch.Tensor) and value.requires_grad
    gradient = torch.autograd.grad(value.sum(), x, create_graph=again, allow_unused=True)[0] if tracked else None
    if gradient is None:
        raise ValueError(
            "PyTorch cannot differentiate loss_fn, whose value was not computed from its first argument by PyTorch's "
            'operations: remove any detach(), item() or no_grad(), or pass grad_fn, or backend="numpy"'
        )
    return gradient


class Torch(Library):
    differentiates = True

    def __init__(self, device: torch.device) -> None:
        super().__init__("torch", gpu(device.index) if device.type == "cuda" else CPU)
        self.device = device

    def context(self) -> AbstractContextManager[Any]:
        return torch.inference_mode(False)

    def give(self, array: Array) -> Any:
        return torch.from_numpy(array).to(self.device) if self.backend is CPU else torch.from_dlpack(array)

    def view(self, value: Any) -> Array:
        value = _widened(value.detach())
        return value.numpy(force=True) if self.backend is CPU else self.backend.xp.from_dlpack(value)

    def argument(self, value: Any) -> Any:
        # PyTorch refuses a matrix product of float32 data with float64 parameters.
        return _widened(super().argument(value))

    def gradient_of(self, loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[[Any], tuple[Any, Any]]:
        @torch.enable_grad()
        def gradient(x: Any) -> tuple[Any, Any]:
            value = loss(x.requires_grad_(), *args, **kwargs)
            return value, _gradient(value, x)

        return gradient

    def hessian_of(self, loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[[Any], Any]:
        @torch.enable_grad()
        def hessian(x: Any) -> Any:
            gradient = _gradient(loss(x.requires_grad_(), *args, **kwargs), x, again=True)
            if not gradient.requires_grad:  # the loss is linear
                return x.new_zeros((*x.shape, x.shape[-1]))
            sums = gradient.reshape(-1, x.shape[-1]).sum(0)
            rows = [torch.autograd.grad(entry, x, retain_graph=True, materialize_grads=True)[0] for entry in sums]
            return torch.stack(rows, -2)

        return hessian


_on = cache(Torch)


def on_device_of(example: Any) -> Library:
    return _on((torch.empty(()) if example is None else example).device)
