"""A table with a bit of everything, and the same table as each library holds it."""

import numpy as np
import pandas as pd
import pytest


def trial(rows=150, gaps=True, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "site": rng.choice(["york", "bath", "leeds"], rows),
            "arm": rng.choice(["placebo", "low", "high"], rows),
            "x": rng.normal(size=rows),
            "dose": rng.integers(1, 4, rows),
            "smoker": rng.random(rows) < 0.4,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.permutation(rows), unit="D"),
            "w": rng.uniform(0.5, 2, rows),
            "exposure": rng.normal(0, 0.3, rows),
            "unused": np.nan,
        }
    )
    data["y"] = 1 + data.x + (data.arm == "low") + rng.normal(size=rows)
    data["count"] = rng.poisson(np.exp(1 + 0.3 * data.x + data.exposure))
    for name in ("site", "arm", "x", "dose", "smoker", "day", "w", "y") if gaps else ():
        data[name] = data[name].where(rng.random(rows) > 0.02, None)
    return data


def to_arrow(data):
    return pytest.importorskip("pyarrow").Table.from_pandas(data, preserve_index=False)


def to_polars(data):
    return pytest.importorskip("polars").from_arrow(to_arrow(data))


def to_pandas(frame):
    return frame if isinstance(frame, pd.DataFrame) else frame.to_pandas()


LIBRARIES = {"pandas": pd.DataFrame.copy, "arrow": to_arrow, "polars": to_polars}
in_each_library = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
