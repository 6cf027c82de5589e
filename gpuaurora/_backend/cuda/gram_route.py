"""Which models the Gram kernel may fit by default. It sums in one double, so only nearly orthogonal columns qualify."""

import cupy

from gpuaurora import _rules as rules
from gpuaurora._records import Settings, Solution, layouts
from gpuaurora._rows import Rows
from gpuaurora._status import Pending, Status
from gpuaurora._types import Array

# With fewer columns, Cholesky saves less over QR than a failed attempt costs.
WIDTHS = range(32, 65)
MOST_ROWS = 4096  # the most that were measured
SAMPLE_ROWS = 64


def suits(rows: Rows, settings: Settings) -> bool:
    """Whether the shape and the options allow it. With fewer rows, even independent columns are too correlated."""
    whole_rows = rows.plain and rows.pieces is None and rows.weights is None and not rows.omit
    return whole_rows and rows.p in WIDTHS and 8 * rows.p <= rows.n <= MOST_ROWS and settings.refine


def look_promising(rows: Rows) -> Array:
    """Flags for the models whose first rows show few pairs of columns that agree in sign.

    This spares uncentred and correlated designs an attempt that would fail. Signs are summed exactly, so the choice
    does not depend on how cuBLAS treats the batch.
    """
    sample = rows.per_model(cupy, rows.X[..., :SAMPLE_ROWS, :], 2)
    signs = (sample > 0).astype(cupy.float32) - (sample < 0)
    agreement = signs.transpose(0, 2, 1) @ signs
    counts = agreement.diagonal(axis1=1, axis2=2)
    alike = agreement * agreement > 0.25 * counts[:, :, None] * counts[:, None, :]
    return alike.sum(axis=(1, 2)) < rows.p + rows.p // 2


def withdraw_unproved(rows: Rows, solution: Solution, settings: Settings) -> None:
    """Give RETRY to the models that were solved from a Gram matrix, unless QR could have done no better."""
    F, at = layouts(rows.p).factor, slice(None) if rows.models is None else rows.models
    frobenius, constant = solution.factor[at, F.frobenius], solution.factor[at, F.constant]
    # The Gram matrix resolves a constant to 7 digits, which can only prove that there is none.
    has_ones = rows.per_model(cupy, (rows.X[..., 0] == 1).all(axis=-1), 0)
    proved = rules.gram_suffices(frobenius, rows.p) & (frobenius * settings.tol < 0.5) & (has_ones == (constant > 0))
    withdrawn = (solution.factor[at, F.status] == Status.OK.value) & ~proved
    solution.status[at] = cupy.where(withdrawn, cupy.int8(Pending.RETRY), solution.status[at])
    solution.seen[Pending.RETRY] |= withdrawn.any()
