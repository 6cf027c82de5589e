"""What a row of the benchmark consists of.

Every call, ours or a peer's, returns a tuple of arrays with the models along the first axis. A reference takes a
model's index and returns the same tuple for that model, on the host. A peer may return only the leading fields.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

MOST_ROWS = MOST_MODELS = 10**7
LAGS, CLUSTER_ROWS = 6, 10  # of Newey and West's covariance, and the consecutive rows that make a cluster


@dataclass
class Peer:
    """One way to the answer; our own calls are made by `our_call`. `prepare` returns the call to time."""

    name: str
    prepare: Callable[[], Callable[[], tuple]]
    stable: bool = False  # it neither squares the condition number nor rounds where we do not
    models: int | None = None  # if it fits only the first models; for loops, whose time is linear in the count
    tolerance: float = 1e-5
    reference: Callable[[int], tuple] | None = None  # if not the case's

    @classmethod
    def calling(cls, name, function, *inputs, **fields):
        """The peer ``function(*inputs)``, which needs no preparation."""
        return cls(name, lambda: partial(function, *inputs), **fields)


def our_call(call, tolerance, label=""):
    return Peer.calling(label, call, tolerance=tolerance)


@dataclass
class Case:
    """Data, bound to the calls that compete on them."""

    models: int
    reference: Callable[[int], tuple]
    ours: list[Peer]
    peers: list[Peer] = field(default_factory=list)
    inputs: tuple | list = ()  # on a GPU, their size is what the share of bandwidth counts
    note: str = ""
    estimates: bool = True  # the first two fields are coefficients and their standard errors
    fields: Callable = tuple  # turns what a call returns into what is checked, off the clock
    seconds: float | None = None  # given where our call cannot be repeated, and so was timed by the case


@dataclass
class Row:
    """A named case, whose data are made only when it runs."""

    name: str
    build: Callable[[], Case]
    gpu: bool
    shape: tuple[int, ...] = ()


def log_uniform(rng, low, high):
    """A whole number from `low` to `high`, with every scale as likely."""
    return int(math.exp(rng.uniform(math.log(max(low, 1)), math.log(max(low, high) + 1))))


def fewer_models(shape):
    """A small stand-in for ``(models, n, p)`` or ``(models, p)``. It keeps the width, which picks the kernel."""
    models, *rows, p = shape
    return min(models, 32), *(min(n, 24 * p + 200) for n in rows), p


@dataclass(frozen=True)
class Plan:
    """What rows are made from."""

    seed: int
    gpu: bool
    size: int  # about the most numbers in the inputs of a drawn shape
    small: bool = False  # rows keep their names, and shrink to a size that serves only to check them
    grown: int | None = None  # rows keep their names, and this axis of their shapes is ten times as long

    def rng(self, *names):
        """A generator for the thing so named, which no other row's draws disturb."""
        return np.random.default_rng([self.seed, zlib.crc32(repr(names).encode())])

    def shape(self, rng, p, least_rows=None, most_rows=MOST_ROWS, cost=1):
        """Draw ``(models, n, p)``. Short models are likelier than tall ones, and large batches than small ones.

        `cost` shrinks the shapes of a call that does more work for each number.
        """
        size = self.size // cost
        n = min(log_uniform(rng, least_rows or p, min(most_rows, size // p)) for _ in range(2))
        most = min(MOST_MODELS, size // (p * (n + p) + 16))
        return max(log_uniform(rng, 1, most) for _ in range(4)), n, p

    def row(self, name, build, shape, *options, shown=None, shrink=fewer_models):
        """The row ``build(plan, rng, shape, *options)``, named after its shape or else after `shown`."""
        name = f"{name} {'x'.join(map(str, shown or shape))}"
        used = shrink(shape) if self.small else shape
        if self.grown is not None:
            used = tuple(size * (10 if axis == self.grown else 1) for axis, size in enumerate(used))
        return Row(name, lambda: build(self, self.rng(name), used, *options), self.gpu, used)

    def place(self, array):
        """A NumPy array, on the plan's device."""
        if not self.gpu or array is None:
            return array
        import cupy as cp

        return cp.asarray(array)

    @property
    def device(self):
        return "cuda" if self.gpu else "cpu"

    @property
    def native(self):
        """The library whose arrays `place` gives."""
        return "CuPy" if self.gpu else "NumPy"

    @property
    def libraries(self):
        return [self.native, "PyTorch", "JAX"]


@dataclass(frozen=True)
class Task:
    """What sets one regression apart from another, its shape aside."""

    family: str | None = None  # of `peers.irls.FAMILIES`; None is least squares
    design: str = "uncentred"  # a kind of `catalogue.common.designs`
    dtype: type = np.float64
    layout: str = "C"  # of X in memory
    shared: bool = False  # one design serves every model
    weights: bool = False
    offset: bool = False
    omit: bool = False  # 30% of the rows are missing
    cov_type: str = "nonrobust"
    ar1: bool = False  # the errors are autoregressive, and rho is chosen by REML
    firth: bool = False
    pvalue: bool = False
    library: str | None = None  # of our inputs, if not the device's own
    upload: bool = False  # the inputs are on the host, and the results must return there
    bare: bool = False  # the peers may return coefficients alone

    @property
    def aliased(self):
        return self.design == "aliased"

    @property
    def peer_tolerance(self):
        """IRLS takes its standard errors from the last iterate but one."""
        return 1e-2 if self.dtype == np.float32 else 3e-3 if self.family or self.ar1 else 1e-5

    @property
    def summable(self):
        """Whether sums of products give the whole answer."""
        return self.family is None and self.cov_type == "nonrobust" and not self.ar1
