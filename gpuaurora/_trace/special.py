"""Special functions, in forms that avoid cancellation. All are traced: they run in NumPy and in the kernels."""

import numpy as np

from gpuaurora._trace.tracer import Value, branch, multiply_add

LOG_ROOT_TWO_PI = 0.9189385332046728


def times(weight: Value, value: Value) -> Value:
    """``weight * value``, with ``0 * inf`` taken as 0."""
    return np.where(weight == 0, 0.0, weight * value)


def polynomial(x: Value, coefficients: list[float]) -> Value:
    """Horner's rule, with the coefficients in ascending order of power."""
    total: Value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


def _stirling_series(x: Value) -> Value:
    return polynomial((1 / x) * (1 / x), [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360]) * (1 / x)


def _stirling_shifted(x: Value) -> Value:
    """From ``x + 14`` by ``Gamma(x + 1) = x Gamma(x)``, with factors paired so that no term far exceeds 14."""
    far, inner = x + 14, x * (x + 14)
    power, product = far, x + 7
    for k in range(1, 7):
        power, product = power * (far * far), product * (inner + k * (14 - k))
    return _stirling_series(far) + ((x + 0.5) * np.log1p(14 / x) - 14 + np.log(power / product))


def stirling_error(x: Value) -> Value:
    """``lgamma(x)`` less Stirling's formula, ``(x - 1/2) log x - x + log sqrt(2 pi)``."""
    return branch(x < 14, lambda: _stirling_shifted(x), lambda: _stirling_series(x))


def stirling_error_of_count(x: Value) -> Value:
    """The same, but quicker for whole numbers, of which the small ones are looked up. It is not defined at 0."""

    def whole_or_large() -> Value:
        error = _stirling_series(x)
        for count in range(1, 14):
            error = np.where(x == count, _stirling_shifted(float(count)), error)
        return error

    has_fraction = (x + 2.0**52) - 2.0**52 != x
    return branch((x < 14) & has_fraction, lambda: _stirling_shifted(x), whole_or_large)


def log_unless_zero(x: Value) -> Value:
    """``log(x)``, or 0 at 0, where the vector logarithm would take its slow path."""
    return np.log(np.where(x == 0, 1.0, x))


def digamma_series(x: Value) -> Value:
    """`digamma_error`, from 10 up."""
    z = 1 / (x * x)
    return z * polynomial(z, [-1 / 12, 1 / 120, -1 / 252, 1 / 240, -1 / 132, 691 / 32760, -1 / 12])


def digamma_error(x: Value) -> Value:
    """``digamma(x) - log x + 1 / (2 x)``."""

    def shifted() -> Value:
        # The sum of 1 / (x + k) for k from 1 to 9, as one fraction.
        numerator, denominator = 1.0, x + 1
        for k in range(2, 10):
            numerator, denominator = numerator * (x + k) + denominator, denominator * (x + k)
        return digamma_series(x + 10) + np.log1p(10 / x) - 0.5 / (x + 10) - 0.5 / x - numerator / denominator

    return branch(x < 10, shifted, lambda: digamma_series(x))


def _odd_series(v: Value) -> Value:
    """``(atanh(v) - v) / v^3`` for ``|v| < 0.1``."""
    return polynomial(v * v, [1 / k for k in range(3, 19, 2)])


def log1p_remainder(z: Value, one_plus_z: Value) -> Value:
    """``(log(1 + z) - z) / z^2``. Near 0 it uses the series of ``log(1 + z) = 2 atanh(z / (2 + z))``."""

    def series() -> Value:
        u = 1 / (2 + z)
        return u * (2 * z * u * u * _odd_series(z * u) - 1)

    return branch(abs(z) < 0.15, series, lambda: (np.log(one_plus_z) - z) / (z * z))


def divergence(x: Value, m: Value, difference: Value, log_m: Value) -> Value:
    """``x log(x / m) - (x - m)``, given ``x - m`` and ``log m`` to their own precision (Loader's bd0)."""

    v = difference / (x + m)
    close = v * (difference + 2 * x * v * v * _odd_series(v))
    return np.where(abs(v) < 0.1, close, times(x, log_unless_zero(x) - log_m) - difference)
