"""Lets public calls, which are written for NumPy and CuPy, take and give other libraries' arrays."""

import copy
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial, wraps
from typing import Any, ClassVar, ParamSpec, TypeVar

import numpy as np

from gpuaurora._batch.arguments import is_cupy, is_sparse
from gpuaurora._interop.base import FOREIGN, Library
from gpuaurora._interop.labelled import by_labels, is_labelled, remember_labelled
from gpuaurora._interop.library import NUMPY_LIBRARY, library_of, name_of
from gpuaurora._interop.streams import on_stream_of
from gpuaurora._types import Array

PublicArguments = ParamSpec("PublicArguments")
PublicResult = TypeVar("PublicResult")
Kind = TypeVar("Kind", bound=type)

_PLAIN = frozenset({np.ndarray, type(None), str, bool, int, float})

# True while the package reads a fit's fields, and so must not see a caller's changes to the arrays that it was given.
reads_own_fields = ContextVar("reads_own_fields", default=False)


def with_own_fields(function: Callable[..., PublicResult], /, *args: Any, **kwargs: Any) -> PublicResult:
    token = reads_own_fields.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        reads_own_fields.reset(token)


@dataclass(frozen=True)
class Wrapping:
    """What a wrapper holds: the plain object on NumPy's or CuPy's arrays, and the library that callers see."""

    plain: "Carrier"
    library: Library
    streams: dict[int, Any]  # by address: the CUDA streams on which the arrays of `plain` were made or read


class Carrier:
    """An object that holds arrays, such as a fit or a layout.

    One that was made from PyTorch's or JAX's arrays is a wrapper around a plain object, which holds NumPy's or CuPy's.
    Public calls unwrap their arguments, so no other code meets those libraries.
    """

    _wrapping: Wrapping | None = None
    _has_fields: ClassVar[bool] = False  # whether it is a fit
    _shown: ClassVar[tuple[str, ...]] = ()  # the public attributes that hold arrays

    def _held(self) -> list[Array]:
        """Arrays that show whether a plain object is on a GPU."""
        return [getattr(self, name) for name in self._shown]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A wrapper pickles its plain object, since JAX would round its own arrays to float32 on loading."""
        if self._wrapping is None:
            return super().__reduce_ex__(protocol)
        with self._wrapping.library.backend.activate():
            for stream in list(self._wrapping.streams.values()):
                stream.synchronize()
        return _restore, (self._wrapping.plain, self._wrapping.library)


class _ForeignCall:
    """One call whose arguments or results need converting: the library of its results, and its CUDA streams."""

    def __init__(self, values: list[tuple[str, Any]], library: Library | None = None) -> None:
        self.wrappings = [value._wrapping for _, value in values if isinstance(value, Carrier) and value._wrapping]
        self.sources = [_source(value, name) for name, value in values]
        self.library = library or max(self.sources, key=lambda source: source.precedence)
        self.streams: dict[int, Any] = {}  # for the wrappers among the results

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Run on the result library's stream, ordered against the streams of all arguments."""
        library, backend = self.library, self.library.backend
        on_gpus = {source for source in (library, *self.sources) if not source.backend.on_host}
        others = []
        if not backend.on_host:
            with backend.activate():
                others = [source.stream() for source in on_gpus if source.backend is backend]
                stream = library.stream()
            for known in (
                self.streams,
                *(wrapping.streams for wrapping in self.wrappings if wrapping.library.backend is backend),
            ):
                others += list(known.values())
                known[stream.ptr] = stream
        try:
            with on_stream_of(library, others):
                yield
        finally:
            for source in on_gpus:
                source.synchronize()

    def convert_result(self, result: Any) -> Any:
        """`result`, with this call's library in place of NumPy and CuPy. Text, frames and numbers stay as they are."""
        library = self.library
        if name_of(result) in ("numpy", "cupy"):
            if result.dtype.kind not in "fiub":
                return result
            if not result.size and library.is_foreign:  # an empty device array has no address to share
                return library.export(np.empty(result.shape, result.dtype))
            return library.export(library.backend.put(result if is_cupy(result) else np.asarray(result)))
        if isinstance(result, Carrier):
            if not library.is_foreign:
                return result
            wrapper = copy.copy(result)
            shown = {name: self.convert_result(getattr(result, name)) for name in result._shown}
            vars(wrapper).update(shown, _wrapping=Wrapping(result, library, self.streams))
            return wrapper
        if is_sparse(result):
            result.sum_duplicates()
            data, indices, indptr = self.convert_result((result.data, result.indices, result.indptr))
            return library.matrix(data, indices, indptr, result.shape)
        if isinstance(result, tuple):
            return tuple(map(self.convert_result, result))
        if isinstance(result, dict):
            return {key: self.convert_result(value) for key, value in result.items()}
        if is_dataclass(result) and not isinstance(result, type):
            return replace(
                result, **{part.name: self.convert_result(getattr(result, part.name)) for part in fields(result)}
            )
        return result


def _restore(plain: Carrier, library: Library) -> Carrier:
    foreign_call = _ForeignCall([("the pickle", plain)], library)
    with foreign_call.activate():
        return foreign_call.convert_result(plain)


def _is_foreign(value: Any) -> bool:
    return value._wrapping is not None if isinstance(value, Carrier) else name_of(value) in FOREIGN


