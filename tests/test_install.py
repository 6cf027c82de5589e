"""Installed outside the checkout, the package fits a batch with the kernels it ships. No network is needed."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")

FIT_A_BATCH = """
import sys
from pathlib import Path

import gpuaurora as ga
import numpy as np

site, device = sys.argv[1:]
assert Path(ga.__file__).is_relative_to(site), ga.__file__
rng = np.random.default_rng(0)
X, coef = rng.normal(size=(5, 20, 3)), rng.normal(size=(5, 3))
y = np.einsum("mnp,mp->mn", X, coef)
fit = ga.lstsq(X, y, device=device)
assert fit.device == device, fit.device
np.testing.assert_allclose(fit.coef, coef, rtol=1e-10)
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def build_wheel(folder):
    """Built from the source distribution, which is thereby shown to be complete too."""
    run(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", folder, cwd=ROOT)
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, next(folder.glob("*.tar.gz")))
    return next(folder.glob("*.whl"))


def make_git_url(folder):
    """A new repository of the working tree, which may have uncommitted changes or no history at all."""
    repository = folder / "gpuaurora.git"
    run("git", "init", "--bare", repository)
    git = ("git", f"--git-dir={repository}", f"--work-tree={ROOT}")
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot", cwd=ROOT)
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module", params=[build_wheel, make_git_url], ids=["wheel", "git"])
def site(request, tmp_path_factory):
    """A folder with the package installed in it."""
    target = tmp_path_factory.mktemp("site")
    run(*PIP, "install", *OFFLINE, "--target", target, request.param(tmp_path_factory.mktemp("source")))
    return target


def test_the_installed_package_fits_a_batch(site, backend, tmp_path):
    script = tmp_path / "fit.py"
    script.write_text(FIT_A_BATCH)
    launcher = ("-m", "tests.emulator") if backend.name == "emulated" else ()
    # The checkout comes last, and only for the emulator: the script checks which copy of the package it got.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(ROOT)])}
    if backend.name == "cpu":  # with no compiler on the path, and nothing compiled yet
        environment |= {"PATH": "", "GPUAURORA_CACHE_DIR": str(tmp_path / "cache")}
    run(sys.executable, *launcher, script, site, backend.device, cwd=tmp_path, env=environment)


def test_every_kernel_source_and_the_type_marker_are_installed(site):
    def sources(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*")}

    assert sources(site / "gpuaurora" / "_kernels") == sources(ROOT / "kernels") != set()
    assert (site / "gpuaurora" / "py.typed").exists()


def test_the_gpu_extras_bring_the_compiler_and_its_headers():
    """With only a driver, nothing else would. The headers are in CUDA's runtime package."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert all(extras[f"cuda{version}"][0].startswith(f"cupy-cuda{version}x[ctk]") for version in (12, 13))
    cupy = next(found for found in distributions() if found.name.startswith("cupy-cuda"))
    (toolkit,) = (line for line in cupy.requires if line.startswith("cuda-toolkit") and '"ctk"' in line)
    assert all(part in toolkit for part in ("nvrtc", "cudart", "cublas", "cusolver", "cusparse"))
