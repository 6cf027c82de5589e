"""The interface between a fitting call and a layout."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._interop.boundary import Carrier
from gpuaurora._layouts.row_matching import RowMatching
from gpuaurora._status import Status
from gpuaurora._types import Array


class Arrangement(NamedTuple):
    rows: Rows
    matching: RowMatching  # how the fit's methods match rows with models
    quiet: Array | None = None  # a mask along the last batch axis of the models whose status raises no warning


class Layout(Carrier, ABC):
    ragged = False  # whether its models are row ranges of one table
    overlapping = False  # whether models share rows
    last_term_only = False  # whether the fit drops the results of all terms but the last

    @property
    def discounts(self) -> bool:
        """Whether it weights rows by their age."""
        return False

    @property
    def window_rows(self) -> int | None:
        """The rows of a window, if the models are windows of a fixed number."""
        return None

    @abstractmethod
    def check(self, rows: Rows) -> None:
        """Raise if the inputs do not have the shapes that this layout takes."""

    @abstractmethod
    def arrays(self) -> list[Array]:
        """The layout's own input arrays, which count in choosing the device that results go to."""

    @abstractmethod
    def work(self, rows: Rows) -> int:
        """The cost of the fit as an equivalent number of entries of X, for choosing a device."""

    @abstractmethod
    def arrange(self, backend: Backend, destination: Backend, rows: Rows, min_rows: int) -> Arrangement:
        """The models' rows, on the `backend` that fits them, and the row matching, on the results' `destination`."""

    def _held(self) -> list[Array]:
        return self.arrays()

    def unshared(self, rows: Rows) -> float:
        """The fraction of `work` that least squares needs, given that it reuses cross products between models."""
        return 1.0

    def advice(self, min_rows: int) -> dict[Status, str]:
        """Layout-specific text for these statuses, which replaces the usual advice in a warning."""
        return {}

    def least_rows(self, given: int | None, p: int) -> int:
        """The minimum number of usable rows of a model. `given` is the call's `min_rows`."""
        return 1 if given is None else given
