"""Aligns a call's pandas and xarray arguments by their labels, so that the rest of the call can work by position."""

from gpuaurora._interop.labelled.arguments import is_labelled, remember_labelled
from gpuaurora._interop.labelled.call import by_labels
from gpuaurora._interop.labelled.kept import Axes, ModelKey
from gpuaurora._interop.labelled.time_order import is_serial

__all__ = [
    "Axes",
    "ModelKey",
    "by_labels",
    "is_labelled",
    "is_serial",
    "remember_labelled",
]
