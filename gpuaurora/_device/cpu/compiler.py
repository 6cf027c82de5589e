"""Builds shared libraries with the clang in the `ziglang` wheel, through a disk cache that belongs to the user.

A cache entry is a folder named by a hash of the source, the options and the compiler's version. The library in it is
named by a hash of its contents, so the cache needs no locks, and a damaged file is never loaded.
"""

import ctypes
import hashlib
import importlib.metadata
import os
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from gpuaurora._device.cpu.target import NATIVE, Target
from gpuaurora._device.source import read

_FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-shared",
    "-fPIC",
    "-nostdlib",
    "-nostdinc",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-sanitize=all",
    "-fno-stack-protector",
    "-fno-threadsafe-statics",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=on",
    "-flax-vector-conversions=none",
    "-Wno-everything",
    "-Werror=missing-braces",
]
# Elsewhere the C library's functions are found in the process.
_LINKING = {"windows-gnu": ["-lntdll", "-lucrtbase"], "macos": ["-Wl,-undefined,dynamic_lookup"]}


class CompileError(RuntimeError):
    """The CPU's compiler is missing, or gave no library that can be loaded."""


@cache
def _zig() -> tuple[Path, str]:
    """The program and its version."""
    try:
        wheel = importlib.metadata.distribution("ziglang")
    except importlib.metadata.PackageNotFoundError:
        raise CompileError("the package ziglang is not installed") from None
    return Path(str(wheel.locate_file("ziglang/zig"))), wheel.version


def cache_folder() -> Path:
    return Path(os.environ.get("GPUAURORA_CACHE_DIR") or platformdirs.user_cache_path("gpuaurora"))


def _options(target: Target) -> list[str]:
    processor = ["-target", f"{target.machine}-{target.system}", f"-mcpu={target.level}"]
    return [*processor, *_FLAGS, *["-mprefer-vector-width=512"] * (target.pack == 8), *_LINKING.get(target.system, [])]


def build(source: str, folder: Path, target: Target = NATIVE) -> Path:
    """Compile in `folder`, which also takes Zig's own cache."""
    (folder / "kernel.cpp").write_text(source + read("host/windows.h"), "utf-8")
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder / "cache"))
    command = [str(_zig()[0]), "c++", "kernel.cpp", *_options(target), "-o", "kernel.dll"]
    done = subprocess.run(command, cwd=folder, env=os.environ | caches, capture_output=True, check=False)
    if done.returncode:
        raise CompileError(f"the compiler ended with {done.returncode}: {done.stderr.decode(errors='replace')[:2000]}")
    return folder / "kernel.dll"


def _name(code: bytes) -> str:
    return f"{hashlib.sha256(code).hexdigest()[:32]}.dll"


def _stored(entry: Path) -> ctypes.CDLL | None:
    with suppress(OSError):
        for path in entry.iterdir():
            if path.name == _name(path.read_bytes()):
                return ctypes.CDLL(str(path.absolute()))
    return None


def _store(entry: Path, code: bytes) -> None:
    with suppress(OSError):
        entry.parent.mkdir(0o700, parents=True, exist_ok=True)
        entry.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry) as folder:
            (partial := Path(folder) / "partial").write_bytes(code)
            partial.replace(entry / _name(code))


def load(source: str) -> ctypes.CDLL:
    """The library of this source, for this processor."""
    key = hashlib.sha256(repr((source, _options(NATIVE), _zig()[1])).encode()).hexdigest()[:32]
    entry = cache_folder() / key
    if library := _stored(entry):
        return library
    try:
        with tempfile.TemporaryDirectory(prefix="gpuaurora-", ignore_cleanup_errors=True) as folder:
            built = build(source, Path(folder))
            _store(entry, built.read_bytes())
            return _stored(entry) or ctypes.CDLL(str(built))  # either place may forbid running code
    except OSError as error:
        raise CompileError(f"{type(error).__name__}: {error}") from error
