"""Proofs for `lr_test` that the reduced model's columns do not lie in the span of the full model's.

Names prove nothing, since ``x`` is nested in ``poly(x, 2)``, and a region in its sites. Tolerances are wide enough for
columns that were rounded to float32.
"""

import zlib
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._device.backend import Backend
from gpuaurora._results.curve import CurveFit
from gpuaurora._results.fit import Fit
from gpuaurora._results.generalised import GLMFit
from gpuaurora._types import Array

_SAMPLED_ROWS = 256
_SEARCHED_ROWS = 2**16  # for the largest group


class DesignSample(NamedTuple):
    """Some rows of one model's design."""

    X: Array
    checksum: int  # of their places and responses, so that it differs for other rows


def sample_design(arrays: dict[str, Array], groups: Array | None) -> DesignSample:
    """Evenly spaced rows that a formula's fit uses. With `groups`, a number for each row, they are of one group."""
    X = arrays["X"]
    rows = np.arange(0, len(X), len(X) // _SAMPLED_ROWS + 1)
    if groups is not None and len(X):
        rows = np.flatnonzero(groups[:_SEARCHED_ROWS] == np.bincount(groups[:_SEARCHED_ROWS] + 1).argmax() - 1)
        rows = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    y, weights = (arrays[name][rows] if name in arrays else np.ones(len(rows)) for name in ("y", "weights"))
    used = np.isfinite(X[rows]).all(axis=1) & np.isfinite(y) & (weights > 0)
    return DesignSample(X[rows[used]].astype(float), zlib.crc32(np.append(rows[used], y[used]).tobytes()))


def _left_over(columns: Array, basis: Array) -> Array:
    """The norm of what `basis` leaves of each column. QR drops no direction, however ill-conditioned that is."""
    Q = np.linalg.qr(basis)[0]
    return np.linalg.norm(columns - Q @ (Q.T @ columns), axis=0)


def _by_sampled_rows(full: Any, reduced: Any) -> bool:
    more, fewer = (getattr(fit, "_design_sample", None) for fit in (full, reduced))
    if more is None or fewer is None or more.checksum != fewer.checksum or len(more.X) <= more.X.shape[1]:
        return False
    spread, size = (np.linalg.norm(X, axis=0) for X in (fewer.X - fewer.X.mean(axis=0), fewer.X))
    return bool((_left_over(fewer.X, more.X) > 1e-3 * spread + 1e-6 * size).any())


def _by_coefficients(backend: Backend, full: Fit, reduced: Fit, alike: Array) -> bool:
    """For least squares on a shared design, one matrix maps all models' coefficients to a nested design's."""
    for fit in (full, reduced):
        if isinstance(fit, GLMFit) or fit._kept or fit._of_factor("rank").size != 1 or fit.shape != alike.shape:
            return False
        if hasattr(fit, "_origin"):  # it may have subtracted an offset, and its sampled rows say more
            return False
    models = backend.xp.flatnonzero(alike)[: 2 * full._p + 30]
    if len(models) <= full._p:
        return False
    more, fewer, errors = (
        backend.get(backend.put(values).reshape(alike.size, -1)[models])
        for values in (full.coef, reduced.coef, reduced.stderr)
    )
    errors, size = (np.linalg.norm(values, axis=0) for values in (errors, fewer))
    return bool((_left_over(fewer, more) > 1e-2 * errors + 1e-6 * size).any())


def _spans_constant(fit: Fit) -> Array:
    with fit._backend.activate():
        return (fit._of_iterate("constant") if isinstance(fit, GLMFit) else fit._of_factor("constant")) > 0


def disproved(backend: Backend, full: Fit, reduced: Fit, alike: Array) -> Array:
    """A mask of the pairs of models that are not nested. `alike` marks those that were fitted to the same data."""
    if isinstance(full, CurveFit) or isinstance(reduced, CurveFit):
        return False
    if _by_sampled_rows(full, reduced) or _by_coefficients(backend, full, reduced, alike):
        return True
    if full._kept or reduced._kept:
        return False
    return backend.put(_spans_constant(reduced)) & ~backend.put(_spans_constant(full))
