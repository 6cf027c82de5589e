"""The traced functions that each phase of IRLS runs. The kernels call them by their names."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpuaurora._glm import firth, steps, working_rows
from gpuaurora._glm.state import Decision, Phase, Scheme


class Pass(NamedTuple):
    row: Callable[..., Any]  # one row's terms in the sums
    decide: Callable[..., Decision]  # what follows from those sums


def passes(scheme: Scheme) -> dict[Phase, Pass]:
    method = firth if scheme.firth else steps
    return {
        Phase.START: Pass(working_rows.start_row, method.after_start),
        Phase.STEP: Pass((firth if scheme.firth else working_rows).step_row, method.after_step),
        Phase.FINAL: Pass(working_rows.final_row, method.after_final),
    }
