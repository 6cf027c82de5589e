"""The CPU's compiler and its cache: whatever goes wrong with them costs only time."""

import errno
import importlib.metadata
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora._device import choice
from gpuaurora._device.cpu import compiler
from gpuaurora._device.cpu.backend import CpuBackend
from gpuaurora.optimization import lbfgs
from tests.checks import assert_close
from tests.device.cpu.processes import finish, run, start
from tests.fitting import assert_matches_lapack, problem

FIT = """
import warnings, gpuaurora as ga
warnings.simplefilter("error")
fit = ga.lstsq([[1.0, 0], [1, 1], [1, 2]], [1.0, 3, 5])
print(fit.device, fit.coef.tolist())
"""
RIGHT = "cpu [1.0, 2.0]"


def answering(number):
    return f'extern "C" __attribute__((visibility("default"))) int answer() {{ return {number}; }}'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUAURORA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def fresh(cache, monkeypatch):
    """As in a new process, with nothing on disk."""
    monkeypatch.delenv("GPUAURORA_DEVICE", raising=False)
    monkeypatch.setattr(choice, "CPU", CpuBackend())
    compiler._zig.cache_clear()


def test_a_library_is_compiled_once(cache, monkeypatch):
    assert compiler.load(answering(1)).answer() == 1
    monkeypatch.setattr(compiler, "build", None)
    assert compiler.load(answering(1)).answer() == 1
    assert cache.stat().st_mode & 0o077 == 0  # others could otherwise plant code in it


def test_processors_that_share_a_cache_have_their_own_entries(cache, monkeypatch):
    compiler.load(answering(1))
    monkeypatch.setattr(compiler, "NATIVE", compiler.NATIVE._replace(level="generic", pack=2))
    monkeypatch.setattr(compiler, "build", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compiler.load(answering(1))


@pytest.mark.parametrize("damage", [lambda code: b"", lambda code: code[:-900], lambda code: code[:999] + code[::-1]])
@pytest.mark.sampled
def test_a_damaged_entry_is_compiled_again(cache, damage):
    assert run(FIT) == RIGHT
    whole = {path: path.read_bytes() for path in cache.glob("*/*")}
    for path, code in whole.items():
        path.write_bytes(damage(code))
    assert run(FIT) == RIGHT
    assert all(path.read_bytes() == code for path, code in whole.items())


def test_a_cache_that_cannot_be_made(cache):
    cache.write_text("A file stands in the way, which stops even the superuser.")
    assert run(FIT, HOME=cache, XDG_CACHE_HOME=cache) == RIGHT


def test_a_full_disk_under_the_cache(cache, monkeypatch):
    def fill(path, code):
        with path.open("wb") as file:
            file.write(code[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert compiler.load(answering(2)).answer() == 2
    assert not list(cache.glob("*/*"))


def test_many_processes_and_threads_compile_at_once(cache):
    processes = [start(FIT) for _ in range(3)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda k: compiler.load(answering(k % 2)).answer(), range(6))) == [0, 1] * 3
    assert [finish(process) for process in processes] == [RIGHT] * 3
    assert all(len(list(entry.iterdir())) == 1 for entry in cache.iterdir())


def absent(name):
    raise importlib.metadata.PackageNotFoundError(name)


@pytest.mark.usefixtures("fresh")
@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (importlib.metadata, "distribution", absent, "ziglang is not installed"),
        (compiler, "_FLAGS", ["--no-such-option"], "the compiler ended with.*no-such-option"),
        (compiler, "_zig", lambda: (Path("no-such-program"), "1"), "FileNotFoundError"),
    ],
)
def test_without_a_compiler_numpy_serves_with_one_warning(monkeypatch, device, owner, name, value, cause):
    monkeypatch.setattr(owner, name, value)
    X, y, _ = problem()
    assert ga.lstsq(X, y, device="numpy").pvalue.shape == X.shape[::2]  # which never asks for the compiler
    with pytest.warns(ga.DeviceWarning, match=cause) as caught:
        fits = [ga.lstsq(X, y, device=device) for _ in range(2)]
    assert len(caught) == 1
    assert [fit.device for fit in fits] == ["numpy"] * 2
    assert "cpu" not in ga.devices()
    assert_matches_lapack(fits[0], X, y)


@pytest.mark.usefixtures("fresh")
@pytest.mark.parametrize(
    "call",
    [
        lambda X, y, device: ga.lstsq(X, y, cov_type="HC3", device=device).pvalue,
        lambda X, y, device: ga.glm(X, abs(y), "poisson", device=device).coef,
        lambda X, y, device: ga.smooth(X[0, :, 1], y, lam=1.0, device=device).fitted,
        lambda X, y, device: lbfgs(lambda b: ((b - y[0]) ** 2).sum(), 0 * y[0], grad_fn=lambda b: 2 * (b - y[0])).x,
    ],
)
def test_a_compiler_that_fails_within_a_call(monkeypatch, tmp_path, call):
    X, y, _ = problem()
    assert ga.devices()[0] == "cpu"
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.warns(ga.DeviceWarning, match="FileNotFoundError") as caught:
        found = call(X, y, "cpu")
    assert len(caught) == 1
    assert_close(found, np.asarray(call(X, y, "numpy")), 1e-9)
