"""Checks for `lr_test` that two fits were made on the same data. Fits keep no rows, so summaries are compared."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuaurora._device.backend import Backend
from gpuaurora._glm.distributions import GaussianDistribution
from gpuaurora._layouts.row_matching import ByColumn
from gpuaurora._results import nesting
from gpuaurora._results.curve import CurveFit
from gpuaurora._results.fit import Fit
from gpuaurora._results.generalised import GLMFit
from gpuaurora._status import FitWarning, Status, callers_level
from gpuaurora._types import Array

_ROWS = "were fitted to different numbers of rows (fit both to the rows that have all of the full model's columns)"
_ROWS_OF_SCAN = (
    "were fitted to different numbers of rows (each model of a scan omits its own gaps, so each needs a reduced model "
    "without those rows: fit that with weights=~np.isnan(columns), or weights=columns != missing)"
)
_PREMISES = {
    "_total_weight": "have different weights (give both fits the same)",
    "theta": "have different thetas (estimate theta in both fits, or fix it at the same value)",
}
_RESPONSES = "have different responses (fit both to the same y, on the same scale, with the same gaps and weights)"
_OFFSETS = "have an offset in the full model alone (give the reduced model the same, or zeros if none is meant)"
_OTHER_COLUMNS = (
    "are not nested, since the full model's columns do not span the reduced model's (add the reduced model's terms to "
    "the full one, or compare the two by aic)"
)
_NOT_NESTED = "fit better in the reduced model, so it is not nested in the full one (compare their columns and offsets)"
_WORSE_CURVE = "fit better in the reduced model: it is not nested, or the full curve needs another p0"


def _subtracted_offset(fit: Any) -> bool:
    """Whether this is a least-squares fit of ``y - offset`` from a formula. Nested models may differ in offset."""
    return not isinstance(fit, GLMFit) and hasattr(fit, "_origin") and "offset" in fit._origin.model.beside


def check_responses(full: Any, reduced: Any) -> None:
    """Raise if both fits came from formulas, and name different responses."""
    one, other = (getattr(fit, "_response", None) for fit in (full, reduced))
    if one is not None and other is not None and one != other:
        raise ValueError(f"the fits have different responses, {one!r} in full and {other!r} in reduced: use the same")


def check_errors(full: Fit) -> None:
    """Warn if `full` has a robust covariance: a likelihood ratio assumes that the model's variance is right."""
    if full.cov_type != "nonrobust":
        message = (
            f"lr_test takes the model's variance as right, and makes no use of cov_type={full.cov_type!r}: "
            "full.wald_test gives a robust test."
        )
        warnings.warn(message, FitWarning, stacklevel=callers_level())


def _summaries(fit: Any) -> dict[str, tuple[Array, Array]]:
    """Statistics of the weighted response alone, as ``name: (value, tolerance)``. A value is NaN where unknown.

    The tolerances are empirical margins for numerical error, not derived bounds.
    """
    xp = fit._xp
    if _subtracted_offset(fit):
        return {}
    if fit._kept is not None:
        stored = {
            name: fit._stored[f"response {name}"] for name in ("norm", "mean") if f"response {name}" in fit._stored
        }
        return {name: (value, 1e-7 * abs(value)) for name, value in stored.items()}
    if isinstance(fit, CurveFit):
        norm = xp.sqrt(fit._of_data("squares"))
        return {"norm": (norm, 1e-7 * norm)}
    if not isinstance(fit, GLMFit):
        norm, root_tss, constant = (
            fit._of_estimate("response"),
            fit._of_estimate("total"),
            fit._of_factor("constant") > 0,
        )
        error = 1e-6 * root_tss + 1e-11 * norm
        mean = xp.where(constant, fit._of_estimate("center"), np.nan), error / fit._of_factor("ones")
        # A total sum of squares from cross products, y'y - n mean^2, has an error proportional to norm^2. Its square
        # root therefore has one proportional to norm^2 / root_tss.
        about_mean = xp.where(constant, root_tss, np.nan), error + 1e-13 * norm * (norm / root_tss)
        return {"norm": (norm, error), "mean": mean, "root of null deviance": about_mean}
    mean = fit._of_iterate("mean")
    found = {"mean": (mean, 1e-7 * mean)}
    if is_normal := isinstance(fit._scheme.distribution, GaussianDistribution):
        norm = fit._of_iterate("unit") * xp.sqrt(fit._of_iterate("nobs"))
        norm = xp.where(norm > 0, norm, np.nan)  # its square may have underflowed
        found = {"norm": (norm, 1e-7 * norm), "mean": (mean, 1e-7 * norm / xp.sqrt(fit._total_weight))}
    if not fit._scheme.has_offset and not fit._scheme.estimates_theta:
        root = xp.sqrt(xp.where(fit._of_iterate("constant") > 0, fit.null_deviance, np.nan))
        size = norm if is_normal else fit._of_iterate("unit") * xp.sqrt(fit._of_iterate("nobs"))
        found["root of null deviance"] = root, 1e-6 * root + 1e-7 * size
    return found


def _differences(backend: Backend, full: Fit, reduced: Fit) -> Iterator[tuple[str, Array]]:
    """Yield ``(message, mask of the pairs of models)`` for each way in which the data may differ."""
    put = backend.put
    yield _ROWS_OF_SCAN if isinstance(full._matching, ByColumn) else _ROWS, put(full.nobs) != put(reduced.nobs)
    for name in full._must_match(reduced):
        one, other = (put(getattr(fit, name)) for fit in (full, reduced))
        yield _PREMISES[name], ~((one == other) | (abs(one - other) <= 1e-9 * backend.xp.minimum(one, other)))
    with full._backend.activate():
        ours = _summaries(full)
    with reduced._backend.activate():
        theirs = _summaries(reduced)
    differs: Array = False
    for name in ours.keys() & theirs.keys():
        one, error, other, other_error = map(put, (*ours[name], *theirs[name]))
        differs = differs | (abs(one - other) > error + other_error)
    yield _RESPONSES, differs
    if isinstance(full, GLMFit) and isinstance(reduced, GLMFit):
        # The reverse is valid: an offset in the reduced model alone fixes a coefficient of the full one.
        yield _OFFSETS, full._scheme.has_offset and not reduced._scheme.has_offset


def agree(backend: Backend, full: Fit, reduced: Fit, worse: Array) -> Array:
    """A mask of the pairs in which both models were fitted, apparently to the same data. Warns of those that differ.

    `worse` marks the pairs whose full model fits worse than the reduced one. Each pair counts under the first cause
    that applies. The columns come last, since only fits of the same data can show that those are not nested.
    """
    one, other = (backend.put(fit.status) for fit in (full, reduced))
    alike = (one != Status.TOO_FEW_ROWS.value) & (one != Status.INVALID_DATA.value)
    alike = alike & (other != Status.TOO_FEW_ROWS.value) & (other != Status.INVALID_DATA.value)
    found, not_nested = [], _WORSE_CURVE if isinstance(full, CurveFit) else _NOT_NESTED
    for cause, known in (*_differences(backend, full, reduced), (not_nested, worse), (_OTHER_COLUMNS, None)):
        differs = nesting.disproved(backend, full, reduced, alike) if known is None else known
        if count := int(backend.xp.count_nonzero(alike & differs)):
            found.append(f"{count:,} {cause}")
            alike = alike & ~differs
    if found:
        message = f"lr_test is NaN for pairs of models that cannot be compared. Of {alike.size:,}, {'; '.join(found)}."
        warnings.warn(message, FitWarning, stacklevel=callers_level())
    return alike
