"""Checks that labelled rows are in the order of time, where a fit depends on that."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np

from gpuaurora._batch.axes import times_of
from gpuaurora._device.host import to_host
from gpuaurora._status import callers_level


def is_serial(options: dict[str, Any]) -> bool:
    """Whether a call's options make its errors depend on the order of the rows."""
    return options.get("cov_type") == "HAC" or options.get("errors") == "ar1"


def warn_unless_in_time_order(index: Any) -> None:
    """Warn if `index` has dates, and none of its levels of them steadily rises or falls."""
    steps = [np.diff(times[times >= 0]) for times in (() if index is None else times_of(index))]
    if steps and not any((each > 0).all() or (each < 0).all() for each in steps):
        message = "the rows are taken as one series in time, but the index has dates out of order, or repeats them"
        mend = "sort the rows, or reset the index if this is meant"
        warnings.warn(f"{message}: {mend}", UserWarning, stacklevel=callers_level())


def check_coordinate(index: Any, dim: Hashable, options: dict[str, Any]) -> None:
    """Raise if the fit follows the order of the rows, and within some group their dates or numbers are out of order.

    Windows may have ties. Serial errors may not, but are the same when time runs backwards.
    """
    over, serial = options.get("over"), is_serial(options)
    windows = getattr(over, "overlapping", False)
    if index is None or index.nlevels > 1 or not (serial or windows) or not getattr(over, "follows_rows", True):
        return
    if not (index.dtype.kind in "iufm" or times_of(index) or hasattr(index, "calendar")):
        return
    ranks, labels = index.factorize(sort=True)[0], getattr(over, "_labels", None)
    groups = np.zeros(len(ranks)) if labels is None else to_host(labels.keys)
    if len(groups) != len(ranks):
        return  # left to the checks of shapes
    order = np.argsort(groups, kind="stable")
    within = groups[order][1:] == groups[order][:-1]
    steps, later = np.diff(ranks[order])[within], order[1:][within]
    if (ranks < 0).any():
        cause = f"is missing in row {ranks.argmin()} (counting from 0): drop such rows"
    elif serial and not steps.all():
        cause = f"repeats {index[later[(steps == 0).argmax()]]}: drop or average the repeats"
    elif (steps < 0).any() and (windows or (steps > 0).any()):
        cause = f"goes back to {index[later[(steps < 0).argmax()]]}: sort every input, as with .sortby({dim!r})"
    else:
        return
    raise ValueError(f"this fit takes the rows as steps in time, but the coordinate {dim!r} {cause}")
