"""Error-free transformations and double-double arithmetic, in NumPy."""

import numpy as np

from gpuaurora._types import Array

Pair = tuple[Array, Array]  # a double-double number, hi + lo


def two_sum(a: Array, b: Array) -> Pair:
    """Knuth's TwoSum: ``hi = fl(a + b)`` and ``hi + lo = a + b`` exactly."""
    hi = a + b
    kept = hi - a
    return hi, (a - (hi - kept)) + (b - kept)


def _halves(a: Array) -> Pair:
    """Split `a` into two halves of 26 bits. Rounding the bit pattern avoids the overflow in Veltkamp's split."""
    hi = ((a.view(np.int64) + 2**26) & -(2**27)).view(float)
    return hi, a - hi


def two_product(a: Array, b: Array) -> Pair:
    """Dekker's TwoProduct: ``hi = fl(a b)`` and ``hi + lo = a b`` exactly, barring underflow and overflow."""
    (a_hi, a_lo), (b_hi, b_lo) = _halves(a), _halves(b)
    hi = a * b
    return hi, ((a_hi * b_hi - hi) + a_hi * b_lo + a_lo * b_hi) + a_lo * b_lo


def add(a: Pair, b: Pair) -> Pair:
    hi, lost = two_sum(a[0], b[0])
    return hi, lost + (a[1] + b[1])


def times(a: Pair, b: Array) -> Pair:
    hi, lost = two_product(a[0], b)
    return hi, lost + a[1] * b


def multiply(a: Pair, b: Pair) -> Pair:
    hi, lo = times(a, b[0])
    return hi, lo + a[0] * b[1]


def running_sum(terms: Array, axis: int = -1) -> tuple[Array, Array]:
    """The recursive sum along `axis`, and the rounding error of each addition, along the last axis."""
    terms, sums = terms.swapaxes(axis, -1), terms.cumsum(axis).swapaxes(axis, -1)
    return sums[..., -1], two_sum(sums[..., :-1], terms[..., 1:])[1]


def total(terms: Pair, axis: int = -1) -> Pair:
    """The double-double sum over one of the last two axes.

    NumPy's order of summation follows the strides, so models must be on the first axis for results not to depend on the
    batch.
    """
    if not terms[0].shape[axis]:
        return terms[0].sum(axis), terms[1].sum(axis)
    hi, lost = running_sum(terms[0], axis)
    return two_sum(hi, lost.sum(-1) + terms[1].sum(axis))
