"""The operations that a caller's model may use, by their names in NumPy and SciPy.

A basic operation has a form in the kernels, and its partial derivatives. Each of the others is written in basic ones.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from scipy import special

from gpuaurora._trace.special import LOG_ROOT_TWO_PI, digamma_series
from gpuaurora._trace.tracer import CONDITIONS, Value

_SLOPE_OF_ERF = 2 / math.sqrt(math.pi)


def chain(partial: Value, slope: Value) -> Value:
    """A product in the chain rule. It is 0 where one factor is 0 and the other has overflowed or is undefined.

    So a derivative is finite in ``x ** b`` at 0, and in ``1 / (1 + exp(u))`` for any u.
    """
    product = partial * slope
    return np.where(np.isnan(product), 0.0, product)


def power(u: Value, v: Value) -> Value:
    """``u ** v``, from the logarithm that its derivative needs too."""
    size = np.where((v == 0) | (u == 1), 1.0, np.exp(v * np.log(abs(u))))
    sign = np.where(np.floor(v) != v, np.nan, np.where(2 * np.floor(v * 0.5) == v, 1.0, -1.0))
    return np.where(u < 0, sign * size, size)


def _slopes_of_power(y: Value, u: Value, v: Value) -> tuple[Value, Value]:
    at_zero = np.where(v == 1, 1.0, np.where((v > 1) | (v == 0), 0.0, np.inf))
    return np.where(u == 0, at_zero, v * (y / u)), np.where(y == 0, 0.0, y * np.log(abs(u)))


def _digamma(u: Value) -> Value:
    x = np.where(u < 0, 1 - u, u)
    positive = digamma_series(x + 10) + np.log(x + 10) - 0.5 / (x + 10) - sum(1 / (x + k) for k in range(10))
    return np.where(u < 0, positive - np.pi / np.tan(np.pi * u), positive)


# For each basic operation, its derivative in each operand, from its result y and its operands.
PARTIALS: dict[str, Callable[..., tuple[Value, ...]]] = {
    "add": lambda y, u, v: (1, 1),
    "subtract": lambda y, u, v: (1, -1),
    "negative": lambda y, u: (-1,),
    "multiply": lambda y, u, v: (v, u),
    "chain": lambda y, u, v: (v, u),
    "divide": lambda y, u, v: (1 / v, -y * (1 / v)),
    "power": _slopes_of_power,
    "absolute": lambda y, u: (np.where(u < 0, -1, 1),),
    "floor": lambda y, u: (0,),
    "sqrt": lambda y, u: (0.5 / y,),
    "exp": lambda y, u: (y,),
    "expm1": lambda y, u: (np.exp(u),),
    "log": lambda y, u: (1 / u,),
    "log1p": lambda y, u: (1 / (1 + u),),
    "sin": lambda y, u: (np.cos(u),),
    "cos": lambda y, u: (-np.sin(u),),
    "tan": lambda y, u: (1 + y * y,),
    "arctan2": lambda y, u, v: (v / (u * u + v * v), -u / (u * u + v * v)),
    "erf": lambda y, u: (_SLOPE_OF_ERF * np.exp(-u * u),),
    "erfc": lambda y, u: (-_SLOPE_OF_ERF * np.exp(-u * u),),
    "erfcx": lambda y, u: (np.where(u < 1e4, 2 * u * y - _SLOPE_OF_ERF, (1 / (u * u) - 1) * y / u),),
    "ndtri": lambda y, u: (np.exp(y * y / 2 + LOG_ROOT_TWO_PI),),
    "gammaln": lambda y, u: (_digamma(u),),
}

# What computes each basic operation, on arrays or on the tracer's symbols.
BASIC: dict[str, Callable[..., Value]] = {"chain": chain, "power": power, "where": np.where}
BASIC |= {name: getattr(np, name, None) or getattr(special, name) for name in {*PARTIALS, *CONDITIONS} - set(BASIC)}


def _odd(positive: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """The odd function that is `positive` from 0 up."""
    return lambda u: np.where(u < 0, -1, 1) * positive(abs(u))


def _expit(u: Value) -> Value:
    small = np.exp(-abs(u))
    return np.where(u < 0, small, 1) / (1 + small)


def _logaddexp(u: Value, v: Value) -> Value:
    return np.where(u < v, v, u) + np.log1p(np.exp(-abs(u - v)))


def _polyval(coefficients: Any, u: Value) -> Value:
    return reduce(lambda total, coefficient: total * u + coefficient, coefficients, 0)


def _select(conditions: Any, choices: Any, default: Value = 0) -> Value:
    pairs = list(zip(conditions, choices, strict=True))
    return reduce(lambda rest, pair: np.where(pair[0], pair[1], rest), pairs[::-1], default)


def _clip(u: Value, a_min: Value = None, a_max: Value = None) -> Value:
    u = u if a_min is None else np.maximum(u, a_min)
    return u if a_max is None else np.minimum(u, a_max)


def _near_zero(u: Value, series: list[float], otherwise: Value) -> Value:
    """A quotient whose derivatives cancel near 0, where its Taylor series serves."""
    return np.where(abs(u) < 0.01, _polyval(series[::-1], u), otherwise)


COMPOSED: dict[str, Callable[..., Value]] = {
    "positive": lambda u: u,
    "square": lambda u: u * u,
    "reciprocal": lambda u: 1 / u,
    "float_power": lambda u, v: u**v,
    "cbrt": _odd(lambda u: u ** (1 / 3)),
    "hypot": lambda u, v: np.sqrt(u * u + v * v),
    "fabs": abs,
    "sign": lambda u: np.where(u > 0, 1, np.where(u < 0, -1, u * 0.0)),
    "heaviside": lambda u, v: np.where(u == 0, v, (np.sign(u) + 1) / 2),
    "maximum": lambda u, v: np.where((u >= v) | np.isnan(u), u, v),
    "minimum": lambda u, v: np.where((u <= v) | np.isnan(u), u, v),
    "fmax": lambda u, v: np.where((u >= v) | np.isnan(v), u, v),
    "fmin": lambda u, v: np.where((u <= v) | np.isnan(v), u, v),
    "ceil": lambda u: -np.floor(-u),
    "floor_divide": lambda u, v: np.floor(u / v),
    "remainder": lambda u, v: u - v * np.floor(u / v),
    "logical_and": lambda u, v: (u != 0) & (v != 0),
    "logical_or": lambda u, v: (u != 0) | (v != 0),
    "logical_not": lambda u: u == 0,
    "exp2": lambda u: np.exp(u * math.log(2)),
    "exp10": lambda u: np.exp(u * math.log(10)),
    "log2": lambda u: np.log(u) / math.log(2),
    "log10": lambda u: np.log(u) / math.log(10),
    "logaddexp": _logaddexp,
    **dict.fromkeys(("deg2rad", "radians"), lambda u: u * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda u: u * (180 / math.pi)),
    "arctan": lambda u: np.arctan2(u, 1),
    "arcsin": lambda u: np.arctan2(u, np.sqrt((1 - u) * (1 + u))),
    "arccos": lambda u: np.arctan2(np.sqrt((1 - u) * (1 + u)), u),
    "sinh": lambda u: (np.expm1(u) - np.expm1(-u)) / 2,
    "cosh": lambda u: (np.exp(u) + np.exp(-u)) / 2,
    "tanh": _odd(lambda u: -np.expm1(-2 * u) / (2 + np.expm1(-2 * u))),
    "arcsinh": _odd(lambda u: np.where(u < 1e8, np.log1p(u + u * u / (1 + np.sqrt(1 + u * u))), np.log(2 * u))),
    "arccosh": lambda u: np.log1p(u - 1 + np.sqrt(u - 1) * np.sqrt(u + 1)),
    "arctanh": lambda u: (np.log1p(u) - np.log1p(-u)) / 2,
    "sinc": lambda u: _near_zero(np.pi * u, [1, 0, -1 / 6, 0, 1 / 120, 0, -1 / 5040], np.sin(np.pi * u) / (np.pi * u)),
    "expit": _expit,
    "log_expit": lambda u: -_logaddexp(0, -u),
    "logit": lambda u: np.log(u / (1 - u)),
    "exprel": lambda u: _near_zero(u, [1 / math.factorial(k) for k in range(1, 9)], np.expm1(u) / u),
    "ndtr": lambda u: special.erfc(-u * math.sqrt(0.5)) / 2,
    "gamma": lambda u: np.where((u < 0) & (u % 2 > 1), -1, 1) * np.exp(special.gammaln(u)),
    "psi": _digamma,
    "xlogy": lambda u, v: np.where(v == 0, np.where(u == 0, 0, u * np.log(v)), u * np.log(v)),
    "clip": _clip,
    "polyval": _polyval,
    "select": _select,
    "zeros_like": lambda u, dtype=None: 0.0,
    "ones_like": lambda u, dtype=None: 1.0,
    "full_like": lambda u, value, dtype=None: value,
}
