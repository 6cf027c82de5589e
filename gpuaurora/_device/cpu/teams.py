"""The CPU's `Teams` (see _device/teams.py). Every team is one lane, so only the depths of tiles are chosen."""

import sys

from gpuaurora._device.cpu.launch import WIDEST_PACK
from gpuaurora._device.cpu.target import NATIVE
from gpuaurora._device.teams import Team

FUSED = sys.maxsize
HELD_COLUMNS = 0
PROJECT_TEAM = Team(1, 1, 32)
PANEL_COLUMNS = 13 if NATIVE.pack == 8 else 5  # each sum takes two vector registers, of 32 or of 16
ENTRY_COLUMNS = 2 * NATIVE.pack
COMPILES_STRIDES = False  # testing strides at run time is cheap here, and saves compilations
WARP = NATIVE.pack
ROW_SPAN = 1024


def lanes(wanted: int) -> int:
    return 1


def dot_segment(lanes: int, count: int, length: int) -> int:
    return 1000


def height(rows: int) -> int:
    return 4 if rows <= 4 else 8 if rows <= 8 else 16


def _depth(p: int) -> int:
    """The rows of a tile, chosen so that one column fits in registers and the tile in the L1 cache.

    It affects rounding, so it is the same on every processor.
    """
    return 16 if p <= 24 or p > WIDEST_PACK else 8


def tsqr_team(n: int, p: int, weighted: bool) -> Team:
    return Team(1, 1, min(_depth(p), n))


def gradient_team(n: int, p: int, size: int, fine: bool) -> Team:
    return Team(1, 1, min(n, 8))


def solve_team(p: int) -> Team:
    return Team(1, 1)


def irls_team(n: int, p: int) -> Team:
    return Team(1, 1, _depth(p))


def curve_team(n: int, p: int, predictors: int) -> Team:
    """A tile is no deeper than the rows that least_squares/pack/segment.cuh stages at a time."""
    return Team(1, 1, 32 if p <= 12 and predictors <= 8 else 16)


def qr_team(n: int, p: int) -> Team:
    return Team(1, 1, 0)


def row_tile(p: int, preconditioned: bool) -> int:
    return p * (_depth(p) + (_depth(p) if preconditioned else 1))


def merge_fan(p: int) -> int:
    return 4


def resident_blocks(p: int) -> int:
    return 1


def irls_blocks(p: int, preconditioned: bool) -> int:
    return 1
