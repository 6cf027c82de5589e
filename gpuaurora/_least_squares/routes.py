"""Chooses the method that a least-squares call tries first. Models that it cannot fit accurately fall back on QR."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.exact import FirstPass
from gpuaurora._least_squares.fit import LinearOptions, factor_design, fit_linear
from gpuaurora._least_squares.long_windows import fit_windows
from gpuaurora._least_squares.passes import fit_by_cross_products, fit_by_normal_equations, fit_by_qr
from gpuaurora._least_squares.projection import Projector, scan_pass
from gpuaurora._least_squares.window_trees import build_window_trees


class Route(Enum):
    SCAN = auto()  # each column is projected on the covariates and the trait
    WINDOWS = auto()  # each window adds up nodes of a tree of partial Gram matrices
    SHARED_DESIGN = auto()  # each response is projected on the design, which is factored once
    NORMAL_EQUATIONS = auto()  # a Gram matrix in one double, and refinement
    CROSS_PRODUCTS = auto()  # a Gram matrix in two doubles, which needs no second pass
    QR = auto()  # Householder QR, and refinement


def choose_routes(
    backend: Backend, rows: Rows, options: LinearOptions, shares_design: bool, overlapping: bool
) -> list[Route]:
    """The routes whose conditions hold, fastest first. docs/benchmarks.md has what each gains over QR."""
    n, p, method, has_rows = rows.n, rows.p, options.method, rows.count > 0 and rows.n > 0
    table = (
        # Each trait has a fixed cost, which a few columns do not repay. Chosen by timing.
        (
            Route.SCAN,
            has_rows and rows.column is not None and rows.shares_trait and rows.batch[-1] >= min(rows.count, 128),
        ),
        (Route.WINDOWS, has_rows and overlapping and (n > backend.short_window or rows.is_discounted)),
        # With norm pivoting, a model's own gaps can change which of the shared columns it keeps.
        (Route.SHARED_DESIGN, has_rows and shares_design and not (rows.omit and options.pivoting == "norm")),
        (Route.NORMAL_EQUATIONS, method == "cholesky" and p <= backend.widest_gram),
        # Cholesky in two doubles costs more than a short model saves by it. Chosen by timing.
        (
            Route.CROSS_PRODUCTS,
            method in ("auto", "cholesky") and p <= backend.widest_pack and n >= max(3 * p + 8, p * p / 16),
        ),
        (Route.QR, True),
    )
    return [route for route, holds in table if holds]


# The routes that fit each model from its own rows alone.
_OWN_ROWS: dict[Route, FirstPass] = {
    Route.NORMAL_EQUATIONS: fit_by_normal_equations,
    Route.CROSS_PRODUCTS: fit_by_cross_products,
    Route.QR: fit_by_qr,
}


def prepare_linear(
    backend: Backend, rows: Rows, options: LinearOptions, shares_design: bool, overlapping: bool
) -> Callable[[Rows], Outcome]:
    """Do the work that all these models share. Returns the function that fits a chunk of them."""
    routes = choose_routes(backend, rows, options, shares_design, overlapping)
    first_pass = own_rows = next(_OWN_ROWS[route] for route in routes if route in _OWN_ROWS)
    route = routes[0]
    shared = None
    if route is Route.SCAN:
        first_pass = scan_pass(backend, rows, own_rows)
    elif route is Route.WINDOWS:
        build_window_trees(backend, rows)
        first_pass = fit_windows
    elif route is Route.SHARED_DESIGN and (shared := factor_design(backend, rows, options)):
        first_pass = partial(Projector.of(backend, rows).fit, own_rows=own_rows)
    return lambda part: fit_linear(backend, part, options, first_pass, shared)
