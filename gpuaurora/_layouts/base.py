"""What a call needs of a layout."""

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
    matching: RowMatching  # how the fit will pair rows with its models
    quiet: Array | None = None  # flags, along the last batch axis, for the models whose status is no news


class Layout(Carrier, ABC):
    ragged = False  # whether its models are spans of one table
    overlapping = False  # whether models share rows

    @abstractmethod
    def check(self, rows: Rows) -> None:
        """Raise if the inputs do not have the shapes that this layout takes."""

    @abstractmethod
    def arrays(self) -> list[Array]:
        """Its own inputs, which have a say in where results go."""

    @abstractmethod
    def work(self, rows: Rows) -> int:
        """About how many entries of X the models have between them."""

    @abstractmethod
    def arrange(self, backend: Backend, home: Backend, rows: Rows, min_rows: int) -> Arrangement:
        """The models' rows, for `backend` to fit."""

    def _held(self) -> list[Array]:
        return self.arrays()

    def unshared(self, rows: Rows) -> float:
        """The share of that work which is left to least squares, where models have products in common."""
        return 1.0

    def advice(self, min_rows: int) -> dict[Status, str]:
        """What a warning says of these statuses, in place of the usual."""
        return {}

    def least_rows(self, given: int | None, p: int) -> int:
        """The usable rows that a model needs, if the call was `given` this `min_rows`."""
        return 1 if given is None else given
