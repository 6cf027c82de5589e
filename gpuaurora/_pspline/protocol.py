"""The primitives of splines. Each device has a module that provides them, as ``backend.bands``."""

from typing import Protocol

from gpuaurora._pspline.records import Basis
from gpuaurora._pspline.records import Solved
from gpuaurora._pspline.records import Sweep
from gpuaurora._pspline.records import Triangles
from gpuaurora._types import Array


class BandPrimitives(Protocol):
    """Arrays have the series along their first axis, which has length 1 where they share it."""

    PIECE: int  # the rows of a tall series that are folded at a time. The last bits of its answer depend on this.

    def nonzero_splines(self, x: Array, knots: Array, degree: int) -> tuple[Array, Array]:
        """The `first` and the `values` of a Basis, for a vector `x` that is in range, and not empty."""

    def fold(self, basis: Basis, y: Array, weights: Array | None, count: int, k: int, omit: bool) -> Triangles:
        """The triangle of each series' rows, which are in order of `first`. With `omit`, a NaN drops its row."""

    def merge(self, basis: Basis, y: Array, weights: Array, k: int) -> Triangles:
        """`fold` for each series' own rows of other triangles, which unlike B-splines need not sum to 1."""

    def sweep(self, triangles: Triangles, lam: Array, order: int, rates: bool) -> Sweep:
        """Rotate in the rows of ``sqrt(lam) D``, for ``lam (trials, count)``. A NaN there costs nothing."""

    def solve(self, triangles: Triangles, lam: Array, order: int, rates: bool) -> Solved:
        """`sweep` for ``lam (count,)``, and then substitute back."""

    def evaluate(self, basis: Basis, coef: Array) -> Array:
        """``(count, n)``: the sum over i of ``values[i] coef[first + i]``."""
