"""Reads dates and lengths of time, as any library holds them or as people write them, into whole numbers."""

import datetime
import re
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.arguments import is_cupy
from gpuaurora._batch.axes import ISO_DATE
from gpuaurora._batch.lazy import computed, dask_array
from gpuaurora._layouts.labels import is_missing
from gpuaurora._types import Array, ArrayLike

MISSING = np.iinfo(np.int64).min  # NaT
NAIVE, ZONED, DURATIONS = "dates without a time zone", "dates with a time zone", "durations"

_SECONDS = {
    **dict.fromkeys(("w", "week"), Fraction(7 * 86400)),
    **dict.fromkeys(("d", "day"), Fraction(86400)),
    **dict.fromkeys(("h", "hr", "hour"), Fraction(3600)),
    **dict.fromkeys(("min", "minute"), Fraction(60)),
    **dict.fromkeys(("s", "sec", "second"), Fraction(1)),
    **dict.fromkeys(("ms", "millisecond"), Fraction(1, 10**3)),
    **dict.fromkeys(("us", "µs", "microsecond"), Fraction(1, 10**6)),
    **dict.fromkeys(("ns", "nanosecond"), Fraction(1, 10**9)),
    **{unit: Fraction(1, 1000**power) for power, unit in enumerate(("ps", "fs", "as"), 4)},
}
_PART = r"\s*(\d+\.?\d*|\.\d+|)\s*([^\W\d_]+)(?![^\W\d_])\s*"
_CALENDAR = re.compile(r"(b|c|bd|mo|months?|years?|yrs?|quarters?|[bcs]?[mqya][es]?)")
_DATE = re.compile(rf"\s*{ISO_DATE}")
_PLAIN_DATES = re.compile(rf"(?:{ISO_DATE}(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d{{1,6}})?)?)?,)++")
_UNEVEN = (
    "months, quarters, years and business days have no fixed length: count in days, as in '30D' or '365D', or in rows"
)
_MOMENTS: Any = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


class Times(NamedTuple):
    ticks: Array  # int64, with `MISSING` for no time
    tick: Fraction  # in seconds


def _tick(dtype: np.dtype) -> Fraction:
    unit, count = np.datetime_data(dtype)
    return count * _SECONDS["min" if unit == "m" else unit.lower()]


def _spelled(text: str, name: str) -> Fraction:
    if not re.fullmatch(f"({_PART})+", text):
        raise ValueError(f"{name} is {text!r}, but a length of time is a positive number and a unit, such as '365D'")
    total = Fraction()
    for count, written in re.findall(_PART, text):
        unit = written.lower()
        seconds = None if written == "MS" else _SECONDS.get(unit, _SECONDS.get(unit.removesuffix("s")))
        if written == "m":
            raise ValueError(f"{name} is {text!r}, which could mean minutes or months. Write 'min'; {_UNEVEN}")
        if seconds is None:
            cause = _UNEVEN if _CALENDAR.fullmatch(unit) else "its unit must be W, D, h, min, s, ms, us or ns"
            raise ValueError(f"{name} is {text!r}, but {cause}")
        total += Fraction(count or 1) * seconds
    return total


def as_seconds(value: Any, name: str) -> Fraction | None:
    """A length of time, from text, a timedelta of any library or an offset of pandas. None for anything else."""
    given = value
    if hasattr(value, "kwds"):  # an offset
        parts = value.kwds if type(value).__name__ == "DateOffset" and value.kwds else {type(value).__name__: 1}
        units = {"milli": "ms", "micro": "us", "nano": "ns"}
        lengths = {units.get(unit.lower(), unit.lower().removesuffix("s")): count for unit, count in parts.items()}
        if not lengths.keys() <= _SECONDS.keys() or not all(unit.endswith("s") or unit.istitle() for unit in parts):
            raise ValueError(f"{name} is {given!r}, but {_UNEVEN}")
        seconds = value.n * sum(Fraction(count) * _SECONDS[unit] for unit, count in lengths.items())
    elif isinstance(value, str):
        seconds = _spelled(value, name)
    else:
        value = value.as_py() if hasattr(value, "as_py") else value
        value = value.to_timedelta64() if hasattr(value, "to_timedelta64") else value
        if not isinstance(value, datetime.timedelta | np.timedelta64):
            return None
        value = np.timedelta64(value)
        if (unit := np.datetime_data(value.dtype)[0]) in ("Y", "M", "generic"):
            raise ValueError(f"{name} is {given!r}, but {'it has no unit' if unit == 'generic' else _UNEVEN}")
        seconds = int(value.astype(np.int64)) * _tick(value.dtype)
    if seconds <= 0:
        raise ValueError(f"{name} must be a positive length of time, not {given!r}")
    return seconds


def spells_date(value: Any) -> bool:
    """Whether this is text that starts as an ISO 8601 date does."""
    return isinstance(value, str) and _DATE.match(value) is not None


