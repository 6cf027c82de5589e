"""The switches of the emulated GPU. They hold for the whole process."""

import os
from contextlib import contextmanager
from dataclasses import dataclass, replace

LANE_ORDERS = ("forward", "reversed", "shuffled")  # as in runtime.cpp


@dataclass(frozen=True)
class Settings:
    lane_order: str = "shuffled"  # the order in which lanes and warps take turns; the shuffle has a fixed seed
    fused: bool = False  # optimise, and contract a * b + c into one rounding as NVRTC does
    sanitized: bool = os.environ.get("GPUAURORA_TEST_SANITIZE") == "1"  # check every access: see sanitizer.cpp
    shared_memory_limit: int = 64 * 1024  # bytes a block may opt in to; this is sm_75's, the smallest supported
    pinnable: bool = True  # whether the host has any memory left to pin


current = Settings()


@contextmanager
def configured(**changes):
    """Change fields of `Settings` within a ``with`` block. Kernels that already exist follow the change."""
    global current
    previous, current = current, replace(current, **changes)
    try:
        yield
    finally:
        current = previous
