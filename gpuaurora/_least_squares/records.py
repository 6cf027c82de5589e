"""The per-model state of a fit. Each kind of record is a row of a float64 array, and a struct in the kernels."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._status import STATUS_CODES
from gpuaurora._types import Array

EFFECTIVE_DF = "effective df"  # the key under which a fit of discounted windows stores `Spread.df`


class Tree(NamedTuple):
    """The shape of a tree of partial Gram matrices."""

    leaf: int  # the rows of a leaf
    fan: int  # the children of any other node
    levels: int
    run: int = 0  # the windows that the CPU walks through in one job
    words: int = 2  # the doubles of an entry, 2 or 3


NO_TREE = Tree(8, 3, 0)  # for spans whose rows are all read


class Schema:
    """Named fields of a record: vectors first, then scalars. ``records[..., schema.name]`` reads one."""

    def __init__(self, name: str, vectors: dict[str, int], scalars: str) -> None:
        self.size = 0
        members = []
        for field, length in vectors.items():
            setattr(self, field, slice(self.size, self.size + length))
            members.append(f"{field}[{length}]")
            self.size += length
        for field in scalars.split():
            setattr(self, field, self.size)
            members.append(field)
            self.size += 1
        self.struct = f"struct {name} {{ Real {', '.join(members)}; }};\n"

    def __getattr__(self, field: str) -> Any:
        raise AttributeError(field)


class Schemas:
    """The records of a model with `p` columns.

    triangle
        `entries` is the R factor of the weighted ``[X | y | 1]``, packed by rows. Its last two diagonal entries are the
        residual norms of y and of the ones on X. A Gram matrix is stored alike. The scalars add up over segments of
        rows: `nobs` counts the usable rows, and `log_weights` sums their log weights; `invalid` is positive if a value
        is not finite or a weight is negative, and `tiny` if a non-zero one is under `rules.TINY_VALUE`.
    cross
        A Gram matrix in two doubles: a triangle record of the high parts, then the low parts. One in three doubles
        has the lowest parts after these. For discounted rows, `log_weights` sums the discounts instead.
    factor
        What depends on the design alone. `inverse` is the packed ``R^-1``, and `scale` the columns' norms, both 0 for
        aliased columns. `unscaled_stderr` is the root of the diagonal of ``(X'WX)^-1``. `ones` is ``sqrt(sum(w))``,
        and `constant` says whether X spans a constant. `rules` defines `frobenius` and `contraction`.
    estimate
        `low` holds the coefficients' low parts, and `moved` the summed magnitudes of their corrections. `center` is
        the mean of y, or 0 if X spans no constant. `response` is ``|y|``, and `total` is ``|y - center|``. See
        `rules.Assessment` for `residual` and `step`.
    sums
        For residuals r: `gradient` is ``X'W r`` and `squares` is ``r'W r``. `shifted` and `shifted_squares` are the
        weighted sums of ``y - center`` and of its square.
    projection
        For a model's own column v of ``[X | y | 1]``, when it shares the others: `products` is ``[X | y | 1]' W v``,
        `gaps` counts the omitted entries of v, and `magnitude` is 0, infinite or NaN if the sum of ``abs(v)`` is.
    """

    def __init__(self, p: int) -> None:
        self.triangle = Schema("Triangle", {"entries": (p + 2) * (p + 3) // 2}, "nobs log_weights invalid tiny")
        self.cross = Schema("Cross", {"hi": self.triangle.size, "lo": (p + 2) * (p + 3) // 2}, "")
        self.factor = Schema(
            "Factor",
            {"inverse": p * (p + 1) // 2, "scale": p, "unscaled_stderr": p},
            "status rank nobs log_weights ones constant frobenius contraction",
        )
        self.estimate = Schema("Estimate", {"low": p, "moved": p}, "response center total residual rss step")
        self.sums = Schema("Sums", {"gradient": p}, "squares shifted shifted_squares")
        self.projection = Schema("Projection", {"products": p + 2}, "gaps magnitude")

    def cross_size(self, words: int) -> int:
        """The length of a cross record whose entries have `words` doubles, 2 or 3."""
        return self.triangle.size + (words - 1) * self.triangle.entries.stop


schemas = cache(Schemas)


@cache
def upper_places(width: int) -> Array:
    """The index in the flattened square matrix of each entry of its packed upper triangle."""
    return np.flatnonzero(np.triu(np.ones((width, width), bool)))


@cache
def packed_places(width: int) -> Array:
    """The index in the packed upper triangle of each entry of a symmetric matrix."""
    places = np.zeros((width, width), int)
    places.flat[upper_places(width)] = np.arange(width * (width + 1) // 2)
    return np.maximum(places, places.T)


def cross_words(cross: Array, p: int) -> list[Array]:
    """Views of the packed high, low and any lowest parts of cross records."""
    entries, start = schemas(p).triangle.entries.stop, schemas(p).triangle.size
    return [cross[:, at : at + entries] for at in (0, *range(start, cross.shape[1], entries))]


def unpack_triangle(xp: Any, packed: Array, width: int) -> Array:
    """Packed triangles ``(..., width (width + 1) / 2)`` as square matrices."""
    square = xp.zeros((*packed.shape[:-1], width * width))
    square[..., xp.asarray(upper_places(width))] = packed
    return square.reshape(*packed.shape[:-1], width, width)


def inverse_factor(xp: Any, factor: Array, p: int) -> Array:
    """The square ``R^-1`` of factor records, with zeros for aliased columns."""
    return unpack_triangle(xp, factor[..., schemas(p).factor.inverse], p)


class Spread(NamedTuple):
    """The covariance of discounted windows. `rules.Discounting` explains `divisor` and `df`."""

    cov_root: Array
    divisor: Array
    df: Array
    redo: Array  # flags the windows that are still to be worked out

    @classmethod
    def allocate(cls, xp: Any, count: int, p: int, redo: bool = True) -> "Spread":
        """The first three are views of one array of records."""
        records = xp.empty((count, p * p + 2))
        return cls(records[:, :-2].reshape(count, p, p), records[:, -2], records[:, -1], xp.full(count, redo))


@dataclass(slots=True)
class Solution:
    """A flat batch of fits. `factor` has one row while all models share a design."""

    coef: Array
    stderr: Array
    status: Array
    estimate: Array
    factor: Array
    seen: Array  # seen[code] is set by the primitive that gives any model that status
    spread: Spread | None = None  # if the kernel that fitted discounted windows also found it

    @classmethod
    def allocate(
        cls, xp: Any, count: int, p: int, factor: Array | None = None, estimate: Array | None = None
    ) -> "Solution":
        """Room for `count` models, with their own factors unless a shared one is given."""
        schema = schemas(p)
        if factor is None and estimate is None:
            # As one block, which the C library keeps for the next call, where it would give two back to the system.
            block, split = xp.empty(count * (schema.estimate.size + schema.factor.size)), count * schema.estimate.size
            estimate = block[:split].reshape(count, schema.estimate.size)
            factor = block[split:].reshape(count, schema.factor.size)
        return cls(
            xp.empty((count, p)),
            xp.empty((count, p)),
            xp.empty(count, np.int8),
            xp.empty((count, schema.estimate.size)) if estimate is None else estimate,
            factor,
            xp.zeros(STATUS_CODES, np.int8),
        )

    def store(self, models: Array, part: "Solution", with_factor: bool = True) -> None:
        """Write the solution of these `models` into its places."""
        for name in ("coef", "stderr", "status", "estimate", *["factor"] * with_factor):
            getattr(self, name)[models] = getattr(part, name)
        self.seen[part.status] = 1

    def unshare(self, xp: Any) -> None:
        """Give every model a factor of its own."""
        if len(self.factor) != len(self.coef) or len(self.coef) == 1:
            self.factor = xp.broadcast_to(self.factor, (len(self.coef), self.factor.shape[1])).copy()


@dataclass(slots=True)
class Settings:
    """How the `solve_from_r` primitive treats each model."""

    tol: float
    min_rows: int = 1
    refine: bool = True
    in_range: bool = False  # the rows have been rescaled, so their range is not to be checked again
    dropped: Array | None = None  # (models, p) flags: columns to leave out whatever the data

    def of(self, models: Array) -> "Settings":
        """For a solution of these models alone."""
        return self if self.dropped is None else replace(self, dropped=self.dropped[models])
