"""What an expression does short of computing values: whether it is refused, or the type and layout of its result."""

import enum
import warnings
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuaurora import Status

NEEDS_LIBRARY = "accepted, as far as can be told without cuBLAS and cuSOLVER"


class Layout(NamedTuple):
    dtype: str
    shape: tuple
    strides: tuple  # of the axes that have several entries, or of all if the array is empty


class Code(enum.IntEnum):
    ONE = 1


class Number(float):
    pass


def _laid(xp, dtype, shape, strides):
    """Zeros with these strides, short of their signs."""
    strides = tuple(map(abs, strides))
    reach = sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
    return xp.lib.stride_tricks.as_strided(xp.zeros(reach // np.dtype(dtype).itemsize + 1, dtype), shape, strides)


def describe(value, xp):
    if isinstance(value, xp.ndarray):
        strides = [step for size, step in zip(value.shape, value.strides, strict=True) if size > 1 or not value.size]
        return Layout(value.dtype.name, value.shape, tuple(strides))
    if isinstance(value, tuple | list):
        return [describe(item, xp) for item in value]
    return type(value).__name__


def outcome(xp, function, *args, **kwargs):
    try:
        with warnings.catch_warnings(action="ignore"):
            return describe(function(*args, **kwargs), xp)
    except ImportError:
        return NEEDS_LIBRARY
    except Exception as error:
        return f"refused {type(error).__name__}"


def is_refusal(outcome):
    return isinstance(outcome, str) and outcome.startswith("refused")


def agree(real, emulated):
    """For an expression that both accept. Strides of 0 in an empty array are the harder case for the package."""
    if isinstance(real, list) and isinstance(emulated, list):
        return len(real) == len(emulated) and all(map(agree, real, emulated))
    if isinstance(real, Layout) and isinstance(emulated, Layout) and 0 in real.shape and not any(emulated.strides):
        return real[:2] == emulated[:2]
    return real in (emulated, NEEDS_LIBRARY)


def outcomes(expressions, xp=None):
    """`xp` is CuPy, unless it is given."""
    if xp is None:
        import cupy as xp
    names = {"xp": xp, "np": np, "Code": Code, "Number": Number, "Fraction": Fraction, "Status": Status}
    names |= {"new": lambda dtype="f8", shape=(2, 3): xp.zeros(shape, dtype), "laid": partial(_laid, xp)}
    names |= {"nan": np.nan, "inf": np.inf}
    return [outcome(xp, eval, expression, names) for expression in expressions]
