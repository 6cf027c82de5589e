"""Sums and products that keep their rounding errors."""

import numpy as np

from gpuaurora._types import Array

Pair = tuple[Array, Array]  # stands for hi + lo


def two_sum(a: Array, b: Array) -> Pair:
    total = a + b
    kept = total - a
    return total, (a - (total - kept)) + (b - kept)


def halves(a: Array) -> Pair:
    """Rounds to 26 bits in integer arithmetic, which cannot overflow as Veltkamp's product does."""
    hi = ((a.view(np.int64) + 2**26) & -(2**27)).view(float)
    return hi, a - hi


def two_product(a: Array, b: Array) -> Pair:
    (a_hi, a_lo), (b_hi, b_lo) = halves(a), halves(b)
    product = a * b
    return product, ((a_hi * b_hi - product) + a_hi * b_lo + a_lo * b_hi) + a_lo * b_lo


def power_above(x: Array) -> Array:
    """The least power of two over ``|x|``, or 1 for 0."""
    return np.ldexp(1.0, np.frexp(x)[1])


def shortened(values: Array, total: Array) -> Array:
    """Rounded so that any of them whose sizes add up to `total` give an exact inner product with 27-bit integers."""
    offset = power_above(total) * (1.5 * 2.0**26)
    rounded = values + offset
    rounded -= offset
    return rounded


def split(x: Array, bound: Array | float, bits: int, levels: int) -> tuple[list[Array], list[Array]]:
    """Cut `x`, which is at most the power of two `bound`, into `levels` pieces of `bits` bits each.

    Returns the pieces, and what is left of `x` after 0, 1, ... of them.
    """
    pieces, left = [], [x]
    for level in range(1, levels + 1):
        offset = bound * (1.5 * 2.0 ** (52 - bits * level))
        piece = left[-1] + offset
        piece -= offset
        pieces.append(piece)
        left.append(left[-1] - piece)
    return pieces, left


def split_product(matrix: list[Array], vector: Pair, bound: Array, bits: int) -> Pair:
    """``vector @ matrix`` in two doubles, from matrix products that are exact (Ozaki's scheme).

    `matrix` is the pieces of a ``(models or 1, k, m)`` stack and then what is left of it. The products of two pieces
    that are equally far down share a unit, and add without error; only the products beyond the last level round.
    """
    levels = len(matrix) - 1
    pieces, left = split(vector[0], bound, bits, levels)
    totals = None
    for depth, part in enumerate(matrix):
        products = np.stack([*pieces[: levels - depth], left[levels - depth] + vector[1]], axis=1) @ part
        if totals is None:
            totals = products
        else:
            totals[:, depth:] += products
    assert totals is not None
    hi, lo = two_sum(totals[:, 0], totals[:, 1])
    for level in range(2, levels + 1):
        hi, lost = two_sum(hi, totals[:, level])
        lo += lost
    return hi, lo
