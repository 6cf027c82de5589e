"""Losses written in JAX."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpuaurora._backend.numpy import CPU
from gpuaurora._dispatch import gpu
from gpuaurora._types import Array
from gpuaurora.optimization._library import Library

_compiled: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


def _gradient(loss: Callable[[Any], Any], x: Any) -> tuple[Any, Any]:
    # Each problem's loss depends on its own row alone, so one backward pass gives all the gradients.
    value, backward = jax.vjp(loss, x)
    return value, backward(jnp.ones_like(value))[0]


def _hessian(loss: Callable[[Any], Any], x: Any) -> Any:
    return jax.jacfwd(lambda shift: _gradient(loss, x + shift)[1])(jnp.zeros(x.shape[-1]))


def _compile(loss: Callable[..., Any]) -> Callable[..., Any]:
    reference = weakref.ref(loss)  # or the cache would keep the loss, and its data, alive for ever

    def derive(derivative: Callable[..., Any], tree: Any, constants: tuple, x: Any, arrays: list) -> Any:
        args, kwargs = tree.unflatten([a if a is not None else c for a, (c, _) in zip(arrays, constants, strict=True)])
        return derivative(lambda x: reference()(x, *args, **kwargs), x)  # type: ignore[misc]

    return jax.jit(derive, static_argnums=(0, 1, 2))


def _derive(derivative: Callable[..., Any], loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[..., Any]:
    """Compiled only if the loss is: any other may branch on its values, or read variables that change between calls."""
    if not isinstance(loss, jax.stages.Wrapped):
        return partial(derivative, lambda x: loss(x, *args, **kwargs))
    if loss not in _compiled:
        _compiled[loss] = _compile(loss)
    # What is not an array may be a static argument of the loss. Its type tells 1 from 1.0 and True.
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = [jnp.asarray(leaf) if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]
    constants = tuple((leaf if a is None else None, type(leaf)) for leaf, a in zip(leaves, arrays, strict=True))
    compiled = _compiled[loss]
    return lambda x: compiled(derivative, tree, constants, x, arrays)


class Jax(Library):
    differentiates = True

    def __init__(self, device: Any) -> None:
        super().__init__("jax", gpu(device.local_hardware_id) if device.platform == "gpu" else CPU)
        self.device = device

    def context(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(True)

    def give(self, array: Array) -> Any:
        return jax.device_put(array, self.device) if self.backend is CPU else jax.dlpack.from_dlpack(array)

    def view(self, value: Any) -> Array:
        return np.asarray(value) if self.backend is CPU else self.backend.xp.from_dlpack(value)

    def gradient_of(self, loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[[Any], tuple[Any, Any]]:
        return _derive(_gradient, loss, args, kwargs)

    def hessian_of(self, loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[[Any], Any]:
        return _derive(_hessian, loss, args, kwargs)


_on = cache(Jax)


def on_device_of(example: Any) -> Library:
    return _on((jnp.zeros(()) if example is None else example).device)
