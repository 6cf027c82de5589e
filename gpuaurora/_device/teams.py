"""How a model's work is divided among threads.

A tall model's rows are split into segments. A team of threads, its lanes, takes one model or one segment, and loads it
a tile of rows at a time. These choices depend on the model's own shape, so that its result does not depend on the rest
of the batch or on free memory.
"""

from functools import lru_cache
from math import ceil
from typing import NamedTuple, Protocol

# Empirical: enough segments to fill a GPU, each long enough to repay the merging of its result.
SEGMENT_ROWS, LONGEST_SEGMENT, MANY_SEGMENTS = 1024, 65536, 2048


class Team(NamedTuple):
    """A grid of ``rows x columns`` lanes. Each lane holds `depth` rows of a tile."""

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
    """The rows per segment, and the number of segments, for a model of `n` rows."""
    length = min(max(SEGMENT_ROWS, n // MANY_SEGMENTS), LONGEST_SEGMENT)
    if n <= length:
        return n, 1
    length = 64 * ceil(n / ceil(n / length) / 64)  # nearly equal segments, rounded up to whole tiles
    return length, ceil(n / length)


class Teams(Protocol):
    """The tuning choices of a device: cpu/teams.py or cuda/teams.py. `n` counts rows, and `p` columns."""

    FUSED: int  # the most columns that are fitted in a single launch
    HELD_COLUMNS: int  # the most columns for which IRLS accumulates X'WX in one lane's registers
    PROJECT_TEAM: Team
    PANEL_COLUMNS: int  # the most sums in two doubles that a lane of that team keeps in registers
    ENTRY_COLUMNS: int  # the most columns that one thread multiplies by a sparse vector
    COMPILES_STRIDES: bool  # whether contiguous rows get a kernel of their own
    WARP: int  # how many one-lane jobs run in lockstep: a GPU's warp, or a CPU's SIMD width
    ROW_SPAN: int  # the rows of a model that one thread multiplies by its coefficients

    def lanes(self, wanted: int) -> int:
        """The size of a team whose work could occupy `wanted` lanes."""

    def dot_segment(self, lanes: int, count: int, length: int) -> int:
        """The terms that one team adds up, when there are `count` sums of this length."""

    def height(self, rows: int) -> int:
        """A segment's rows, rounded to the few values that give different teams."""

    def tsqr_team(self, n: int, p: int, weighted: bool) -> Team: ...
    def gradient_team(self, n: int, p: int, size: int, fine: bool) -> Team: ...
    def solve_team(self, p: int) -> Team: ...
    def irls_team(self, n: int, p: int) -> Team: ...
    def curve_team(self, n: int, p: int, predictors: int) -> Team: ...

    def qr_team(self, n: int, p: int) -> Team:
        """The team of kernels/linalg/qr.cu. A depth of 0 means that the matrix is not held in registers."""

    def row_tile(self, p: int, preconditioned: bool) -> int:
        """The size in doubles of the RowTile through which IRLS accumulates X'WX."""

    def merge_fan(self, p: int) -> int:
        """How many R factors are merged at each node of the TSQR reduction tree."""

    def resident_blocks(self, p: int) -> int:
        """The blocks of the fused kernel that should fit on a multiprocessor, which caps its registers."""

    def irls_blocks(self, p: int, preconditioned: bool) -> int:
        """The same for the fused IRLS kernel."""
