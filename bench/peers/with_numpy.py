"""Least squares by NumPy and SciPy, on the CPU."""

from functools import partial

import numpy as np
import scipy.linalg

bind = partial


def loop(X, y):
    return (np.array([np.linalg.lstsq(design, response)[0] for design, response in zip(X, y, strict=True)]),)


def batched(X, y, driver="gelsd"):
    return (scipy.linalg.lstsq(X, y[..., None], check_finite=False, lapack_driver=driver)[0][..., 0],)


def batched_gelsy(X, y):
    """Pivoted QR in place of the default SVD."""
    return batched(X, y, "gelsy")
