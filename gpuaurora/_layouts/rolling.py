"""A model for the window that ends at each row."""

import math
import numbers
import warnings
from dataclasses import replace
from datetime import timedelta
from fractions import Fraction
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import whole_number
from gpuaurora._batch.axes import times_of
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.deferred import in_memory
from gpuaurora._device.host import NUMPY
from gpuaurora._interop.boundary import built_from_any_library
from gpuaurora._layouts.base import Arrangement, Layout
from gpuaurora._layouts.groups import check_labels
from gpuaurora._layouts.labels import as_group_keys
from gpuaurora._layouts.row_matching import ByWindow
from gpuaurora._layouts.timeline import Timeline, sort_series, window_bounds
from gpuaurora._layouts.times import as_seconds, as_times
from gpuaurora._status import Status, callers_level
from gpuaurora._types import Array, ArrayLike

HORIZON = 300  # half-lives. An older row, whose weight is under 1e-90, is left out, to keep squared weights in range
_LEAST_HEIGHT = 512  # of windows in time: more than any backend's `short_window`
_FOREVER = 2**63 - 1


@built_from_any_library
class Rolling(Layout):
    """For `over`: one model for each row, fitted to the window that ends there.

    For ``X (..., n, p)``, the batch shape is ``(..., n)``.

    Parameters
    ----------
    window : int, length of time or None
        The rows that a window spans, whether or not they are usable. With a timedelta, or text such as ``"365D"``, it
        has the rows with a time in ``(t - window, t]``, up to its own. None expands from the first row.
    min_rows : int, optional
        The usable rows that a window needs. The default is a `window` of rows, and otherwise `p`.
    groups : (n,) array, optional
        Labels, as for `Groups`. A window then holds only rows of its own label.
    times : (n,) array of dates or durations, optional
        In any order. Windows follow them, and ties keep the order of the rows. A row with no time is in no window.
    halflife : number of rows, or length of time, optional
        In place of `window`: each window expands, and its row of age ``a`` has the weight ``0.5 ** (a / halflife)``.
        `cov` allows for these weights not being precisions.

    Examples
    --------
    >>> import gpuaurora as ga
    >>> X, y = [[1], [1], [1], [1]], [1, 3, 5, 9]
    >>> ga.lstsq(X, y, over=ga.Rolling(2)).coef[:, 0]
    array([nan,  2.,  4.,  7.])
    >>> dates = ["2025-03-06", "2025-03-07", "2025-03-10", "2025-03-11"]
    >>> ga.lstsq(X, y, over=ga.Rolling("3D", times=dates)).coef[:, 0]
    array([1., 2., 5., 7.])
    """

    ragged = overlapping = True

    def __init__(
        self,
        window: int | str | timedelta | np.timedelta64 | None = None,
        min_rows: int | None = None,
        groups: ArrayLike | None = None,
        *,
        times: ArrayLike | None = None,
        halflife: float | str | timedelta | np.timedelta64 | None = None,
    ) -> None:
        if window is not None and halflife is not None:
            raise ValueError("a window with a halflife expands from the first row: give Rolling only one of the two")
        length: Any
        name, length = ("window", window) if halflife is None else ("halflife", halflife)
        self._seconds = as_seconds(length, name)
        if self._seconds is None and window is not None:
            window = whole_number("window", window, 1)
        elif self._seconds is None and halflife is not None:
            if not isinstance(length, numbers.Real) or isinstance(length, bool) or not 0 < float(length) < math.inf:
                raise ValueError(f"halflife must be a positive number of rows, or a length of time; not {halflife!r}")
            if times is not None:
                raise ValueError(
                    f"with times, halflife needs a unit, as in '{halflife}D'. To count in rows, sort them, and give "
                    "no times"
                )
        self.window, self.halflife = window, halflife
        self.min_rows = None if min_rows is None else whole_number("min_rows", min_rows, 1)
        self._labels = None if groups is None else as_group_keys(groups, "groups")
        self._times = None if times is None else as_times(times, "times")
        self._sort_keys = None if self._times is None else self._times.ticks  # what orders the rows of a series

    @property
    def discounts(self) -> bool:
        return self.halflife is not None

    @property
    def follows_rows(self) -> bool:
        return self._times is None

    @property
    def window_rows(self) -> int | None:
        return self.window if isinstance(self.window, int) else None

    def check(self, rows: Rows) -> None:
        if self._labels is not None:
            check_labels(self._labels, rows)
        if self._times is None and self._seconds is not None:
            raise ValueError("a length of time needs each row's time: give Rolling times=, or give ga.fit order_by=")
        if self._times is not None and len(self._times.ticks) != rows.n:
            raise ValueError(
                f"there are {len(self._times.ticks):,} times, but X has shape {rows.X.shape}: give one for each row"
            )

    def arrays(self) -> list[Array]:
        return [] if self._labels is None else [self._labels.keys]

    def work(self, rows: Rows) -> int:
        # A rough cost model: a window counts as its length, capped at 256 rows, plus a fixed 32.
        return rows.count * rows.n * (min(self.window_rows or rows.n, 256) + 32) * rows.p

    def unshared(self, rows: Rows) -> float:
        # A rough estimate: a window that is summed from a tree costs about what 24 rows do.
        return 24 / (min(self.window_rows or rows.n, 256) + 32)

    def least_rows(self, given: int | None, p: int) -> int:
        if given is not None and self.min_rows is not None:
            raise ValueError("min_rows was given to both Rolling and the call: give it once")
        least = given or self.min_rows or self.window_rows or p
        if self.window_rows is not None and least > self.window_rows:
            raise ValueError(f"min_rows is {least}, which a window of {self.window} rows can never reach")
        return least

    def advice(self, min_rows: int) -> dict[Status, str]:
        length = f"halflife={self.halflife!r}" if self.discounts else repr(self.window)
        needs = f"a window of Rolling({length}) needs min_rows={min_rows} usable rows, and one for each column"
        return {Status.TOO_FEW_ROWS: f"{needs}; fit.nobs has those that it found"}

    def _matching_of(self, n: int) -> ByWindow:
        """The row matching of a fit of `n` rows that does not go through `arrange`."""
        return ByWindow(self._timeline(NUMPY, n), self._sort_keys)

    def _warn_of_disorder(self, index: Any) -> None:
        """Warn if every date level of `index` decreases somewhere within a series: windows then hold later dates."""
        decreases = []
        for times in times_of(index) if self.follows_rows else ():
            before = self._timeline(NUMPY, len(times)).shifted(NUMPY, -1)
            rows = np.flatnonzero((before >= 0) & (times >= 0) & (times < times[before]))
            if not len(rows):
                return
            decreases.append((before[rows[0]], rows[0]))
        if decreases:
            first, second = (index[row] for row in decreases[0])
            message = (
                f"windows follow the order of the rows, but the index goes back in time, from {first} to {second}, so "
                "some windows hold dates after their own. Sort the rows, and give several series groups=; or reset the "
                "index if this order is meant"
            )
            warnings.warn(message, UserWarning, stacklevel=callers_level())

    def _timeline(self, backend: Backend, n: int) -> Timeline:
        return sort_series(backend, n, self._labels, self._sort_keys)

    def _scale(self, backend: Backend) -> tuple[Array | None, Fraction | None]:
        """The ticks that ages are counted in, or None for rows; and the window or the half-life in that unit."""
        if self._seconds is not None and self._times is not None:
            return backend.put(self._times.ticks), self._seconds / self._times.tick
        length: Any = self.window_rows or self.halflife
        return None, length and Fraction(length if self.window_rows else float(length))

    def arrange(self, backend: Backend, destination: Backend, rows: Rows, min_rows: int) -> Arrangement:
        rows = in_memory(backend, rows)  # the results are larger than a dense y
        xp, n = backend.xp, rows.n
        timeline, (ticks, length) = self._timeline(backend, n), self._scale(backend)
        oldest = _FOREVER if length is None else min(math.ceil(length * HORIZON**self.discounts) - 1, _FOREVER)
        begin, end = window_bounds(backend, timeline, ticks, oldest)
        sizes = end - begin
        # A power of two is the top of a size class, so that no window's arithmetic depends on the others' lengths.
        height = oldest + 1 if ticks is None or not n else max(1 << (int(sizes.max()) - 1).bit_length(), _LEAST_HEIGHT)
        broadcast = rows.without_inputs().apply(
            lambda array, inner: array[(..., None, *[slice(None)] * inner)], (*rows.batch, n)
        )
        spans = {"begin": begin[:, None], "end": end[:, None]}
        windows = replace(broadcast, height=min(height, n), order=timeline.order, **rows.inputs(), **spans)
        if length and self.discounts:
            windows.times, windows.halflife = ticks, float(min(length, Fraction(_FOREVER**2)))
            windows.weights = xp.broadcast_to(xp.ones(1), (1, n)) if rows.weights is None else windows.weights
        quiet = sizes < max(
            min_rows, min(rows.p, self.window_rows or rows.p)
        )  # such a window fails whatever its data are
        with destination.activate():
            matching = ByWindow(timeline.on(destination), self._sort_keys)
        # The incomplete windows at the start of a series raise no warning, unless every window is incomplete.
        return Arrangement(windows, matching, None if quiet.all() else quiet)
