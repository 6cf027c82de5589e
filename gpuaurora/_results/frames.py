"""Fits as pandas frames."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuaurora._status import Status

_PER_TERM = ("coef", "stderr", "statistic", "pvalue", "log10_pvalue", "aliased")


def term_names(terms: Sequence[str] | None, p: int) -> list[str]:
    if terms is None:
        return [f"x{j}" for j in range(p)]
    names = [terms] if isinstance(terms, str) else [str(term) for term in terms]
    if len(names) != p or len(set(names)) != p:
        raise ValueError(f"terms must give a different name to each of the {p} columns, but is {names}")
    return names


def to_frame(fit: Any, terms: list[str], wide: bool) -> Any:
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("to_frame needs pandas: pip install pandas") from error

    count, p = math.prod(fit.shape), len(terms)
    places = np.indices(fit.shape).reshape(len(fit.shape), count)
    keys = {"model": places[0]} if len(places) == 1 else {f"model_{axis}": at for axis, at in enumerate(places)}
    per_term = {name: fit._on_host(name).reshape(count, p) for name in _PER_TERM if fit._has(name)}
    per_model = {name: fit._on_host(name).reshape(count) for name in fit._measures if fit._has(name)}
    status = fit._on_host("status").reshape(count)
    if wide:
        columns = keys | {f"{name}_{t}": values[:, j] for name, values in per_term.items() for j, t in enumerate(terms)}
        columns |= per_model
    else:
        columns = {name: values.repeat(p) for name, values in keys.items()}
        columns["term"] = pd.Categorical.from_codes(np.tile(np.arange(p), count), terms)
        columns |= {name: values.ravel() for name, values in per_term.items()}
        columns |= {name: values.repeat(p) for name, values in per_model.items()}
        status = status.repeat(p)
    return pd.DataFrame(columns | {"status": pd.Categorical.from_codes(status, [code.name for code in Status])})
