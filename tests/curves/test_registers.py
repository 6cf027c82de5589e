"""The search's kernel keeps a row's derivatives, and its tile of the Jacobian, in registers."""

import numpy as np
import pytest

from bench.catalogue.curves import biexponential, logistic, spot
from gpuaurora._curves import kernels
from gpuaurora._device import choice
from gpuaurora._device.cuda import teams
from gpuaurora._glm.distributions import GaussianDistribution, PoissonDistribution
from gpuaurora._least_squares.kernels.binding import FLOAT64, Form
from gpuaurora._trace.formula import record
from tests.nvrtc import compile_report


def elliptical_spot(pixel, height, x0, y0, across, down, background):
    return height * np.exp(-(((pixel[0] - x0) / across) ** 2 + ((pixel[1] - y0) / down) ** 2) / 2) + background


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("model", "predictors", "p", "family"),
    [
        (elliptical_spot, 2, 6, PoissonDistribution()),
        (spot, 2, 5, GaussianDistribution()),
        (logistic, None, 4, GaussianDistribution()),
        (biexponential, None, 4, GaussianDistribution()),
    ],
)
def test_up_to_six_parameters_do_not_spill(model, predictors, p, family):
    form = Form(choice.gpu(), predictors or 1, 0, 1, FLOAT64, FLOAT64, FLOAT64, None, True, False, False)
    raw = kernels._rows_kernel(
        "descend", form, teams.curve_team(81, p, form.p), record(model, predictors, p)[0], family
    ).raw
    report = compile_report(raw.code, raw.name, tuple(raw.options), "sm_90")
    assert (report.stack_bytes, report.spill_bytes) == (0, 0)
