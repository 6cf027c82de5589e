"""The results of fitting a batch chunk."""

from typing import NamedTuple

from gpuaurora._types import Array


class Outcome(NamedTuple):
    """Result arrays by name. The first axis runs over the models in `own`, and has length 1 in `common`."""

    own: dict[str, Array]
    common: dict[str, Array]
    flagged: bool  # false only if every status is OK
