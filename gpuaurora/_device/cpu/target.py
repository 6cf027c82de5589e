"""The compilation target: this processor's architecture, operating system and SIMD level."""

import platform
import sys
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__ as features


class Target(NamedTuple):
    machine: str  # as Zig names them
    system: str
    level: str
    pack: int  # the SIMD width in doubles, which is the number of jobs that a thread runs together


def _native() -> Target:
    """The target from NumPy's detection of CPU features, which respects ``NPY_DISABLE_CPU_FEATURES``."""
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())
    system = {"darwin": "macos", "win32": "windows-gnu"}.get(sys.platform, f"{platform.system().lower()}-none")
    if features.get("X86_V4", features.get("AVX512_SKX")):
        return Target(machine, system, "x86_64_v4", 8)
    if features.get("X86_V3", features.get("AVX2") and features.get("FMA3")):
        return Target(machine, system, "x86_64_v3", 4)
    return Target(machine, system, "baseline", 4)


NATIVE = _native()
