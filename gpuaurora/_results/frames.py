"""Converts fits to pandas DataFrames."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from gpuaurora._interop.labelled import ModelKey
from gpuaurora._layouts.row_matching import ByGroup
from gpuaurora._status import Status
from gpuaurora._types import Array

PER_TERM = ("coef", "stderr", "statistic", "pvalue", "log10_pvalue", "aliased")


def term_names(terms: Sequence[str] | None, own: list[str]) -> list[str]:
    if terms is None:
        return own
    names = [terms] if isinstance(terms, str) else [str(term) for term in terms]
    if len(names) != len(own) or len(set(names)) != len(own):
        raise ValueError(f"terms must give a different name to each of the {len(own)} columns, but is {names}")
    moved = [name for name, was in zip(names, own, strict=True) if name != was and name in own]
    if moved and own != [f"x{j}" for j in range(len(own))]:
        raise ValueError(
            f"terms renames the columns and does not reorder them, so it would call {own[names.index(moved[0])]!r} "
            f"{moved[0]!r}, which is another column's name: give the names in the order of {own!r:.200}"
        )
    return names


def _pandas() -> Any:
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("to_frame needs pandas: pip install pandas") from error
    return pd


def model_keys(fit: Any, repeats: int, taken: Collection[str]) -> dict[str, Array]:
    """The columns that identify the models: their labels, or batch indices. Each entry is repeated `repeats` times.

    Labels go by the name of their index. One that is `taken`, or that an earlier key has, gets the suffix ``_key``.
    """
    if isinstance(fit._matching, ByGroup):
        labels = fit._matching.labels
        with fit._backend.activate():
            return {"group": (labels if isinstance(labels, np.ndarray) else fit._backend.get(labels)).repeat(repeats)}
    keys = getattr(fit._axes, "keys", ()) or [ModelKey(None, at) for at in np.indices(fit.shape, sparse=True)]
    columns: dict[Any, Array] = {}
    for axis, key in enumerate(keys):
        places = np.broadcast_to(key.places, fit.shape).repeat(repeats)
        names = [None] if key.labels is None else key.labels.names
        for level, own in enumerate(names):
            name = own
            if own is None:
                name = "model" + f"_{axis}" * (len(keys) > 1) + f"_{level}" * (len(names) > 1)
            while name in taken or name in columns:
                name = f"{name}_key"
            columns[name] = places if key.labels is None else key.labels.get_level_values(level).array.take(places)
    return columns


def results(fit: Any, terms: list[str], wide: bool) -> dict[str, Any]:
    """The columns of estimates, fit statistics and status: a row per model if `wide`, else per model and term."""
    labelled = _pandas().Categorical.from_codes
    count, p = math.prod(fit.shape), len(terms)
    per_term = {name: fit._on_host(name).reshape(count, p) for name in PER_TERM if fit._has(name)}
    per_model = {name: fit._on_host(name).reshape(count) for name in fit._shown_measures if fit._has(name)}
    status = fit._on_host("status").reshape(count)
    if wide:
        columns = {f"{name}_{t}": values[:, j] for name, values in per_term.items() for j, t in enumerate(terms)}
        columns |= per_model
    else:
        columns = {"term": labelled(np.tile(np.arange(p), count), terms)}
        columns |= {name: values.ravel() for name, values in per_term.items()}
        columns |= {name: values.repeat(p) for name, values in per_model.items()}
        status = status.repeat(p)
    return columns | {"status": labelled(status, [code.name for code in Status])}


def to_frame(fit: Any, terms: list[str], wide: bool) -> Any:
    columns = results(fit, terms, wide)
    return _pandas().DataFrame(model_keys(fit, 1 if wide else len(terms), columns) | columns)
