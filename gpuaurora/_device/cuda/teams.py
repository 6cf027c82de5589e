"""The GPU's `Teams`: how a model is spread over threads. _device/teams.py documents each name."""

from math import ceil

from gpuaurora._device.teams import Team, power_of_two

NARROW = 64  # the most columns that one warp factors by QR; wider models get a block each
HELD_COLUMNS = 10
FUSED = 38
COMPILES_STRIDES = True
WARP = 32
ROW_SPAN = 1


def lanes(wanted: int) -> int:
    return wanted


def dot_segment(lanes: int, count: int, length: int) -> int:
    """When there are few sums, each is split into segments to fill the GPU."""
    return 64 * lanes if count < 2**16 else max(length, 1)


def height(rows: int) -> int:
    return 16 if rows <= 16 else 32 if rows <= 32 else 64


def _block_lanes(p: int, most: int) -> int:
    """The fewest lanes, in whole warps, that cover the ``p + 2`` columns in as few passes as `most` lanes would."""
    turns = ceil((p + 2) / most)
    return 32 * ceil((p + 2) / (32 * turns))


PROJECT_TEAM = Team(8, 1, 16)
PANEL_COLUMNS = 12
ENTRY_COLUMNS = 1

# The widest p that each shape serves. A lane holds at most 80 doubles of a tile, with the two right-hand sides.
_TSQR = {
    8: Team(4, 1, 8),
    16: Team(4, 2, 8),
    22: Team(4, 4, 8),
    34: Team(8, 4, 8),
    38: Team(4, 8, 16),
    NARROW: Team(4, 8, 8),
}


def _shallow(team: Team, n: int) -> Team:
    """`team`, with its depth reduced to what `n` rows need: a power of two, and at least 4."""
    return team._replace(depth=min(team.depth, max(power_of_two(n / team.rows), 4)))


def tsqr_team(n: int, p: int, weighted: bool) -> Team:
    if p > NARROW:
        lanes = _block_lanes(p, 512)
        return Team(1, lanes, 32 if lanes <= 256 and not weighted else 16 if p < 511 else 4)
    team = next(team for widest, team in _TSQR.items() if p <= widest)
    if 4 < p <= 8 and n > 32:
        return Team(8, 1, 8)  # as fast on a large batch, and sooner done with a small one
    return _shallow(team._replace(depth=8) if weighted else team, n)


def gradient_team(n: int, p: int, size: int, fine: bool) -> Team:
    """`size` lanes, each with at most 8 columns where the model is narrow."""
    columns = min(power_of_two(p / 8), size)
    slots = ceil(p / columns)
    depth = max(1, min(8, (16 if fine else 32) // slots))
    return _shallow(Team(size // columns, columns, depth), n)


def solve_team(p: int) -> Team:
    return Team(1, _block_lanes(p, 512) if p > 38 else min(max(power_of_two((p + 2) / 3), 4), 32) if p < 23 else 32)


def qr_team(n: int, p: int) -> Team:
    rows, columns = power_of_two(n / 32), max(power_of_two(p), 4)
    if rows > 32 or rows * columns > 512:
        return Team(32, 16, 0)
    return Team(rows, columns, max(8 * ceil(n / rows / 8), 8))


def row_tile(p: int, preconditioned: bool) -> int:
    entries = 32 * (-(-p // 8) * 8 + 1) if p > HELD_COLUMNS else 1
    return entries + (entries if preconditioned else 1) + (64 if entries > 1 else 2)


def irls_team(n: int, p: int) -> Team:
    """Each lane takes whole rows. Fewer lanes idle less during the solve; more keep a model's rows in cache."""
    return Team(32 if p > HELD_COLUMNS else 4 if n <= 256 else 8 if n <= 512 else 16, 1)


def curve_team(n: int, p: int, predictors: int) -> Team:
    """Each lane takes whole rows, and one finds the step. A tile is shallow, to leave registers for the model."""
    return Team(32 if p > 12 or n > 512 else 8 if p > 6 or n > 64 else 4, 1, 4 if p <= 4 else 2)


def irls_blocks(p: int, preconditioned: bool) -> int:
    return 4 if preconditioned or 6 < p <= HELD_COLUMNS or p > 16 else 8 if p > HELD_COLUMNS else 6


def merge_fan(p: int) -> int:
    """R factors per TSQR merge: enough to fill a few tiles, and few enough that each merge is short."""
    return 16 if p <= 8 else 8 if p <= 18 else 4


def resident_blocks(p: int) -> int:
    return 6 if p <= 4 else 4
