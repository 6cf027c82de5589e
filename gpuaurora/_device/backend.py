"""The primitives that a device provides. Everything above them is written once."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from gpuaurora._pspline.protocol import BandPrimitives
from gpuaurora.optimization._protocol import DescentPrimitives
from gpuaurora._sparse.primitives import SparsePrimitives
from gpuaurora._glm.state import Limits
from gpuaurora._glm.state import Phase
from gpuaurora._glm.state import Scheme
from gpuaurora._glm.state import records
from gpuaurora._batch.row_chunks import across
from gpuaurora._batch.row_chunks import added
from gpuaurora._batch.row_chunks import merged
from gpuaurora._batch.row_chunks import share_of
from gpuaurora._least_squares.records import Settings
from gpuaurora._least_squares.records import Solution
from gpuaurora._batch.rows import Rows
from gpuaurora._least_squares.rules import Level
from gpuaurora._status import Pending
from gpuaurora._types import Array


class Backend(ABC):
    """One device. Records are those of `_records.Layouts`; `models` are flat numbers in a Solution, or None for all."""

    name: str  # as `fit.device` gives it
    model: str  # the hardware
    on_host = False  # whether its arrays are NumPy's
    xp: Any  # its array library
    size_classes: tuple[int, int]  # of ragged models: the rows of the smallest, and the classes to a doubling
    scratch_size: int  # the doubles that one piece of chunked work should stay within
    short_window = 256  # rows; up to here it is faster to read each window's own than to plant a tree
    widest_gram: float  # the most columns that `gram_parts` takes
    bands: BandPrimitives
    descent: DescentPrimitives
    sparse: SparsePrimitives

    @abstractmethod
    def activate(self) -> AbstractContextManager[Any]:
        """The context that all work on this device runs in."""

    @abstractmethod
    def holds(self, array: Array) -> bool:
        """Whether `array` is on this device."""

    @abstractmethod
    def put(self, array: Array) -> Array:
        """`array` on this device, in its own dtype. It is not copied if it is here already."""

    @abstractmethod
    def get(self, array: Array) -> Array:
        """One of this device's arrays, as NumPy's."""

    def piece_rows(self, n: int, p: int) -> int | None:
        """The rows to read at a time of a model that is too tall to be copied whole, if that is fixed beforehand."""
        return None

    # A primitive that reads rows gives ``(models, parts, size)`` records, which `fold` and its like combine.

    @abstractmethod
    def fold_parts(self, rows: Rows) -> Array:
        """Triangles, by Householder QR."""

    @abstractmethod
    def merge(self, triangles: Array, p: int) -> Array:
        """Fold the parts into one triangle a model, as a tree."""

    @abstractmethod
    def gram_parts(self, rows: Rows) -> Array:
        """Gram matrices, of up to `widest_gram` columns."""

    @abstractmethod
    def solve(
        self, triangles: Array, solution: Solution, models: Array | None, settings: Settings, from_gram: bool = False
    ) -> None:
        """Find the rank, the factor, the first coefficients and the status of each model."""

    @abstractmethod
    def gradient_parts(self, rows: Rows, solution: Solution, level: Level) -> Array:
        """Sums at the current coefficients, each followed by what its rounding lost.

        Clears ``seen[REFINING]``, for `correct` to set anew.
        """

    @abstractmethod
    def correct(self, sums: Array, solution: Solution, models: Array | None, level: Level) -> None:
        """Correct and judge the models that are REFINING. At PLAIN, start them all from zero."""

    @abstractmethod
    def dot(
        self,
        a: Array,
        b: Array | None = None,
        *,
        b_low: Array | None = None,
        minus_from: Array | None = None,
        exact: bool = True,
    ) -> Array:
        """The sum over the last axis of ``a * (b + b_low)``, or `minus_from` less that sum. Leading axes broadcast.

        If `exact`, it is within one ulp while the terms cancel by less than 1e25.
        """

    @abstractmethod
    def leverage(self, X: Array, weights: Array | None, root: Array) -> Array:
        """``w |x' root|^2`` for each row x, and 0 where w is. `root` is C-contiguous ``(..., p, p)``."""

    @abstractmethod
    def qr(self, A: Array, by_norm: bool, order: Array | None = None) -> tuple[Array, Array, Array]:
        """LAPACK's reflectors and tau, and the column order: by remaining norm, as given, or unchanged."""

    @abstractmethod
    def apply_q(self, reflectors: Array, tau: Array, v: Array, transpose: bool) -> Array:
        """``Q v`` or ``Q'v`` for vectors ``(..., n)``."""

    @abstractmethod
    def map(self, function: Callable[..., Any], *inputs: Array | float) -> Any:
        """Apply a traced function to inputs that broadcast. Returns a float64 array, or a tuple of them."""

    @abstractmethod
    def span_cross(self, rows: Rows, fan: int, levels: int, words: int = 2) -> Array:
        """The cross record of each ragged model, from its odd rows and `levels` levels of ``rows.extras["tree"]``.

        The nodes of the first level sum `_records.LEAF_ROWS` rows each, and those of the next `fan` nodes each. Sums
        have two or three `words`.
        """

    @abstractmethod
    def scan_cross(self, rows: Rows, others: Array, weights: Array | None, shared: Array) -> Array:
        """The cross record of each model of a scan, given the `shared` one of the other columns.

        `others` is ``[X | y | 1]'``, and it and `weights` are float64, with zeros for the rows that count nowhere.
        """

    @abstractmethod
    def factor_cross(self, cross: Array, p: int) -> Array:
        """Triangles, by Cholesky in two doubles, which is as accurate as Householder QR in one."""

    @abstractmethod
    def fit_cross(self, cross: Array, solution: Solution, settings: Settings, overlapping: bool) -> None:
        """Factor, solve and take one step of refinement, all from cross records. What they cannot settle gets RETRY."""

    @abstractmethod
    def sweep_parts(self, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits, phase: Phase) -> Array:
        """Sums over the working rows. `solution.estimate` holds the records of `_irls.state`."""

    @abstractmethod
    def advance(
        self, sweeps: Array, solution: Solution, models: Array | None, scheme: Scheme, limits: Limits, phase: Phase
    ) -> None:
        """Solve, decide and update each model. One that is not done gets the status RETRY."""

    @abstractmethod
    def cholesky(self, grams: Array, p: int) -> Array:
        """The square Cholesky factors of records that start with a Gram matrix, and may be overwritten."""

    # One record a model, from rows wherever they are.

    def add_up(self, parts: Array) -> Array:
        return parts[:, 0] if parts.shape[1] == 1 else self.dot(parts.transpose(0, 2, 1))

    def fold(self, rows: Rows) -> Array:
        parts = across(self, rows, lambda backend, piece: backend.fold_parts(piece), partial(merged, p=rows.p))
        return self.merge(parts, rows.p)

    def gram(self, rows: Rows) -> Array:
        return self.add_up(across(self, rows, lambda backend, piece: backend.gram_parts(piece), added))

    def gradient(self, rows: Rows, solution: Solution, level: Level) -> Array:
        if rows.pieces is not None:
            solution.seen[Pending.REFINING.value] = 0
        parts = self._reading("gradient_parts", rows, solution, level)
        return parts[:, 0] if parts.shape[1] == 2 else self.add_up(parts)

    def sweep(self, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits, phase: Phase) -> Array:
        return self.add_up(self._reading("sweep_parts", rows, solution, scheme, limits, phase))

    def _reading(self, primitive: str, rows: Rows, solution: Solution, *arguments: object) -> Array:
        """The parts that a primitive gives which reads the solution beside the rows."""
        if rows.pieces is None:
            return getattr(self, primitive)(rows, solution, *arguments)

        def work(backend: Backend, piece: Rows, coef: Array, estimate: Array, factor: Array) -> Array:
            share = Solution.allocate(backend.xp, len(coef), coef.shape[1], factor, estimate)
            share.coef = coef
            return getattr(backend, primitive)(piece, share, *arguments)

        state = share_of((solution.coef, solution.estimate, solution.factor), rows.models)
        return across(self, rows, work, added, *state)

    # Sequences of primitives, which a device may fuse.

    def step(self, rows: Rows, solution: Solution, level: Level) -> None:
        """One pass over the rows, and its correction."""
        self.correct(self.gradient(rows, solution, level), solution, rows.models, level)

    def fit(self, rows: Rows, solution: Solution, settings: Settings, by_cholesky: bool = False) -> None:
        """Factor and solve, then take the first step of refinement if that is asked for."""
        from_gram = by_cholesky and rows.p <= self.widest_gram
        self.solve(self.gram(rows) if from_gram else self.fold(rows), solution, rows.models, settings, from_gram)
        if settings.refine:
            self.step(rows, solution, Level.COARSE)

    def fit_fastest(self, rows: Rows, solution: Solution, settings: Settings) -> None:
        """As `fit`, by any way that is as accurate. It may leave a model with RETRY."""
        self.fit(rows, solution, settings)

    def fit_windows(self, rows: Rows, solution: Solution, settings: Settings, fan: int, levels: int) -> None:
        self.fit_cross(self.span_cross(rows, fan, levels), solution, settings, True)

    def fit_shared(self, rows: Rows, solution: Solution) -> None:
        """Solve with the factor that `solution` already holds. Without Q, the start always needs a correction."""
        self.step(rows, solution, Level.PLAIN)
        self.step(rows, solution, Level.COARSE)

    def iterate(self, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits) -> None:
        """Run IRLS on the models that are on the scheme's route, until each is done or leaves that route."""
        layout = records(solution.coef.shape[1]).iterate
        at = slice(None) if rows.models is None else rows.models
        while True:
            waiting = solution.estimate[at, layout.careful] == float(scheme.careful)
            phases = self.xp.where(waiting, solution.estimate[at, layout.phase], float(Phase.DONE))
            phase = Phase(int(phases.min()))
            if phase == Phase.DONE:
                return
            chosen = self.xp.flatnonzero(phases == float(phase))
            due = (
                rows
                if len(chosen) == len(phases)
                else rows.only(chosen if rows.models is None else rows.models[chosen])
            )
            self.advance(self.sweep(due, solution, scheme, limits, phase), solution, due.models, scheme, limits, phase)
