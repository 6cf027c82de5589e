"""A fitting call that has checked its arguments and not yet run, for an engine that supplies the rows itself."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeVar, cast

from gpuaurora._batch.rows import Rows

Run = TypeVar("Run", bound=Callable[..., Any])

_planning = ContextVar("planning", default=False)


@dataclass(frozen=True)
class Plan:
    """What `Call.run` was given."""

    call: Any
    rows: Rows
    prepare: Callable[..., Any]
    rest: Callable[..., Any]

    def run(self) -> Any:
        return self.rest(self.call, self.rows, self.prepare)


def plannable(run: Run) -> Run:
    """Marks the point at which `plan_of` stops a call."""

    def finish(args: tuple[Any, ...], facts: dict[str, Any], *leading: Any) -> Any:
        return run(*leading, *args, **facts)

    @wraps(run)
    def run_or_plan(call: Any, rows: Rows, prepare: Callable[..., Any], *args: Any, **facts: Any) -> Any:
        if _planning.get():
            return Plan(call, rows, prepare, partial(finish, args, facts))
        return run(call, rows, prepare, *args, **facts)

    return cast(Run, run_or_plan)


def plan_of(function: Callable[..., Any], arguments: dict[str, Any]) -> Plan:
    """Take `lstsq`, `glm` or `smooth` as far as the first use of a device."""
    token = _planning.set(True)
    try:
        return function(**arguments)
    finally:
        _planning.reset(token)
