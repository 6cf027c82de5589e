"""A curve's x, which is one array or a tuple of them. Each is an argument of its own, for labels and for Dask."""

from typing import Any

import numpy as np

MOST_PREDICTORS = 32


def predictor_names(name: str, count: int = MOST_PREDICTORS) -> list[str]:
    return [f"{name}[{k}]" if k else name for k in range(count)]


def is_several(x: Any) -> bool:
    """Whether x is a tuple of arrays, and not one array that was typed as a tuple of numbers."""
    return isinstance(x, tuple) and any(np.ndim(each) for each in x)


def spread(predictors: tuple[Any, ...], name: str) -> dict[str, Any]:
    """The arguments ``x``, ``x[1]``, ..., in which a number has become one row."""
    if len(predictors) > MOST_PREDICTORS:
        raise ValueError(f"{name} is a tuple of {len(predictors):,} predictors, and the most is {MOST_PREDICTORS}")
    arrays = [each if np.ndim(each) else np.array([float(each)]) for each in predictors]
    return dict(zip(predictor_names(name, len(arrays)), arrays, strict=True))