def _in_utc(moment: Any, name: str) -> Any:
    """A date, a duration or ISO text as NumPy's, and whether it had a time zone."""
    if spells_date(moment):
        moment = moment.strip()
        try:
            moment = np.datetime64(moment) if len(moment) == 10 else datetime.datetime.fromisoformat(moment)
        except ValueError as error:
            raise ValueError(f"{name} holds {moment!r}, which is not a date: {error}") from None
    if not isinstance(moment, _MOMENTS):
        mend = "call its .to_timestamp()" if hasattr(moment, "to_timestamp") else "convert it"
        raise TypeError(f"{name} must hold dates or durations, but holds {moment!r:.60}: {mend}")
    offset = moment.utcoffset() if hasattr(moment, "utcoffset") else None
    if hasattr(moment, "to_numpy"):  # those of pandas, which have nanoseconds
        return moment.to_numpy(), offset is not None
    if offset is not None:
        return np.datetime64(moment.replace(tzinfo=None) - offset), True
    return (np.timedelta64 if isinstance(moment, datetime.timedelta | np.timedelta64) else np.datetime64)(moment), False


def kind_of_times(values: Any, name: str = "x") -> str | None:
    """`NAIVE`, `ZONED` or `DURATIONS`, by the dtype or else the first value. None if `values` does not hold times."""
    dtype: Any = getattr(values, "dtype", getattr(values, "type", None))  # the last is Arrow's
    dtype = getattr(dtype, "pyarrow_dtype", dtype)
    if getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None):
        return ZONED
    if (kind := getattr(dtype, "kind", "O")) not in "OUT" or dask_array(values) is not None:
        return {"M": NAIVE, "m": DURATIONS}.get(kind)
    try:
        array = np.asarray(values)
    except ValueError:  # it is ragged, which the checks of arrays report
        return None
    if array.dtype.kind not in "OUT":
        return kind_of_times(array)
    first = next((each for each in array.flat if not is_missing(each) and str(each) != "NaT"), None)
    if first is None:
        return NAIVE if any(str(each) == "NaT" for each in array.flat) else None
    if not (isinstance(first, _MOMENTS) or hasattr(first, "to_timestamp") or spells_date(first)):
        return None
    moment, zoned = _in_utc(first, name)
    return ZONED if zoned else kind_of_times(moment)


def _from_objects(values: Array, name: str) -> Array:
    with suppress(TypeError, ValueError):  # NumPy reads text without gaps or zones some twenty times faster
        if _PLAIN_DATES.fullmatch(",".join([*values.tolist(), ""])):
            return np.array(values.tolist(), "M8")
    # Two local times that daylight saving repeats are equal in Python, so they are told apart before any are merged.
    known: dict[Any, int] = {}
    places = [known.setdefault((each, getattr(each, "fold", 0)), len(known)) for each in values.tolist()]
    distinct = [each.strip() if isinstance(each, str) else each for each, _ in known]
    read = [None if is_missing(each) or each == "NaT" else _in_utc(each, name) for each in distinct]
    if len({(each[0].dtype.kind, each[1]) for each in read if each}) > 1:
        raise TypeError(f"{name} mixes dates that have a time zone with others, or dates with durations")
    kind = next((each[0].dtype.kind for each in read if each), "M")
    gap = np.array("NaT", f"{kind}8[D]")
    return np.array([each[0] if each else gap for each in read] + [gap])[places]


def as_numpy_times(values: ArrayLike, name: str) -> Array:
    """Dates or durations as a NumPy vector, in a unit of fixed length. Those with a time zone are in UTC."""
    if isinstance(values, str) and not spells_date(values):
        raise TypeError(f"{name} takes the times themselves, and not a name such as {values!r}; ga.fit takes order_by=")
    given: Any = computed(values)
    dtype: Any = getattr(given, "dtype", None)
    if getattr(dtype, "tz", None) is not None:  # pandas would give an object for each row
        given = np.asarray(given, f"M8[{dtype.unit}]")
    elif hasattr(dtype, "pyarrow_dtype"):
        given = given.array.__arrow_array__()
    array = given.get() if is_cupy(given) else np.asarray(given)
    if array.ndim != 1:
        raise ValueError(f"{name} must have one time for each row, but has shape {array.shape}")
    if array.dtype.kind in "OUT" or not len(array):
        array = _from_objects(array, name)
    if array.dtype.kind not in "mM":
        raise TypeError(
            f"{name} must hold dates or durations, but holds {array.dtype}, which has no unit: read dates such as "
            '20240131 with pandas.to_datetime(..., format="%Y%m%d"), and multiply counts of days by '
            'np.timedelta64(1, "D")'
        )
    if np.datetime_data(array.dtype)[0] in ("Y", "M", "generic"):
        if array.dtype.kind == "m":
            raise ValueError(f"{name} holds {array.dtype}, but {_UNEVEN}")
        array = array.astype("M8[D]")
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    return np.where(np.ma.getmaskarray(given), array.dtype.type("NaT"), array) if np.ma.isMaskedArray(given) else array


def as_times(values: ArrayLike, name: str) -> Times:
    array = as_numpy_times(values, name)
    ticks = array.view(np.int64)
    latest = int(ticks.max(initial=MISSING))
    if latest - int(ticks.min(initial=latest)) >= 2**63 and latest - int(ticks[ticks != MISSING].min()) >= 2**63:
        raise ValueError(f"{name} spans too long a time for its dtype, {array.dtype}: convert it to a coarser unit")
    return Times(ticks, _tick(array.dtype))
