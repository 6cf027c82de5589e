"""The kernels of splines and sparse systems compile for real GPUs, and the emulator's cupyx is true to CuPy's."""

import ast
import inspect
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

from gpuaurora._backend.cuda.bands import _CONSTANTS
from gpuaurora._backend.cuda.source import assemble
from tests.emulator import arrays, cupyx
from tests.nvrtc import compile_report

INDICES = {"Index": "int", "Start": "int"}
FOLD = {"WIDTH": 4, "YType": "double", "WeightType": "double"}
SWEEP = {"WIDTH": 4, "ORDER": 2}
KERNELS = [
    ("stencil_gram", {"RUN": 32, **INDICES}),
    ("moments", {"LANES": 4, **INDICES}),
    ("sparse_product", {"COMPRESSED": False, "RELAX": True, "LANES": 1, "Value": "float", **INDICES}),
    ("sparse_product", {"COMPRESSED": True, "RELAX": False, "LANES": 8, "Value": "double", **INDICES}),
    ("band_factor", {"REACH": 3}),
    ("band_substitute", {"REACH": 3}),
    ("band_fold", {**FOLD, "WHOLE": True, "WEIGHTED": False}),
    ("band_fold", {**FOLD, "WHOLE": False, "WEIGHTED": True}),
    ("band_sweep", {**SWEEP, "RATES": False, "SOLVE": False}),
    ("band_sweep", {**SWEEP, "RATES": True, "SOLVE": True}),
    ("band_evaluate", {"WIDTH": 4, "SPAN": 512}),
]


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize(("name", "config"), KERNELS, ids=[name for name, _ in KERNELS])
def test_kernels_compile_and_stay_in_registers(name, config, arch):
    code = assemble(name, {"AXES": 1, "THREADS": 128, **config}, _CONSTANTS)
    report = compile_report(code, name, ("-std=c++17",), arch)
    assert (report.stack_bytes, report.spill_bytes) == (0, 0), report.log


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
