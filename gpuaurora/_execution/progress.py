"""The progress bar of a long call."""

import sys
import threading
import time
from typing import Any

DELAY = 2.0  # seconds


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class Progress:
    """Counts the models that are done, and the rows that have been read of one that takes several passes.

    The bar is made only when it is due, which spares a short call the import.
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

    def __enter__(self) -> "Progress":
        if self.wanted:
            self.advance()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()
