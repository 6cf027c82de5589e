"""Assertions that compare shapes too, and accept a NaN only where the wanted value is one."""

import numpy as np

import gpuaurora as ga

FIELDS = ga.LinearFit.field_names()


def assert_close(got, want, rtol=1e-12, atol=0.0):
    """Each entry is within ``atol + rtol |want|``. A single number stands for every entry; other shapes must match."""
    __tracebackhide__ = True
    got, want = np.asarray(got, float), np.asarray(want, float)
    if want.ndim:
        assert got.shape == want.shape, f"shape {got.shape}, wanted {want.shape}"
    else:
        assert got.size, "nothing to compare"
    with np.errstate(invalid="ignore"):
        error = abs(got - want)
        right = np.where(np.isfinite(want), error <= atol + rtol * abs(want), got == want)
    wrong = ~(right | (np.isnan(want) & np.isnan(got)))
    pairs = list(zip(got[wrong].tolist(), np.broadcast_to(want, got.shape)[wrong].tolist(), strict=True))
    assert not pairs, f"{len(pairs)} of {got.size} differ, first at {np.argwhere(wrong)[0]}; got, wanted: {pairs[:4]}"


def assert_equal(got, want):
    __tracebackhide__ = True
    assert_close(got, want, rtol=0)


def assert_digits(got, want, digits=15):
    __tracebackhide__ = True
    assert_close(got, want, rtol=10.0**-digits)


def assert_within_ulp(got, want):
    __tracebackhide__ = True
    assert_close(got, want, rtol=0, atol=np.spacing(np.abs(want)))


def assert_same_fit(got, want, fields=FIELDS, rtol=0.0):
    """Two fits agree in each of `fields`, by default to the last bit."""
    __tracebackhide__ = True
    for name in fields:
        try:
            assert_close(getattr(got, name), getattr(want, name), rtol)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
