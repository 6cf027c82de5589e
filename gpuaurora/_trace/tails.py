"""Upper tails of the F, t, chi-squared and normal distributions, on the log scale. All of these are traced."""

import numpy as np
from scipy.special import gammaln

from gpuaurora._trace.special import polynomial, stirling_error
from gpuaurora._trace.tracer import Value, iterate

# As df_resid grows, F(df, df_resid) tends to chi-squared(df) / df. At this df_resid they agree to rounding.
KNOWN_DISPERSION = 1e40
# g of `log_normal_tails`, in ascending powers of 2u - 1. It interpolates mpmath's values at 24 Chebyshev nodes, and
# adds a relative error of 4e-17 to the log tail.
_NORMAL_REMAINDER = [
    -1.9476142508148, 0.3378999389832634, 0.039447406620138355, -0.055853645422115544,
    0.009790002364542251, 0.008648879784656786, -0.004517700647318293, -0.0009860108668455357,
    0.0013703779164083978, -3.1253291537930726e-05, -0.0003558232281873495, 7.185668183754345e-05,
    8.216526614176714e-05, -3.149408652809198e-05, -1.659575645694602e-05, 1.024968063692793e-05,
    2.7272823480216896e-06, -2.7920574922728406e-06, -2.9425265579770617e-07, 6.326399385422405e-07,
    3.6086351327778376e-09, -1.0730171910159372e-07, 3.1531650197623985e-09, 9.979327094352288e-09,
]  # fmt: skip


def _log_beta(a: Value, b: Value) -> Value:
    """``log B(a, b)``. Stirling's formula cancels the two large lgamma terms analytically."""
    small, large = np.fmin(a, b), np.fmax(a, b)
    rise = (large - 0.5) * np.log1p(small / large) + small * np.log(large + small) - small
    return gammaln(small) - rise + stirling_error(large) - stirling_error(large + small)


def _beta_fraction(a: Value, b: Value, x: Value, y: Value) -> Value:
    """The continued fraction in ``I_x(a, b) = x^a y^b / (B(a, b) fraction)``, where ``y = 1 - x``.

    DiDonato and Morris's form, which takes `y` as given and so keeps its digits when `a` is huge. Summed by Lentz's
    method.
    """

    def step(m: Value, fraction: Value, c: Value, d: Value, a: Value, b: Value, x: Value, gap: Value) -> list[Value]:
        shared = x / (a + (2 * m - 1))
        rising = m * (b - m) * shared
        numerator = rising * shared * (a + (m - 1)) * (a + b + (m - 1))
        denominator = m + rising + (a + m) / (a + (2 * m + 1)) * (gap + m * (2 - x))
        d = 1 / (denominator + numerator * d)
        c = denominator + numerator / c
        return [~(abs(c * d - 1) > 1e-15), fraction * (c * d), c, d, a, b, x, gap]

    gap = a * y - b * x + 1
    first = a * gap / (a + 1)
    return iterate(step, (first, first, 0.0, a, b, x, gap), 5000)[0]


def log_f_tail(statistic: Value, df: Value, df_resid: Value) -> Value:
    """``log P(F > statistic)``. NaN where either number of degrees of freedom is not positive."""
    a, b = df_resid / 2, df / 2
    odds = statistic * df / df_resid
    x, y = 1 / (1 + odds), odds / (1 + odds)
    log_x = -np.log1p(odds)
    log_y = np.where(odds < 1, np.log(odds) + log_x, -np.log1p(1 / odds))
    direct = (a + 1) * odds > b + 1  # else the fraction for the other tail is the one that converges
    fraction = _beta_fraction(
        np.where(direct, a, b), np.where(direct, b, a), np.where(direct, x, y), np.where(direct, y, x)
    )
    log_part = a * log_x + b * log_y - _log_beta(a, b) - np.log(fraction)
    tail = np.where(odds == np.inf, -np.inf, np.where(direct, log_part, np.log1p(-np.exp(log_part))))
    return np.where((df > 0) & (df_resid > 0), tail, np.nan)


def log_t_tails(statistic: Value, df: Value) -> Value:
    """``log P(|T| > |statistic|)``."""
    return log_f_tail(statistic * statistic, 1.0, df)


def log_normal_tails(statistic: Value) -> Value:
    """``log P(|Z| > z) = -z^2 / 2 - log(1 + z / 4) + u g(u)``, where ``z = |statistic|`` and ``u = z / (z + 4)``.

    g is smooth on [0, 1], and no term is positive, so nothing cancels. Unlike erfcx, this runs in the CPU's SIMD lanes.
    """
    z = abs(statistic)
    u = np.fmin(z / (z + 4), 1.0)  # an infinite z gives NaN, which fmin drops
    s = 2 * u - 1
    # Horner's rule runs on even and odd powers apart, to halve the dependency chain.
    g = polynomial(s * s, _NORMAL_REMAINDER[::2]) + s * polynomial(s * s, _NORMAL_REMAINDER[1::2])
    return u * g - np.log1p(0.25 * z) - 0.5 * z * z
