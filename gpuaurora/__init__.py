"""Fits millions of small statistical models at once, on the GPU or the CPU."""

from gpuaurora import families, linalg, links, optimization, splines
from gpuaurora._api import lazy as _lazy
from gpuaurora._api.curve_fit import curve_fit
from gpuaurora._api.fdr import fdr
from gpuaurora._api.glm import glm
from gpuaurora._api.lstsq import lstsq
from gpuaurora._api.pooled_theta import pooled_theta
from gpuaurora._api.smooth import smooth
from gpuaurora._batch.lazy import set_lazy_handler as _set_lazy_handler
from gpuaurora._device.choice import devices
from gpuaurora._formula.call import fit
from gpuaurora._layouts.groups import Groups
from gpuaurora._layouts.rolling import Rolling
from gpuaurora._layouts.scan import Scan
from gpuaurora._results.curve import CurveFit
from gpuaurora._results.generalised import GLMFit
from gpuaurora._results.likelihood_ratio import lr_test
from gpuaurora._results.linear import LinearFit
from gpuaurora._results.smooth import SmoothFit
from gpuaurora._status import DeviceError, DeviceWarning, FitError, FitWarning, Status

_set_lazy_handler(_lazy.call_lazy_method)

__version__ = "0.3.0"

__all__ = [
    "CurveFit",
    "DeviceError",
    "DeviceWarning",
    "FitError",
    "FitWarning",
    "GLMFit",
    "Groups",
    "LinearFit",
    "Rolling",
    "Scan",
    "SmoothFit",
    "Status",
    "curve_fit",
    "devices",
    "families",
    "fdr",
    "fit",
    "glm",
    "linalg",
    "links",
    "lr_test",
    "lstsq",
    "optimization",
    "pooled_theta",
    "smooth",
    "splines",
]