def _source(value: Any, name: str) -> Library:
    """The array library and the device of an argument."""
    if isinstance(value, Carrier):
        return (
            value._wrapping.library
            if value._wrapping
            else next(map(library_of, filter(is_cupy, value._held())), NUMPY_LIBRARY)
        )
    return library_of(getattr(value, "data", None) if is_sparse(value) else value, name)


def _call(
    function: Callable[..., Any], args: tuple, kwargs: dict, matrices: Collection[str] = (), in_own: bool = False
) -> Any:
    """Call `function` on plain views of its arguments, and convert its result.

    The parameters named in `matrices` may be sparse. With `in_own`, the result is in the first argument's library.
    """
    values = [*zip(_positions(function, len(args)), args, strict=True), *kwargs.items()]
    foreign_call = _ForeignCall(values, _source(args[0], "self") if in_own else None)

    def as_plain(name: str, value: Any, source: Library) -> Any:
        if isinstance(value, Carrier):
            return value._wrapping.plain if value._wrapping else value
        return (source.view_matrix if name in matrices else source.view)(value, name)

    with foreign_call.activate():
        if in_own and args[0]._wrapping:  # the result may be a view of the same memory
            foreign_call.streams = args[0]._wrapping.streams
        plain = [as_plain(*value, source) for value, source in zip(values, foreign_call.sources, strict=True)]
        return foreign_call.convert_result(
            function(*plain[: len(args)], **dict(zip(kwargs, plain[len(args) :], strict=True)))
        )


def _positions(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` arguments. A starred parameter names all that it takes."""
    code = inspect.unwrap(function).__code__
    rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount] if code.co_flags & inspect.CO_VARARGS else "it"
    return [*code.co_varnames[: code.co_argcount], *[rest] * count][:count]


def _has_foreign(values: tuple) -> bool:
    return any(map(_is_foreign, values))


def _changes_library(values: tuple) -> bool:
    """Whether a call needs converting: it has foreign arguments, or is a host object's method with CuPy's.

    Such a method computes on the host, so its result must be moved to the GPU.
    """
    if _has_foreign(values):
        return True
    is_method = bool(values) and isinstance(values[0], Carrier)
    return is_method and any(map(is_cupy, values)) and not any(map(is_cupy, values[0]._held()))


def _dispatching(
    function: Callable[PublicArguments, PublicResult],
    convert_and_call: Callable[[tuple, dict], Any],
    needs_conversion: Callable[[tuple], bool] = _has_foreign,
) -> Callable[PublicArguments, PublicResult]:
    """Wrap `function` to align labelled arguments, and then to use `convert_and_call` if `needs_conversion`."""

    def by_position(*args: Any, **kwargs: Any) -> PublicResult:
        return (
            convert_and_call(args, kwargs) if needs_conversion((*args, *kwargs.values())) else function(*args, **kwargs)
        )

    @wraps(function)
    def call(*args: PublicArguments.args, **kwargs: PublicArguments.kwargs) -> PublicResult:
        compiler: Any = sys.modules.get("torch.compiler")
        if compiler and hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling():
            return compiler.disable(call)(*args, **kwargs)  # or torch.compile would rewrite the NumPy calls inside
        values = (*args, *kwargs.values())
        names_rows = kwargs.get("dim") is not None
        if _PLAIN.issuperset(map(type, values)) and not names_rows:
            return function(*args, **kwargs)
        fits = [value for value in values if isinstance(value, Carrier) and value._has_fields]
        run = partial(with_own_fields, by_position) if fits else by_position
        if names_rows or any(map(is_labelled, values)):
            return by_labels(function, run, args, kwargs, fits[0] if fits else None)
        return run(*args, **kwargs)

    return call


def any_library(function: Callable[PublicArguments, PublicResult]) -> Callable[PublicArguments, PublicResult]:
    """Makes a public function or method take any library's arrays, and return those of the one with precedence."""
    return _dispatching(function, partial(_call, function), _changes_library)


def with_matrices(
    *names: str,
) -> Callable[[Callable[PublicArguments, PublicResult]], Callable[PublicArguments, PublicResult]]:
    """`any_library`, for a function whose parameters of these names may be sparse."""
    return lambda function: _dispatching(function, partial(_call, function, matrices=names))


def in_own_library(method: Callable[PublicArguments, PublicResult]) -> Callable[PublicArguments, PublicResult]:
    """`any_library`, for a method whose result is in its object's library, whatever the other arguments are in."""
    return _dispatching(method, partial(_call, method, in_own=True))


def built_from_any_library(kind: Kind) -> Kind:
    """Makes the constructor of a `Carrier` take any library's arrays."""
    initialise = remember_labelled(kind.__init__)  # type: ignore[misc]

    @wraps(initialise)
    def construct_plain(kind: type[Carrier], *args: Any, **kwargs: Any) -> Carrier:
        plain = object.__new__(kind)
        initialise(plain, *args, **kwargs)
        return plain

    def become_wrapper(args: tuple, kwargs: dict) -> None:
        vars(args[0]).update(vars(_call(construct_plain, (type(args[0]), *args[1:]), kwargs)))

    kind.__init__ = _dispatching(initialise, become_wrapper)  # type: ignore[misc]
    return kind
