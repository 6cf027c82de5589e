"""Compiles the CPU's most varied kernels without optimisation, in a third of the time.

They exist in hundreds of variants, one for each family, link, model and width, and most tests give each a few rows.
Optimisation changes no bit of a result, which tests/device/cpu/test_targets.py checks.
Subprocesses compile as users do.
"""

from contextvars import ContextVar

from gpuaurora._device.cpu import compiler, launch

SUBJECTS = ("glm/", "covariance/", "curves/", "least_squares/tsqr", "least_squares/gradient", "least_squares/fit")
_is_hasty = ContextVar("is_hasty", default=False)


def install():
    options, initialise = compiler._options, launch.CpuKernel.__init__

    def initialise_hastily(kernel, spec):
        token = _is_hasty.set(spec.name.startswith(SUBJECTS))
        try:
            initialise(kernel, spec)
        finally:
            _is_hasty.reset(token)

    compiler._options = lambda target: options(target) + ["-O0"] * _is_hasty.get()
    launch.CpuKernel.__init__ = initialise_hastily
