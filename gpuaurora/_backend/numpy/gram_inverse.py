"""From cross products of about 75 bits to an inverse factor that is at least as accurate as Householder's.

Cholesky in one double gives a first W. The products then show how far ``W' G W`` is from the identity, and Newton's
method removes that error.
"""

from typing import NamedTuple

import numpy as np

from gpuaurora import _rules as rules
from gpuaurora._backend.numpy.compensated import Pair, shortened
from gpuaurora._backend.numpy.stacks import Across, Each, Stacks, lost_pivot
from gpuaurora._types import Array

MOST_CORRECTIONS = 4
NARROW_PRODUCTS = 5  # columns; beyond, BLAS multiplies two matrices faster than a loop across the models


class Inverse(NamedTuple):
    root: Array  # W, with zeros for the columns that are left out
    variances: Array  # the squared norms of its rows
    frobenius: Array  # on unit-norm columns; infinite if W could not be found


def _measured(stacks: Stacks, root: Array, squares: Array) -> Inverse:
    variances = stacks.inner(root, root)
    return Inverse(root, variances, np.sqrt(stacks.inner(variances, squares)))


def _first(stacks: Stacks, G: Array, squares: Array, kept: Array) -> Inverse:
    if kept.all():
        return _measured(stacks, stacks.inverse_root(G), squares)
    masked = np.where(kept[:, None] & kept[..., None], G, np.eye(G.shape[-1]))
    root = stacks.inverse_root(stacks.arranged(masked))
    root *= kept[:, None]
    return _measured(stacks, root, squares)


def _correct(G: Pair, inverse: Inverse, kept: Array, due: Array) -> Array:
    """One Newton step on ``W' G W = I``, in place, for the models that are `due`. Returns its squared sizes."""
    p, most = kept.shape[1], 2 * np.count_nonzero(due) > len(due)
    stacks, at = Across if p <= NARROW_PRODUCTS else Each, slice(None) if most else np.flatnonzero(due)
    top, rest, root, variances = (stacks.arranged(array[at]) for array in (*G, inverse.root, inverse.variances))
    short = shortened(root, np.sqrt(stacks.inner(variances, np.full(p, float(p))))[:, None, None])
    product = stacks.times(top, root - short)
    product += stacks.times(rest, root)
    product += stacks.times(top, short)
    error = stacks.times(root.mT, product)
    np.einsum("mii->mi", error)[...] -= kept[at]
    error *= np.tri(p).T - np.eye(p) / 2
    count = len(due[at])
    if most and not due.all():
        error *= due[:, None, None]
    inverse.root[at] = (root - stacks.times(root, error))[:count]
    error = error.reshape(len(error), -1, order="A")
    return stacks.inner(error, error)[:count][due[at]]


def invert(stacks: Stacks, G: Pair, squares: Array, kept: Array) -> Inverse:
    """Of Gram matrices with these diagonals, as a top part and the rest. Clears `kept` where a column seems aliased."""
    whole = G[0] + G[1]
    inverse = _first(stacks, whole, squares, kept)
    if not inverse.frobenius.max() <= rules.GRAM_LIMIT:
        lengths = stacks.apply((inverse.root * inverse.root).mT, squares)
        # A column that is too nearly dependent, and yet has a pivot that is not lost, is a case for QR.
        too_long = ~(lengths <= rules.GRAM_LIMIT**2)
        hopeless = (too_long & (lengths * lost_pivot(kept.shape[1]) < 0.7)).any(axis=1)
        kept &= ~(too_long | hopeless[:, None])
        if hopeless.all():
            return inverse._replace(frobenius=np.full(len(kept), np.inf))
        inverse = _first(stacks, whole, squares, kept)
        inverse.frobenius[hopeless] = np.inf
    due = inverse.frobenius <= rules.GRAM_LIMIT
    if stacks is Across:  # which raises no pivot of a sound model
        due &= ~rules.gram_suffices(inverse.frobenius, kept.shape[1] if kept.all() else kept.sum(axis=1))
    if not due.any():
        return inverse
    for _ in range(MOST_CORRECTIONS):
        # A step leaves about its own square, and QR would leave eps times the condition number.
        due[due] = ~(_correct(G, inverse, kept, due) <= rules.EPS / 4 * inverse.frobenius[due])
        if not due.any():
            break
    inverse = _measured(stacks, inverse.root, squares)
    inverse.frobenius[due] = np.inf
    return inverse
