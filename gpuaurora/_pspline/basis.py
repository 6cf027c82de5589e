"""Knots, and the values and derivatives of B-splines at points. Beyond the end knots they continue linearly."""

import math
from typing import NamedTuple

import numpy as np

from gpuaurora._batch.arguments import as_array
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.backend import Backend
from gpuaurora._device.host import NUMPY, to_host
from gpuaurora._pspline.kernels import nonzero_splines
from gpuaurora._pspline.records import Basis
from gpuaurora._types import Array, ArrayLike

FEW_POINTS = 4096  # an empirical limit: up to here, the host's basis is ready before a GPU's launches would end


def checked_knots(knots: ArrayLike, degree: int) -> Array:
    """A validated float64 copy of the knots, on the host."""
    t = np.array(to_host(as_array(knots, "knots")), float)
    if t.ndim != 1 or len(t) < 2 * degree + 2:
        raise ValueError(
            f"knots has shape {t.shape}, but degree {degree} needs a vector of at least {2 * degree + 2}: "
            "n_basis + degree + 1, with those beyond the ends"
        )
    if not (np.isfinite(t).all() and (t[1:] >= t[:-1]).all()):
        raise ValueError("knots must be finite and in rising order")
    if t[-degree - 2] == t[-degree - 1]:
        raise ValueError(f"the last interval of the knots is empty: an end may be repeated at most {degree + 1} times")
    return t


class Grid(NamedTuple):
    """The knots that all series share, in the coordinate ``(x - origin) / span * stretch``."""

    knots: Array  # on the host
    degree: int
    stretch: int
    follows_x: bool  # whether `origin` and `span` are those of each series' x, and not 0 and 1

    @classmethod
    def uniform(cls, n_basis: int, degree: int) -> "Grid":
        return cls(np.arange(-degree, n_basis + 1.0), degree, n_basis - degree, True)

    @property
    def n_basis(self) -> int:
        return len(self.knots) - self.degree - 1

    @staticmethod
    def ends(backend: Backend, x: Array, weights: Array | None = None) -> Array:
        """``(sets, 2)``: the least and the greatest finite x with a nonzero weight, or ``(inf, -inf)`` if none."""
        xp = backend.xp
        counted = xp.isfinite(x) if weights is None else xp.isfinite(x) & (weights != 0)
        axis = 1 if len(counted) > 1 else None  # CuPy reduces along an axis with one thread block for each row
        low = xp.where(counted, x, math.inf).min(axis=axis).reshape(-1)
        return xp.stack([low, xp.where(counted, x, -math.inf).max(axis=axis).reshape(-1)], axis=1)

    def frame(self, backend: Backend, x: Array, weights: Array | None = None) -> tuple[Array, Array]:
        """The origin and the span of each row of ``x (sets, n)``."""
        xp = backend.xp
        if not (self.follows_x and x.size):
            return xp.zeros(len(x)), xp.ones(len(x))
        low, high = self.ends(backend, x, weights).T
        span = xp.where(high > low, high - low, 1.0)
        # Dividing by an infinite span would make the far points NaN, which counts as missing. Dividing by 0 makes
        # points infinite, so that the series is reported as invalid.
        return xp.where(high >= low, low, 0.0), xp.where(span < math.inf, span, 0.0)

    def basis(self, backend: Backend, x: Array, origin: Array, span: Array, derivative: int = 0) -> Basis:
        """The B-splines at ``x (sets, n)``, or their derivative with respect to x."""
        u = (x - origin[:, None]) / span[:, None] * self.stretch
        basis = basis_at(backend, u, self.knots, self.degree, derivative)
        if derivative:
            basis.values[...] *= (self.stretch / span[:, None]) ** min(derivative, self.degree)
        return basis


def basis_at(backend: Backend, x: Array, knots: Array, degree: int, derivative: int = 0) -> Basis:
    """The B-splines, or a derivative, at float64 ``x (sets, n)``. A point that is not finite gets an end interval."""
    xp, shape = backend.xp, x.shape
    x = x.ravel()
    low, high = float(knots[degree]), float(knots[-degree - 1])
    inside = xp.fmax(xp.fmin(x, high), low)
    knots = backend.put(knots)
    first, values = _within(backend, inside, knots, degree, derivative)
    beyond = xp.flatnonzero(x != inside)
    if len(beyond):
        distance = (x - inside)[beyond]
        continued = values[:, beyond] * (derivative < 2)
        if derivative == 0:
            continued += distance * _within(backend, inside[beyond], knots, degree, 1)[1]
        values[:, beyond] = xp.where(xp.isfinite(distance), continued, distance)
    return Basis(first.reshape(shape), values.reshape(degree + 1, *shape))


def _within(backend: Backend, x: Array, knots: Array, degree: int, derivative: int) -> tuple[Array, Array]:
    """`first` and `values` of a `Basis`, for a vector `x` between the end knots."""
    xp, n = backend.xp, len(x)
    if not n:
        return xp.zeros(0, np.int32), xp.zeros((degree + 1, 0))
    steps = min(derivative, degree)
    lower = degree - steps
    first, values = nonzero_splines(backend, x, knots[steps : len(knots) - steps], lower)
    for p in range(lower + 1, degree + 1):
        # De Boor: B'[j, p] = p B[j, p-1] / (t[j+p] - t[j]) - p B[j+1, p-1] / (t[j+p+1] - t[j+1]).
        starts = first + (degree - p + 1 + xp.arange(p))[:, None]
        shares = p * values / (knots[starts + p] - knots[starts])
        values = xp.zeros((p + 1, n))
        values[1:] += shares
        values[:-1] -= shares
    return first, values if derivative <= degree else xp.zeros_like(values)


class SortedPoints(NamedTuple):
    """Points ``(sets, n)`` sorted along each row, with their B-splines and the permutation that sorted them."""

    x: Array
    basis: Basis
    order: Array | None  # None if they were sorted already
    origin: Array
    span: Array

    @classmethod
    def of(cls, backend: Backend, x: Array, grid: Grid, frame: tuple[Array, Array] | None = None) -> "SortedPoints":
        """Sort `x` and evaluate the basis. `frame` is the origin and the span, by default those of `x` itself.

        Without `frame`, a few points are set up in the host's memory and then uploaded.
        """
        if not backend.on_host and x.size <= FEW_POINTS and frame is None:
            with NUMPY.activate():
                x, basis, order, origin, span = cls.of(NUMPY, to_host(x), grid)
            put = backend.put
            return cls(put(x), Basis(*map(put, basis)), None if order is None else put(order), put(origin), put(span))
        xp, x, order = backend.xp, as_float64(x), None
        if not (x[:, 1:] >= x[:, :-1]).all():
            order = xp.argsort(x, axis=1)
            x = xp.take_along_axis(x, order, 1)
        origin, span = frame or grid.frame(backend, x)
        return cls(x, grid.basis(backend, x, origin, span), order, origin, span)

    def in_order(self, backend: Backend, values: Array) -> Array:
        """Permute the values of each series as its points were."""
        return values if self.order is None else backend.xp.take_along_axis(values, self.order, 1)

    def as_given(self, backend: Backend, values: Array) -> Array:
        """Undo `in_order`."""
        if self.order is None:
            return values
        out = backend.xp.empty_like(values)
        out[backend.xp.arange(len(values))[:, None], self.order] = values
        return out
