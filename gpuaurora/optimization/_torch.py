"""Derivatives of losses written in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch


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


def torch_gradient(loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[[Any], tuple[Any, Any]]:
    @torch.enable_grad()
    def gradient(x: Any) -> tuple[Any, Any]:
        value = loss(x.requires_grad_(), *args, **kwargs)
        return value, _gradient(value, x)

    return gradient


def torch_hessian(loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[[Any], Any]:
    @torch.enable_grad()
    def hessian(x: Any) -> Any:
        gradient = _gradient(loss(x.requires_grad_(), *args, **kwargs), x, again=True)
        if not gradient.requires_grad:  # the loss is linear
            return x.new_zeros((*x.shape, x.shape[-1]))
        sums = gradient.reshape(-1, x.shape[-1]).sum(0)
        rows = [torch.autograd.grad(entry, x, retain_graph=True, materialize_grads=True)[0] for entry in sums]
        return torch.stack(rows, -2)

    return hessian
