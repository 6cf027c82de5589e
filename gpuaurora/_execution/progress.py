"""The progress bar of a long call."""

import sys
import threading
import time
from typing import Any

DELAY = 2.0  # seconds


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class ProgressBar:
    """Counts the models that are done, and the rows read of models that are read in row chunks.

    If `wanted` is None, the bar appears after `DELAY`, on a terminal or in a notebook. Only then is tqdm imported.
    """

    def __init__(self, wanted: bool | None, models: int) -> None:
        self.wanted, self.total, self.models, self.rows = wanted, models, 0, 0
        self.start, self.lock = time.monotonic(), threading.Lock()
        self.bar: Any = None

    def advance(self, models: int = 0, rows: int = 0) -> None:
        if self.wanted is False:
            return
        with self.lock:
            self.models, self.rows = self.models + models, self.rows + rows
            if self.bar is None and (self.wanted or (time.monotonic() - self.start >= DELAY and _is_watched())):
                from tqdm.auto import tqdm

                self.bar = tqdm(total=self.total, initial=self.models, unit=" models", miniters=0)
            if self.bar is not None:
                if rows:
                    self.bar.set_postfix_str(f"{self.rows:,} rows read", refresh=False)
                self.bar.update(self.models - self.bar.n)

    def __enter__(self) -> "ProgressBar":
        if self.wanted:
            self.advance()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()
