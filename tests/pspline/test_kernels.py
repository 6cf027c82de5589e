"""The kernels of splines and sparse systems compile for real GPUs, and the emulator's cupyx is true to CuPy's."""

import ast
import inspect
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

from tests.emulator import arrays, cupyx
from tests.nvrtc import compile_report, kernels_launched_by
from tests.pspline.helpers import curve, scattered, series, smooth_on, solve_on

SPARSE_KERNELS = {"stencil_gram", "moments", "sparse_product", "band_factor", "band_substitute"}
SPARSE_KERNELS |= {"sparse_diagonals", "reductions"}


def every_smoothing_route(gpu):
    x, y, w = series((2,), 1100)
    fit = smooth_on(gpu, x, y, weights=w)
    assert np.isfinite(fit.stderr(x[:3])).all()
    smooth_on(gpu, x[:60], 1e99 * y[:, :60], lam="gcv")


def every_sparse_route(gpu):
    for problem, method in (curve(), "direct"), (curve(), "cg"), (scattered(), "cg"):
        assert solve_on(gpu, *problem, 1.0, method)[1].success


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    ("calls", "names"),
    [
        (every_smoothing_route, {"band_qr", "add_penalty", "band_evaluate", "elementwise"}),
        (every_sparse_route, SPARSE_KERNELS),
    ],
)
@pytest.mark.sampled
def test_every_kernel_compiles_and_the_written_ones_stay_in_registers(gpu, calls, names, arch):
    kernels = kernels_launched_by(lambda: calls(gpu))
    assert names <= {name for _, name, _ in kernels}
    for kernel in kernels:
        report = compile_report(*kernel, arch)
        assert kernel[1] == "elementwise" or (report.stack_bytes, report.spill_bytes) == (0, 0), report.log


@pytest.mark.parametrize(
    ("stand_in", "file", "path"),
    [
        (cupyx.cg, "sparse/linalg/_iterative.py", "cg"),
        (cupyx.minres, "sparse/linalg/_solve.py", "minres"),
        (cupyx.LinearOperator.__init__, "sparse/linalg/_interface.py", "_CustomLinearOperator.__init__"),
        (cupyx.kronsum, "sparse/_construct.py", "kronsum"),
        (cupyx.csr_array.__init__, "sparse/_compressed.py", "_compressed_sparse_matrix.__init__"),
        (cupyx.BSpline.design_matrix.__func__, "interpolate/_bspline.py", "BSpline.design_matrix"),
    ],
    ids=lambda value: value if isinstance(value, str) and "/" not in value else "",
)
def test_the_stand_ins_have_the_real_signatures(stand_in, file, path):
    cupy = next(found for found in distributions() if found.name.startswith("cupy"))
    real = ast.parse(Path(cupy.locate_file(f"cupyx/scipy/{file}")).read_text())
    for name in path.split("."):
        real = next(node for node in real.body if getattr(node, "name", None) == name)
    ours = ast.parse("if True:\n " + inspect.getsource(stand_in).replace("\n", "\n ")).body[0].body[0]
    assert ast.unparse(ours.args) == ast.unparse(real.args)


def test_the_stand_ins_refuse_what_cupyx_does():
    identity = scipy.sparse.eye_array(3, format="csr")
    with pytest.raises(ValueError, match="Unsupported initializer"):
        cupyx.csr_array(np.eye(3))
    with pytest.raises(ValueError, match="cupy arrays"):
        cupyx.csr_array((identity.data, identity.indices, identity.indptr), (3, 3))
    with pytest.raises(TypeError, match="Unsupported type"):
        cupyx.csr_array(identity) @ np.ones(3)
    with pytest.raises(UnboundLocalError):
        cupyx.cg(cupyx.LinearOperator((3, 3), lambda x: x), arrays.array(np.ones(3)), maxiter=0)
