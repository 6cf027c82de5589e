"""A model for each label of a long table."""

from dataclasses import replace

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._interop.boundary import built_from_any_library
from gpuaurora._layouts.base import Arrangement, Layout
from gpuaurora._layouts.labels import Labels, as_group_keys, sort_rows
from gpuaurora._layouts.row_matching import ByGroup
from gpuaurora._types import Array, ArrayLike


def check_labels(labels: Labels, rows: Rows) -> None:
    if len(labels.keys) != rows.n:
        raise ValueError(
            f"there are {len(labels.keys):,} labels, but X has shape {rows.X.shape}: give one for each row"
        )


@built_from_any_library
class Groups(Layout):
    """For `over`: one model for each label, in sorted order; `fit.groups` holds the labels.

    Parameters
    ----------
    labels : (N,) array
        Of any sortable type, in any order, for ``X (N, p)`` and ``y (N,)``. A row whose label is NaN, NaT, None or
        blank belongs to no model. Text loses the spaces at its ends.

    Examples
    --------
    >>> import gpuaurora as ga
    >>> fit = ga.lstsq([[1], [1], [1]], [5, 1, 7], over=ga.Groups(["b", "a", "b"]))
    >>> fit.groups.tolist(), fit.coef.tolist()
    (['a', 'b'], [[1.0], [6.0]])
    """

    ragged = True

    def __init__(self, labels: ArrayLike) -> None:
        self._labels = as_group_keys(labels, "labels")

    def check(self, rows: Rows) -> None:
        if rows.batch:
            y = rows.y if rows.deferred is None else rows.deferred.y
            raise ValueError(f"Groups takes one long table, X (N, p) and y (N,), not {rows.X.shape} and {y.shape}")
        check_labels(self._labels, rows)

    def arrays(self) -> list[Array]:
        return [self._labels.keys]

    def work(self, rows: Rows) -> int:
        return 3 * rows.n * rows.p  # the factor 3 is a rough allowance for sorting and gathering

    def arrange(self, backend: Backend, destination: Backend, rows: Rows, min_rows: int) -> Arrangement:
        distinct, order, bounds = sort_rows(backend, self._labels)
        spans = {"begin": bounds[:-1, None], "end": bounds[1:, None]}
        longest = int((bounds[1:] - bounds[:-1]).max()) if len(bounds) > 1 else 0
        # Round up to a power of two, which is the top of a size class (groups of similar length, fitted together), so
        # that no group's arithmetic depends on the lengths of the others.
        height = max(1 << max(longest - 1, 0).bit_length(), backend.size_classes[0])
        grouped = replace(rows, batch=(len(bounds) - 1,), height=height, order=order, **spans)
        with destination.activate():
            distinct = distinct if self._labels.names is not None else destination.put(distinct)
            matching = ByGroup(
                distinct, rows.n, None if order is None else destination.put(order), destination.put(bounds)
            )
        return Arrangement(grouped, matching)
