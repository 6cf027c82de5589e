"""A loss's derivatives: from the caller's functions, else from its library, else by differences."""

import numpy as np

from gpuaurora._device.elementwise import elementwise
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array
from gpuaurora.optimization._differences import Differences, Measurement, hessian_from_gradients
from gpuaurora.optimization._library import autodiff_of
from gpuaurora.optimization._objective import Objective, UserFunction


class Derivatives:
    def __init__(self, objective: Objective, grad_fn: UserFunction | None, hess_fn: UserFunction | None) -> None:
        self.objective, self.grad_fn, self.hess_fn = objective, grad_fn, hess_fn
        self.njev = self.nhev = 0
        bound = (objective.loss_fn, objective.args, objective.kwargs)
        # With grad_fn, the loss need not be one that its library can differentiate.
        autodiff = autodiff_of(objective.library) if grad_fn is None else None
        self.automatic = autodiff is not None
        if autodiff:
            self._gradient, self._hessian = autodiff.gradient(*bound), autodiff.hessian(*bound)
        self.differences = None if self.automatic or grad_fn is not None else Differences(objective)
        self.exact_hessian = self.automatic or hess_fn is not None
        self.hessian_error = 1e-14 if self.exact_hessian else 1e-7 if self.differences else 1e-9

    def evaluate(self, x: Array, value: Value = None) -> tuple[Value, Array]:
        """The loss, unless its `value` is known, and the gradient. The caller's functions may keep or change `x`."""
        objective = self.objective
        if self.automatic:
            objective.nfev += 1
            self.njev += 1
            value, gradient = self._gradient(objective.library.give(x))
            return objective.as_value(value), objective.receive(gradient, "loss_fn's gradient", x.shape)
        if value is None:
            value = objective.value(x.copy())
        if self.differences:
            value = value.copy()  # the loss may return the same buffer every time
        return value, self.gradient(x)

    def value(self, x: Array) -> Array:
        """The loss. JAX has compiled it with its gradient, and would have to compile it again without."""
        return (self.evaluate(x)[0] if self.automatic else self.objective.value(x)).copy()

    def gradient(self, x: Array) -> Array:
        if self.automatic:
            return self.evaluate(x)[1]
        self.njev += 1
        if self.differences:
            return self.differences.gradient(x)
        assert self.grad_fn is not None
        return self.objective.receive(self.objective.call(self.grad_fn, x), "grad_fn", x.shape)

    def hessian(self, x: Array, value: Array, gradient: Array) -> Array:
        objective, shape = self.objective, (*x.shape, x.shape[-1])
        self.nhev += 1
        if self.hess_fn is not None:
            hessian = objective.receive(objective.call(self.hess_fn, x.copy()), "hess_fn", shape)
        elif self.automatic:
            objective.nfev += 1
            hessian = objective.receive(self._hessian(objective.library.give(x.copy())), "loss_fn's Hessian", shape)
        elif self.differences:
            hessian = self.differences.hessian(x, value)
        else:
            hessian = hessian_from_gradients(objective.xp, self.gradient, x, gradient)
        return objective.xp.ascontiguousarray(elementwise(objective.backend, _mean, hessian, hessian.swapaxes(-1, -2)))

    def measure(self, x: Array, sizes: Array, gradient: Array) -> Measurement:
        """Estimate the rounding error of each entry of an exact gradient, from its values at points very near x.

        At a relative distance of 1e-10 a smooth gradient is linear, so its second difference is rounding error. At a
        kink the second difference is as large as the first, and is ignored.
        """
        xp = self.objective.xp
        patterns = np.random.default_rng(0).uniform(0.5, 1, (4, x.shape[-1]))
        patterns[1:] *= np.random.default_rng(1).choice([-1, 1], patterns[1:].shape)

        def differences(distance: Array) -> tuple[Array, Array, Array]:
            change, bend = xp.zeros(x.shape), xp.zeros(x.shape)
            for pattern in xp.asarray(patterns):
                step = (x + distance * pattern) - x
                above, below = self.gradient(x + step) - gradient, self.gradient(x - step) - gradient
                change, bend = xp.maximum(change, abs(above - below) / 2), xp.maximum(bend, abs(above + below))
            return (bend <= 1e-3 * change) & xp.isfinite(change), change, bend

        is_smooth, change, bend = differences(1e-10 * sizes)
        sensitivity, error = xp.where(is_smooth, change / 1e-10, 0), xp.where(is_smooth, bend, 0)
        if not is_smooth.all():
            # That is far for a parameter with a large offset, such as a timestamp, and bends the others' slopes too.
            _, change, bend = differences(1e-14 * sizes)
            largest = (change * sizes).max(-1, keepdims=True)
            is_offset = ~is_smooth & ((bend * sizes).max(-1, keepdims=True) <= 1e-3 * largest) & (largest < np.inf)
            sensitivity = xp.where(is_offset, change / 1e-14, sensitivity)
        # The last distance is for a parameter near 0 that is added to larger numbers.
        is_smooth, _, bend = differences(1e-10 * xp.maximum(abs(x), 1))
        error = xp.maximum(error + 2.0**-52 * sensitivity, xp.where(is_smooth, bend, 0))
        return Measurement(gradient, error, sensitivity, xp.ones(x.shape[:-1], bool))


def _mean(a: Value, b: Value) -> Value:
    return 0.5 * a + 0.5 * b
