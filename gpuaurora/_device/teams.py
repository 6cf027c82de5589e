"""How models are cut into segments and spread over lanes.

All of it follows from a model's own shape, so its answer does not depend on its neighbours or on free memory.
"""

from functools import lru_cache
from math import ceil
from typing import NamedTuple, Protocol

SEGMENT_ROWS, LONGEST_SEGMENT, MANY_SEGMENTS = 1024, 65536, 2048


class Team(NamedTuple):
    """Lanes across rows and across columns, and the rows that each lane holds at a time."""

    rows: int
    columns: int
    depth: int = 1

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def spelled(self) -> str:
        return f"Team<{self.rows}, {self.columns}>"


def power_of_two(at_least: float) -> int:
    return 1 << max(ceil(at_least) - 1, 0).bit_length()


@lru_cache(maxsize=1024)
def segments(n: int) -> tuple[int, int]:
    """The length of a segment, and how many there are."""
    length = min(max(SEGMENT_ROWS, n // MANY_SEGMENTS), LONGEST_SEGMENT)
    if n <= length:
        return n, 1
    length = 64 * ceil(n / ceil(n / length) / 64)  # even shares, in whole tiles
    return length, ceil(n / length)


class Teams(Protocol):
    """Each device has a module that provides these. `n` is a number of rows."""

    FUSED: int  # the most columns that are fitted in a single launch
    HELD_COLUMNS: int  # the most columns whose information IRLS sums in one lane's registers
    SCAN_TEAM: Team
    COMPILES_STRIDES: bool  # whether contiguous rows get a kernel of their own
    WARP: int  # the jobs of one lane each that move in step

    def lanes(self, wanted: int) -> int:
        """Those of a team that could use so many."""

    def dot_segment(self, lanes: int, count: int, length: int) -> int:
        """The terms that one team adds up, when there are `count` sums of this length."""

    def height(self, rows: int) -> int:
        """The rows of a segment, rounded as far as the teams care."""

    def tsqr_team(self, n: int, p: int, weighted: bool) -> Team: ...
    def gradient_team(self, n: int, p: int, size: int, fine: bool) -> Team: ...
    def shared_design_team(self, n: int, p: int) -> Team: ...
    def solve_team(self, p: int) -> Team: ...
    def irls_team(self, n: int, p: int) -> Team: ...

    def qr_team(self, n: int, p: int) -> Team:
        """A depth of 0 means that the matrix is not held in registers."""

    def row_tile(self, p: int, preconditioned: bool) -> int:
        """The doubles of a sweep's RowTile."""

    def merge_fan(self, p: int) -> int:
        """Triangles folded at a time."""

    def resident_blocks(self, p: int, shared_design: bool) -> int:
        """The blocks of the fused kernel that should fit on a multiprocessor, which caps its registers."""

    def irls_blocks(self, p: int, preconditioned: bool) -> int:
        """The same for the fused IRLS kernel."""
