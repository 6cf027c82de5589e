"""A model for the window that ends at each row."""

import warnings
from dataclasses import replace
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
from gpuaurora._layouts.labels import as_group_keys, group_of_rows, sort_rows
from gpuaurora._layouts.row_matching import ByWindow, Timeline
from gpuaurora._status import Status, callers_level
from gpuaurora._types import Array, ArrayLike


@built_from_any_library
class Rolling(Layout):
    """For `over`: one model for each row, fitted to the window that ends there.

    For ``X (..., n, p)``, the batch shape is ``(..., n)``.

    Parameters
    ----------
    window : int or None
        The rows that a window spans, whether or not they are usable. None expands from the first row.
    min_rows : int, optional
        The usable rows that a window needs. The default is `window`, or `p` when expanding.
    groups : (n,) array, optional
        Labels, as for `Groups`. A window then holds only rows of its own label, in the order that they have.

    Examples
    --------
    >>> import gpuaurora as ga
    >>> ga.lstsq([[1], [1], [1], [1]], [1, 3, 5, 9], over=ga.Rolling(2)).coef[:, 0]
    array([nan,  2.,  4.,  7.])
    """

    ragged = overlapping = True

    def __init__(self, window: int | None, min_rows: int | None = None, groups: ArrayLike | None = None) -> None:
        self.window = None if window is None else whole_number("window", window, 1)
        self.min_rows = None if min_rows is None else whole_number("min_rows", min_rows, 1)
        self._labels = None if groups is None else as_group_keys(groups, "groups")

    def check(self, rows: Rows) -> None:
        if self._labels is not None:
            check_labels(self._labels, rows)

    def arrays(self) -> list[Array]:
        return [] if self._labels is None else [self._labels.keys]

    def work(self, rows: Rows) -> int:
        # A rough cost model: a window counts as its length, capped at 256 rows, plus a fixed 32.
        return rows.count * rows.n * (min(self.window or rows.n, 256) + 32) * rows.p

    def unshared(self, rows: Rows) -> float:
        # A rough estimate: a window that is summed from a tree costs about what 36 rows do.
        return 36 / (min(self.window or rows.n, 256) + 32)

    def least_rows(self, given: int | None, p: int) -> int:
        if given is not None and self.min_rows is not None:
            raise ValueError("min_rows was given to both Rolling and the call: give it once")
        least = given or self.min_rows or self.window or p
        if self.window is not None and least > self.window:
            raise ValueError(f"min_rows is {least}, which a window of {self.window} rows can never reach")
        return least

    def advice(self, min_rows: int) -> dict[Status, str]:
        needs = f"a window of Rolling({self.window}) needs min_rows={min_rows} usable rows, and one for each column"
        return {Status.TOO_FEW_ROWS: f"{needs}; fit.nobs has those that it found"}

    def _matching_of(self, n: int) -> ByWindow:
        """The row matching of a fit of `n` rows that does not go through `arrange`."""
        return ByWindow(Timeline(n, *(self._series(NUMPY) or ())))

    def _warn_of_disorder(self, index: Any, mend: str = "Sort the rows, and give several series groups=") -> None:
        """Warn if every date level of `index` decreases somewhere within a series: windows then hold later dates."""
        decreases = []
        for times in times_of(index):
            before = Timeline(len(times), *(self._series(NUMPY) or ())).shifted(NUMPY, -1)
            rows = np.flatnonzero((before >= 0) & (times >= 0) & (times < times[before]))
            if not len(rows):
                return
            decreases.append((before[rows[0]], rows[0]))
        if decreases:
            first, second = (index[row] for row in decreases[0])
            message = (
                f"windows follow the order of the rows, but the index goes back in time, from {first} to {second}, so "
                f"some windows hold dates after their own. {mend}; or reset the index if this order is meant"
            )
            warnings.warn(message, UserWarning, stacklevel=callers_level())

    def _series(self, backend: Backend) -> tuple[Array | None, Array] | None:
        """The `order` and `bounds` of the rows sorted by group, or None if they form a single series."""
        return None if self._labels is None else sort_rows(backend, self._labels)[1:]

    def arrange(self, backend: Backend, destination: Backend, rows: Rows, min_rows: int) -> Arrangement:
        rows = in_memory(backend, rows)  # the results are larger than a dense y
        xp, n, order = backend.xp, rows.n, None
        end, earliest = xp.arange(1, n + 1), 0
        if series := self._series(backend):
            order, bounds = series
            if order is not None:
                end[order] = end.copy()
            numbers = group_of_rows(xp, n, order, bounds)
            earliest = xp.where(numbers < 0, end, bounds[numbers])
        height = min(self.window or n, n)
        begin = xp.maximum(end - height, earliest)
        broadcast = rows.without_inputs().apply(
            lambda array, inner: array[(..., None, *[slice(None)] * inner)], (*rows.batch, n)
        )
        enough = max(min_rows, min(rows.p, self.window or rows.p))  # a shorter window fails whatever its data are
        quiet = end - begin < enough
        spans = {"begin": begin[:, None], "end": end[:, None]}
        windows = replace(broadcast, height=height, order=order, **rows.inputs(), **spans)
        with destination.activate():
            timeline = Timeline(n, *(part if part is None else destination.put(part) for part in series or ()))
        # The incomplete windows at the start of a series raise no warning, unless every window is incomplete.
        return Arrangement(windows, ByWindow(timeline), None if quiet.all() else quiet)
