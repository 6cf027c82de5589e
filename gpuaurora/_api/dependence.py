"""Checks the options by which `lstsq` and `glm` allow for errors that are not independent."""

import numpy as np

from gpuaurora._batch.arguments import whole_number
from gpuaurora._batch.rows import Rows
from gpuaurora._device.choice import destination_of
from gpuaurora._layouts.base import Layout
from gpuaurora._layouts.labels import as_group_keys, group_of_rows, sort_rows
from gpuaurora._types import Array, ArrayLike

MOST_LAGS = 4095


def _numbered(cluster: ArrayLike, rows: Rows) -> Array:
    """Each row's cluster as a whole number, which is not negative, and is exact as a double."""
    keys, names = labels = as_group_keys(cluster, "cluster")
    if len(keys) != rows.n:
        raise ValueError(f"cluster has {len(keys):,} labels, but X has shape {rows.X.shape}: give one for each row")
    holder = destination_of([keys])
    with holder.activate():
        xp = holder.xp
        if (missing := keys != keys if names is None else keys < 0).any():
            raise ValueError(
                f"cluster has no label for row {int(missing.argmax())} (counting from 0): drop such rows, or give "
                "each a label of its own"
            )
        if not rows.n or (least := keys.min()) == (most := keys.max()):
            raise ValueError("every row is in the same cluster, and clustered errors need at least two clusters")
        if keys.dtype.kind in "iu" and least >= 0 and most < 2**31:
            return keys.astype(np.int64, copy=False)
        return group_of_rows(xp, rows.n, *sort_rows(holder, labels)[1:])


def check_dependence(rows: Rows, over: Layout | None, cov_type: str, cluster: ArrayLike | None, lags: object) -> int:
    """Set ``rows.cluster`` for clustered errors. Returns the lags, which are 0 unless `cov_type` is "HAC"."""
    for name, value, kind in (("cluster", cluster, "cluster"), ("lags", lags, "HAC")):
        if value is not None and cov_type != kind:
            raise ValueError(f"{name}= needs cov_type={kind!r}, but cov_type is {cov_type!r}")
        if value is None and cov_type == kind:
            raise ValueError(f"cov_type={kind!r} needs {name}=")
    if cluster is not None and over is not None and over.discounts:
        raise ValueError(
            "clustered errors count every cluster alike, where a halflife leaves the old ones no weight: use a window"
        )
    if cluster is not None:
        rows.cluster = _numbered(cluster, rows)
    if lags is None:
        return 0
    lags, span = whole_number("lags", lags, 0), min(rows.n, (over and over.window_rows) or rows.n)
    if lags >= span > 0:
        raise ValueError(f"lags is {lags:,}, but a model has at most {span:,} rows: take far fewer lags than rows")
    if lags > MOST_LAGS:
        raise ValueError(f"lags is {lags:,}, and may be at most {MOST_LAGS:,}")
    return lags
