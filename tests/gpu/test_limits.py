"""Every launch fits a workstation card, which has less shared memory and fewer resident threads than an H100."""

import re
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import gpuaurora as ga
from gpuaurora._batch.arguments import MOST_COLUMNS
from gpuaurora._device import choice
from gpuaurora._device.cuda import launch, teams
from gpuaurora._glm import kernels as irls
from gpuaurora._glm.distributions import PoissonDistribution
from gpuaurora._glm.means import LogMean
from gpuaurora._glm.state import Phase, Scheme
from gpuaurora._least_squares.kernels import cross, projection
from gpuaurora._least_squares.kernels import qr as least_squares
from gpuaurora._least_squares.kernels.binding import FLOAT64, Form
from gpuaurora._least_squares.rules import Level
from gpuaurora._linalg import householder
from gpuaurora.optimization import _kernels as descent
from gpuaurora.optimization.newton import MOST_PARAMETERS
from tests import emulator
from tests.checks import assert_close
from tests.fitting import REAL_GPU, assert_matches_lapack, fit_on, problem
from tests.glm import fitting as generalised
from tests.nvrtc import compile_report

# From the CUDA programming guide: the bytes of shared memory that a block may opt in to, and resident threads.
CARDS = {"sm_75": (64 * 1024, 1024), "sm_86": (99 * 1024, 1536), "sm_120": (99 * 1024, 1536)}
REGISTERS, LOCAL_BYTES = 65536, 512 * 1024  # of a block, and of a thread


def forget_kernels():
    for module in cross, descent, householder, irls, least_squares, projection:
        for name, function in vars(module).items():
            if name.endswith("_kernel") and hasattr(function, "cache_clear"):
                function.cache_clear()


@contextmanager
def imposed(arch):
    """The launchers see this card's shared memory, and the emulator enforces it."""
    limit = CARDS[arch][0]
    if REAL_GPU:
        limit = min(limit, 8 * launch.shared_doubles(0) + launch.STATIC_SHARED)
    with ExitStack() as stack:
        stack.enter_context(emulator.configured(shared_memory_limit=limit))
        stack.enter_context(mock.patch.object(choice.gpu(), "shared_doubles", (limit - launch.STATIC_SHARED) // 8))
        stack.callback(forget_kernels)
        forget_kernels()
        yield


def kernels_for(p, heights=(64,), weights=(None,)):
    """Every kernel whose block or scratch grows with the number of columns."""
    device = choice.gpu()
    schemes = [
        Scheme(PoissonDistribution(), LogMean, preconditioned=preconditioned) for preconditioned in (False, True)
    ]
    kernels = [least_squares._solve_kernel(device, p, False), least_squares._correct_kernel(device, p, Level.COARSE)]
    kernels += [cross._factor_kernel(device, p), irls._advance_kernel(device, p, schemes[1], Phase.STEP)]
    kernels += [projection._fit_kernel(device, name, p, p) for name in ("fit_projected", "fit_bordered")]
    kernels += [descent._newton_kernel(device, p)] if p <= MOST_PARAMETERS else []
    for height, weight in ((height, weight) for height in heights for weight in weights):
        form = Form(device, p, height, 1, FLOAT64, FLOAT64, weight, None, False, True, p % 2 == 0)
        kernels += [least_squares._tsqr_kernel(form, name) for name in ("tsqr", "merge")]
        kernels += [least_squares._gradient_kernel(form, Level.FINE)]
        kernels += [least_squares._fit_kernel(form)]
        kernels += [least_squares._gram_kernel(form)] if p <= teams.NARROW else []
        kernels += [projection._project_kernel(form._replace(column=FLOAT64), p, True, True, False)]
        kernels += [projection._gaps_kernel(form._replace(column=FLOAT64), True, False)]
        team = teams.irls_team(16 * height, p)
        kernels += [irls._accumulate_kernel(form, team, scheme, Phase.STEP) for scheme in schemes]
        kernels += [irls._irls_kernel(form, team, scheme) for scheme in schemes]
        kernels += [householder._qr_kernel(device, teams.qr_team(height**2 // 8, p), 1, FLOAT64, True)]
    return [kernel for kernel in kernels if kernel is not None]


@pytest.mark.parametrize("arch", ["sm_75", "sm_86"])
def test_the_launches_of_every_width_are_within_the_limits(arch):
    """Nothing is compiled: a kernel's configuration stands in for its source."""
    limit, resident = CARDS[arch]

    def planned(config, name, options):
        return SimpleNamespace(config=config, name=name, max_dynamic_shared_size_bytes=48 * 1024 - launch.STATIC_SHARED)

    with (
        imposed(arch),
        mock.patch.object(launch, "assemble", lambda name, config, traced: config),
        mock.patch.object(launch.cupy, "RawKernel", planned),
    ):
        for p in range(1, MOST_COLUMNS + 1):
            for kernel in kernels_for(p, (16, 32, 64), (None, FLOAT64)) if p <= 130 else kernels_for(p):
                raw, team = kernel.raw, kernel.threads // kernel.teams
                assert kernel.threads % 32 == 0 == kernel.threads % team, (raw.name, p)
                assert kernel.threads * raw.config.get("BLOCKS", 1) <= resident, (raw.name, p)
                assert kernel.shared <= raw.max_dynamic_shared_size_bytes <= limit - launch.STATIC_SHARED, (raw.name, p)
                needs_shared = raw.name in ("fit", "irls") or (raw.name in ("tsqr", "merge") and team <= 32)
                assert kernel.shared or not needs_shared, (raw.name, p)


def assert_compiles_within(kernel, arch):
    report = compile_report(kernel.raw.code, kernel.raw.name, tuple(kernel.raw.options), arch)
    assert "ptxas warning" not in report.log, report.log  # as of launch bounds beyond the architecture's
    assert -(-report.registers // 8) * 8 * -(-kernel.threads // 128) * 128 <= REGISTERS, report.log
    assert report.static_shared_bytes <= (launch.STATIC_SHARED if kernel.shared else 48 * 1024), report.log
    assert report.stack_bytes <= LOCAL_BYTES, report.log


def test_the_largest_blocks_compile_within_the_limits():
    with imposed("sm_75"):
        for kernel in kernels_for(510):
            if kernel.threads == 512:
                assert_compiles_within(kernel, "sm_75")


def test_every_kernel_tells_the_compiler_its_block_size():
    """The compiler then keeps the block's registers within a multiprocessor's."""
    for path in (Path(__file__).parents[2] / "kernels").rglob("*.cu"):
        assert re.search(r"__global__ void __launch_bounds__\(THREADS\b", path.read_text()), path.name


def test_a_wrong_size_of_scratch_does_not_compile():
    with imposed("sm_75"), mock.patch.object(least_squares, "model_doubles", lambda p: 3 * p):
        kernel = least_squares._correct_kernel(choice.gpu(), 3, Level.COARSE)
        with pytest.raises(RuntimeError, match="wrong size for this scratch"):
            assert_compiles_within(kernel, "sm_75")


def test_fits_that_need_more_shared_memory_than_sm_75_has(gpu):
    """The rest of the suite runs at 64 KB under the emulator."""
    with imposed("sm_86"):
        X, y, _ = problem((3,), 60, 36)
        assert_matches_lapack(fit_on(gpu, X, y), X, y)
        X, y, _ = generalised.problem(n=90, p=37)
        want = ga.glm(X, y, "poisson", device="cpu")
        assert_close(generalised.glm_on(gpu, X, y, "poisson").coef, want.coef, 0, 1e-7 * want.stderr)
