"""Makes a public fitting call of the function that checks its arguments and plans it."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, get_args

from gpuaurora._api.lazy import fit_lazy_arguments
from gpuaurora._batch.lazy import any_lazy
from gpuaurora._execution.plan import FitType, Plan
from gpuaurora._execution.run import run

FitArguments = ParamSpec("FitArguments")


def fitting_call(planner: Callable[FitArguments, Plan[FitType]]) -> Callable[FitArguments, FitType]:
    """The call ``run(planner(...))``, with the planner's name, parameters and docstring.

    `inspect.unwrap` of the call gives the planner back, which is how Dask plans each block.
    """

    @wraps(planner)
    def call(*args: FitArguments.args, **kwargs: FitArguments.kwargs) -> FitType:
        if any_lazy(args, kwargs):
            signature.bind(*args, **kwargs)
            # Tasks are pickled, and pickle finds a function only as its module exports it, with all its decorators.
            public = getattr(sys.modules[planner.__module__], planner.__name__)
            return fit_lazy_arguments(public, signature.bind_partial(*args).arguments | kwargs)
        return run(planner(*args, **kwargs))

    # help() should show the fit that the call returns, and not the plan.
    signature = inspect.signature(planner)
    (fit_type,) = get_args(signature.return_annotation)
    shown: Any = call
    shown.__signature__ = signature.replace(return_annotation=fit_type)
    shown.__annotations__ = planner.__annotations__ | {"return": fit_type}
    return call
