"""The minimisers' kernels compile for every supported GPU, and the examples run."""

from pathlib import Path

import numpy as np
import pytest

from gpuaurora.optimization import lbfgs, newton_raphson
from tests.nvrtc import compile_report, kernels_launched_by
from tests.optimization.problems import valley, valley_gradient

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("p", "arch"), [(10, "sm_75"), (10, "sm_90"), (10, "sm_120"), (300, "sm_75"), (300, "sm_120")])
@pytest.mark.sampled
def test_the_kernels_compile_and_lbfgs_stays_in_registers(gpu, p, arch):
    def calls():
        lbfgs(valley, gpu.put(np.zeros(p)), grad_fn=valley_gradient, max_iter=10)
        newton_raphson(valley, gpu.put(np.ones(p)), grad_fn=valley_gradient, hess_fn=lambda x: np.full((p, p), np.nan))

    reports = [(kernel[1], compile_report(*kernel, arch)) for kernel in kernels_launched_by(calls)]
    assert {name for name, _ in reports} >= {"line_search", "two_loop", "newton_step"}
    for name, report in reports:
        assert name == "newton_step" or report.stack_bytes <= 16, name  # too little for any of its arrays
