"""What a minimiser returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class OptimizationResult:
    """The outcome of a minimisation.

    For a batch, `x`, `fun`, `grad`, `hess`, `success`, `message` and `nit` have one entry for each problem, and the
    other counts are totals.

    Attributes
    ----------
    x : (p,) or (B, p) array
        The last point reached, in float64 and in the library of the start.
    fun : float or (B,) array
        The loss there.
    grad, hess : array or None
        The derivatives of the loss there, from the methods that have them.
    success : bool or (B,) array
        Whether the search converged. A search that only stalled has not.
    message : str, or a NumPy array of them
        Why the search stopped, and what to try if it failed.
    nit : int or (B,) array
        Updates of `x`.
    nfev, njev, nhev : int
        Calls of the loss, those for differences included; gradients computed; Hessians computed.
    backtrack_iterations : int
        Halvings of a step.
    condition_number : float or None
        For a single problem, the largest seen: of the Hessian, or of the weighted normal equations.
    """

    x: Any
    fun: Any
    grad: Any = None
    hess: Any = None
    success: Any = True
    message: Any = "Optimization terminated successfully"
    nit: Any = 0
    nfev: int = 0
    njev: int = 0
    nhev: int = 0
    backtrack_iterations: int = 0
    condition_number: float | None = None


def worst_condition(so_far: float | None, symmetric: np.ndarray) -> float:
    """The larger of `so_far` and a matrix's condition number, which is infinite if an entry is not finite."""
    sizes = abs(np.linalg.eigvalsh(symmetric)).tolist() if np.isfinite(symmetric).all() else [0.0]
    return max(so_far or 1.0, max(sizes) / min(sizes) if min(sizes) else np.inf)
