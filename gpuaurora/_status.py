"""What became of each model, and how a call reports it."""

import sys
from enum import IntEnum


class Status(IntEnum):
    """The outcome for one model. Where two apply, the larger is reported.

    Attributes
    ----------
    OK : 0
        The model was fitted, and its columns are independent.
    RANK_DEFICIENT : 1
        Some columns are aliased, and the fit is that of the others.
    TOO_FEW_ROWS : 2
        There are fewer usable rows than `min_rows`. Every estimate is NaN.
    INVALID_DATA : 3
        There is a NaN, an infinity, a negative weight, or a `y` outside the family's range. Every estimate is NaN.
    NOT_CONVERGED : 4
        The iteration reached its limit, or made no further progress. The fields describe the last iterate.
    SEPARATED : 5
        No finite estimate exists. `stderr` is NaN for the coefficients that diverge.
    """

    OK = 0
    RANK_DEFICIENT = 1
    TOO_FEW_ROWS = 2
    INVALID_DATA = 3
    NOT_CONVERGED = 4
    SEPARATED = 5


class Pending(IntEnum):
    """Work that a model still needs. These share the status array, and never reach the caller."""

    REFINING = 8
    RESCALE = 9  # its squares overflow or underflow
    RETRY = 10  # the Cholesky or shared-design route cannot take it; QR of its own rows can


STATUS_CODES = 16
FINAL_FAULTS = slice(1, len(Status))  # the codes of the statuses other than OK


class FitWarning(UserWarning):
    """Some models in a call have a status other than ``OK``."""


class FitError(RuntimeError):
    """Raised in place of `FitWarning` under ``on_status="raise"``."""


class DeviceError(RuntimeError):
    """The GPU that was asked for cannot be used."""


class DeviceWarning(UserWarning):
    """A GPU is present but cannot be used, so the work runs on the CPU."""


def callers_level() -> int:
    """The `stacklevel` that blames a warning on the first line outside the package, however deep the call went."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    return level
