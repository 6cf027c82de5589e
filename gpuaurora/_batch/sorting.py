"""A quick stable sort of keys on the host."""

import numpy as np

from gpuaurora._types import Array


def stable_order(keys: Array) -> tuple[Array, Array]:
    """The stable argsort of `keys`, and the sorted keys.

    NumPy's stable argsort is much slower than its sort of integers. So each key's rank goes in the high bits of an
    integer and its position in the low bits, and those integers are sorted.
    """
    n, bits = len(keys), len(keys).bit_length()
    sorted_keys = None
    if keys.dtype.kind in "iu" and (span := int(keys.max()) - int(least := keys.min())) < 2 ** (63 - bits):
        kind = np.uint32 if span < 2 ** (32 - bits) else np.int64
        ranks, places = np.subtract(keys, least, dtype=kind, casting="unsafe"), np.arange(n, dtype=kind)
    else:
        places = np.argsort(keys)
        sorted_keys = keys.take(places)
        ranks = np.concatenate(
            [[0], np.cumsum((sorted_keys[1:] != sorted_keys[:-1]) & (sorted_keys[:-1] == sorted_keys[:-1]))]
        )
    ranks <<= bits
    ranks |= places
    ranks.sort()
    order = np.bitwise_and(ranks, 2**bits - 1, dtype=np.int64)
    ranks >>= bits
    return order, np.add(ranks, least, dtype=keys.dtype, casting="unsafe") if sorted_keys is None else sorted_keys
