"""What fitting a chunk of models gives."""

from typing import NamedTuple

from gpuaurora._types import Array


class Outcome(NamedTuple):
    """Named arrays, with the models along the first axis, or in `common` with one entry for all."""

    own: dict[str, Array]
    common: dict[str, Array]
    flagged: bool  # false only if every status is OK
