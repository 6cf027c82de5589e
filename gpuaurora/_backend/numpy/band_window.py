"""The rows of banded triangles that can still change, and Gentleman's rotations without square roots.

Every entry is an array over the series, or a plain number where they all agree. `_bands` describes the form of a row.
"""

from gpuaurora._bands import EMPTY
from gpuaurora._trace import Value


def _is(entry: Value, number: float) -> bool:
    return type(entry) is float and entry == number  # a NumPy scalar is data


def _times(a: Value, b: Value) -> Value:
    """A product that costs nothing for the many entries that are a plain 0 or 1."""
    return 0.0 if _is(a, 0) or _is(b, 0) else b if _is(a, 1) else a if _is(b, 1) else a * b


class Window:
    """Row i is ``[d, u..., z]``, and starts at the window's column i."""

    def __init__(self, size: int, empty: Value = EMPTY) -> None:
        self.empty = empty
        self.rows: list[list[Value]] = [[empty, *[0.0] * (size - i)] for i in range(size)]
        self.squares: Value = 0.0  # of what is left of the responses

    def insert(self, weight: Value, entries: list[Value], y: Value) -> None:
        x = [*entries, *[0.0] * (len(self.rows) - len(entries)), y]
        for row in self.rows:
            lead = x.pop(0)
            if _is(lead, 0):
                continue
            weighted = _times(weight, lead)
            total = row[0] + _times(weighted, lead)
            inverse = 1 / total
            kept, taken = row[0] * inverse, weighted * inverse
            row[0], weight = total, weight * kept
            # Updating from the new entry would save a product, but fails where the row outweighs the pivot.
            for m, (ours, theirs) in enumerate(zip(row[1:], x, strict=True)):
                if _is(ours, 0):
                    row[m + 1] = _times(taken, theirs)
                else:
                    x[m] = theirs - _times(lead, ours)
                    row[m + 1] = kept * ours
                    if not _is(theirs, 0):
                        row[m + 1] += taken * theirs
        self.squares = self.squares + weight * x[0] * x[0]

    def shift(self) -> list[Value]:
        """Let go of the first row, and move on by one column."""
        first = self.rows.pop(0)
        for row in self.rows:
            row.insert(-1, 0.0)
        self.rows.append([self.empty, 0.0])
        return first
