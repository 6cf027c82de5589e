"""Derivatives of losses written in JAX."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

WORTH_COMPILING = 1000  # the batch size from which a plain function is compiled: an empirical threshold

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


@dataclass(frozen=True)
class _Program:
    """A lowered JAX program as a cache key. Programs of the same text and device share an executable."""

    text: str
    device: Any
    lowered: Any = field(compare=False)


@lru_cache(16)
def _executable(program: _Program) -> Callable[..., Any]:
    return program.lowered.compile()


def _compile_afresh(function: Callable[[Any], Any], x: Any) -> Callable[[Any], Any]:
    """Compile `function` with the present values of the variables that it reads. `jax.jit` would keep the first."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(x)
    data, tree = jax.device_put(traced.consts, x.device), jax.tree.structure(shapes)
    lowered = jax.jit(partial(jax.core.eval_jaxpr, traced.jaxpr)).lower(data, x)
    text = lowered.as_text()
    # Host callbacks, and constants that JAX passes for itself, belong to the executable but are not in its text.
    is_whole = "callback" not in text and "jax.const" not in text
    executable = _executable(_Program(text, x.device, lowered)) if is_whole else lowered.compile()
    return lambda x: tree.unflatten(executable(data, x))


class _Uncompiled:
    """The derivative of a plain function: called as it is, unless the batch is large and it can be traced."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function, self.is_new = function, True

    def __call__(self, x: Any) -> Any:
        if self.is_new and x.ndim == 2 and len(x) >= WORTH_COMPILING:
            with suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):  # it branches on its values
                self.function = _compile_afresh(self.function, x)
        self.is_new = False
        return self.function(x)


def _derive(derivative: Callable[..., Any], loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[..., Any]:
    if not isinstance(loss, jax.stages.Wrapped):
        return _Uncompiled(partial(derivative, lambda x: loss(x, *args, **kwargs)))
    if loss not in _compiled:
        _compiled[loss] = _compile(loss)
    # What is not an array may be a static argument of the loss. Its type tells 1 from 1.0 and True.
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = [jnp.asarray(leaf) if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]
    constants = tuple((leaf if a is None else None, type(leaf)) for leaf, a in zip(leaves, arrays, strict=True))
    compiled = _compiled[loss]
    return lambda x: compiled(derivative, tree, constants, x, arrays)


def jax_gradient(loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[[Any], tuple[Any, Any]]:
    return _derive(_gradient, loss, args, kwargs)


def jax_hessian(loss: Callable[..., Any], args: tuple, kwargs: dict) -> Callable[[Any], Any]:
    return _derive(_hessian, loss, args, kwargs)
