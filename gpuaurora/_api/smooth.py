"""The public smoothing call."""

from collections.abc import Hashable, Iterable

from gpuaurora._api.fitting_call import fitting_call
from gpuaurora._batch.arguments import as_array, broadcast_batch, one_of, whole_number
from gpuaurora._batch.broadcasting import is_shared
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._execution.chunk_size import ChunkSize
from gpuaurora._execution.plan import FitChunk, Plan, check_common_options
from gpuaurora._interop.boundary import any_library
from gpuaurora._pspline.basis import Grid, SortedPoints, checked_knots
from gpuaurora._pspline.fit import SmoothOptions, fit_smooth
from gpuaurora._results.dates import counts_days
from gpuaurora._results.smooth import SmoothFit
from gpuaurora._types import Array, ArrayLike

_HIGHEST_DEGREE_AND_ORDER = 5  # a thread holds an R factor of about that many columns in registers
_LONGEST_ROW_CHUNK = 2**21  # the most rows that a large basis can raise a long series' row chunk to
_MOST_BASIS_FUNCTIONS = 100_000  # the banded factorisation of a series is sequential in its columns
_SHORT_SERIES = 240  # points. Up to here the default basis has at least one function for each
# A bound on n_basis^order, the order of the condition number of D. A very stiff fit then keeps five or six digits.
_WORST_PENALTY_CONDITION = 1e12


@any_library
@counts_days
@fitting_call
def smooth(
    x: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    n_basis: int | None = None,
    degree: int = 3,
    order: int = 2,
    lam: str | ArrayLike = "auto",
    knots: ArrayLike | None = None,
    dim: Hashable | None = None,
    nan_policy: str = "omit",
    min_rows: int = 1,
    keep: Iterable[str] | None = None,
    on_status: str = "warn",
    device: str | None = None,
    progress: bool | None = None,
) -> Plan[SmoothFit]:
    """Fit a P-spline to each series: minimise ``sum(w (y - B b)^2) + lam |D b|^2``.

    Parameters
    ----------
    x : (n,) or (..., n) array
        The points, in any order: numbers, or dates or durations, which count in days. Leading axes of `x`, `y`,
        `weights` and `lam` broadcast to the batch shape.
    y : (..., n) array
        The series, with NaN for gaps.
    weights : (..., n) array, optional
        Precision weights. A row of weight 0 counts nowhere, whatever it holds, but has a fitted value.
    n_basis : int, optional
        The number of B-splines. By default it is the first of 20, 30, 40, 60, 80, 120, ... that is at least ``0.6 n``
        and ``min(n, 240)``, or the most that is allowed. Their knots are equally spaced, with those numbered `degree`
        and `n_basis` at the least and the greatest finite `x` of the series. Rows with NaN in `y` count towards that
        range, and rows of weight 0 do not. If the basis and `lam` are both left to be chosen, a series that bends
        where its points crowd between two knots is ``NOT_CONVERGED``: pass `knots`, or transform `x`. On
        the default basis, a gap too long to bridge from the slopes at its edges is bridged nearly straight.
    degree, order : int
        The degree of the B-splines, and the order of the differences D. Each is at most 5, and ``n_basis ** order``
        at most 1e12.
    lam : "auto", "reml", "gcv", number, or (...) array
        The smoothing parameter, from 0 to infinity; or the criterion whose lowest minimum chooses it for each series.
        ``"auto"`` is REML, unless GCV shows that a rougher curve predicts far better, as when REML takes a short
        cycle for noise.
    knots : (n_basis + degree + 1,) array, optional
        All the knots, for every series. `n_basis` then follows from them. Beside dates they are dates too, or days
        since `SmoothFit.origin`.
    nan_policy : {"omit", "propagate", "raise"}
        What a NaN does: drop its row from that series, make the series ``INVALID_DATA``, or raise `ValueError`.
    dim, min_rows, keep, on_status, device, progress
        As for `lstsq`.

    Returns
    -------
    SmoothFit
        In float64, in the library and on the device of the inputs; NumPy's for lists and frames.
        Dask arrays give a lazy fit, whose fields are Dask arrays.

    Examples
    --------
    >>> import numpy as np
    >>> import gpuaurora as ga
    >>> fit = ga.smooth([0, 1, 2, 3, 4], [[1, 3, np.nan, 7, 9], [4, np.nan, 2, 1, 0]])
    >>> fit.fitted[:, 1:3].round(9)
    array([[3., 5.],
           [3., 2.]])
    """
    common = check_common_options(SmoothFit, nan_policy, keep, on_status, device, progress)
    if isinstance(lam, str):
        one_of("lam, if it is not a number,", lam := lam.lower(), ("auto", "reml", "gcv"))
    else:
        lam = _lambdas(lam)
    each = None if isinstance(lam, str | float) else lam
    rows = _as_rows(x, y, weights, each, nan_policy == "omit")
    order = _degree_or_order("order", order)
    grid = _grid(n_basis, _degree_or_order("degree", degree), order, knots, rows.n)
    fitted = common.keep is None or "fitted" in common.keep
    options = SmoothOptions(grid, order, lam if each is None else None, whole_number("min_rows", min_rows, 1), fitted)
    options.default_basis = n_basis is None and knots is None
    shares_x = is_shared(rows.X, 2)
    # Rough costs, for choosing a device: evaluating each series' own basis, and searching for lambda.
    effort = (1 if shares_x else 14) + grid.n_basis * (80 if isinstance(lam, str) else 4) / max(rows.n, 1)

    def prepare(backend: Backend, rows: Rows, shares_design: bool) -> FitChunk:
        shared = None
        if shares_x and rows.reader is None:
            with backend.activate():
                shared = SortedPoints.of(backend, rows.X[(0,) * (rows.X.ndim - 2)].T, grid)
        return lambda chunk: fit_smooth(backend, chunk, options, shared)

    def chunk_size(backend: Backend, rows: Rows) -> ChunkSize:
        """Scratch is estimated from the points, the basis and the search for lambda. Long series go in row chunks."""
        row_chunk = max(backend.series_chunk, min(128 * grid.n_basis, _LONGEST_ROW_CHUNK))
        tall = rows.n > 2 * row_chunk and rows.count > 0
        n = row_chunk if tall else rows.n
        search = ((500 if lam == "auto" else 300) + (weights is not None) * (300 + n)) if isinstance(lam, str) else 0
        doubles = n * (1 if shares_x else 16) + grid.n_basis * 16 + search
        most_models = max(8 * backend.scratch_size // doubles, 1)
        return ChunkSize(doubles, 1 if tall and not shares_x else most_models, row_chunk if tall else None)

    return Plan(SmoothFit, rows, common, prepare, {"order": order, "_grid": grid}, effort, chunk_size=chunk_size)


def _degree_or_order(name: str, value: int) -> int:
    if whole_number(name, value, 0) > _HIGHEST_DEGREE_AND_ORDER:
        raise ValueError(f"{name} must be at most {_HIGHEST_DEGREE_AND_ORDER}, not {value}")
    return int(value)


def _default_n_basis(n: int) -> int:
    """The first of 20, 30, 40, 60, 80, 120, ... that is at least ``0.6 n`` and ``min(n, 240)``.

    A cycle of four points needs over ``n / 2`` functions, and lambda, not the basis, should limit the curve. The steps
    give series of similar lengths the same basis, so that their lambdas are comparable.
    """
    count, least = 20, max(min(n, _SHORT_SERIES), 3 * n / 5)
    while count * 3 // 2 < least:
        count *= 2
    return count if count >= least else count * 3 // 2


def _grid(n_basis: int | None, degree: int, order: int, knots: ArrayLike | None, n: int) -> Grid:
    given = None if knots is None else Grid(checked_knots(knots, degree), degree, 1, False)
    stable = int(_WORST_PENALTY_CONDITION ** (1 / max(order, 1)) + 1e-6)
    if given is not None:
        count = given.n_basis
    elif n_basis is None:
        count = min(_default_n_basis(n), _MOST_BASIS_FUNCTIONS, stable)
    else:
        count = whole_number("n_basis", n_basis, degree + 1)
    if count > _MOST_BASIS_FUNCTIONS:
        raise ValueError(
            f"smooth takes at most {_MOST_BASIS_FUNCTIONS:,} functions, not {count:,}; "
            "gpuaurora.optimization.solve_sparse_penalized_ls takes any number"
        )
    if count <= order:
        raise ValueError(f"differences of order {order} need more than {count} functions: raise n_basis")
    if count > stable:
        raise ValueError(
            f"differences of order {order} take at most {stable:,} functions, since rounding would swamp them, and "
            f"there are {count:,}: lower order or n_basis"
        )
    return given or Grid.uniform(count, degree)


def _lambdas(value: ArrayLike) -> Array | float:
    """Check `lam`. A NaN in an array invalidates only its own series, so another fit's `lam` can be passed on."""
    lam = as_array(value, "lam")
    if (lam < 0).any() if lam.ndim else not float(lam) >= 0:
        found = "has a negative entry" if lam.ndim else f"is {value!r}"
        raise ValueError(f'lam must be "auto", "reml", "gcv" or at least 0, but {found}')
    return lam if lam.ndim else float(lam)


def _as_rows(x: ArrayLike, y: ArrayLike, weights: ArrayLike | None, lam: Array | None, omit: bool) -> Rows:
    x, y = as_array(x, "x", streamed=True), as_array(y, "y", streamed=True)
    weights = None if weights is None else as_array(weights, "weights", streamed=True)
    if not x.ndim:
        raise ValueError("x must have shape (n,) or (..., n), but is a single number")
    for name, array in ("y", y), ("weights", weights):
        if array is not None and array.shape[-1:] != x.shape[-1:]:
            mend = ""
            if x.shape == (*array.shape[-1:], 1):
                mend = ": pass x.ravel()"
            elif array.shape[-2:-1] == x.shape[-1:]:
                mend = f": pass {name}.ravel()" if array.shape[1:] == (1,) else f": pass {name}.swapaxes(-1, -2)"
                mend = mend.replace("swapaxes(-1, -2)", "T") if array.ndim == 2 else mend
            raise ValueError(
                f"{name} has shape {array.shape} and x has shape {x.shape}, but the last axis of both must be the "
                f"points{mend}"
            )
    batch = broadcast_batch(x=(x, 1), y=(y, 1), weights=(weights, 1), lam=(lam, 0))
    return Rows(x[..., None], y, weights, batch, omit, lam=None if lam is None else lam[..., None])
